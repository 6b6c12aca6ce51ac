//! A socket that is to be dialled, and where the outcome is left.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_host::DeviceList;
use ferrywire_sys::sync::lock;

use super::wakers::{WakerList, wake_all};
use crate::error::Result;
use crate::wire::control::RailId;

pub(crate) struct Dial<C> {
    /// As the caller gave it.
    pub name: String,
    /// Tried in order.
    pub addresses: Vec<SocketAddr>,
    pub token: Option<String>,
    pub limit: Duration,
    pub purpose: Purpose<C>,
}

pub(crate) enum Purpose<C> {
    Connect(Request<C>),
    /// One more rail of a connection.
    Join {
        connection: Arc<C>,
        rail: RailId,
        /// How long the other host gets to take the socket, if less than the whole limit.
        reach_within: Option<Duration>,
    },
}

/// What a caller asked of `connect`.
pub(crate) struct Request<C> {
    pub attempt: Arc<Attempt<C>>,
    pub label: Vec<u8>,
    pub devices: Option<DeviceList>,
    pub token: Option<String>,
}

/// The outcome of a `connect`. The first one stands.
pub(crate) struct Attempt<C> {
    outcome: Mutex<Option<Result<Arc<C>>>>,
    pub wakers: WakerList,
}

impl<C> Attempt<C> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { outcome: Mutex::default(), wakers: WakerList::default() })
    }

    /// False if it had an outcome already.
    pub fn resolve(&self, outcome: Result<Arc<C>>) -> bool {
        let mut known = lock(&self.outcome);
        if known.is_some() {
            return false;
        }
        *known = Some(outcome);
        drop(known);
        wake_all(self.wakers.take());
        true
    }

    pub fn outcome(&self) -> Option<Result<Arc<C>>> {
        lock(&self.outcome).clone()
    }
}
