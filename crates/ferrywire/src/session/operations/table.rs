//! The table of a connection's running operations.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::flushes::Flushes;
use super::record::{Operation, Rider, Role, VACANT};
use crate::completion::Completion;
use crate::session::ids::OperationIndex;
use crate::wire::control::OperationId;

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
pub struct Table {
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

impl Table {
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
    pub fn find(&self, id: OperationId) -> Option<OperationIndex> {
        let is_it = |operation: &&Operation| operation.serial == id.serial && id.serial != VACANT;
        self.all.get(id.index).filter(is_it).map(|_| OperationIndex(id.index))
    }

    #[inline]
    pub fn id(&self, index: OperationIndex) -> OperationId {
        OperationId { index: index.0, serial: self[index].serial }
    }

    pub fn get(&self, index: OperationIndex) -> Option<&Operation> {
        self.all.get(index.0).filter(|operation| operation.serial != VACANT)
    }

    /// This side's running transfers.
    pub fn transfers(&self) -> impl Iterator<Item = &Operation> {
        let live = self.all.iter().filter(|operation| operation.serial != VACANT);
        live.filter(|operation| operation.role.is_flushable()).take(self.running() as usize)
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
            let Some(operation) = self.find(id).map(|place| &self.all[place.0]) else { continue };
            let local = operation.local.as_ref().map(|local| RegionId::Local(local.whole().id));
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
    pub fn occupy(&mut self, role: Role) -> OperationIndex {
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
            self.flushes.add(serial, OperationIndex(index));
        }
        let operation = &mut self.all[index];
        operation.serial = serial;
        operation.role = role;
        Completion::renew(&mut operation.completion);
        self.note_regions(OperationId { index, serial });
        OperationIndex(index)
    }

    /// Takes an operation out of the running ones, and gives its serial and role.
    #[inline]
    pub fn retire(&mut self, index: OperationIndex) -> (u64, Role) {
        let operation = &mut self[index];
        let serial = std::mem::replace(&mut operation.serial, VACANT);
        let role = std::mem::take(&mut operation.role);
        if role.is_flushable() {
            self.ended += 1;
            self.flushes.operation_ended(serial);
        } else if matches!(role, Role::Flush) {
            self.flushes.remove(serial);
        }
        (serial, role)
    }

    /// The record of an operation that is retired, and not vacated yet.
    #[inline]
    pub fn retired(&mut self, index: OperationIndex) -> &mut Operation {
        &mut self.all[index.0]
    }

    /// Every record, whatever it holds.
    pub fn into_records(self) -> Vec<Operation> {
        self.all
    }

    /// Frees a retired record, leaving it as a new operation finds it.
    #[inline]
    pub fn vacate(&mut self, OperationIndex(index): OperationIndex) {
        let operation = &mut self.all[index];
        operation.data = None;
        operation.follow_up = None;
        operation.rider = Rider::Untried;
        operation.claim = None;
        operation.stopped = None;
        operation.failure = None;
        operation.outstanding = 0;
        operation.copies = 0;
        operation.value = 0;
        operation.unsent = None;
        operation.is_scheduled = false;
        operation.copied_by = None;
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

impl Index<OperationIndex> for Table {
    type Output = Operation;

    #[inline]
    fn index(&self, OperationIndex(index): OperationIndex) -> &Operation {
        Some(&self.all[index]).filter(|found| found.serial != VACANT).expect("it has not ended")
    }
}

impl IndexMut<OperationIndex> for Table {
    #[inline]
    fn index_mut(&mut self, OperationIndex(index): OperationIndex) -> &mut Operation {
        Some(&mut self.all[index]).filter(|found| found.serial != VACANT).expect("it has not ended")
    }
}
