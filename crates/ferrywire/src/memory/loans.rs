//! Memory that same-host peers have mapped. A loan outlives its connection until it is quiet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::Grant;

use super::local::RegionCore;
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::poll::poll_until;

/// Far longer than a running process needs for one step of a copy.
const RECALL_LIMIT: Duration = Duration::from_millis(1500);

pub(crate) struct Loan {
    pub region: Arc<RegionCore>,
    pub connection: u128,
    pub peer_address: String,
    pub grant: Grant,
}

impl Drop for Loan {
    /// A frozen peer may wake and finish its copy. It has its own hold on host memory, but GPU
    /// memory would by then belong to another tensor, so that is never freed.
    fn drop(&mut self) {
        if self.region.memory.device.is_some() && !self.grant.is_quiet() {
            std::mem::forget(self.region.clone());
        }
    }
}

/// Which loans a call concerns.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    All,
    Region(u64),
    Connection(u128),
    Loan { region: u64, connection: u128 },
}

impl Scope {
    fn holds(self, loan: &Loan) -> bool {
        match self {
            Self::All => true,
            Self::Region(id) => loan.region.id == id,
            Self::Connection(id) => loan.connection == id,
            Self::Loan { region, connection } => {
                loan.region.id == region && loan.connection == connection
            }
        }
    }
}

#[derive(Default)]
struct Open {
    by_region: BTreeMap<(u64, u128), Loan>,
    by_connection: BTreeSet<(u128, u64)>,
}

#[derive(Default)]
pub(crate) struct Loans {
    open: Mutex<Open>,
    revoked: Mutex<Vec<Arc<Loan>>>,
}

impl Loans {
    pub fn add(&self, loan: Loan) {
        let mut open = lock(&self.open);
        open.by_connection.insert((loan.connection, loan.region.id));
        open.by_region.insert((loan.region.id, loan.connection), loan);
    }

    /// Whether that peer can start a copy that uses that region.
    pub fn is_open(&self, region: u64, connection: u128) -> bool {
        lock(&self.open).by_region.contains_key(&(region, connection))
    }

    /// Lets no new copy start.
    pub fn revoke(&self, scope: Scope) {
        let mut open = lock(&self.open);
        let keys: Vec<_> = match scope {
            Scope::All => open.by_region.keys().copied().collect(),
            Scope::Region(id) => {
                open.by_region.range((id, 0)..=(id, u128::MAX)).map(|(key, _)| *key).collect()
            }
            Scope::Connection(id) => {
                let keys = open.by_connection.range((id, 0)..=(id, u64::MAX));
                keys.map(|&(connection, region)| (region, connection)).collect()
            }
            Scope::Loan { region, connection } => vec![(region, connection)],
        };
        for (region, connection) in keys {
            open.by_connection.remove(&(connection, region));
            if let Some(loan) = open.by_region.remove(&(region, connection)) {
                loan.grant.revoke();
                lock(&self.revoked).push(Arc::new(loan));
            }
        }
    }

    /// Forgets the revoked loans that nobody is inside.
    pub fn prune(&self) {
        lock(&self.revoked).retain(|loan| !loan.grant.is_quiet());
    }

    /// Revokes, and waits for the copies under way.
    pub fn recall(&self, scope: Scope) -> Result<()> {
        self.revoke(scope);
        let mut stuck = None;
        poll_until(RECALL_LIMIT, || {
            self.prune();
            stuck = lock(&self.revoked).iter().find(|loan| scope.holds(loan)).cloned();
            stuck.is_none()
        });
        let Some(loan) = stuck else { return Ok(()) };
        let message = format!(
            "peer {} is stopped inside a copy that uses the region {:?}; do not reuse the memory, \
             and close again once that process has moved on or exited",
            loan.peer_address, loan.region.name,
        );
        Err(Error::new(ErrorKind::Timeout, message)
            .because(Cause::MemoryBusy)
            .about(&loan.peer_address))
    }
}
