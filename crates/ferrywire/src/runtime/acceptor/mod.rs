//! Sockets that have not finished their handshake. None can hold up another.

mod locality;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrywire_host::text::printable;
use ferrywire_sys::Fd;
use ferrywire_sys::owner::{self, Owner};
use ferrywire_transport::tcp::{EncryptedLink, Tcp};
use ferrywire_transport::{Link, Transport};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use self::locality::privacy_of;
use super::connection::{Connection, Node};
use super::introduction::{Admitted, Terms, introduce, start_dialled};
use super::listen::{SOCKET_FLAGS, socket_for};
use super::mailbox::Mail;
use super::node::Queue;
use super::poller::{Poller, Token};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::limits::MAX_LABEL;
use crate::random::random;
use crate::wire::control::{RailId, encode};
use crate::wire::handshake::{Event, Fresh, Handshake, Side, VERSIONS, not_own_user};
use crate::wire::hello::{Ends, Hello, Welcome, decode};

type Attempt = super::dial::Attempt<Connection>;
type Dial = super::dial::Dial<Connection>;
type Purpose = super::dial::Purpose<Connection>;

/// Past this many inbound sockets, a new one takes the place of the oldest that has had its chance.
const MOST_INBOUND: usize = 256;
const FAIR_CHANCE: Duration = Duration::from_millis(500);
/// The least time between two warnings that connections cannot be accepted.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// An introduction may tell of interfaces that were read this long ago.
const INTERFACES_STAY_FRESH: Duration = Duration::from_millis(200);

impl Purpose {
    pub fn fail(self, error: Error) {
        match self {
            Self::Connect(request) => {
                request.attempt.resolve(Err(error));
            }
            Self::Join { connection, rail, .. } => {
                connection.socket_joined(rail, Err(error.to_string()))
            }
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Connect(request) => request.attempt.outcome().is_some(),
            Self::Join { connection, .. } => connection.ended.get().is_some(),
        }
    }
}

/// What a handshake waits for.
enum Wait {
    Socket(EventFlags),
    /// The host's ports and interfaces, which take too long to read on this thread.
    Survey,
}

/// What a socket becomes once the last of its handshake is sent.
enum Outcome {
    Accept(Admitted),
    Join(Arc<Connection>, RailId),
    Welcomed(Welcome, Terms),
}

struct Pending {
    socket: Fd,
    other_end: SocketAddr,
    handshake: Handshake,
    since: Instant,
    /// `None` for a socket that dialled this engine.
    dial: Option<Dial>,
    has_spoken: bool,
    /// The other end has proved itself, and this one has yet to go on.
    is_newly_trusted: bool,
    outcome: Option<Outcome>,
}

pub struct Acceptor {
    node: Arc<Node>,
    listeners: Vec<Fd>,
    /// A listener is not armed, for want of room or of descriptors.
    is_paused: bool,
    warned_at: Option<Instant>,
    pending: BTreeMap<u64, Pending>,
    last_key: u64,
    /// Connections that are past their handshake, and their callers' deadlines.
    deadlines: Vec<(Instant, Arc<Attempt>, Error)>,
}

impl Acceptor {
    pub fn new(node: Arc<Node>, listeners: Vec<Fd>, poller: &Poller) -> Self {
        let mut acceptor = Self {
            node,
            listeners,
            is_paused: true,
            warned_at: None,
            pending: BTreeMap::new(),
            last_key: 0,
            deadlines: Vec::new(),
        };
        acceptor.resume(poller);
        acceptor
    }

    fn resume(&mut self, poller: &Poller) {
        if std::mem::take(&mut self.is_paused) {
            for (index, listener) in self.listeners.iter().enumerate() {
                poller.arm(listener, EventFlags::IN, Token::Listener(index));
            }
        }
    }

