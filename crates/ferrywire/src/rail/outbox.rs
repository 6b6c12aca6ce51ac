//! The frames that wait for room in a rail's stream.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrywire_transport::{self as transport, Link, Span};

use super::spans::Spans;
use crate::copier::Stage;
use crate::memory::RegionCore;
use crate::wire::frame::{HEADER, Header, Kind, Piece};

/// Frames are appended to one buffer until it is this long.
const SEGMENT: usize = 128 << 10;
/// A payload this small is always copied: one buffer is cheaper to send than several.
const ALWAYS_INLINE: u64 = 4 << 10;
const MOST_INLINE: u64 = 512 << 10;
/// Well within the sender's window of unanswered frames.
const MOST_DELAYED: u16 = 64;

/// Whole frames, and after them the bulk of the last one.
#[derive(Default)]
struct Segment {
    head: Vec<u8>,
    sent: usize,
    body: Spans,
    source: Option<Source>,
}

enum Source {
    Region(Arc<RegionCore>),
    Stage(#[expect(dead_code, reason = "the body points into it")] Stage),
    Copy(#[expect(dead_code, reason = "the body points into it")] Vec<u8>),
}

#[derive(Default)]
pub struct Outbox {
    /// Segments that take no more frames, oldest first.
    sealed: VecDeque<Segment>,
    /// The newest segment.
    open: Segment,
    spare: Option<Segment>,
    /// Requests served that no frame has acknowledged yet.
    owed: u16,
    /// How many of those nobody is waiting for.
    delayed: u16,
    bytes: usize,
    /// All that the link has ever taken.
    taken: u64,
}

/// A frame being written. It is withdrawn unless it is finished.
pub struct Draft<'a> {
    outbox: &'a mut Outbox,
    header: Header,
    start: usize,
    is_finished: bool,
}

impl Outbox {
    /// Bytes that the link has not taken yet.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where in the stream the newest frame ends.
    #[inline]
    pub fn end(&self) -> u64 {
        self.taken + self.bytes as u64
    }

    /// How much of the stream the link has taken.
    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub fn owes_acks(&self) -> bool {
        self.owed > 0
    }

    #[inline]
    pub fn owes_urgent_acks(&self) -> bool {
        self.owed > self.delayed.min(MOST_DELAYED)
    }

    #[inline(always)]
    pub fn begin(&mut self, header: Header) -> Draft<'_> {
        if self.open.source.is_some() || self.open.head.len() >= SEGMENT {
            let full = std::mem::replace(&mut self.open, self.spare.take().unwrap_or_default());
            // Another full one is likely, and growing it step by step would copy it.
            self.open.head.reserve(full.head.len());
            self.sealed.push_back(full);
        }
        let start = self.open.head.len();
        self.open.head.extend_from_slice(&[0; HEADER]);
        Draft { outbox: self, header, start, is_finished: false }
    }

    #[inline(always)]
    pub fn push(&mut self, header: Header, inline: &[u8]) {
        let mut draft = self.begin(header);
        draft.buffer().extend_from_slice(inline);
        draft.finish();
    }

    /// Notes a request as served. The next frame says so.
    #[inline]
    pub fn acknowledge(&mut self) {
        self.owed += 1;
        if self.owed == u16::MAX {
            self.push_acks();
        }
    }

    /// Marks the request just acknowledged as one that can wait.
    #[inline]
    pub fn delay_ack(&mut self) {
        self.delayed = (self.delayed + 1).min(self.owed);
    }

    #[inline(always)]
    pub fn push_acks(&mut self) {
        if self.owed > 0 {
            self.push(Header::new(Kind::Ack), &[]);
        }
    }

