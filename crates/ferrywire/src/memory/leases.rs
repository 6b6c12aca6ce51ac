//! Leases as their owner holds them.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;

use ferrywire_sys::sync::lock;

use super::local::RegionCore;
use crate::error::{Error, Result};
use crate::wire::control::LeaseName;

pub(crate) struct LeaseCore {
    /// The id of the views through which its transfer reaches the regions.
    pub serial: u64,
    /// The transfer's length, or why it will not succeed. The first word stands.
    outcome: OnceLock<Result<u64>>,
    /// Its transfer moves nothing more: the peer has said so, or has been fenced.
    pub is_settled: AtomicBool,
    wakers: Mutex<Vec<Waker>>,
}

impl LeaseCore {
    pub fn new(serial: u64) -> Arc<Self> {
        let (outcome, is_settled, wakers) = Default::default();
        Arc::new(Self { serial, outcome, is_settled, wakers })
    }

    pub fn outcome(&self) -> Option<Result<u64>> {
        self.outcome.get().cloned()
    }

    /// False if it has ended before. Then wake those of [`Self::take_wakers`].
    pub fn end(&self, outcome: Result<u64>) -> bool {
        self.outcome.set(outcome).is_ok()
    }

    pub fn take_wakers(&self) -> Vec<Waker> {
        std::mem::take(&mut *lock(&self.wakers))
    }

    /// Gives the outcome, or else has `waker` woken when there is one.
    pub fn poll(&self, waker: &Waker) -> Option<Result<u64>> {
        let mut wakers = lock(&self.wakers);
        let outcome = self.outcome();
        if outcome.is_none() && !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        outcome
    }
}

/// The connection that has claimed a lease, and what closing it has to wait for.
pub(crate) struct Holder<C> {
    pub connection: Weak<C>,
    pub connection_id: u128,
    pub claim: u64,
    /// The ids of the regions that the peer may be writing through its mappings.
    pub mapped: Vec<u64>,
    /// Whatever may still copy to or from the regions holds one of these.
    pub views: Vec<Weak<RegionCore>>,
}

pub(crate) struct Leased<C> {
    pub core: Arc<LeaseCore>,
    pub holder: OnceLock<Holder<C>>,
}

/// An engine's leases that nobody has claimed or closed.
pub(crate) struct OpenLeases<C>(Mutex<HashMap<LeaseName, Arc<Leased<C>>>>);

impl<C> Default for OpenLeases<C> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C> OpenLeases<C> {
    pub fn open(&self, name: LeaseName, serial: u64) -> Arc<Leased<C>> {
        let lease = Arc::new(Leased { core: LeaseCore::new(serial), holder: OnceLock::new() });
        lock(&self.0).insert(name, lease.clone());
        lease
    }

    /// Gives an open lease to a holder. Whoever removes the name later finds that holder set.
    pub fn claim(
        &self,
        name: &LeaseName,
        holder: impl FnOnce(&LeaseCore) -> Holder<C>,
    ) -> Option<Arc<LeaseCore>> {
        let mut open = lock(&self.0);
        let lease = open.remove(name)?;
        lease.holder.get_or_init(|| holder(&lease.core));
        Some(lease.core.clone())
    }

    pub fn find(&self, name: &LeaseName) -> Option<Arc<Leased<C>>> {
        lock(&self.0).get(name).cloned()
    }

    pub fn remove(&self, name: &LeaseName) {
        lock(&self.0).remove(name);
    }

    /// Ends them all, and gives who waits for them.
    pub fn close(&self, why: &Error) -> Vec<Waker> {
        let open = std::mem::take(&mut *lock(&self.0));
        let end = |lease: Arc<Leased<C>>| {
            lease.core.end(Err(why.clone()));
            lease.core.take_wakers()
        };
        open.into_values().flat_map(end).collect()
    }
}
