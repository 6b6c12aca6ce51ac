//! A connection on its way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use ferrywire_host::DeviceList;

use super::{Engine, Peer};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::limits::MAX_LABEL;
use crate::runtime::wait::block_on;
use crate::runtime::{
    Attempt, Connection, Dial, Mail, Node, Purpose, Queue, Request, Waiter, engine_closed,
};
use crate::settings::{FOR_EVER, clean_token};
use crate::text::{join_address, resolve, split_address};

/// How one connection differs from its engine's settings.
#[derive(Clone, Default)]
#[must_use]
pub struct ConnectOptions {
    token: Option<String>,
    timeout: Option<Duration>,
    label: Vec<u8>,
    devices: Option<String>,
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
    pub fn label(mut self, label: &[u8]) -> Self {
        self.label = label.to_vec();
        self
    }

    /// Limits this connection to some of the engine's devices.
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

impl Engine {
    /// Makes a new connection to the engine at `address`.
    pub fn connect(&self, address: &str) -> Result<Peer> {
        self.connect_with(address, ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with another token or timeout.
    pub fn connect_with(&self, address: &str, options: ConnectOptions) -> Result<Peer> {
        self.start_connect(address, options)?.wait(None)
    }

    /// As [`connect_with`](Self::connect_with), but it returns at once.
    pub fn start_connect(&self, address: &str, options: ConnectOptions) -> Result<Connecting> {
        Connecting::start(&self.node, address, options)
    }
}

impl Connecting {
    pub(super) fn start(node: &Arc<Node>, address: &str, options: ConnectOptions) -> Result<Self> {
        node.check_open()?;
        let (host, Some(port)) = split_address(address)? else {
            return Err(Error::invalid(format!(
                "the address {address:?} has no port; write host:port or [v6]:port"
            )));
        };
        if options.label.len() > MAX_LABEL {
            return Err(Error::invalid(format!("a label has at most {MAX_LABEL} bytes")));
        }
        let devices = options.devices.as_deref().map(DeviceList::parse).transpose();
        let devices = devices.map_err(|cause| Error::invalid(cause.to_string()))?;
        let token = options.token.or_else(|| node.config.token.clone());
        let token = token.filter(|token| !token.is_empty());
        let attempt = Attempt::new();
        let request = Request {
            attempt: attempt.clone(),
            label: options.label,
            devices,
            token: token.clone(),
        };
        let dial = Dial {
            name: join_address(&host, port),
            addresses: Vec::new(),
            token,
            limit: options.timeout.unwrap_or(node.config.timeout).min(FOR_EVER),
            purpose: Purpose::Connect(request),
        };
        let is_numeric = host.parse::<std::net::IpAddr>().is_ok();
        let shared = node.clone();
        let unsent = Unsent(Some(dial));
        let send = move || unsent.send(&shared, &host, port);
        if is_numeric {
            send()
        } else {
            node.blocking.start(Queue::Names, send)
        }
        Ok(Self::new(node, attempt))
    }
}

/// A dial that fails if it is dropped, as when the engine closes before its host is resolved.
struct Unsent(Option<Dial<Connection>>);

impl Unsent {
    fn send(mut self, node: &Node, host: &str, port: u16) {
        let Some(dial) = self.0.take() else { return };
        match resolve(host, port) {
            Ok(addresses) => {
                if let Some(Mail::Dial(refused)) =
                    node.mailboxes[0].send(Mail::Dial(Dial { addresses, ..dial }))
                {
                    self.0 = Some(refused);
                }
            }
            Err(cause) => {
                let error = Error::lost(cause).context(format!("cannot connect to {}", dial.name));
                dial.purpose.fail(error.because(Cause::Unresolved).about(&dial.name));
            }
        }
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if let Some(dial) = self.0.take() {
            dial.purpose.fail(engine_closed());
        }
    }
}

/// A connection that is being made. Poll it, wait for it, or `.await` it on any executor.
///
/// Dropping it before it has given its peer gives the connection up.
#[must_use]
pub struct Connecting {
    node: Arc<Node>,
    attempt: Arc<Attempt<Connection>>,
    waiter: Waiter,
    is_claimed: AtomicBool,
}

impl Connecting {
    pub(super) fn new(node: &Arc<Node>, attempt: Arc<Attempt<Connection>>) -> Self {
        let waiter = Waiter::new(&attempt.wakers);
        Self { node: node.clone(), attempt, waiter, is_claimed: AtomicBool::new(false) }
    }

    /// The outcome, if there is one yet.
    pub fn try_wait(&self) -> Option<Result<Peer>> {
        claim(&self.node, &self.attempt, &self.is_claimed)
    }

    /// `None` waits until the attempt ends. [`ErrorKind::Timeout`] means that it is still going on.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Peer> {
        let mut waiter = Waiter::new(&self.attempt.wakers);
        block_on(timeout, |waker| waiter.poll(waker, || self.try_wait()))
            .unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, "still connecting")))
    }
}

fn claim(
    node: &Node,
    attempt: &Attempt<Connection>,
    is_claimed: &AtomicBool,
) -> Option<Result<Peer>> {
    let outcome = node.check_process().err().map(Err).or_else(|| attempt.outcome())?;
    is_claimed.store(true, Relaxed);
    Some(outcome.map(Peer::new))
}

impl Future for Connecting {
    type Output = Result<Peer>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Peer>> {
        let Self { node, attempt, waiter, is_claimed } = self.get_mut();
        waiter.poll(context.waker(), || claim(node, attempt, is_claimed))
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if self.node.is_inherited() || *self.is_claimed.get_mut() {
            return;
        }
        self.attempt.resolve(Err(Error::closed("the connection was given up before it was made")));
        if let Some(Ok(unwanted)) = self.attempt.outcome() {
            unwanted.give_up();
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}
