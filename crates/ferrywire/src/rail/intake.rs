//! Reading a rail's stream: whole frames into a buffer, bulk straight into its place.

use std::sync::Arc;

use ferrywire_transport::{self as transport, Link, Span};

use super::spans::Spans;
use crate::copier::Stage;
use crate::memory::RegionCore;
use crate::wire::frame::{HEADER, Header, Piece, Refusal, Violation};

/// What is read past a frame's end is copied twice if it is bulk, so the read-ahead starts small
/// and grows only while small frames fill it.
const LEAST_AHEAD: usize = 512;
const MOST_AHEAD: usize = 128 << 10;

/// Whose bulk is arriving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    PeersWrite,
    OwnRead,
}

/// Where bulk goes.
pub enum Landing {
    Region(Arc<RegionCore>),
    Stage(Arc<RegionCore>, Stage, Vec<Piece>),
    Nowhere(Refusal),
}

struct Bulk {
    origin: Origin,
    left: usize,
    landing: Landing,
}

#[derive(Default)]
pub struct Intake {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The length of the frame at `start`, if it is known and has not all come.
    wanted: usize,
    ahead: usize,
    bulk: Option<Bulk>,
    spans: Spans,
}

impl Intake {
    #[inline]
    pub fn is_in_bulk(&self) -> bool {
        self.bulk.is_some()
    }

    /// Reads from the link once, and returns the count of bytes.
    #[inline(always)]
    pub fn fill(&mut self, link: &mut dyn Link) -> transport::Result<usize> {
        if self.start > 0 {
            if self.start < self.end {
                self.buffer.copy_within(self.start..self.end, 0);
            }
            self.end -= self.start;
            self.start = 0;
        }
        let is_discarding = self.bulk.is_some() && self.spans.left() == 0;
        let ahead = if is_discarding { MOST_AHEAD } else { self.ahead.max(LEAST_AHEAD) };
        let limit = self.wanted.max(self.end) + ahead;
        if self.buffer.len() < limit {
            self.buffer.resize(limit, 0);
        }
        // SAFETY: the landing keeps the spans alive, and `withdraw` runs before a region closes.
        let count = unsafe { link.receive(self.spans.rest(), &mut self.buffer[self.end..limit])? };
        let mut spilled = count;
        if let Some(bulk) = &mut self.bulk {
            let placed = count.min(self.spans.left());
            self.spans.consume(placed, drop);
            bulk.left -= placed;
            spilled -= placed;
        }
        self.end += spilled;
        if self.end == limit {
            self.ahead = (ahead * 4).min(MOST_AHEAD);
        }
        Ok(count)
    }

    /// Whether a whole frame, or the end of a frame's bulk, has come.
    #[inline]
    pub fn has_news(&self) -> bool {
        let buffered = self.end - self.start;
        match &self.bulk {
            Some(bulk) => buffered >= bulk.left,
            None => buffered >= HEADER.max(self.wanted),
        }
    }

    /// The next whole frame's header, and where its inline bytes are in the buffer.
    #[inline(always)]
    pub fn next_frame(&mut self) -> Result<Option<(Header, std::ops::Range<usize>)>, Violation> {
        let Some(first) = self.buffer[self.start..self.end].first_chunk() else { return Ok(None) };
        let header = Header::decode(first)?;
        let len = HEADER + header.inline as usize;
        if self.end - self.start < len {
            self.wanted = len;
            return Ok(None);
        }
        self.wanted = 0;
        self.start += len;
        Ok(Some((header, self.start - header.inline as usize..self.start)))
    }

    /// Leaves the last frame to be handled again.
    pub fn put_back(&mut self, header: Header) {
        self.start -= HEADER + header.inline as usize;
    }

    /// Lends the buffer out while a frame in it is handled.
    #[inline]
    pub fn swap_buffer(&mut self, buffer: Vec<u8>) -> Vec<u8> {
        std::mem::replace(&mut self.buffer, buffer)
    }

    /// Says where the `total` bytes of bulk behind the last frame go.
    ///
    /// # Safety
    /// The pieces are in range of a writable region that has not been withdrawn. A stage is as
    /// long as they are, and any other region needs none.
    pub unsafe fn expect(
        &mut self,
        origin: Origin,
        total: u64,
        mut landing: Landing,
        pieces: impl Iterator<Item = Piece>,
    ) {
        match &mut landing {
            Landing::Region(region) => self.spans.set(pieces.map(|piece| region.span(piece))),
            Landing::Stage(_, stage, kept) => {
                self.spans.set([stage.span()].into_iter());
                kept.extend(pieces);
            }
            Landing::Nowhere(_) => {}
        }
        self.bulk = Some(Bulk { origin, left: total as usize, landing });
        self.ahead = LEAST_AHEAD;
    }

    /// Takes the bulk if all of it has come.
    pub fn finish_bulk(&mut self) -> Option<(Origin, Landing)> {
        self.place_read_ahead();
        self.bulk.take_if(|bulk| bulk.left == 0).map(|bulk| (bulk.origin, bulk.landing))
    }

    /// Moves bulk that was read into the buffer to its place.
    #[inline]
    pub fn place_read_ahead(&mut self) {
        if self.bulk.is_some() {
            self.place_bulk();
        }
    }

    fn place_bulk(&mut self) {
        let Some(bulk) = &mut self.bulk else { return };
        let count = bulk.left.min(self.end - self.start);
        let mut from = self.buffer[self.start..].as_ptr();
        self.spans.consume(count.min(self.spans.left()), |Span { address, len }| {
            // SAFETY: the buffer holds `count` bytes, and the landing keeps the spans alive.
            unsafe {
                std::ptr::copy_nonoverlapping(from, address, len);
                from = from.add(len);
            }
        });
        self.start += count;
        bulk.left -= count;
    }

    pub fn is_landing_in(&self, id: u64) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| match &bulk.landing {
            Landing::Region(region) | Landing::Stage(region, ..) => region.lies_in(id),
            Landing::Nowhere(_) => false,
        })
    }

    /// Throws away the rest of the bulk, if it is the peer's write.
    pub fn refuse_write(&mut self) {
        if let Some(bulk) = self.bulk.as_mut().filter(|bulk| bulk.origin == Origin::PeersWrite) {
            self.spans.set(std::iter::empty());
            bulk.landing = Landing::Nowhere(Refusal::Closed);
        }
    }

    /// Throws away the rest of the bulk, if it is landing in this region.
    pub fn withdraw(&mut self, region: u64) {
        if self.is_landing_in(region)
            && let Some(bulk) = &mut self.bulk
        {
            self.spans.set(std::iter::empty());
            bulk.landing = Landing::Nowhere(Refusal::Closed);
        }
    }
}
