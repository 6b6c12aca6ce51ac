//! Teams as kernels see them. Each has the slot that the OpenSHMEM runtime gave its group, which is
//! the same on all members, and so are its flags in the heap.

use std::collections::HashMap;
use std::sync::Mutex;

use ferrywire::Result;
use ferrywire_shmem::raw::{Group, Members, Pe, TEAM_SLOTS, invalid, lock};

use crate::heap::Heaps;
use crate::layout::{MEMBER_WORDS, TEAM_SCRATCH_BYTES, TEAM_WORDS, Team, WORLD_HANDLE};
use crate::{Block, Memory};

/// The runtime keeps this slot for a group that kernels do not have.
const ALL_SLOT: usize = 1;

pub struct Teams {
    /// A [`Team`] for each slot.
    table: Block,
    /// Each slot's scratch and flags, where kernels find them.
    shares: usize,
    share_len: usize,
    /// By handle
    groups: Mutex<HashMap<usize, Group>>,
}

impl Teams {
    /// What they take of each heap.
    pub fn heap_bytes(ranks: usize) -> usize {
        TEAM_SLOTS * share_len(ranks)
    }

    /// The heap must be unused, and so still zero.
    pub fn new(pe: &Pe, heaps: &Heaps, memory: Memory) -> Result<Self> {
        let shares = pe.heap().allocate(Self::heap_bytes(pe.size()), 256)?;
        let teams = Self {
            table: memory.device(TEAM_SLOTS * size_of::<Team>())?,
            shares: heaps.for_kernels(shares as usize),
            share_len: share_len(pe.size()),
            groups: Mutex::default(),
        };
        teams.describe(0, pe.world())?;
        teams.describe(ALL_SLOT, pe.world())?;
        lock(&teams.groups)
            .extend([WORLD_HANDLE, teams.world()].map(|it| (it, pe.world().clone())));
        Ok(teams)
    }

    pub fn world(&self) -> usize {
        self.address(0)
    }

    /// The world, with the flags of `barrier_all`.
    pub fn all(&self) -> usize {
        self.address(ALL_SLOT)
    }

    fn address(&self, slot: usize) -> usize {
        self.table.address() + slot * size_of::<Team>()
    }

    fn describe(&self, slot: usize, group: &Group) -> Result<Team> {
        let &Members::Strided { start, stride, size } = group.members() else {
            return Err(invalid("kernels have only strided teams"));
        };
        let scratch = self.shares + slot * self.share_len;
        let team = Team {
            start: start as i32,
            stride: stride as i32,
            size: size as i32,
            my_pe: group.me() as i32,
            flags: scratch + TEAM_SCRATCH_BYTES,
            scratch,
            calls: [0; 8],
        };
        self.table.write(slot * size_of::<Team>(), &[team]).map(|()| team)
    }

    /// `None` for a handle that is no team's.
    pub fn group(&self, handle: usize) -> Option<Group> {
        lock(&self.groups).get(&handle).cloned()
    }

    /// Collective over `parent`. Gives the new team's handle, if this rank is in it.
    pub fn split(
        &self,
        pe: &Pe,
        heaps: &Heaps,
        parent: &Group,
        members: Members,
    ) -> Result<Option<usize>> {
        let mut handle = None;
        if let Some(group) = pe.split(parent, members)?
            && let Some(slot) = group.slot()
        {
            let team = self.describe(slot, &group)?;
            let flags = heaps.for_host(team.flags) as *mut u8;
            // SAFETY: the flags lie in the heap, and their slot was free.
            unsafe { pe.zero(flags, self.share_len - TEAM_SCRATCH_BYTES) }?;
            handle = Some(self.address(slot));
            lock(&self.groups).insert(self.address(slot), group);
        }
        // No member may signal another that has yet to clear its flags.
        pe.sync(parent).map(|()| handle)
    }

    /// The world stays.
    pub fn destroy(&self, pe: &Pe, handle: usize) -> Result<()> {
        if ![0, WORLD_HANDLE, self.world()].contains(&handle) {
            let group = lock(&self.groups).remove(&handle);
            pe.disband(&group.ok_or_else(|| invalid("the team is destroyed already"))?);
        }
        Ok(())
    }
}

fn share_len(ranks: usize) -> usize {
    (TEAM_SCRATCH_BYTES + (TEAM_WORDS + ranks * MEMBER_WORDS) * 8).next_multiple_of(256)
}
