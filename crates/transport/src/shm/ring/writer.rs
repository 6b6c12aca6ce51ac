//! The end of a ring that sends.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::cursor::Cursor;
use super::stores::Stores;
use super::{BULK, Entry, INLINE, Kind, Ring, RingIndex, SLOTS, STEP, corrupt};
use crate::{Move, Result, Span};
use ferrywire_sys::copy;

/// Up to here, slots alone are quicker than a slot and the lines that it points to.
const INLINE_UP_TO: usize = 4 * INLINE;

#[derive(Default)]
pub struct Writer {
    pub(super) index: RingIndex,
    /// The reader's index when last looked at, which is only when the ring seems full.
    pub(super) freed: RingIndex,
    stores: Stores,
}

impl Writer {
    /// Appends as much of `head` and then `body` as fits, and calls `wake` if the reader sleeps.
    ///
    /// # Safety
    /// `body` is readable.
    #[inline]
    pub unsafe fn write(
        &mut self,
        ring: &Ring,
        head: &[u8],
        body: &[Span],
        wake: impl Fn(),
    ) -> Result<usize> {
        if body.is_empty() && (1..=INLINE).contains(&head.len()) && self.has_slot(ring)? {
            // SAFETY: the reader has freed this slot, and it holds `head`.
            unsafe {
                copy::copy(head.as_ptr(), ring.slot(self.index).bytes.get().cast(), head.len())
            };
            self.publish(ring, Entry { kind: Kind::Inline, len: head.len() });
            if ring.reader.0.claim() {
                wake();
            }
            return Ok(head.len());
        }
        let head_span = [Span { address: head.as_ptr().cast_mut(), len: head.len() }];
        let mut front = Cursor::new(&head_span);
        let mut back = Cursor::new(body);
        let body_len = back.left(INLINE_UP_TO + 1);
        // SAFETY: `head` is a slice, and the caller vouches for `body`.
        unsafe {
            if head.len() + body_len <= INLINE_UP_TO {
                let sent = self.write_inline(ring, &mut front, &mut back, head.len() + body_len)?;
                if sent > 0 && ring.reader.0.claim() {
                    wake();
                }
                return Ok(sent);
            }
            let mut sent = if head.len() <= INLINE_UP_TO {
                self.write_inline(ring, &mut front, &mut Cursor::new(&[]), head.len())?
            } else {
                self.write_bulk(ring, &mut front, Kind::Head, &wake)?
            };
            if sent == head.len() {
                sent += self.write_bulk(ring, &mut back, Kind::Body, &wake)?;
            }
            if sent > 0 && ring.reader.0.claim() {
                wake();
            }
            Ok(sent)
        }
    }

    /// The address of the slot that is to be written next.
    #[inline]
    #[cfg(not(loom))]
    pub fn next_slot(&self, ring: &Ring) -> usize {
        std::ptr::from_ref(ring.slot(self.index)).addr()
    }

    /// Packs the `len` bytes of both cursors into slots.
    #[inline]
    unsafe fn write_inline(
        &mut self,
        ring: &Ring,
        front: &mut Cursor<'_>,
        back: &mut Cursor<'_>,
        len: usize,
    ) -> Result<usize> {
        let mut sent = 0;
        while sent < len && self.has_slot(ring)? {
            // Staged, so that the polling reader cannot take the line away between two pieces.
            let mut staged = [0u8; INLINE];
            let mut filled = 0;
            while let Some(run) = front.take(INLINE - filled).or_else(|| back.take(INLINE - filled))
            {
                // SAFETY: the run is readable, and no longer than the rest of `staged`.
                unsafe { copy::copy(run.address, staged.as_mut_ptr().add(filled), run.len) };
                filled += run.len;
            }
            // SAFETY: the reader has freed this slot.
            unsafe { ring.slot(self.index).bytes.get().write(staged) };
            self.publish(ring, Entry { kind: Kind::Inline, len: filled });
            sent += filled;
        }
        Ok(sent)
    }

    unsafe fn write_bulk(
        &mut self,
        ring: &Ring,
        source: &mut Cursor<'_>,
        kind: Kind,
        wake: &impl Fn(),
    ) -> Result<usize> {
        let mut sent = 0;
        while source.left(1) > 0 {
            if self.bulk_room() < STEP {
                self.refresh(ring)?;
            }
            // Filling a lesser gap would cut the stream into ever shorter steps.
            if self.bulk_room() < STEP || !self.has_slot(ring)? {
                break;
            }
            let room = STEP.min(BULK - self.index.bulk_offset());
            // A sleeping reader can start on the first step while the rest is copied.
            if (1..=STEP).contains(&sent) && ring.reader.0.claim() {
                wake();
            }
            let to = ring.bulk(self.index) as usize;
            let mut len = 0;
            // Page walks for the next step's blocks go on while this step is copied.
            source.starts(room, STEP).for_each(|start| copy::prefetch(start));
            // An empty move at the end has the next step's source prefetched.
            let next = source.address_after(room).map(|at| Move { from: at as usize, to, len: 0 });
            let step = if next.is_some() { room } else { source.left(room) };
            let moves = source.runs(room, &mut len).map(|(offset, run)| Move {
                from: run.address as usize,
                to: to + offset,
                len: run.len,
            });
            // SAFETY: the runs are readable, and `room` bytes from `to` are within the ring.
            unsafe { self.stores.copy(moves.chain(next), step) };
            self.publish(ring, Entry { kind, len });
            sent += len;
        }
        Ok(sent)
    }

    #[inline]
    fn publish(&mut self, ring: &Ring, entry: Entry) {
        ring.slot(self.index).header.store(entry.header(self.index), Release);
        self.index.pass(entry);
    }

    #[inline]
    fn has_slot(&mut self, ring: &Ring) -> Result<bool> {
        if self.index.since(self.freed).slots == SLOTS {
            self.refresh(ring)?;
        }
        Ok(self.index.since(self.freed).slots < SLOTS)
    }

    fn bulk_room(&self) -> usize {
        BULK - self.index.since(self.freed).bulk as usize
    }

    fn refresh(&mut self, ring: &Ring) -> Result<()> {
        let freed = RingIndex::unpack(ring.freed.0.load(Acquire));
        let used = self.index.since(freed);
        let is_aligned = freed.bulk_offset().is_multiple_of(super::LINE);
        if used.slots > SLOTS || used.bulk as usize > BULK || !is_aligned {
            return Err(corrupt());
        }
        self.freed = freed;
        Ok(())
    }

    /// Asks to be woken for room, and says whether there is some already.
    pub fn prepare_sleep(&mut self, ring: &Ring) -> Result<bool> {
        ring.writer.0.announce();
        self.refresh(ring)?;
        Ok(self.has_slot(ring)? && self.bulk_room() >= STEP)
    }
}
