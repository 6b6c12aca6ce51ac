//! The table of a connection's running operations.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::flushes::Flushes;
use super::operation::{Operation, OperationId, Role, VACANT};
use crate::transfer::Completion;

/// An idle table keeps this many records.
const KEPT_RECORDS: usize = 1024;

/// A region's id at this engine, or at the peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RegionId {
    Local(u64),
    Remote(u64),
}

/// Records are reused in place, as moving or allocating one costs a small operation more than its
/// work does.
#[derive(Default)]
pub struct Operations {
    all: Vec<Operation>,
    vacant: Vec<usize>,
    last_serial: u64,
    pub flushes: Flushes,
    /// How many flushable operations have started, and how many of those have ended.
    started: u64,
    ended: u64,
    by_region: Option<ByRegion>,
}

/// Which operations use each region. It is made when a region closes, and kept up only while that
/// is cheaper than making it again, so that transfers pay nothing for it in between.
#[derive(Default)]
struct ByRegion {
    /// Some have ended since.
    users: HashMap<RegionId, Vec<OperationId>>,
    /// Not in `users` yet.
    fresh: Vec<OperationId>,
    /// How many more it takes before it is dropped.
    room: usize,
}

impl Operations {
    #[inline]
    pub fn len(&self) -> usize {
        self.all.len() - self.vacant.len()
    }

    /// How many of this side's transfers are running.
    pub fn running(&self) -> u64 {
        self.started - self.ended
    }

    /// How many of them have ever ended.
    pub fn ended(&self) -> u64 {
        self.ended
    }

    #[inline]
    pub fn find(&self, id: OperationId) -> Option<usize> {
        let is_it = |operation: &&Operation| operation.serial == id.serial && id.serial != VACANT;
        self.all.get(id.index).filter(is_it).map(|_| id.index)
    }

    #[inline]
    pub fn id(&self, index: usize) -> OperationId {
        OperationId { index, serial: self[index].serial }
    }

    /// The index that the next operation will get.
    #[inline]
    pub fn next_index(&self) -> usize {
        self.vacant.last().copied().unwrap_or(self.all.len())
    }

    pub fn matching(&self, which: impl Fn(&Operation) -> bool) -> Vec<OperationId> {
        let live = self.all.iter().enumerate().filter(|(_, operation)| operation.serial != VACANT);
        let found = live.filter(|(_, operation)| which(operation));
        found.map(|(index, operation)| OperationId { index, serial: operation.serial }).collect()
    }

    /// The running operations that use a region, oldest first.
    pub fn users_of(&mut self, region: RegionId) -> Vec<OperationId> {
        if self.len() == 0 {
            return Vec::new();
        }
        let mut index = self.by_region.take().unwrap_or_else(|| ByRegion {
            users: HashMap::new(),
            fresh: self.matching(|_| true),
            room: self.all.len(),
        });
        for id in std::mem::take(&mut index.fresh) {
            let Some(operation) = self.find(id).map(|place| &self.all[place]) else { continue };
            let local = operation.local.as_ref().map(|local| RegionId::Local(local.id));
            let remote = operation.data.as_ref().map(|data| data.remote.description.id);
            for used in local.into_iter().chain(remote.map(RegionId::Remote)) {
                index.users.entry(used).or_default().push(id);
            }
        }
        let mut users = index.users.remove(&region).unwrap_or_default();
        users.retain(|&id| self.find(id).is_some());
        users.sort_unstable_by_key(|id| id.serial);
        users.dedup();
        if !users.is_empty() {
            index.users.insert(region, users.clone());
        }
        self.by_region = Some(index);
        users
    }

    /// Call when an operation takes up a region later than it began.
    #[inline]
    pub fn note_regions(&mut self, id: OperationId) {
        let Some(index) = &mut self.by_region else { return };
        if index.room == 0 {
            self.by_region = None;
        } else {
            index.room -= 1;
            index.fresh.push(id);
        }
    }

    #[inline]
    pub fn occupy(&mut self, role: Role) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(Operation::default());
            self.all.len() - 1
        });
        self.last_serial += 1;
        let serial = self.last_serial;
        if role.is_flushable() {
            self.started += 1;
            self.flushes.operation_started();
        } else if matches!(role, Role::Flush) {
            self.flushes.add(serial, index);
        }
        let operation = &mut self.all[index];
        operation.serial = serial;
        operation.role = role;
        Completion::renew(&mut operation.completion);
        self.note_regions(OperationId { index, serial });
        index
    }

    /// The record of an operation that has given up its serial, and is not vacated yet.
    #[inline]
    pub fn ending(&mut self, index: usize) -> &mut Operation {
        &mut self.all[index]
    }

    /// Frees the record of an operation that has ended, leaving it as a new one finds it.
    #[inline]
    pub fn vacate(&mut self, index: usize, serial: u64, role: &Role) {
        if role.is_flushable() {
            self.ended += 1;
            self.flushes.operation_ended(serial);
        } else if matches!(role, Role::Flush) {
            self.flushes.remove(serial);
        }
        let operation = &mut self.all[index];
        operation.data = None;
        operation.follow = None;
        operation.stopped = None;
        operation.failure = None;
        operation.outstanding = 0;
        operation.value = 0;
        operation.unsent = None;
        operation.is_scheduled = false;
        operation.is_timed = false;
        operation.counts_as = None;
        operation.parent = None;
        if !operation.completion.is_plain() {
            operation.completion = Arc::default();
        }
        self.vacant.push(index);
        if self.all.len() > KEPT_RECORDS {
            self.free_if_idle();
        }
    }

    /// Gives the table's memory back, unless an operation still runs.
    #[inline]
    pub fn free_if_idle(&mut self) {
        if self.len() == 0 {
            self.all = Vec::new();
            self.vacant = Vec::new();
            self.by_region = None;
        }
    }
}

impl Index<usize> for Operations {
    type Output = Operation;

    #[inline]
    fn index(&self, index: usize) -> &Operation {
        Some(&self.all[index]).filter(|found| found.serial != VACANT).expect("it has not ended")
    }
}

impl IndexMut<usize> for Operations {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Operation {
        Some(&mut self.all[index]).filter(|found| found.serial != VACANT).expect("it has not ended")
    }
}