    pub fn accept(&mut self, index: usize, poller: &Poller) {
        for _ in 0..64 {
            let is_full = self.pending.values().filter(|pending| pending.dial.is_none()).count()
                >= MOST_INBOUND;
            if is_full && !self.evict_one() {
                self.is_paused = true;
                return;
            }
            let mut from = None;
            let accepted = Fd::open(|| {
                let (socket, address) = net::acceptfrom_with(&self.listeners[index], SOCKET_FLAGS)?;
                from = address.and_then(|address| SocketAddr::try_from(address).ok());
                Ok(socket)
            });
            match (accepted, from) {
                (Ok(socket), Some(from)) => self.begin(socket, from, None, Instant::now(), poller),
                (Err(cause), _) if cause.kind() == io::ErrorKind::WouldBlock => break,
                (Err(cause), _)
                    if cause.kind() != io::ErrorKind::ConnectionAborted && !self.evict_one() =>
                {
                    self.warn_of_shortage(&cause);
                    self.is_paused = true;
                    return;
                }
                _ => {}
            }
        }
        poller.arm(&self.listeners[index], EventFlags::IN, Token::Listener(index));
    }

    fn warn_of_shortage(&mut self, cause: &dyn std::fmt::Display) {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("cannot accept a connection: {cause}");
        }
    }

    fn evict_one(&mut self) -> bool {
        let idle = self
            .pending
            .iter()
            .filter(|(_, it)| it.dial.is_none() && it.since.elapsed() >= FAIR_CHANCE);
        let key = idle.min_by_key(|(_, it)| it.has_spoken).map(|(key, _)| *key);
        key.and_then(|key| self.pending.remove(&key)).is_some()
    }

    pub fn dial(&mut self, dial: Dial, poller: &Poller) {
        self.dial_next(dial, Instant::now(), Error::lost("it has no address"), poller);
    }

    /// Tries a dial's next address, or fails it with what the last one said.
    fn dial_next(&mut self, mut dial: Dial, since: Instant, mut error: Error, poller: &Poller) {
        while !dial.addresses.is_empty() && error.kind() == ErrorKind::PeerLost {
            let to = dial.addresses.remove(0);
            let connected = socket_for(to).and_then(|socket| match net::connect(&socket, &to) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(cause) => Err(cause.into()),
            });
            match connected {
                Ok(socket) => return self.begin(socket, to, Some(dial), since, poller),
                Err(cause) => error = Error::lost(cause),
            }
        }
        if error.kind() == ErrorKind::PeerLost {
            error = error.because(Cause::Unreachable);
        }
        dial.purpose
            .fail(error.context(format!("cannot connect to {}", dial.name)).about(&dial.name));
    }

    fn begin(
        &mut self,
        socket: Fd,
        other_end: SocketAddr,
        dial: Option<Dial>,
        since: Instant,
        poller: &Poller,
    ) {
        let fresh = match random().and_then(|nonce| Ok(Fresh { nonce, secret: random()? })) {
            Ok(fresh) => fresh,
            Err(error) => {
                return dial.into_iter().for_each(|dial| dial.purpose.fail(error.clone()));
            }
        };
        let _ = net::sockopt::set_tcp_nodelay(&socket, true);
        let (side, token) = match &dial {
            Some(dial) => (Side::Dialler, dial.token.clone()),
            None => (Side::Listener, self.node.config.token.clone()),
        };
        let privacy = privacy_of(&self.node.config, &socket, other_end);
        let handshake = Handshake::new(side, token, VERSIONS, privacy, fresh);
        self.last_key += 1;
        self.pending.insert(
            self.last_key,
            Pending {
                socket,
                other_end,
                handshake,
                since,
                dial,
                has_spoken: false,
                is_newly_trusted: false,
                outcome: None,
            },
        );
        self.advance(self.last_key, poller);
    }

    pub fn advance(&mut self, key: u64, poller: &Poller) {
        let Some(mut pending) = self.pending.remove(&key) else { return };
        match pending.exchange(&self.node) {
            Ok(Some(wait)) => {
                match wait {
                    Wait::Socket(interest) => {
                        poller.arm(&pending.socket, interest, Token::Handshake(key))
                    }
                    Wait::Survey => self.survey(key),
                }
                self.pending.insert(key, pending);
                return;
            }
            Ok(None) => self.conclude(pending),
            Err(error) => self.reject(pending, error, poller),
        }
        self.resume(poller);
    }

    fn survey(&self, key: u64) {
        let node = self.node.clone();
        self.node.blocking.start(Queue::Survey, move || {
            let now = node.clock.now();
            node.providers().usable.iter().for_each(|provider| drop(provider.read_ports(now)));
            if node.addresses.is_older(INTERFACES_STAY_FRESH, now) {
                node.addresses.read_interfaces(now);
            }
            node.mailboxes[0].send(Mail::Surveyed(key));
        });
    }

    fn reject(&mut self, mut pending: Pending, error: Error, poller: &Poller) {
        // The other end learns the reason from what is left to send.
        let _ = pending.flush();
        let Pending { other_end, dial, since, .. } = pending;
        match dial {
            Some(dial) if dial.name == other_end.to_string() => {
                self.dial_next(dial, since, error, poller)
            }
            Some(dial) => self.dial_next(dial, since, error.context(other_end), poller),
            None if error.kind() == ErrorKind::PeerLost => {
                tracing::debug!("dropped a connection from {other_end}: {error}")
            }
            None if error.kind() == ErrorKind::System => self.warn_of_shortage(&error),
            None => tracing::warn!("refused a connection from {other_end}: {error}"),
        }
    }

    fn conclude(&mut self, pending: Pending) {
        let Pending { socket, other_end, handshake, since, dial, outcome, .. } = pending;
        let link = link_of(socket, handshake);
        match (outcome, dial) {
            (Some(Outcome::Accept(admitted)), _) => {
                drop(link.map(|link| admitted.start(&self.node, link)))
            }
            (Some(Outcome::Join(connection, rail)), _) => connection.socket_joined(rail, link),
            (Some(Outcome::Welcomed(welcome, terms)), Some(Dial { name, limit, purpose, .. })) => {
                match (welcome, purpose) {
                    (Welcome::Joined, Purpose::Join { connection, rail, .. }) => {
                        connection.socket_joined(rail, link)
                    }
                    (Welcome::New { introduction, connection }, Purpose::Connect(request)) => {
                        let attempt = request.attempt.clone();
                        let agreed = (connection, &introduction, terms);
                        let start = |link| {
                            start_dialled(&self.node, request, agreed, link, vec![other_end])
                        };
                        match link.map_err(Error::lost).and_then(start) {
                            Ok(_) => self.deadlines.push((
                                since + limit,
                                attempt,
                                too_slow(&name, limit),
                            )),
                            Err(error) => {
                                attempt.resolve(Err(error.about(&name)));
                            }
                        }
                    }
                    (Welcome::Refused(reason), purpose) => {
                        let message = format!("cannot connect to {name}: {}", printable(&reason));
                        purpose.fail(Error::new(ErrorKind::Unsupported, message).about(&name));
                    }
                    (_, purpose) => {
                        purpose.fail(Error::lost(format!("{name} answered another question")))
                    }
                }
            }
            _ => {}
        }
    }

    pub fn tick(&mut self, now: Instant, poller: &Poller) {
        self.pending.retain(|_, pending| {
            !pending.dial.as_ref().is_some_and(|dial| dial.purpose.is_abandoned())
        });
        let limit_of = |pending: &Pending| match &pending.dial {
            Some(Dial { purpose: Purpose::Join { reach_within: Some(limit), .. }, .. })
                if net::getpeername(&pending.socket).is_err() =>
            {
                *limit
            }
            // Later addresses get their share of the time.
            Some(dial) => dial.limit / (dial.addresses.len() as u32 + 1),
            None => self.node.config.timeout,
        };
        let late = self.pending.iter().filter(|(_, pending)| {
            now.saturating_duration_since(pending.since) >= limit_of(pending)
        });
        let late: Vec<_> = late.map(|(key, pending)| (*key, limit_of(pending))).collect();
        for (key, limit) in late {
            if let Some(pending) = self.pending.remove(&key) {
                self.reject(pending, Error::lost(format!("no answer within {limit:?}")), poller);
            }
        }
        for (_, attempt, error) in self
            .deadlines
            .extract_if(.., |(at, attempt, _)| *at <= now || attempt.outcome().is_some())
        {
            attempt.resolve(Err(error));
        }
        self.resume(poller);
    }

    pub fn close(&mut self, why: &Error) {
        let under_way =
            std::mem::take(&mut self.pending).into_values().filter_map(|pending| pending.dial);
        let unsent = self.node.mailboxes[0].close().into_iter();
        let unsent =
            unsent.filter_map(|mail| if let Mail::Dial(dial) = mail { Some(dial) } else { None });
        under_way.chain(unsent).for_each(|dial| dial.purpose.fail(why.clone()));
    }
}

