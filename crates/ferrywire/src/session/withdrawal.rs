//! Taking a local region back from the peer, and from this end's operations.

use super::operations::{RegionId, Role};
use super::rails::{Fault, RailState};
use super::state::Session;
use crate::memory::RegionCore;

impl Session {
    pub fn serves(&self, region: u64) -> bool {
        self.regions.served(region).is_some()
    }

    /// Stops using a region that is closing. Gives how many transfers that cuts short with no
    /// handle left to tell of it.
    pub fn withdraw_region(&mut self, region: &RegionCore) -> u64 {
        let users = self.operations.table.users_of(RegionId::Local(region.id));
        let unobserved = self.operations.count_unobserved(&users);
        if users.is_empty() && !self.serves(region.id) {
            return 0;
        }
        self.recall_users_of(region);
        let why = region.closed_error();
        for user in users {
            let view =
                self.operations.find(user).and_then(|index| match self.operations[index].role {
                    Role::Announced { region: view } if view != region.id => Some(view),
                    _ => None,
                });
            view.inspect(|&view| {
                self.regions.stop_serving(view, &mut self.ordered, &mut self.actions)
            });
            self.operations.stop(user, &why);
        }
        self.regions.stop_serving(region.id, &mut self.ordered, &mut self.actions);
        unobserved
    }

    pub fn nic_may_use(&self, region: u64) -> bool {
        self.regions.keyed.contains(&region)
            || self.rails.iter().any(|rail| self.has_posted_from(rail, region))
    }

    /// Stops waiting for NICs: this end's are fenced, and the peer's will find the key gone.
    pub fn take_region_back(&mut self, region: u64) {
        self.regions.keyed.remove(&region);
        for index in self.rails.indices(|rail| self.has_posted_from(rail, region)) {
            self.rails.fail(index, Fault::still_using_region());
        }
    }

    fn has_posted_from(&self, rail: &RailState, region: u64) -> bool {
        let mut locals = rail
            .posted_chunks()
            .filter_map(|chunk| self.operations[chunk.operation].local.as_ref());
        locals.any(|local| local.id == region)
    }
}
