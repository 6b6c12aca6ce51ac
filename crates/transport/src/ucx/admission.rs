//! Keeps all but the peer out of a worker's TCP ports.
//!
//! UCX's TCP transport writes to any address that a client names. It accepts on its own thread, but
//! reads only when its worker makes progress. So each end tells the other which connections it has
//! made, over the engines' own socket. The worker makes no progress until those have come, the
//! ports are shut, and there is no other.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Mutex;

use ferrywire_sys::owner::{self, Owner};
use ferrywire_sys::sync::lock;

use crate::middleware::Step;
use crate::middleware::listeners::{self, Socket, borrow, is_readable, sockets};
use crate::{Error, Result};

/// Follows a worker's address, and is followed by its end's calls so far. UCX does not read so far.
const MARK: &[u8] = b"ferrywire calls:";

/// Whose process the peer may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    OwnUser,
    Anyone,
}

/// One connection: the port that it comes from, and the one that it goes to, both big-endian.
/// Addresses are left out, as a router may have changed them.
type Call = [u8; 4];

fn call(from: SocketAddr, to: SocketAddr) -> Call {
    (u32::from(from.port()) << 16 | u32::from(to.port())).to_be_bytes()
}

/// What is known of the peer's connections.
enum Expected {
    NotYet,
    These(Vec<Call>),
    /// The first release names none. It makes as many as this end.
    Count(usize),
}

pub struct Admission {
    listeners: Vec<SocketAddr>,
    callers: Callers,
    expected: Expected,
    /// This end's calls, if they are too late for its address.
    confirmation: Option<Vec<u8>>,
    is_shut: bool,
}

/// The sockets that appear during `call`. Some may be other threads'.
fn opened_by<T>(call: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Socket>)> {
    let before = sockets()?;
    let outcome = call()?;
    let is_new = |(fd, socket): &(RawFd, Socket)| before.get(fd) != Some(socket);
    Ok((outcome, sockets()?.into_iter().filter(is_new).map(|(_, socket)| socket).collect()))
}

/// Whether a worker's address has the port of `socket`.
fn names(address: &[u8], socket: SocketAddr) -> bool {
    address.windows(2).any(|pair| pair == socket.port().to_be_bytes())
}

