//! Listening and dialling, neither of which blocks or waits for the other.
//!
//! A dialler connects to the listener's engine, checks that the listener is still open, and greets
//! it with a notification. The engine serves all three by itself, and keeps the greeting until the
//! host accepts, even if the dialler has sent its data and gone by then.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use ferrywire::{ConnectOptions, Connecting, ErrorKind, Lookup, Peer, Transfer};

use crate::domain::{Domain, region_name, token};
use crate::failure::{Code, Failure, Result};
use crate::handle::Handle;
use crate::net::Protocol;
use crate::registration::Published;
use crate::{lock, pack_words, unpack_words};

/// A peer, closed when this is dropped. Closing never waits for the other end.
pub struct Connection(Peer);

impl Deref for Connection {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.0
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Err(error) = self.0.close() {
            tracing::warn!("closing the connection to {}: {error}", self.0.address());
        }
    }
}

/// A connection, and what its ends agreed on.
pub struct Greeted {
    pub connection: Connection,
    pub protocol: Protocol,
    /// The dialler's, in a one-sided group.
    pub rank: u64,
}

/// For each open listener, the connections that it has yet to accept.
pub type Arrivals = HashMap<u64, VecDeque<Greeted>>;

pub struct ListenComm {
    marker: Published,
    pub domain: Arc<Domain>,
}

impl ListenComm {
    pub fn new(domain: Arc<Domain>) -> Result<Self> {
        let marker = Published::marker(&domain)?;
        lock(&domain.arrivals).insert(marker.number, VecDeque::new());
        Ok(Self { marker, domain })
    }

    pub fn handle(&self) -> Handle {
        let Domain { address, secret, protocol, .. } = *self.domain;
        Handle { address, secret, listener: self.marker.number, protocol, attempt: 0 }
    }

    pub fn accept(&self) -> Result<Option<Greeted>> {
        let mut arrivals = lock(&self.domain.arrivals);
        sort_greetings(&self.domain, &mut arrivals)?;
        Ok(arrivals.get_mut(&self.marker.number).and_then(VecDeque::pop_front))
    }
}

impl Drop for ListenComm {
    fn drop(&mut self) {
        let mut arrivals = lock(&self.domain.arrivals);
        arrivals.remove(&self.marker.number);
        // An engine that is closed has closed these connections too.
        let _ = sort_greetings(&self.domain, &mut arrivals);
    }
}

/// Queues each new connection at its listener, and closes those that have none.
fn sort_greetings(domain: &Domain, arrivals: &mut Arrivals) -> Result<()> {
    while let Some(greeting) = domain.engine.try_notification()? {
        let connection = Connection(greeting.peer().clone());
        if let Some([listener, protocol, rank]) = unpack_words(greeting.data())
            && let Some(protocol) = Protocol::from_number(protocol)
            && let Some(queue) = arrivals.get_mut(&listener)
        {
            queue.push_back(Greeted { connection, protocol, rank });
        }
    }
    Ok(())
}

fn start_connect(domain: &Domain, handle: &Handle) -> Result<Connecting> {
    let mut address = handle.address;
    // A link-local address means something only on an interface, and that is this host's own.
    if let (SocketAddr::V6(theirs), SocketAddr::V6(ours)) = (&mut address, domain.address)
        && theirs.ip().is_unicast_link_local()
    {
        theirs.set_scope_id(ours.scope_id());
    }
    let options = ConnectOptions::new().token(&token(handle.secret));
    Ok(domain.engine.start_connect(&address.to_string(), options)?)
}

fn no_listener(peer: &Peer, error: ferrywire::Error) -> Failure {
    if error.kind() != ErrorKind::NotFound {
        return error.into();
    }
    Failure::new(Code::RemoteError, format_args!("the listener at {} is closed", peer.address()))
}

/// Fails unless the listener is still open, which sees nothing of this. It blocks, calling `pause`
/// between looks, and fails if that does.
pub fn check_listener(
    domain: &Domain,
    handle: &Handle,
    pause: impl Fn() -> Result<()>,
) -> Result<()> {
    let connecting = start_connect(domain, handle)?;
    let connection = loop {
        match connecting.try_wait() {
            Some(peer) => break Connection(peer?),
            None => pause()?,
        }
    };
    let lookup = connection.start_lookup(&region_name(handle.listener))?;
    loop {
        match lookup.try_wait() {
            Some(marker) => return marker.map(drop).map_err(|it| no_listener(&connection, it)),
            None => pause()?,
        }
    }
}

enum Stage {
    Connecting(Connecting),
    Checking(Connection, Lookup),
    Greeting(Greeted, Transfer),
    Ended,
}

/// An unfinished connection to a listener.
pub struct Dial {
    stage: Stage,
    listener: u64,
    protocol: Option<Protocol>,
    rank: u64,
    pub domain: Arc<Domain>,
}

impl Dial {
    pub fn start(domain: Arc<Domain>, handle: &Handle, rank: u64) -> Result<Self> {
        if let (Some(ours), Some(theirs)) = (domain.protocol, handle.protocol)
            && (ours == Protocol::SendRecv) != (theirs == Protocol::SendRecv)
        {
            return Err(Failure::usage(format_args!(
                "the protocol is {ours} here and {theirs} at {}: give every rank the same {}",
                handle.address,
                Protocol::VARIABLE
            )));
        }
        let stage = Stage::Connecting(start_connect(&domain, handle)?);
        let protocol = domain.protocol.max(handle.protocol);
        Ok(Self { stage, listener: handle.listener, protocol, rank, domain })
    }

    /// Takes the next step, if the last has ended.
    pub fn poll(&mut self) -> Result<Option<Greeted>> {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Connecting(connecting) => match connecting.try_wait().transpose()? {
                None => Stage::Connecting(connecting),
                Some(peer) => {
                    let connection = Connection(peer);
                    let lookup = connection.start_lookup(&region_name(self.listener))?;
                    Stage::Checking(connection, lookup)
                }
            },
            Stage::Checking(connection, lookup) => match lookup.try_wait() {
                None => Stage::Checking(connection, lookup),
                Some(Ok(_)) => self.greet(connection)?,
                Some(Err(error)) => return Err(no_listener(&connection, error)),
            },
            // The outcome is ignored: the peer may have accepted and closed, and `test` reports errors.
            Stage::Greeting(greeted, greeting) if greeting.is_done() => return Ok(Some(greeted)),
            waiting => waiting,
        };
        Ok(None)
    }

    fn greet(&self, connection: Connection) -> Result<Stage> {
        let suited = if connection.has_rma() { Protocol::Rdma } else { Protocol::SendRecv };
        let protocol = self.protocol.unwrap_or(suited);
        if protocol == Protocol::GpuRdma && suited != Protocol::Rdma {
            return Err(Failure::usage(format_args!(
                "GPU memory needs native writes, and the {} connection to {} has none",
                connection.transport(),
                connection.address()
            )));
        }
        let mut bytes = [0; 24];
        pack_words(&[self.listener, protocol as u64, self.rank], &mut bytes);
        let greeting = connection.notify(&bytes)?;
        Ok(Stage::Greeting(Greeted { connection, protocol, rank: self.rank }, greeting))
    }
}
