//! One tensor's share of a transfer, in as few dimensions as its strides allow.

use super::layout::Entry;

/// Rows of one entry in a list should be at least this many, if some dimension has as many.
const ENOUGH_ROWS: u64 = 64;

/// A dimension, with its stride in bytes at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dimension {
    pub count: u64,
    pub from: i64,
    pub to: i64,
}

/// Rows of `len` bytes. The first goes from offset `from` to offset `to`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub from: u64,
    pub to: u64,
    pub len: u64,
    /// In rising order of their strides at the destination, none of which is negative.
    pub dimensions: Vec<Dimension>,
}

impl Strided {
    /// The elements that both hold, of checked tensors with one whole shape and size of element.
    /// Also says whether that is all of the destination.
    pub fn between(source: &Entry, destination: &Entry) -> Option<(Self, bool)> {
        if source.is_empty() || destination.is_empty() {
            return None;
        }
        let (mut from, mut to) = (source.offset, destination.offset);
        let (mut dimensions, mut is_all) = (Vec::new(), true);
        for (has, wants) in source.axes.iter().zip(&destination.axes) {
            let start = has.start.max(wants.start);
            let end = (has.start + has.len).min(wants.start + wants.len);
            let count = end.checked_sub(start).filter(|&count| count > 0)?;
            is_all &= count == wants.len;
            from = step(from, start - has.start, has.stride);
            to = step(to, start - wants.start, wants.stride);
            if count == 1 || (has.stride, wants.stride) == (0, 0) {
                continue;
            }
            let mut dimension = Dimension { count, from: has.stride, to: wants.stride };
            if dimension.to < 0 {
                (from, to) = (step(from, count - 1, has.stride), step(to, count - 1, wants.stride));
                dimension = Dimension { count, from: -has.stride, to: -wants.stride };
            }
            dimensions.push(dimension);
        }
        dimensions.sort_unstable_by_key(|dimension| dimension.to);
        Some((Self { from, to, len: source.item_bytes, dimensions }.merged(), is_all))
    }

    /// Joins the dimensions that continue the row, or the dimension before them, at both ends.
    fn merged(mut self) -> Self {
        let continues_row = |len: u64, it: &Dimension| (it.from, it.to) == (len as i64, len as i64);
        while self.dimensions.first().is_some_and(|it| continues_row(self.len, it)) {
            self.len *= self.dimensions.remove(0).count;
        }
        self.dimensions.dedup_by(|outer, inner| {
            let count = inner.count as i64;
            let continues = (inner.from * count, inner.to * count) == (outer.from, outer.to);
            inner.count *= if continues { outer.count } else { 1 };
            continues
        });
        self
    }

    /// The same for all that write the same bytes once each, whatever their sources.
    pub fn footprint(&self) -> Self {
        let dimensions = self.dimensions.iter().map(|&it| Dimension { from: it.to, ..it });
        Self { from: self.to, dimensions: dimensions.collect(), ..*self }.merged()
    }

    /// The end of the highest row at the destination.
    pub fn end(&self) -> u64 {
        self.dimensions.iter().fold(self.to + self.len, |end, it| step(end, it.count - 1, it.to))
    }

    /// Whether each dimension steps over all of those before it, so that no rows can overlap.
    pub fn is_nested(&self) -> bool {
        let widen = |width: u64, it: &Dimension| {
            (it.to as u64 >= width).then(|| step(width, it.count - 1, it.to))
        };
        self.dimensions.iter().try_fold(self.len, widen).is_some()
    }

    pub fn rows(&self) -> u64 {
        self.dimensions.iter().map(|dimension| dimension.count).product()
    }

    /// Takes out the dimension along which its rows are best listed as runs.
    pub fn take_run(&mut self) -> Dimension {
        let all = self.dimensions.iter().enumerate().rev();
        match all.max_by_key(|(_, it)| it.count.min(ENOUGH_ROWS)) {
            Some((index, _)) => self.dimensions.remove(index),
            None => Dimension { count: 1, from: 0, to: 0 },
        }
    }

    /// Where each row starts, at the source and at the destination.
    pub fn starts(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.rows()).map(|mut row| {
            self.dimensions.iter().fold((self.from, self.to), |(from, to), dimension| {
                let index = row % dimension.count;
                row /= dimension.count;
                (step(from, index, dimension.from), step(to, index, dimension.to))
            })
        })
    }
}

fn step(offset: u64, count: u64, stride: i64) -> u64 {
    offset.wrapping_add_signed(count as i64 * stride)
}
