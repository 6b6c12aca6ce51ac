//! Destinations that share bytes.
//!
//! Tensors that are given the very same bytes are tied. They move once, from the last name, as in
//! PyTorch's `load_state_dict`. Any other bytes that are given twice must come from one place, as
//! the result would otherwise depend on a race.

use std::collections::HashSet;

use super::layout::Entry;
use super::strided::Strided;
use crate::error::{Error, Result};

/// Comparing more rows than this would take gigabytes.
const MOST_COMPARED: u64 = 1 << 25;

/// One tensor's share of a transfer.
pub struct Share<'a> {
    /// Its place among the local names.
    pub order: usize,
    pub source: &'a Entry,
    pub destination: &'a Entry,
    pub rows: Strided,
}

/// Gives the shares that have to move, in the order of their destinations.
pub fn without_ties(mut shares: Vec<Share<'_>>) -> Result<Vec<Share<'_>>> {
    shares.sort_unstable_by_key(|share| (share.destination.region, share.rows.to));
    let mut kept = Vec::with_capacity(shares.len());
    let mut rest = shares.into_iter().peekable();
    let mut group = Vec::new();
    while let Some(first) = rest.next() {
        let (region, mut end) = (first.destination.region, first.rows.end());
        group.push(first);
        while let Some(next) =
            rest.next_if(|it| it.destination.region == region && it.rows.to < end)
        {
            end = end.max(next.rows.end());
            group.push(next);
        }
        if group.len() > 1 {
            let mut seen = HashSet::new();
            group.sort_unstable_by_key(|share| std::cmp::Reverse(share.order));
            group.retain(|share| seen.insert(share.rows.footprint()));
        }
        if (group.len() > 1 || !group[0].rows.is_nested()) && !are_apart(&group) {
            check_sources(&group)?;
        }
        kept.append(&mut group);
    }
    Ok(kept)
}

/// Whether shares whose spans overlap surely have no common byte, as columns of one matrix. Their
/// footprints have few rows even if the sources are transposed.
fn are_apart(group: &[Share<'_>]) -> bool {
    let footprints: Vec<_> = group.iter().map(|share| share.rows.footprint()).collect();
    let count = footprints.iter().map(Strided::rows).fold(0, u64::saturating_add);
    let mut rows = Vec::new();
    if count > MOST_COMPARED || rows.try_reserve_exact(count as usize).is_err() {
        return false;
    }
    for footprint in &footprints {
        rows.extend(footprint.starts().map(|(_, to)| (to, to + footprint.len)));
    }
    rows.sort_unstable();
    rows.is_sorted_by(|first, next| first.1 <= next.0)
}

/// Checks that the bytes which are given twice come from one place.
fn check_sources(group: &[Share<'_>]) -> Result<()> {
    let count = group.iter().map(|share| share.rows.rows()).fold(0, u64::saturating_add);
    if count > MOST_COMPARED {
        return Err(group[0].destination.fault(&format!(
            "may overlap itself or others at the destination, and {count} pieces are too many to \
             check"
        )));
    }
    let mut rows = Vec::new();
    rows.try_reserve_exact(count as usize).map_err(|_| Error::out_of_memory("a list of rows"))?;
    for (index, share) in group.iter().enumerate() {
        rows.extend(share.rows.starts().map(|(from, to)| (to, from, index)));
    }
    rows.sort_unstable();
    // The row that reaches furthest overlaps every later one that any other does.
    let mut furthest = (0, (0, 0), &group[0]);
    for (to, from, index) in rows {
        let share = &group[index];
        let origin = (share.source.region, from.wrapping_sub(to));
        if to < furthest.0 && origin != furthest.1 {
            return Err(share.destination.fault(&match furthest.2 {
                other if other.order == share.order => {
                    "has elements that share memory at the destination, but not at the source"
                        .into()
                }
                other => format!(
                    "shares memory with {:?} at the destination, but not in the same way at the \
                     source",
                    other.destination.name
                ),
            }));
        }
        if to + share.rows.len > furthest.0 {
            furthest = (to + share.rows.len, origin, share);
        }
    }
    Ok(())
}
