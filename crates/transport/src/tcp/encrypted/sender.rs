//! Sealing records, a batch for each system call.
//!
//! Bytes are reported only once the socket has all of their record. Until then the engine goes on
//! passing them, and so keeps calling. They are read only the first time.

use ferrywire_sys::copy;

use crate::tcp::buffer::Buffer;
use crate::tcp::cursor::Cursor;
use crate::tcp::record::{Key, MAX_PAYLOAD, MAX_RECORD, OVERHEAD, RECORD_HEADER};
use crate::{Error, Link, Move, Result, Span};

pub struct Sender {
    key: Key,
    /// The batch. All its records but the last are full.
    buffer: Buffer,
    len: usize,
    /// How much of it the socket has taken.
    sent: usize,
    /// The caller's bytes that are sealed, and that it has yet to hear of.
    unreported: usize,
    /// The socket's, while the bytes before it are reported.
    failure: Option<Error>,
}

impl Sender {
    pub fn new(key: Key) -> Self {
        Self { key, buffer: Buffer::default(), len: 0, sent: 0, unreported: 0, failure: None }
    }

    /// # Safety
    /// `body` is readable.
    #[inline]
    pub unsafe fn send(
        &mut self,
        socket: &mut dyn Link,
        head: &[u8],
        body: &[Span],
    ) -> Result<usize> {
        self.failure.take().map_or(Ok(()), Err)?;
        let head = Span { address: head.as_ptr().cast_mut(), len: head.len() };
        let mut source = Cursor::new([head].into_iter().chain(body.iter().copied()));
        let mut passed = 0;
        source.runs(&mut passed, self.unreported).for_each(drop);
        loop {
            if self.sent == self.len {
                if source.is_at_end() {
                    self.buffer.give_back();
                    break;
                }
                // SAFETY: the caller's contract.
                unsafe { self.seal_batch(&mut source) };
                passed += self.payload_within(self.len);
                self.unreported = passed;
            }
            // SAFETY: there is no body.
            match unsafe { socket.send(&self.buffer.bytes()[self.sent..self.len], &[]) } {
                Ok(count) => self.sent += count,
                Err(cause) => self.failure = Some(cause),
            }
            if self.sent < self.len {
                break;
            }
        }
        let unsent = self.payload_within(self.len) - self.payload_within(self.sent);
        let count = passed.min(self.unreported - unsent);
        self.unreported -= count;
        self.failure.take_if(|_| count == 0).map_or(Ok(count), Err)
    }

    /// The payload of the batch's records that end within its first `len` bytes.
    #[inline]
    fn payload_within(&self, len: usize) -> usize {
        match len == self.len {
            true => len - len.div_ceil(MAX_RECORD) * OVERHEAD,
            false => len / MAX_RECORD * MAX_PAYLOAD,
        }
    }

    /// # Safety
    /// The source's spans are readable.
    #[inline]
    unsafe fn seal_batch(&mut self, source: &mut Cursor<impl Iterator<Item = Span>>) {
        (self.len, self.sent) = (0, 0);
        for room in self.buffer.bytes().chunks_exact_mut(MAX_RECORD) {
            if source.is_at_end() {
                break;
            }
            let payload = room[RECORD_HEADER..].as_mut_ptr() as usize;
            let mut len = 0;
            let moves = source.runs(&mut len, MAX_PAYLOAD).map(|(at, run)| Move {
                from: run.address as usize,
                to: payload + at,
                len: run.len,
            });
            // SAFETY: the caller vouches for the source, and the room holds a whole payload.
            unsafe { copy::gather(moves) };
            self.key.seal(&mut room[..len + OVERHEAD]);
            self.len += len + OVERHEAD;
        }
    }
}
