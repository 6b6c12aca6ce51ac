//! Ranges of addresses, which may be equal, nested or overlapping.

use std::collections::BTreeMap;

/// Where a range lies. The id tells equal ranges apart, and is higher for newer ones.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub id: usize,
}

impl Span {
    pub fn new(start: u64, len: u64, id: usize) -> Self {
        Self { start, end: start.saturating_add(len), id }
    }

    /// The ranges of one class are no longer than this, and more than half as long.
    fn class(&self) -> u64 {
        (self.end - self.start).checked_next_power_of_two().unwrap_or(u64::MAX)
    }
}

pub struct Extent<R> {
    pub span: Span,
    pub region: R,
}

/// Adding, removing and finding a range each take logarithmic time.
pub struct Table<R> {
    /// By class of length, which bounds how far below an address a range that holds it can start.
    classes: BTreeMap<u64, BTreeMap<(u64, usize), Extent<R>>>,
    has_overlapped: bool,
    newest: usize,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self { classes: BTreeMap::new(), has_overlapped: false, newest: 0 }
    }
}

impl<R> Table<R> {
    pub fn insert(&mut self, span: Span, region: R) {
        if span.start == span.end {
            return;
        }
        self.has_overlapped =
            self.has_overlapped || self.touching(span.start, span.end - 1).next().is_some();
        self.newest = self.newest.max(span.id);
        let class = self.classes.entry(span.class()).or_default();
        class.insert((span.start, span.id), Extent { span, region });
    }

    pub fn remove(&mut self, span: Span) {
        let Some(class) = self.classes.get_mut(&span.class()) else { return };
        class.remove(&(span.start, span.id));
        if class.is_empty() {
            self.classes.remove(&span.class());
        }
    }

    /// Whether two of its ranges have ever shared a byte.
    pub fn has_overlapped(&self) -> bool {
        self.has_overlapped
    }

    /// The highest id that it has held.
    pub fn newest(&self) -> usize {
        self.newest
    }

    /// The ranges with a byte from `first` to `last`. Longer ones come first, then newer ones.
    fn touching(&self, first: u64, last: u64) -> impl Iterator<Item = &Extent<R>> {
        let nearby = self.classes.iter().rev().flat_map(move |(&longest, class)| {
            class.range((first.saturating_sub(longest), 0)..=(last, usize::MAX)).rev()
        });
        nearby.map(|(_, extent)| extent).filter(move |extent| extent.span.end > first)
    }

    /// A way to find the ranges that are `usable`.
    pub fn finder<F: Fn(&Extent<R>) -> bool>(&self, usable: F) -> Finder<'_, R, F> {
        Finder { table: self, usable, last: None }
    }
}

/// Remembers the range that it found last, as the next address is likely to be in it too.
pub struct Finder<'a, R, F> {
    table: &'a Table<R>,
    usable: F,
    last: Option<&'a Extent<R>>,
}

impl<'a, R, F: Fn(&Extent<R>) -> bool> Finder<'a, R, F> {
    #[inline]
    pub fn find(&mut self, address: u64) -> Option<&'a Extent<R>> {
        if !self.last.is_some_and(|last| (last.span.start..last.span.end).contains(&address)) {
            let mut holders = self.table.touching(address, address);
            self.last = holders.find(|extent| (self.usable)(extent));
        }
        self.last
    }

    /// The first of `len` bytes from `address` that no range holds.
    pub fn first_gap(&mut self, mut address: u64, len: u64) -> Option<u64> {
        let end = address.saturating_add(len);
        while address < end {
            match self.find(address) {
                Some(extent) => address = extent.span.end,
                None => return Some(address),
            }
        }
        None
    }
}
