//! Reading a rail's stream: whole frames into a buffer, bulk straight into its place.

use std::sync::Arc;

use ferrywire_transport::{self as transport, Link, Span};

use super::spans::{Spans, Stage, Stages};
use super::wire::{HEADER, Header, Refusal, Violation};
use crate::memory::{Piece, RegionCore};

/// What is read past a frame's end is copied twice if it is bulk, so the read-ahead starts small
/// and grows only while small frames fill it.
const LEAST_AHEAD: usize = 512;
const MOST_AHEAD: usize = 128 << 10;

/// Whose bulk is arriving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    PeersWrite,
    OwnRead,
}

enum Landing {
    Region(Arc<RegionCore>),
    Stage(Arc<RegionCore>, Stage, Vec<Piece>),
    Nowhere(Refusal),
}

struct Bulk {
    purpose: Purpose,
    total: usize,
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
    stages: Stages,
}

impl Intake {
    #[inline]
    pub fn is_in_bulk(&self) -> bool {
        self.bulk.is_some()
    }

    /// Reads from the link once, and returns the count of bytes.
    #[inline]
    pub fn fill(&mut self, link: &mut dyn Link) -> transport::Result<usize> {
        if self.start > 0 {
            if self.start < self.end {
                self.buffer.copy_within(self.start..self.end, 0);
            }
            (self.start, self.end) = (0, self.end - self.start);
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

    /// The next whole frame's header, and where its inline bytes are in the buffer.
    #[inline]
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

    /// Lends the buffer out while a frame in it is handled.
    #[inline]
    pub fn swap_buffer(&mut self, buffer: Vec<u8>) -> Vec<u8> {
        std::mem::replace(&mut self.buffer, buffer)
    }

    /// Says where the `total` bytes of bulk behind the last frame go.
    ///
    /// # Safety
    /// The pieces are in range of a writable region that has not been withdrawn.
    pub unsafe fn expect(
        &mut self,
        purpose: Purpose,
        total: u64,
        region: Result<Arc<RegionCore>, Refusal>,
        pieces: impl Iterator<Item = Piece>,
    ) {
        let landing = region.and_then(|region| match self.stages.take(&region, total) {
            Ok(None) => {
                self.spans.set(pieces.map(|piece| region.span(piece)));
                Ok(Landing::Region(region))
            }
            Ok(Some(stage)) => {
                self.spans.set([stage.span(total)].into_iter());
                Ok(Landing::Stage(region, stage, pieces.collect()))
            }
            Err(cause) => Err(copy_refusal(&cause)),
        });
        let (total, landing) = (total as usize, landing.unwrap_or_else(Landing::Nowhere));
        self.bulk = Some(Bulk { purpose, total, left: total, landing });
        self.ahead = LEAST_AHEAD;
    }

    /// Places bulk that was read ahead. Once all has come, says whose it was and whether it landed.
    pub fn advance_bulk(&mut self) -> Option<(Purpose, Result<(), Refusal>)> {
        let bulk = self.bulk.as_mut()?;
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
        let bulk = self.bulk.take_if(|bulk| bulk.left == 0)?;
        let landed = match bulk.landing {
            Landing::Region(_) => Ok(()),
            Landing::Nowhere(refusal) => Err(refusal),
            Landing::Stage(region, stage, pieces) => {
                let from = stage.span(bulk.total as u64).address;
                // SAFETY: the contract of `expect`, and the stage is full.
                let copied = unsafe { region.scatter(pieces.into_iter(), from) };
                self.stages.give_back(stage);
                copied.map_err(|cause| copy_refusal(&cause))
            }
        };
        Some((bulk.purpose, landed))
    }

    pub fn is_landing_in(&self, id: u64) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| match &bulk.landing {
            Landing::Region(region) | Landing::Stage(region, ..) => region.id == id,
            Landing::Nowhere(_) => false,
        })
    }

    /// Throws away the rest of the bulk, if it is the peer's write.
    pub fn refuse_write(&mut self) {
        if let Some(bulk) = self.bulk.as_mut().filter(|bulk| bulk.purpose == Purpose::PeersWrite) {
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

/// The wire carries no words, so the cause is logged where it arose.
pub fn copy_refusal(cause: &transport::Error) -> Refusal {
    tracing::error!("a region cannot be copied: {cause}");
    Refusal::CopyFailed
}
