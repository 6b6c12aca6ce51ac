//! Cutting a source's tensors into the pieces that travel. Every end does it alike.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use crate::api::tensors::{Entry, Layout};
use crate::error::{Error, Result};

/// Each hop delays the end by a piece or two, and each piece costs a lease.
const USUAL_PIECES: u64 = 256;
const SMALLEST_PIECE: u64 = 256 << 10;
const LARGEST_PIECE: u64 = 16 << 20;
/// Past this many, pieces grow instead.
const MOST_PIECES: u64 = 1 << 18;
/// Tied and expanded tensors can describe far more than any memory holds.
const MOST_CUTS: u64 = 1 << 20;
/// Far below the regions that one leased read may span.
const MOST_WINDOWS: usize = 4096;

/// Part of one of the source's tensors.
#[derive(Clone, Debug)]
pub(super) struct Window {
    /// Its place in the source's layout.
    pub tensor: usize,
    /// In the whole tensor, for each dimension.
    pub ranges: Vec<Range<u64>>,
}

/// Tensors that are one view of the source's memory lie in the same pieces.
pub(super) struct Pieces {
    pub piece_bytes: u64,
    list: Vec<Vec<Window>>,
    /// The bytes that the last piece still takes.
    room: u64,
}

impl Pieces {
    pub fn of(source: &Layout) -> Result<Self> {
        let views = views(source);
        let sizes = views.iter().map(|names| &source.tensors[names[0]]).map(bytes_of);
        let total = sizes.fold(0, u64::saturating_add);
        let usual = (total / USUAL_PIECES).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let piece_bytes = usual.max(total / MOST_PIECES);
        let names = views.iter().flatten().map(|&place| bytes_of(&source.tensors[place]));
        let cuts = names.map(|bytes| bytes / piece_bytes).fold(0, u64::saturating_add);
        if cuts > MOST_CUTS {
            return Err(Error::invalid(format!(
                "a broadcast would cut the source's tensors {cuts} times, and {MOST_CUTS} is the most"
            )));
        }
        Ok(Self::cut(source, &views, piece_bytes))
    }

    fn cut(source: &Layout, views: &[Vec<usize>], piece_bytes: u64) -> Self {
        let mut pieces = Self { piece_bytes, list: Vec::new(), room: 0 };
        for names in views {
            let entry = &source.tensors[names[0]];
            // Outermost first, so that a piece is as few runs of memory as can be.
            let mut axes: Vec<_> = (0..entry.axes.len()).collect();
            axes.sort_by_key(|&axis| Reverse(entry.axes[axis].stride.unsigned_abs()));
            pieces.add(names, ranges_of(entry), &axes, bytes_of(entry));
        }
        pieces
    }

    fn add(&mut self, names: &[usize], mut ranges: Vec<Range<u64>>, axes: &[usize], bytes: u64) {
        let Some((&axis, inner)) = axes.split_first().filter(|_| bytes > self.piece_bytes) else {
            return self.push(names, &ranges, bytes);
        };
        let Range { start, end } = ranges[axis];
        let row_bytes = bytes / (end - start);
        let rows = self.piece_bytes.div_ceil(row_bytes);
        for first in (start..end).step_by(rows as usize) {
            let count = rows.min(end - first);
            ranges[axis] = first..first + count;
            if rows == 1 {
                self.add(names, ranges.clone(), inner, row_bytes);
            } else {
                self.push(names, &ranges, count * row_bytes);
            }
        }
    }

    fn push(&mut self, names: &[usize], ranges: &[Range<u64>], bytes: u64) {
        let windows = names.iter().map(|&tensor| Window { tensor, ranges: ranges.to_vec() });
        match self.list.last_mut().filter(|last| self.room > 0 && last.len() < MOST_WINDOWS) {
            Some(last) => last.extend(windows),
            None => {
                self.list.push(windows.collect());
                self.room = self.piece_bytes;
            }
        }
        self.room = self.room.saturating_sub(bytes);
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn get(&self, piece: usize) -> Option<&[Window]> {
        self.list.get(piece).map(Vec::as_slice)
    }
}

/// The places of the tensors that have elements, with those of one view together.
fn views(layout: &Layout) -> Vec<Vec<usize>> {
    let (mut known, mut views) = (HashMap::new(), Vec::<Vec<usize>>::new());
    for (place, entry) in layout.tensors.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let view = *known.entry(view_of(entry)).or_insert(views.len());
        views.resize_with(views.len().max(view + 1), Vec::new);
        views[view].push(place);
    }
    views
}

/// The same for tensors that have each element at the same address.
pub(super) fn view_of(entry: &Entry) -> (u32, u64, u64, Vec<(u64, u64, i64)>) {
    let axes = entry.axes.iter().map(|axis| (axis.start, axis.len, axis.stride));
    (entry.region, entry.offset, entry.item_bytes, axes.collect())
}

pub(super) fn ranges_of(entry: &Entry) -> Vec<Range<u64>> {
    entry.axes.iter().map(|axis| axis.start..axis.start + axis.len).collect()
}

/// For a tensor that has elements.
pub(super) fn bytes_of(entry: &Entry) -> u64 {
    entry.axes.iter().fold(entry.item_bytes, |bytes, axis| bytes * axis.len)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::tensors::Axis;

    fn elements(ranges: &[Range<u64>]) -> Vec<Vec<u64>> {
        ranges.iter().fold(vec![Vec::new()], |heads, range| {
            let longer = |head: Vec<u64>| range.clone().map(move |at| [&head[..], &[at]].concat());
            heads.into_iter().flat_map(longer).collect()
        })
    }

    fn layouts() -> impl Strategy<Value = Layout> {
        let axis = (0..3u64, 0..7u64, -50..50i64).prop_map(|(start, len, stride)| Axis {
            whole: 10,
            start,
            len,
            stride,
        });
        let entry = (0..2u32, prop::collection::vec(axis, 0..4)).prop_map(|(region, axes)| {
            let (name, dtype) = Default::default();
            Entry { name, dtype, item_bytes: 2, region, offset: 0, axes }
        });
        prop::collection::vec(entry, 0..5)
            .prop_map(|tensors| Layout { tensors, ..Layout::default() })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_element_is_in_one_piece_of_a_fair_size(layout in layouts(), size in 2..100u64) {
            let views = views(&layout);
            let pieces = Pieces::cut(&layout, &views, size);
            for (place, entry) in layout.tensors.iter().enumerate() {
                let windows = pieces.list.iter().flatten().filter(|it| it.tensor == place);
                let mut found: Vec<_> = windows.flat_map(|it| elements(&it.ranges)).collect();
                found.sort();
                prop_assert_eq!(found, elements(&ranges_of(entry)));
            }
            for (place, piece) in pieces.list.iter().enumerate() {
                let once = piece.iter().filter(|it| views.iter().any(|names| names[0] == it.tensor));
                let bytes: u64 = once.map(|it| 2 * elements(&it.ranges).len() as u64).sum();
                prop_assert!(bytes < 3 * size && (bytes >= size || place + 1 == pieces.len()));
            }
        }
    }
}
