//! A position in a list of spans.

use crate::Span;

pub struct Cursor<'a> {
    spans: &'a [Span],
    /// Bytes of the first span that are already taken.
    offset: usize,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(spans: &'a [Span]) -> Self {
        Self { spans, offset: 0 }
    }

    /// The bytes left, counting no further than `most`.
    #[inline]
    pub fn left(&self, most: usize) -> usize {
        let mut total = 0;
        for span in self.spans {
            total += span.len;
            if total - self.offset >= most {
                return most;
            }
        }
        total - self.offset
    }

    /// Where the byte after the next `skip` is, if there is one.
    #[inline]
    pub fn address_after(&self, skip: usize) -> Option<*mut u8> {
        let mut offset = self.offset + skip;
        for span in self.spans {
            match offset.checked_sub(span.len) {
                Some(rest) => offset = rest,
                None => return Some(span.address.wrapping_add(offset)),
            }
        }
        None
    }

    /// Where each span starts, of those that start within `len` bytes after the next `skip`.
    #[inline]
    pub fn starts(&self, skip: usize, len: usize) -> impl Iterator<Item = *mut u8> {
        let from = self.offset + skip;
        let mut end = 0;
        let placed = self.spans.iter().map(move |span| {
            end += span.len;
            (end - span.len, span.address)
        });
        let within = placed.take_while(move |&(at, _)| at < from + len);
        within.filter_map(move |(at, address)| (at >= from).then_some(address))
    }

    /// The next run of one to `most` bytes.
    #[inline]
    pub fn take(&mut self, most: usize) -> Option<Span> {
        if most == 0 {
            return None;
        }
        loop {
            let (span, rest) = self.spans.split_first()?;
            let len = (span.len - self.offset).min(most);
            let address = span.address.wrapping_add(self.offset);
            self.offset += len;
            if self.offset == span.len {
                *self = Self::new(rest);
            }
            if len > 0 {
                return Some(Span { address, len });
            }
        }
    }

    /// Runs of up to `most` bytes in all, each with the bytes before it, which `taken` counts.
    #[inline]
    pub fn runs(&mut self, most: usize, taken: &mut usize) -> impl Iterator<Item = (usize, Span)> {
        std::iter::from_fn(move || {
            let span = self.take(most - *taken)?;
            *taken += span.len;
            Some((*taken - span.len, span))
        })
    }
}
