//! Keeps all but the peer out of a worker's TCP ports.
//!
//! UCX's TCP transport writes to any address that a client names. It accepts on its own thread, but
//! reads only when its worker makes progress. So the worker makes none until the peer has connected,
//! the ports are shut, and the connections have been counted.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Mutex;

use ferrywire_sys::owner::{self, Owner};
use ferrywire_sys::sync::lock;

use crate::middleware::Step;
use crate::middleware::listeners::{self, Socket, borrow, is_readable, sockets};
use crate::{Error, Result};

/// Whose process the peer may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    OwnUser,
    Anyone,
}

pub struct Admission {
    listeners: Vec<SocketAddr>,
    callers: Callers,
    /// This end's connections, if it made them before the peer made its own.
    made_first: Option<Vec<RawFd>>,
    /// How many connections this end has made. The peer makes as many.
    expected: usize,
    is_shut: bool,
}

/// The sockets that appear during `call`. Some may be other threads'.
fn opened_by<T>(call: impl FnOnce() -> Result<T>) -> Result<(T, Vec<(RawFd, Socket)>)> {
    let before = sockets()?;
    let outcome = call()?;
    let is_new = |(fd, socket): &(RawFd, Socket)| before.get(fd) != Some(socket);
    Ok((outcome, sockets()?.into_iter().filter(is_new).collect()))
}

/// Whether a worker's address has the port of `socket`.
fn names(address: &[u8], socket: SocketAddr) -> bool {
    address.windows(2).any(|pair| pair == socket.port().to_be_bytes())
}

impl Admission {
    /// `open` makes the worker, and gives its address.
    pub fn new(
        callers: Callers,
        open: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(Self, Vec<u8>)> {
        // So that no other worker's port is taken for this one's.
        static OPENING: Mutex<()> = Mutex::new(());
        let _alone = lock(&OPENING);
        let (address, opened) = opened_by(open)?;
        let own = opened.iter().filter(|(_, it)| it.is_listener && names(&address, it.local));
        let listeners: Vec<_> = own.map(|(_, socket)| socket.local).collect();
        if listeners.is_empty() {
            return Err(Error::failed("UCX's TCP port cannot be found, and so not be guarded"));
        }
        Ok((Self { listeners, callers, made_first: None, expected: 0, is_shut: false }, address))
    }

    /// `connect` connects to the worker at `address`, and gives the number of its lanes.
    pub fn connect(
        &mut self,
        address: &[u8],
        step: Step,
        connect: impl FnOnce() -> Result<usize>,
    ) -> Result<()> {
        let opened;
        (self.expected, opened) = opened_by(connect)?;
        if step == Step::Offer {
            let is_to_peer = |it: &Socket| it.remote.is_some_and(|remote| names(address, remote));
            let own = opened.iter().filter(|(_, socket)| is_to_peer(socket));
            self.made_first = Some(own.map(|(fd, _)| *fd).collect());
        }
        Ok(())
    }

    /// Whether the worker may make progress from now on.
    pub fn is_settled(&mut self) -> Result<bool> {
        if !self.is_shut {
            if !self.accepted()?.is_some_and(|accepted| self.has_peer(&accepted)) {
                return Ok(false);
            }
            listeners::shut(&self.listeners)?;
            self.is_shut = true;
        }
        match self.accepted()? {
            Some(accepted) if accepted.len() > self.expected => Err(Error::failed(format!(
                "someone besides the peer has connected to UCX's port at {}",
                self.listeners[0]
            ))),
            accepted => Ok(accepted.is_some()),
        }
    }

    /// Whether to wait for no more connections than these.
    fn has_peer(&self, accepted: &[RawFd]) -> bool {
        // Of two connections UCX keeps one. If that is ours the peer answers there, and has connected
        // by then. If it is the peer's, nothing comes, and only its owner tells it from a stranger's.
        let has_connected =
            self.made_first.as_ref().is_none_or(|own| own.iter().any(|&fd| is_readable(fd)));
        let is_welcome = |&fd: &RawFd| {
            self.callers == Callers::Anyone
                || owner::of_tcp_peer(borrow(fd)).is_ok_and(|owner| owner == Owner::ThisUser)
        };
        match accepted.len() {
            0 => false,
            count if has_connected || count > self.expected => true,
            count => count == self.expected && accepted.iter().all(is_welcome),
        }
    }

    /// The connections that UCX has accepted. `None` while it has more to accept.
    fn accepted(&self) -> Result<Option<Vec<RawFd>>> {
        let own = |is_listener| -> Result<Vec<_>> {
            let is_own =
                |it: &Socket| it.is_listener == is_listener && self.listeners.contains(&it.local);
            Ok(sockets()?.into_iter().filter(|(_, it)| is_own(it)).map(|(fd, _)| fd).collect())
        };
        if own(true)?.into_iter().any(is_readable) { Ok(None) } else { own(false).map(Some) }
    }
}
