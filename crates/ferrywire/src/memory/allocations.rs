//! The memory that an engine has allocated, so that regions inside it can be mapped too.
//!
//! A peer is given an allocation's whole file, with the rights that the file was sealed with. So a
//! region that is only part of one is lent only where that shows the peer nothing new.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use ferrywire_sys::sync::lock;
use ferrywire_transport::Memory;
use ferrywire_transport::Segment;

use super::directory::Directory;
use super::local::RegionCore;
use super::names::{base_of, secret_of};

struct Allocation {
    segment: Weak<Segment>,
    /// The name of the region that it was allocated as.
    name: String,
}

#[derive(Default)]
struct State {
    by_address: BTreeMap<usize, Allocation>,
    /// How many were alive when the freed ones were last forgotten.
    survivors: usize,
}

#[derive(Default)]
pub(crate) struct Allocations(Mutex<State>);

impl Allocations {
    pub fn add(&self, segment: &Arc<Segment>, name: &str) {
        let mut state = lock(&self.0);
        if state.by_address.len() >= 2 * state.survivors {
            state.by_address.retain(|_, known| known.segment.strong_count() > 0);
            state.survivors = state.by_address.len();
        }
        let range = segment.range();
        // Whatever else started in this range has been freed.
        state.by_address.extract_if(range.clone(), |_, _| true).for_each(drop);
        let allocation = Allocation { segment: Arc::downgrade(segment), name: name.to_owned() };
        state.by_address.insert(range.start, allocation);
    }

    /// The allocation that holds all of `memory`.
    pub fn holding(&self, memory: &Memory) -> Option<Arc<Segment>> {
        let state = lock(&self.0);
        let (_, nearest) = state.by_address.range(..=memory.address).next_back()?;
        let end = memory.address + memory.len as usize;
        nearest.segment.upgrade().filter(|segment| end <= segment.range().end)
    }

    pub fn may_lend(&self, region: &RegionCore, directory: &Directory) -> bool {
        let Some(segment) = &region.memory.segment else { return true };
        if covers(segment, [region].into_iter()) {
            return true;
        }
        let state = lock(&self.0);
        let allocated = state.by_address.get(&segment.range().start);
        let public = allocated.filter(|allocation| secret_of(&allocation.name).is_none());
        let public = public.and_then(|allocation| directory.find(&allocation.name));
        if covers(segment, public.map(|whole| &**whole).into_iter()) {
            return true;
        }
        let Some(base) = base_of(&region.name) else { return false };
        let prefix = format!("{base}#");
        let siblings = directory.after(&prefix).take_while(|other| other.name.starts_with(&prefix));
        covers(segment, siblings.map(|sibling| &**sibling))
    }
}

/// Whether these regions give peers every byte of a segment, with its file's rights.
fn covers<'a>(segment: &Arc<Segment>, regions: impl Iterator<Item = &'a RegionCore>) -> bool {
    let counts = |memory: &&Memory| {
        memory.segment.as_ref().is_some_and(|its| Arc::ptr_eq(its, segment))
            && memory.writable >= segment.peers_may_write()
    };
    let memories = regions.map(|region| &region.memory).filter(counts);
    let mut ranges: Vec<_> =
        memories.map(|it| (it.address, it.address + it.len as usize)).collect();
    ranges.sort_unstable();
    let mut reached = segment.range().start;
    for &(start, end) in &ranges {
        if start <= reached {
            reached = reached.max(end);
        }
    }
    !ranges.is_empty() && reached >= segment.range().end
}
