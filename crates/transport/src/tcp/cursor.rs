//! Walking through the spans of one `send` or `receive`.

use crate::Span;

pub struct Cursor<Rest> {
    /// What is left of the span in use.
    current: Span,
    rest: Rest,
}

impl<Rest: Iterator<Item = Span>> Cursor<Rest> {
    #[inline]
    pub fn new(spans: Rest) -> Self {
        Self { current: Span { address: std::ptr::null_mut(), len: 0 }, rest: spans }
    }

    #[inline]
    pub fn is_at_end(&mut self) -> bool {
        while self.current.len == 0 {
            let Some(next) = self.rest.next() else { return true };
            self.current = next;
        }
        false
    }

    /// The runs of the next bytes, each with how many came before it. It counts them in `passed`,
    /// until that reaches `most`.
    #[inline]
    pub fn runs(&mut self, passed: &mut usize, most: usize) -> impl Iterator<Item = (usize, Span)> {
        std::iter::from_fn(move || {
            if *passed == most || self.is_at_end() {
                return None;
            }
            let Span { address, len: left } = self.current;
            let len = left.min(most - *passed);
            self.current = Span { address: address.wrapping_add(len), len: left - len };
            *passed += len;
            Some((*passed - len, Span { address, len }))
        })
    }
}
