//! Opening records. Each is verified in the link's own buffer before a byte of it is copied out.

use std::ops::Range;

use ferrywire_sys::copy;

use crate::tcp::buffer::Buffer;
use crate::tcp::cursor::Cursor;
use crate::tcp::record::{Key, RECORD_HEADER, record_len};
use crate::{Error, Link, Move, Result, Span};

pub struct Receiver {
    key: Key,
    buffer: Buffer,
    /// What is left of the last record that was opened.
    verified: Range<usize>,
    /// The bytes behind that record, as they came.
    sealed: Range<usize>,
    /// The bytes that have come since [`Self::take_held_back`].
    arrived: usize,
    /// It is reported after the good bytes before it, and then for ever.
    failure: Option<Error>,
}

impl Receiver {
    pub fn new(key: Key) -> Self {
        let buffer = Buffer::default();
        Self { key, buffer, verified: 0..0, sealed: 0..0, arrived: 0, failure: None }
    }

    /// # Safety
    /// `body` is writable.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        socket: &mut dyn Link,
        body: &[Span],
        spill: &mut [u8],
    ) -> Result<usize> {
        let spill = Span { address: spill.as_mut_ptr(), len: spill.len() };
        let mut target = Cursor::new(body.iter().copied().chain([spill]));
        let mut count = 0;
        let mut has_read = false;
        while self.failure.is_none() && !target.is_at_end() {
            let step = if !self.verified.is_empty() {
                // SAFETY: the caller's contract.
                count += unsafe { self.copy_out(&mut target) };
                Ok(())
            } else if let Some(len) = self.next_record() {
                len.and_then(|len| self.open(len))
            } else if !std::mem::replace(&mut has_read, true) {
                self.read(socket)
            } else {
                break;
            };
            self.failure = step.err();
        }
        if self.verified.is_empty() && self.sealed.is_empty() {
            self.buffer.give_back();
        }
        match &self.failure {
            Some(failure) if count == 0 => Err(failure.clone()),
            _ => Ok(count),
        }
    }

    /// Whether `receive` has something to report even if the socket has not.
    pub fn has_news(&mut self) -> bool {
        !self.verified.is_empty() || self.failure.is_some() || self.next_record().is_some()
    }

    pub fn take_held_back(&mut self) -> usize {
        std::mem::take(&mut self.arrived).min(self.sealed.len())
    }

    /// The length of the next record if all of it has come, or what is wrong with its header.
    #[inline]
    fn next_record(&mut self) -> Option<Result<usize>> {
        if self.sealed.len() < RECORD_HEADER {
            return None;
        }
        match record_len(*self.buffer.bytes()[self.sealed.start..].first_chunk()?) {
            Ok(len) if len > self.sealed.len() => None,
            outcome => Some(outcome),
        }
    }

    #[inline]
    fn open(&mut self, len: usize) -> Result<()> {
        let (start, end) = (self.sealed.start + RECORD_HEADER, self.sealed.start + len);
        let payload = self.key.open(&mut self.buffer.bytes()[start..end])?;
        self.verified = start..start + payload.len();
        self.sealed.start = end;
        Ok(())
    }

    /// Call when the buffer holds at most a part of one record.
    #[inline]
    fn read(&mut self, socket: &mut dyn Link) -> Result<()> {
        let buffer = self.buffer.bytes();
        if self.sealed.start > 0 {
            buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        // SAFETY: there is no body.
        let count = match unsafe { socket.receive(&[], &mut buffer[self.sealed.end..]) } {
            Err(cause) if !self.sealed.is_empty() => {
                let message = format!("{cause}, in the middle of an encrypted record");
                return Err(Error::new(cause.kind(), message));
            }
            outcome => outcome?,
        };
        self.sealed.end += count;
        self.arrived += count;
        Ok(())
    }

    /// # Safety
    /// The target's spans are writable.
    #[inline]
    unsafe fn copy_out(&mut self, target: &mut Cursor<impl Iterator<Item = Span>>) -> usize {
        let payload = self.buffer.bytes()[self.verified.clone()].as_ptr() as usize;
        let mut count = 0;
        let moves = target.runs(&mut count, self.verified.len()).map(|(at, run)| Move {
            from: payload + at,
            to: run.address as usize,
            len: run.len,
        });
        // SAFETY: the caller vouches for the target, and the runs add up to at most the payload.
        unsafe { copy::gather(moves) };
        self.verified.start += count;
        count
    }
}