impl Admission {
    /// `open` makes the worker, and gives its address. This gives the address for the peer.
    pub fn new(
        callers: Callers,
        open: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(Self, Vec<u8>)> {
        // So that no other worker's port is taken for this one's.
        static OPENING: Mutex<()> = Mutex::new(());
        let _alone = lock(&OPENING);
        let (address, opened) = opened_by(open)?;
        let own = opened.iter().filter(|it| it.is_listener && names(&address, it.local));
        let listeners: Vec<_> = own.map(|socket| socket.local).collect();
        if listeners.is_empty() {
            return Err(Error::failed("UCX's TCP port cannot be found, and so not be guarded"));
        }
        let expected = Expected::NotYet;
        let this = Self { listeners, callers, expected, confirmation: None, is_shut: false };
        Ok((this, [&address, MARK].concat()))
    }

    /// `connect` connects to the worker at `address`, and gives the number of its lanes. This gives
    /// what is to be appended to this end's address.
    pub fn connect(
        &mut self,
        address: &[u8],
        step: Step,
        connect: impl FnOnce() -> Result<usize>,
    ) -> Result<Vec<u8>> {
        let (lanes, opened) = opened_by(connect)?;
        let Some(mark) = address.windows(MARK.len()).position(|it| it == MARK) else {
            self.expected = Expected::Count(lanes);
            return Ok(Vec::new());
        };
        let to_peer =
            |it: &Socket| Some(call(it.local, it.remote.filter(|&to| names(address, to))?));
        let calls = opened.iter().filter_map(to_peer).flatten().collect();
        if step == Step::Offer {
            return Ok(calls);
        }
        self.confirmation = Some(calls);
        self.confirm(&address[mark + MARK.len()..]);
        Ok(Vec::new())
    }

    pub fn confirmation(&self) -> Option<Vec<u8>> {
        self.confirmation.clone()
    }

    /// Takes the peer's calls. Its other threads' may be among them, and go to other ports.
    pub fn confirm(&mut self, calls: &[u8]) {
        let is_to_here = |call: &Call| self.listeners.iter().any(|&own| names(&call[2..], own));
        let own = calls.as_chunks().0.iter().copied().filter(is_to_here);
        self.expected = Expected::These(own.collect());
    }

    /// Whether the worker may make progress from now on.
    pub fn is_settled(&mut self) -> Result<bool> {
        if !self.is_shut {
            if !self.has_peer()? {
                return Ok(false);
            }
            listeners::shut(&self.listeners)?;
            self.is_shut = true;
        }
        match self.accepted()? {
            Some(accepted) if !self.is_only_peer(&accepted) => Err(Error::failed(format!(
                "someone besides the peer has connected to UCX's port at {}",
                self.listeners[0]
            ))),
            accepted => Ok(accepted.is_some()),
        }
    }

    /// Whether there is no more to wait for.
    fn has_peer(&self) -> Result<bool> {
        let accepted = || Ok(self.accepted()?.unwrap_or_default());
        match &self.expected {
            Expected::NotYet => Ok(false),
            Expected::These(calls) => accepted().map(|accepted| {
                calls.iter().all(|&call| accepted.iter().any(|it| it.call == Some(call)))
            }),
            Expected::Count(count) => accepted().map(|accepted| accepted.len() >= *count),
        }
    }

    fn is_only_peer(&self, accepted: &[Accepted]) -> bool {
        let is_welcome = |it: &Accepted| {
            self.callers == Callers::Anyone
                || owner::of_tcp_peer(borrow(it.fd)).is_ok_and(|owner| owner == Owner::ThisUser)
        };
        match &self.expected {
            Expected::NotYet => false,
            // Each of those has been seen, and UCX closes none before it makes progress.
            Expected::These(calls) => accepted.len() <= calls.len(),
            Expected::Count(count) => accepted.len() <= *count && accepted.iter().all(is_welcome),
        }
    }

    /// The connections that UCX has accepted. `None` while it has more to accept.
    fn accepted(&self) -> Result<Option<Vec<Accepted>>> {
        let own = |is_listener| -> Result<Vec<_>> {
            let is_own =
                |it: &Socket| it.is_listener == is_listener && self.listeners.contains(&it.local);
            let found = sockets()?.into_iter().filter(|(_, it)| is_own(it));
            let call = |it: Socket| Some(call(it.remote?, it.local));
            Ok(found.map(|(fd, it)| Accepted { fd, call: call(it) }).collect())
        };
        let has_more = own(true)?.iter().any(|listener| is_readable(listener.fd));
        if has_more { Ok(None) } else { own(false).map(Some) }
    }
}

struct Accepted {
    fd: RawFd,
    /// `None` once it has been reset.
    call: Option<Call>,
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    /// Whether an end with no token takes a peer of the first release, which `user` runs.
    fn admits(user: u32) -> bool {
        let mut listener = None;
        let open = || {
            let listener = listener.insert(TcpListener::bind("127.0.0.1:0").unwrap());
            Ok(listener.local_addr().unwrap().port().to_be_bytes().into())
        };
        let (mut admission, _) = Admission::new(Callers::OwnUser, open).unwrap();
        admission.connect(b"an address with no mark", Step::Offer, || Ok(1)).unwrap();
        assert!(!admission.is_settled().unwrap());

        let listener = listener.unwrap();
        let port = listener.local_addr().unwrap();
        let caller = std::thread::spawn(move || {
            // SAFETY: it changes only who owns this thread's new sockets.
            unsafe { libc::setfsuid(user) };
            TcpStream::connect(port).unwrap()
        });
        let _ends = (caller.join().unwrap(), listener.accept().unwrap());
        admission.is_settled().is_ok_and(|is_settled| is_settled)
    }

    #[test]
    fn with_no_token_a_call_that_nobody_has_named_must_be_this_users() {
        if !rustix::process::geteuid().is_root() {
            return ferrywire_test_support::skip("root, to be two users");
        }
        assert_eq!([0, 65534].map(admits), [true, false]);
    }
}
