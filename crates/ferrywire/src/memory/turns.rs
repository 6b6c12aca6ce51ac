//! How a connection finds whoever hands out the turns on a set of tensors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use ferrywire_sys::sync::lock;

use super::leases::Leased;
use super::local::RegionCore;
use crate::wire::control::{Delivery, LeaseName};

/// A peer's transfer that has claimed its lease, and waits for its turn.
pub(crate) struct PeersTurn<C> {
    pub connection: Arc<C>,
    pub claim: u64,
    pub name: LeaseName,
    pub leased: Arc<Leased<C>>,
    /// `None` for a read.
    pub write: Option<Delivery>,
    /// The program made the lease, and so expects the transfer.
    pub is_invited: bool,
}

pub(crate) trait Keeper<C>: Send + Sync {
    /// The regions that a read or a write names by aliases. `None` if peers may not do that.
    fn aliased(&self, writes: bool) -> Option<Vec<Arc<RegionCore>>>;

    /// Call with no lock held.
    fn ask(self: Arc<Self>, turn: PeersTurn<C>);
}

/// By the id of the region that describes each set.
pub(crate) struct Keepers<C>(Mutex<HashMap<u64, Weak<dyn Keeper<C>>>>);

impl<C> Default for Keepers<C> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C> Keepers<C> {
    pub fn add(&self, set: u64, keeper: Weak<dyn Keeper<C>>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, known| known.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.insert(set, keeper);
    }

    pub fn find(&self, set: u64) -> Option<Arc<dyn Keeper<C>>> {
        lock(&self.0).get(&set)?.upgrade()
    }
}