impl Pending {
    /// Goes as far as the socket allows. Gives what to wait for, or `None` when all is said.
    fn exchange(&mut self, node: &Node) -> Result<Option<Wait>> {
        loop {
            if std::mem::take(&mut self.is_newly_trusted) {
                self.say_hello(node);
            }
            if !self.flush()? {
                return Ok(Some(Wait::Socket(EventFlags::OUT)));
            }
            if self.outcome.is_some() {
                return Ok(None);
            }
            let mut buffer = [0; 4096];
            let wanted = self.handshake.wanted().min(buffer.len());
            let count = match net::recv(&self.socket, &mut buffer[..wanted], RecvFlags::empty()) {
                Ok((0, _)) => {
                    return Err(Error::lost("it closed the connection during the handshake"));
                }
                Ok((count, _)) => count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(Some(Wait::Socket(EventFlags::IN))),
                Err(cause) => return Err(Error::lost(io::Error::from(cause))),
            };
            self.has_spoken = true;
            match (self.handshake.feed(&buffer[..count])?, &self.dial) {
                (Some(Event::Opened), _) => match self.check_user(node) {
                    // The dialler is told in the verdict, once its proof has been read.
                    Err(error)
                        if self.dial.is_none() && error.kind() == ErrorKind::AccessDenied =>
                    {
                        self.handshake.refusal = Some(error);
                    }
                    checked => checked?,
                },
                (Some(Event::Trusted), _) => {
                    self.is_newly_trusted = true;
                    if self.needs_survey(node) && self.flush()? {
                        return Ok(Some(Wait::Survey));
                    }
                }
                (Some(Event::Message(bytes)), Some(dial)) => {
                    let (mut welcome, appendix) = decode(&bytes)?;
                    let mut is_relayed = false;
                    if let Welcome::New { introduction, .. } = &mut welcome {
                        is_relayed = !self.handshake.is_within_host
                            && introduction.address != dial.name
                            && !introduction.sockets.contains(&self.other_end);
                        introduction.sanitise(self.ends()?)?;
                    }
                    let terms = Terms { version: self.handshake.version, appendix, is_relayed };
                    self.outcome = Some(Outcome::Welcomed(welcome, terms));
                }
                (Some(Event::Message(bytes)), None) => {
                    let (hello, appendix) = decode(&bytes)?;
                    let version = self.handshake.version;
                    let terms = Terms { version, appendix, is_relayed: false };
                    let outcome = admit(node, hello, terms, self.ends()?);
                    let (introduction, appendix) = introduce(node);
                    let welcome = match &outcome {
                        Ok(Outcome::Accept(admitted)) => {
                            Welcome::New { introduction, connection: admitted.id() }
                        }
                        Ok(_) => Welcome::Joined,
                        Err(error) => Welcome::Refused(error.to_string()),
                    };
                    self.handshake.send(&encode(&(welcome, appendix)));
                    self.outcome = Some(outcome?);
                }
                _ => {}
            }
        }
    }

