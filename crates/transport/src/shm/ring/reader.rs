//! The end of a ring that receives.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::cursor::Cursor;
use super::{Entry, Kind, Ring, RingIndex, SLOTS, STEP, corrupt};
use crate::{Move, Result, Span};
use ferrywire_sys::copy;

/// A body this long is written past the cache.
const STREAM_FROM: usize = 128 << 10;

#[derive(Default)]
pub struct Reader {
    pub(super) index: RingIndex,
    pub(super) published: RingIndex,
    /// The entry at `index` and how much of it is read. Its header is read only once.
    current: Option<(Entry, usize)>,
    /// The last call left a long body unfinished.
    streaming: bool,
}

impl Reader {
    #[inline]
    pub fn is_ready(&self, ring: &Ring) -> bool {
        self.current.is_some()
            || Entry::is_written(ring.slot(self.index).header.load(Acquire), self.index)
    }

    /// Fills `body` and then `spill`, and calls `wake` if the writer sleeps for room.
    ///
    /// # Safety
    /// `body` is writable.
    #[inline]
    pub unsafe fn read(
        &mut self,
        ring: &Ring,
        body: &[Span],
        spill: &mut [u8],
        wake: impl Fn(),
    ) -> Result<usize> {
        let mut count = 0;
        if !body.is_empty() {
            // SAFETY: as the caller vouches.
            let (filled, is_full) = unsafe { self.read_body(ring, body, &wake) }?;
            if !is_full {
                return Ok(filled);
            }
            count = filled;
        }
        let mut spill = spill;
        while !spill.is_empty()
            && let Some((kind, bytes)) = self.peek(ring)?
            && (kind != Kind::Body || count == 0)
        {
            let len = bytes.len.min(spill.len());
            // SAFETY: `peek` gives bytes of the ring, and both ranges hold `len`.
            unsafe { std::ptr::copy_nonoverlapping(bytes.address, spill.as_mut_ptr(), len) };
            spill = &mut spill[len..];
            count += len;
            self.consume(ring, len, &wake);
        }
        Ok(count)
    }

    /// Returns the count, and whether that is all of `body`.
    unsafe fn read_body(
        &mut self,
        ring: &Ring,
        body: &[Span],
        wake: &impl Fn(),
    ) -> Result<(usize, bool)> {
        let mut target = Cursor::new(body);
        let mut count = 0;
        while target.left(1) > 0 {
            let Some((_, bytes)) = self.peek(ring)? else { return Ok((count, false)) };
            if count == 0 && !self.streaming {
                self.streaming = target.left(STREAM_FROM) == STREAM_FROM;
            }
            let mut len = 0;
            let moves = target.runs(bytes.len, &mut len).map(|(offset, run)| Move {
                from: bytes.address as usize + offset,
                to: run.address as usize,
                len: run.len,
            });
            // SAFETY: the runs are writable, and take no more than `peek` gave.
            unsafe { if self.streaming { copy::stream(moves) } else { copy::gather(moves) } };
            count += len;
            self.consume(ring, len, wake);
        }
        self.streaming = false;
        Ok((count, true))
    }

    /// The unread bytes of the oldest entry.
    #[inline]
    fn peek(&mut self, ring: &Ring) -> Result<Option<(Kind, Span)>> {
        let slot = ring.slot(self.index);
        let (entry, done) = match self.current {
            Some(current) => current,
            None => {
                let header = slot.header.load(Acquire);
                if !Entry::is_written(header, self.index) {
                    return Ok(None);
                }
                *self.current.insert((Entry::parse(header, self.index).ok_or_else(corrupt)?, 0))
            }
        };
        let start = match entry.kind {
            Kind::Inline => slot.bytes.get().cast(),
            Kind::Head | Kind::Body => ring.bulk(self.index),
        };
        Ok(Some((entry.kind, Span { address: start.wrapping_add(done), len: entry.len - done })))
    }

    #[inline]
    fn consume(&mut self, ring: &Ring, len: usize, wake: &impl Fn()) {
        let Some((entry, done)) = &mut self.current else { return };
        *done += len;
        if *done < entry.len {
            return;
        }
        self.index.pass(*entry);
        self.current = None;
        // Holding a little back keeps the fence off small messages. A writer that finds the ring
        // full has far more than this unread, so it is never left waiting.
        let held = self.index.since(self.published);
        if held.slots >= SLOTS / 4 || held.bulk as usize >= STEP / 2 {
            self.published = self.index;
            ring.freed.0.store(self.index.pack(), Release);
            if ring.writer.0.claim() {
                wake();
            }
        }
    }

    /// Asks to be woken for bytes, and says whether there are some already.
    pub fn prepare_sleep(&self, ring: &Ring) -> bool {
        ring.reader.0.announce();
        self.is_ready(ring)
    }
}
