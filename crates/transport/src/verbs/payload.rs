//! Copies between the byte stream and the messages that carry it.

use crate::Span;
use ferrywire_sys::copy::copy;

/// What is left of the bytes given to a send.
pub(super) struct Outgoing<'a> {
    head: &'a [u8],
    body: Spans<'a>,
    pub taken: usize,
}

/// The stream's bytes in one message.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Payload {
    pub len: usize,
    /// Where the sender's `body` starts, or `len`.
    pub body_start: usize,
}

impl<'a> Outgoing<'a> {
    pub fn new(head: &'a [u8], body: &'a [Span]) -> Self {
        Self { head, body: Spans::new(body), taken: 0 }
    }

    pub fn is_empty(&mut self) -> bool {
        self.head.is_empty() && self.body.is_empty()
    }

    /// # Safety
    /// The body is readable, and `room` bytes at `to` are writable.
    pub unsafe fn fill(&mut self, to: *mut u8, room: usize) -> Payload {
        let (head, rest) = self.head.split_at(self.head.len().min(room));
        self.head = rest;
        let mut len = head.len();
        // SAFETY: the caller's promise; `len` never passes `room`.
        unsafe {
            copy(head.as_ptr(), to, len);
            while let Some(piece) = self.body.take(room - len) {
                copy(piece.address, to.add(len), piece.len);
                len += piece.len;
            }
        }
        self.taken += len;
        Payload { len, body_start: head.len() }
    }
}

/// What is left of the room given to a receive.
pub(super) struct Incoming<'a> {
    body: Spans<'a>,
    spill: &'a mut [u8],
    pub filled: usize,
}

impl<'a> Incoming<'a> {
    pub fn new(body: &'a [Span], spill: &'a mut [u8]) -> Self {
        Self { body: Spans::new(body), spill, filled: 0 }
    }

    /// Copies a message's payload from `*read` on, and returns whether it took the last of it.
    ///
    /// # Safety
    /// The body is writable, and `payload.len` bytes at `from` are readable.
    pub unsafe fn drain(&mut self, from: *const u8, payload: Payload, read: &mut usize) -> bool {
        let start = *read;
        // SAFETY: the caller's promise; `*read` never passes `payload.len`.
        unsafe {
            while let Some(piece) = self.body.take(payload.len - *read) {
                copy(from.add(*read), piece.address, piece.len);
                *read += piece.len;
            }
            // The caller would copy a spilled body twice, so it is left for the next call.
            let stalled = self.filled == 0 && *read == start && *read >= payload.body_start;
            let end = if stalled { payload.len } else { payload.body_start.min(payload.len) };
            let len = end.saturating_sub(*read).min(self.spill.len());
            let (now, rest) = std::mem::take(&mut self.spill).split_at_mut(len);
            copy(from.add(*read), now.as_mut_ptr(), len);
            self.spill = rest;
            *read += len;
        }
        self.filled += *read - start;
        *read == payload.len
    }
}

struct Spans<'a> {
    rest: &'a [Span],
    /// How much of the first is used.
    used: usize,
}

impl<'a> Spans<'a> {
    fn new(rest: &'a [Span]) -> Self {
        Self { rest, used: 0 }
    }

    fn is_empty(&mut self) -> bool {
        while self.rest.first().is_some_and(|span| span.len == self.used) {
            self.rest = &self.rest[1..];
            self.used = 0;
        }
        self.rest.is_empty()
    }

    /// The next piece, of at least one byte and at most `most`.
    fn take(&mut self, most: usize) -> Option<Span> {
        if most == 0 || self.is_empty() {
            return None;
        }
        let Span { address, len } = self.rest[0];
        let piece =
            Span { address: address.wrapping_add(self.used), len: (len - self.used).min(most) };
        self.used += piece.len;
        Some(piece)
    }
}