    /// Whether what this end is about to say of its host may be out of date.
    fn needs_survey(&self, node: &Node) -> bool {
        let now = node.clock.now();
        let is_joining = matches!(self.dial, Some(Dial { purpose: Purpose::Join { .. }, .. }));
        let is_remote = !self.other_end.ip().to_canonical().is_loopback();
        let lacks_interfaces = is_remote && node.addresses.is_older(INTERFACES_STAY_FRESH, now);
        !is_joining && (lacks_interfaces || !node.providers().are_fresh(now))
    }

    fn say_hello(&mut self, node: &Node) {
        let Some(dial) = &self.dial else { return };
        let (introduction, appendix) = introduce(node);
        let hello = match &dial.purpose {
            Purpose::Connect(request) => Hello::New { introduction, label: request.label.clone() },
            Purpose::Join { connection, rail, .. } => {
                Hello::Join { connection: connection.identity.id, rail: *rail }
            }
        };
        self.handshake.send(&encode(&(hello, appendix)));
    }

    /// As the kernel has them: dialling a wildcard reaches loopback.
    fn ends(&self) -> Result<Ends> {
        let read = || {
            let here = SocketAddr::try_from(net::getsockname(&self.socket)?)?.ip();
            let there = net::getpeername(&self.socket)?.ok_or(Errno::NOTCONN)?.try_into()?;
            io::Result::Ok(Ends { here, there })
        };
        read().map_err(Error::lost)
    }