    /// Gives the link all that it will take, and returns the count of bytes.
    #[inline]
    pub fn flush(&mut self, link: &mut dyn Link) -> transport::Result<usize> {
        let before = self.bytes;
        while self.bytes > 0 {
            let segment = self.sealed.front_mut().unwrap_or(&mut self.open);
            let head = &segment.head[segment.sent..];
            // SAFETY: `source` keeps the body alive, and `withdraw` runs before a region closes.
            let taken = unsafe { link.send(head, segment.body.rest())? };
            let of_head = taken.min(head.len());
            segment.sent += of_head;
            segment.body.consume(taken - of_head, drop);
            self.bytes -= taken;
            self.taken += taken as u64;
            if segment.sent < segment.head.len() || segment.body.left() > 0 {
                break;
            }
            segment.head.clear();
            segment.sent = 0;
            segment.source = None;
            if let Some(done) = self.sealed.pop_front() {
                self.spare = Some(done);
            }
        }
        Ok(before - self.bytes)
    }

    /// Whether the segment that the link is working on points into a region.
    pub fn is_sending_from(&self, region: u64) -> bool {
        self.sealed.front().unwrap_or(&self.open).points_into(region)
    }

    /// Copies what is still to be sent from a region, so that the region is not read again.
    pub fn withdraw(&mut self, region: u64) {
        let segments = self.sealed.iter_mut().chain([&mut self.open]);
        for segment in segments.filter(|segment| segment.points_into(region)) {
            let mut copy = Vec::<u8>::with_capacity(segment.body.left());
            let mut len = 0;
            segment.body.consume(segment.body.left(), |span| {
                // SAFETY: the region is still alive, and the spans add up to the capacity.
                unsafe { std::ptr::copy(span.address, copy.as_mut_ptr().add(len), span.len) };
                len += span.len;
            });
            segment.body.set([Span { address: copy.as_mut_ptr(), len }].into_iter());
            segment.source = Some(Source::Copy(copy));
        }
    }
}

impl Segment {
    fn points_into(&self, region: u64) -> bool {
        matches!(&self.source, Some(Source::Region(source)) if source.lies_in(region))
    }
}

impl Draft<'_> {
    /// Where the frame's inline bytes are appended.
    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.outbox.open.head
    }

    #[inline(always)]
    pub fn finish(mut self) {
        let outbox = &mut *self.outbox;
        let len = outbox.open.head.len() - self.start;
        self.header.inline = (len - HEADER) as u32;
        self.header.acks = std::mem::take(&mut outbox.owed);
        outbox.delayed = 0;
        outbox.open.head[self.start..][..HEADER].copy_from_slice(&self.header.encode());
        outbox.bytes += len + self.header.bulk as usize;
        self.is_finished = true;
    }

    /// Ends the frame with `count` pieces of a region, copied if they are small.
    ///
    /// # Safety
    /// The pieces are in range and add up to `total`. The region needs no staging, and has not been
    /// withdrawn.
    #[inline(always)]
    pub unsafe fn finish_with(
        mut self,
        region: &Arc<RegionCore>,
        pieces: impl Iterator<Item = Piece>,
        (count, total): (usize, u64),
        copy_below: u64,
    ) -> transport::Result<()> {
        let open = &mut self.outbox.open;
        if total <= ALWAYS_INLINE || (total <= MOST_INLINE && total < count as u64 * copy_below) {
            // SAFETY: the caller's contract.
            unsafe { region.append(pieces, total, &mut open.head)? };
        } else {
            open.body.set(pieces.map(|piece| region.span(piece)));
            open.source = Some(Source::Region(region.clone()));
            self.header.bulk = total as u32;
        }
        self.finish();
        Ok(())
    }

    /// Ends the frame with a payload that the copier has gathered.
    pub fn finish_staged(mut self, stage: Stage) {
        self.header.bulk = stage.span().len as u32;
        self.outbox.open.body.set([stage.span()].into_iter());
        self.outbox.open.source = Some(Source::Stage(stage));
        self.finish();
    }
}

impl Drop for Draft<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_finished {
            self.outbox.open.head.truncate(self.start);
        }
    }
}
