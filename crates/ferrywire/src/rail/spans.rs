//! The payload of a frame while it is on its way, straight from or into a region.

use ferrywire_sys::Span;

/// Spans that are used up from the front.
#[derive(Default)]
pub struct Spans {
    list: Vec<Span>,
    next: usize,
    left: usize,
}

impl Spans {
    pub fn set(&mut self, spans: impl Iterator<Item = Span>) {
        self.list.clear();
        for span in spans.filter(|span| span.len > 0) {
            // Rows that are apart at one end often follow each other at the other.
            match self.list.last_mut() {
                Some(last) if last.address.wrapping_add(last.len) == span.address => {
                    last.len += span.len;
                }
                _ => self.list.push(span),
            }
        }
        self.next = 0;
        self.left = self.list.iter().map(|span| span.len).sum();
    }

    #[inline]
    pub fn rest(&self) -> &[Span] {
        &self.list[self.next..]
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// Uses up `count` bytes, showing `visit` each run of them.
    #[inline]
    pub fn consume(&mut self, mut count: usize, mut visit: impl FnMut(Span)) {
        self.left -= count;
        while count > 0 {
            let span = &mut self.list[self.next];
            let len = span.len.min(count);
            visit(Span { address: span.address, len });
            *span = Span { address: span.address.wrapping_add(len), len: span.len - len };
            self.next += usize::from(span.len == 0);
            count -= len;
        }
    }
}
