//! A position in a list of spans.

use crate::Span;

#[derive(Clone)]
pub struct Cursor<'a> {
    spans: &'a [Span],
    offset: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(spans: &'a [Span]) -> Self {
        let mut cursor = Self { spans, offset: 0 };
        cursor.advance(0);
        cursor
    }

    /// The rest of the current span; never empty.
    pub fn peek(&self) -> Option<Span> {
        let span = self.spans.first()?;
        Some(Span { address: span.address.wrapping_add(self.offset), len: span.len - self.offset })
    }

    /// The next `len` bytes, if they lie side by side in memory.
    pub fn contiguous(&self, len: usize) -> Option<Span> {
        let mut run = self.peek()?;
        let mut later = self.spans[1..].iter();
        while run.len < len {
            run.len += later.next().filter(|s| s.address == run.address.wrapping_add(run.len))?.len;
        }
        Some(Span { len, ..run })
    }

    pub fn advance(&mut self, len: usize) {
        self.offset += len;
        while let Some((span, rest)) = self.spans.split_first()
            && self.offset >= span.len
        {
            self.offset -= span.len;
            self.spans = rest;
        }
    }

    /// Copies as much of `bytes` as fits, and returns the count.
    ///
    /// # Safety
    /// The spans are writable, and do not overlap `bytes`.
    pub unsafe fn fill(&mut self, bytes: &[u8]) -> usize {
        let mut done = 0;
        while done < bytes.len()
            && let Some(span) = self.peek()
        {
            let len = span.len.min(bytes.len() - done);
            // SAFETY: `len` is within both; the caller vouches for the span.
            unsafe { ferrywire_sys::copy::copy(bytes[done..].as_ptr(), span.address, len) };
            self.advance(len);
            done += len;
        }
        done
    }
}
