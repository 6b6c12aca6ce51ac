//! What a receiver takes of its source's tensors, and what it can pass on.

use std::collections::HashMap;
use std::ops::Range;

use ferrywire_transport::Direction;

use super::pieces::{bytes_of, ranges_of, view_of};
use crate::api::tensors::{Entry, Layout, Moves, Strided};
use crate::error::Result;

#[derive(Debug, PartialEq)]
pub(super) struct Share {
    pub bytes: u64,
    /// By the places of the source's tensors.
    held: Vec<Option<Held>>,
    /// Whether each byte is written once. If not, a read that fails could spoil an earlier piece
    /// while that is being passed on.
    is_disjoint: bool,
}

#[derive(Debug, PartialEq)]
struct Held {
    /// In the receiver's layout.
    place: usize,
    ranges: Vec<Range<u64>>,
    /// Of tied tensors only the last is.
    is_read: bool,
    /// Its bytes are those of the source's tensor of this name.
    is_faithful: bool,
}

impl Share {
    pub fn of(local: &Layout, source: &Layout) -> Result<Self> {
        Moves::between(local, source, Direction::Read)?;
        let places: HashMap<_, _> = source.names().zip(0..).collect();
        let place_of = |entry: &Entry| -> usize { places[&*entry.name] };
        let mut held: Vec<_> = source.tensors.iter().map(|_| None).collect();
        let (mut bytes, mut spans, mut last_tied) = (0u64, Vec::new(), HashMap::new());
        let mut is_disjoint = true;
        for (place, here) in local.tensors.iter().enumerate().rev() {
            let Some((memory, _)) = Strided::between(here, here) else { continue };
            let (there, ranges) = (&source.tensors[place_of(here)], ranges_of(here));
            if !contains(&ranges_of(there), &ranges) {
                return Err(here.fault(&format!(
                    "holds {ranges:?} here, and the source of a broadcast must hold all of that, \
                     not {:?}",
                    ranges_of(there)
                )));
            }
            let (span, is_nested) = ((here.region, memory.to, memory.end()), memory.is_nested());
            let last = *last_tied.entry((here.region, memory)).or_insert(here);
            let is_read = last.name == here.name;
            if is_read {
                bytes = bytes.saturating_add(bytes_of(here));
                is_disjoint &=
                    is_nested && here.axes.iter().all(|it| it.len == 1 || it.stride != 0);
                spans.push(span);
            }
            let is_faithful = is_read
                || (view_of(last) == view_of(here)
                    && view_of(&source.tensors[place_of(last)]) == view_of(there));
            held[place_of(here)] = Some(Held { place, ranges, is_read, is_faithful });
        }
        spans.sort_unstable();
        is_disjoint &= spans.is_sorted_by(|first, next| first.0 != next.0 || first.2 <= next.1);
        Ok(Self { bytes, held, is_disjoint })
    }

    /// The local tensor into which the source's tensor at this place is read.
    pub fn destination(&self, tensor: usize) -> Option<usize> {
        self.held[tensor].as_ref().filter(|held| held.is_read).map(|held| held.place)
    }

    /// Whether a receiver with this share can feed one with the other.
    pub fn covers(&self, other: &Self) -> bool {
        let is_met = |(held, needed): (&Option<Held>, &Option<Held>)| {
            needed.as_ref().filter(|needed| needed.is_read).is_none_or(|needed| {
                held.as_ref()
                    .is_some_and(|it| it.is_faithful && contains(&it.ranges, &needed.ranges))
            })
        };
        self.is_disjoint && self.held.iter().zip(&other.held).all(is_met)
    }
}

fn contains(outer: &[Range<u64>], inner: &[Range<u64>]) -> bool {
    outer
        .iter()
        .zip(inner)
        .all(|(outer, inner)| outer.start <= inner.start && inner.end <= outer.end)
}
