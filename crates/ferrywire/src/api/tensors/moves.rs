//! Works out which bytes go where between two sets of tensors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferrywire_transport::{Block, Direction, Repeat};

use super::layout::{Entry, Layout};
use super::overlaps::{Share, without_ties};
use super::strided::Strided;
use crate::error::Result;
use crate::memory::Runs;

/// For each local name, the part that both sides hold. Every row lies within both regions.
pub struct Moves {
    pub parts: Vec<MovesPart>,
    /// Whether they fill every tensor of the destination.
    pub is_whole: bool,
}

/// The rows between one pair of regions, which are given by their places in the layouts.
pub struct MovesPart {
    pub local: usize,
    pub remote: usize,
    pub runs: Arc<Runs>,
}

impl Moves {
    pub fn between(local: &Layout, remote: &Layout, direction: Direction) -> Result<Self> {
        let by_name: HashMap<&str, usize> = remote.names().zip(0..).collect();
        let destinations = &swap_if_read(direction, local, remote).1.tensors;
        let mut is_filled = vec![false; destinations.len()];
        let mut shares = Vec::with_capacity(local.tensors.len());
        for (order, here) in local.tensors.iter().enumerate() {
            let place =
                *by_name.get(&*here.name).ok_or_else(|| here.fault("is not at the peer"))?;
            let there = &remote.tensors[place];
            check_alike(here, there)?;
            let (source, destination) = swap_if_read(direction, here, there);
            if let Some((rows, is_all)) = Strided::between(source, destination) {
                is_filled[swap_if_read(direction, order, place).1] = is_all;
                shares.push(Share { order, source, destination, rows });
            }
        }
        let parts = group(without_ties(shares)?, direction)?;
        Ok(Self { parts, is_whole: fills_all(destinations, &is_filled) })
    }
}

/// Turns a local and a remote thing into a source and a destination, and back.
fn swap_if_read<T>(direction: Direction, first: T, second: T) -> (T, T) {
    if direction == Direction::Read { (second, first) } else { (first, second) }
}

fn check_alike(here: &Entry, there: &Entry) -> Result<()> {
    if here.dtype != there.dtype {
        return Err(
            here.fault(&format!("is {:?} here, and {:?} at the peer", here.dtype, there.dtype))
        );
    }
    if here.item_bytes != there.item_bytes {
        let (ours, theirs) = (here.item_bytes, there.item_bytes);
        return Err(
            here.fault(&format!("has elements of {ours} bytes here, and {theirs} at the peer"))
        );
    }
    if !here.axes.iter().map(|it| it.whole).eq(there.axes.iter().map(|it| it.whole)) {
        let (ours, theirs) = (here.sizes(|it| it.whole), there.sizes(|it| it.whole));
        return Err(
            here.fault(&format!("has the whole shape {ours:?} here, and {theirs:?} at the peer"))
        );
    }
    Ok(())
}

/// Whether each tensor is empty, filled, or tied to one that is filled.
fn fills_all(tensors: &[Entry], is_filled: &[bool]) -> bool {
    let memory = |entry: &Entry| Some((entry.region, Strided::between(entry, entry)?.0));
    let those = |filled| tensors.iter().zip(is_filled).filter(move |(_, is)| **is == filled);
    let mut missing: HashSet<_> = those(false).filter_map(|(entry, _)| memory(entry)).collect();
    if !missing.is_empty() {
        those(true).filter_map(|(entry, _)| memory(entry)).for_each(|it| _ = missing.remove(&it));
    }
    missing.is_empty()
}

fn group(shares: Vec<Share<'_>>, direction: Direction) -> Result<Vec<MovesPart>> {
    let mut places = HashMap::new();
    let mut lists: Vec<((u32, u32), Runs)> = Vec::new();
    for Share { source, destination, mut rows, .. } in shares {
        let pair = swap_if_read(direction, source.region, destination.region);
        let place = *places.entry(pair).or_insert_with(|| {
            lists.push((pair, Runs::default()));
            lists.len() - 1
        });
        let run = rows.take_run();
        let (local, remote) = swap_if_read(direction, run.from, run.to);
        let repeat = Repeat { count: run.count, local, remote };
        for (from, to) in rows.starts() {
            let (local, remote) = swap_if_read(direction, from, to);
            lists[place].1.push(Block::new(local, remote, rows.len), repeat)?;
        }
    }
    let part = |((local, remote), runs): ((u32, u32), Runs)| MovesPart {
        local: local as usize,
        remote: remote as usize,
        runs: Arc::new(runs),
    };
    Ok(lists.into_iter().map(part).collect())
}
