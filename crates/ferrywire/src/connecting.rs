//! A connection on its way.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ferrywire_sys::sync::lock;

use crate::node::Node;
use crate::settings::clean_token;
use crate::{Error, ErrorKind, Peer, Result};

/// How one connection differs from its engine's settings.
#[derive(Clone, Default)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) token: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) label: Vec<u8>,
    pub(crate) devices: Option<String>,
}

impl ConnectOptions {
    /// The engine's own token and timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// The other engine's token, where that is not this one's.
    pub fn token(mut self, token: &str) -> Self {
        self.token = Some(clean_token(token));
        self
    }

    /// How long to try.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// At most 1 KiB that introduces the dialler; see [`Peer::label`].
    #[doc(hidden)]
    pub fn label(mut self, label: &[u8]) -> Self {
        self.label = label.to_vec();
        self
    }

    /// Limits this connection to some of the engine's devices.
    #[doc(hidden)]
    pub fn devices(mut self, list: &str) -> Self {
        self.devices = Some(list.to_owned());
        self
    }
}

impl fmt::Debug for ConnectOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectOptions").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Peer>>,
    is_claimed: bool,
}

/// Where a dial's outcome is left. The first one stands.
#[derive(Default)]
pub(crate) struct Attempt {
    state: Mutex<State>,
    resolved: Condvar,
}

impl Attempt {
    pub fn resolve(&self, outcome: Result<Peer>) {
        let mut state = lock(&self.state);
        if state.outcome.is_none() {
            state.outcome = Some(outcome);
            self.resolved.notify_all();
        } else if let Ok(unwanted) = outcome {
            drop(state);
            unwanted.driver.with(|connection| connection.close(abandoned()));
        }
    }

    pub fn is_resolved(&self) -> bool {
        lock(&self.state).outcome.is_some()
    }
}

fn abandoned() -> Error {
    Error::closed("the connection was given up before it was made")
}

/// A connection being made by the background thread. Dropping it unclaimed gives it up.
#[doc(hidden)]
pub struct Connecting {
    pub(crate) node: Arc<Node>,
    pub(crate) attempt: Arc<Attempt>,
}

impl Connecting {
    pub fn poll(&self) -> Option<Result<Peer>> {
        self.outcome(Some(Duration::ZERO))
    }

    /// [`ErrorKind::Timeout`] means that it is still being tried.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Peer> {
        self.outcome(timeout)
            .unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, "still connecting")))
    }

    fn outcome(&self, timeout: Option<Duration>) -> Option<Result<Peer>> {
        if let Err(inherited) = self.node.check_process() {
            return Some(Err(inherited));
        }
        let (state, limit) = (lock(&self.attempt.state), timeout.unwrap_or(Duration::MAX));
        let waited =
            self.attempt.resolved.wait_timeout_while(state, limit, |state| state.outcome.is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_claimed |= state.outcome.is_some();
        state.outcome.clone()
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if self.node.is_inherited() {
            return;
        }
        let mut state = lock(&self.attempt.state);
        let (outcome, is_claimed) = (state.outcome.replace(Err(abandoned())), state.is_claimed);
        drop(state);
        if let (Some(unwanted), false) = (outcome, is_claimed) {
            self.attempt.resolve(unwanted);
        }
    }
}
