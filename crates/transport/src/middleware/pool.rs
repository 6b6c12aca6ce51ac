//! The memory through which one link copies.

use super::{INLINE, RECEIVE_SLOTS, SEND_SLOTS};
use crate::{Error, Result, Span};
use ferrywire_sys::Pages;

/// Slots for messages, then a cell for each inline write and one to read back into. It is a
/// mapping of its own, so that registering it exposes nothing else and unused pages cost nothing.
pub struct Pool {
    pages: Pages,
    stride: usize,
    slot: usize,
    depth: usize,
}

impl Pool {
    pub fn new(slot: usize, depth: usize) -> Result<Self> {
        let stride = slot.next_multiple_of(64);
        let len = stride * (RECEIVE_SLOTS + SEND_SLOTS) + INLINE * (depth + 1);
        let pages =
            Pages::new(len).map_err(|cause| Error::os("mapping a link's buffers", cause))?;
        Ok(Self { pages, stride, slot, depth })
    }

    /// The most native writes and reads under way.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Where reads go whose bytes nobody wants.
    pub fn sink(&self) -> Span {
        Span { len: 1, ..self.cell(self.depth) }
    }

    pub fn whole(&self) -> Span {
        self.pages.span()
    }

    pub fn contains(&self, span: Span) -> bool {
        span.address.addr().wrapping_sub(self.whole().address.addr()) < self.whole().len
    }

    pub(super) fn receive_slot(&self, index: usize) -> Span {
        self.part(index * self.stride, self.slot)
    }

    pub(super) fn send_slot(&self, index: usize) -> Span {
        self.part((RECEIVE_SLOTS + index) * self.stride, self.slot)
    }

    pub(super) fn cell(&self, index: usize) -> Span {
        self.part((RECEIVE_SLOTS + SEND_SLOTS) * self.stride + index * INLINE, INLINE)
    }

    fn part(&self, offset: usize, len: usize) -> Span {
        debug_assert!(offset + len <= self.whole().len);
        Span { address: self.whole().address.wrapping_add(offset), len }
    }
}