    /// With no token, a socket within this host must be this user's. The other end has spoken, so
    /// it has accepted the socket and owns it.
    fn check_user(&self, node: &Node) -> Result<()> {
        let is_guarded = match &self.dial {
            None => node.config.options.own_user_only,
            Some(dial) => {
                let is_loopback = self.ends()?.there.ip().to_canonical().is_loopback();
                is_loopback && dial.token.is_none() && !node.config.insecure
            }
        };
        if !is_guarded {
            return Ok(());
        }
        let unknown = "cannot tell which user it belongs to";
        match owner::of_tcp_peer(&self.socket) {
            Ok(Owner::ThisUser) => Ok(()),
            Ok(Owner::Other(uid)) => {
                Err(not_own_user(&format!("it belongs to another user (uid {uid})")))
            }
            Ok(Owner::Closed) => Err(Error::lost("it closed the connection during the handshake")),
            Ok(Owner::Unknown) => Err(not_own_user(unknown)),
            Err(cause) => match Errno::from_io_error(&cause) {
                Some(Errno::NOTCONN) => Err(Error::lost(cause)),
                Some(Errno::MFILE | Errno::NFILE) => Err(Error::system(unknown, cause)),
                _ => Err(not_own_user(&format!("{unknown} ({cause})"))),
            },
        }
    }

    /// True once nothing is left to send.
    fn flush(&mut self) -> Result<bool> {
        let output = &mut self.handshake.output;
        while !output.is_empty() {
            match net::send(&self.socket, output, SendFlags::NOSIGNAL) {
                Ok(count) => drop(output.drain(..count)),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Err(cause) => return Err(Error::lost(io::Error::from(cause))),
            }
        }
        Ok(true)
    }
}

fn link_of(socket: Fd, finished: Handshake) -> std::result::Result<Box<dyn Link>, String> {
    let link = Tcp.adopt(socket).map_err(|cause| cause.to_string())?;
    Ok(match finished.into_keys() {
        Some(keys) => Box::new(EncryptedLink::new(link, keys)),
        None => link,
    })
}

fn admit(node: &Node, hello: Hello, terms: Terms, ends: Ends) -> Result<Outcome> {
    match hello {
        Hello::New { label, .. } if label.len() > MAX_LABEL => {
            Err(Error::lost("its label is oversized"))
        }
        Hello::New { mut introduction, label } => {
            introduction.sanitise(ends)?;
            Admitted::new(node, &introduction, terms, label).map(Outcome::Accept)
        }
        Hello::Join { connection, rail } => {
            let peers = node.peers();
            let mut open =
                peers.iter().filter(|peer| peer.identity.is_inbound && peer.ended.get().is_none());
            let found = open.find(|peer| peer.identity.id == connection);
            Ok(Outcome::Join(
                found.ok_or_else(|| Error::lost("that connection is closed"))?.clone(),
                rail,
            ))
        }
    }
}

fn too_slow(name: &str, limit: Duration) -> Error {
    let message = format!("cannot connect to {name}: no transport came up within {limit:?}");
    Error::lost(message).because(Cause::NoPath).about(name)
}
