//! Sockets that have not finished their handshake. None can hold up another.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrywire_host::text::printable;
use ferrywire_sys::Fd;
use ferrywire_sys::owner::{self, Owner};
use ferrywire_transport::Link;
use ferrywire_transport::tcp::TcpLink;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::poller::{Poller, Token};
use crate::connecting::Attempt;
use crate::connection::control::encode;
use crate::driver::Driver;
use crate::handshake::{Event, Handshake, Side, VERSIONS, not_own_user};
use crate::introduction::{
    Admitted, Appendix, Ends, Hello, Introduction, MAX_LABEL, Request, Welcome,
};
use crate::listen::{SOCKET_FLAGS, socket_for};
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

/// Past this many, a newcomer takes the place of the oldest that has had its chance.
const MOST_GUESTS: usize = 256;
const GUEST_CHANCE: Duration = Duration::from_millis(500);
/// The least time between two warnings that connections cannot be accepted.
const WARN_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Dial {
    /// As the caller gave it.
    pub name: String,
    /// Tried in order.
    pub addresses: Vec<SocketAddr>,
    pub token: Option<String>,
    pub limit: Duration,
    pub purpose: Purpose,
}

pub(crate) enum Purpose {
    Connect(Request),
    Join {
        driver: Arc<Driver>,
        rail: u32,
        /// How long the other host gets to take the connection, if less than the whole limit.
        reach_within: Option<Duration>,
    },
}

impl Purpose {
    pub fn fail(self, error: Error) {
        match self {
            Self::Connect(request) => request.attempt.resolve(Err(error)),
            Self::Join { driver, rail, .. } => {
                driver.with(|connection| connection.socket_joined(rail, Err(error.to_string())))
            }
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Connect(request) => request.attempt.is_resolved(),
            Self::Join { driver, .. } => driver.ended.get().is_some(),
        }
    }
}

/// What a socket becomes once the last of its handshake is sent.
enum Outcome {
    Accept(Admitted),
    Join(Arc<Driver>, u32),
    Welcomed(Welcome),
}

struct Greeting {
    socket: Fd,
    other_end: SocketAddr,
    handshake: Handshake,
    since: Instant,
    /// `None` for a guest, who dialled this engine.
    dial: Option<Dial>,
    has_spoken: bool,
    outcome: Option<Outcome>,
}

pub struct Lobby {
    node: Arc<Node>,
    listeners: Vec<Fd>,
    /// A listener is not armed, for want of room or of descriptors.
    is_paused: bool,
    warned_at: Option<Instant>,
    greetings: BTreeMap<u64, Greeting>,
    last_key: u64,
    /// Connections that are past their handshake, and their callers' deadlines.
    deadlines: Vec<(Instant, Arc<Attempt>, Error)>,
}

impl Lobby {
    pub fn new(node: Arc<Node>, listeners: Vec<Fd>, poller: &Poller) -> Self {
        let mut lobby = Self {
            node,
            listeners,
            is_paused: true,
            warned_at: None,
            greetings: BTreeMap::new(),
            last_key: 0,
            deadlines: Vec::new(),
        };
        lobby.resume(poller);
        lobby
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
            let is_full =
                self.greetings.values().filter(|greeting| greeting.dial.is_none()).count()
                    >= MOST_GUESTS;
            if is_full && !self.evict_a_guest() {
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
                (Ok(socket), Some(from)) => self.greet(socket, from, None, Instant::now(), poller),
                (Err(cause), _) if cause.kind() == io::ErrorKind::WouldBlock => break,
                (Err(cause), _)
                    if cause.kind() != io::ErrorKind::ConnectionAborted
                        && !self.evict_a_guest() =>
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

    fn evict_a_guest(&mut self) -> bool {
        let idlers = self
            .greetings
            .iter()
            .filter(|(_, guest)| guest.dial.is_none() && guest.since.elapsed() >= GUEST_CHANCE);
        let key = idlers.min_by_key(|(_, guest)| guest.has_spoken).map(|(key, _)| *key);
        key.and_then(|key| self.greetings.remove(&key)).is_some()
    }

    pub fn dial(&mut self, dial: Dial, poller: &Poller) {
        self.dial_next(dial, Instant::now(), lost("it has no address"), poller);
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
                Ok(socket) => return self.greet(socket, to, Some(dial), since, poller),
                Err(cause) => error = lost(cause),
            }
        }
        dial.purpose.fail(error.within(format!("cannot connect to {}", dial.name)));
    }

    fn greet(
        &mut self,
        socket: Fd,
        other_end: SocketAddr,
        dial: Option<Dial>,
        since: Instant,
        poller: &Poller,
    ) {
        let nonce = match crate::random() {
            Ok(nonce) => nonce,
            Err(error) => {
                return dial.into_iter().for_each(|dial| dial.purpose.fail(error.clone()));
            }
        };
        let _ = net::sockopt::set_tcp_nodelay(&socket, true);
        let (side, token) = match &dial {
            Some(dial) => (Side::Dialler, dial.token.clone()),
            None => (Side::Listener, self.node.config.token.clone()),
        };
        let handshake = Handshake::new(side, token, VERSIONS, nonce);
        self.last_key += 1;
        self.greetings.insert(
            self.last_key,
            Greeting {
                socket,
                other_end,
                handshake,
                since,
                dial,
                has_spoken: false,
                outcome: None,
            },
        );
        self.advance(self.last_key, poller);
    }

    pub fn advance(&mut self, key: u64, poller: &Poller) {
        let Some(mut greeting) = self.greetings.remove(&key) else { return };
        match greeting.exchange(&self.node) {
            Ok(Some(interest)) => {
                poller.arm(&greeting.socket, interest, Token::Greeting(key));
                self.greetings.insert(key, greeting);
                return;
            }
            Ok(None) => self.conclude(greeting),
            Err(error) => self.turn_away(greeting, error, poller),
        }
        self.resume(poller);
    }

    fn turn_away(&mut self, mut greeting: Greeting, error: Error, poller: &Poller) {
        // The other end learns the reason from what is left to send.
        let _ = greeting.flush();
        let Greeting { other_end, dial, since, .. } = greeting;
        match dial {
            Some(dial) if dial.name == other_end.to_string() => {
                self.dial_next(dial, since, error, poller)
            }
            Some(dial) => self.dial_next(dial, since, error.within(other_end), poller),
            None if error.kind() == ErrorKind::PeerLost => {
                tracing::debug!("dropped a connection from {other_end}: {error}")
            }
            None if error.kind() == ErrorKind::System => self.warn_of_shortage(&error),
            None => tracing::warn!("refused a connection from {other_end}: {error}"),
        }
    }

    fn conclude(&mut self, Greeting { socket, other_end, since, dial, outcome, .. }: Greeting) {
        let link = TcpLink::new(socket)
            .map(|link| Box::new(link) as Box<dyn Link>)
            .map_err(|cause| cause.to_string());
        let join = |driver: Arc<Driver>, rail, link| {
            driver.with(|connection| connection.socket_joined(rail, link))
        };
        match (outcome, dial) {
            (Some(Outcome::Accept(admitted)), _) => {
                drop(link.map(|link| admitted.start(&self.node, link)))
            }
            (Some(Outcome::Join(driver, rail)), _) => join(driver, rail, link),
            (Some(Outcome::Welcomed(welcome)), Some(Dial { name, limit, purpose, .. })) => {
                match (welcome, purpose) {
                    (Welcome::Joined, Purpose::Join { driver, rail, .. }) => {
                        join(driver, rail, link)
                    }
                    (Welcome::New { introduction, connection }, Purpose::Connect(request)) => {
                        let (attempt, sockets) = (request.attempt.clone(), vec![other_end]);
                        match link.map_err(lost).and_then(|link| {
                            request.start(&self.node, (connection, &introduction), link, sockets)
                        }) {
                            Ok(_) => self.deadlines.push((
                                since + limit,
                                attempt,
                                too_slow(&name, limit),
                            )),
                            Err(error) => attempt.resolve(Err(error)),
                        }
                    }
                    (Welcome::Refused(reason), purpose) => {
                        purpose.fail(Error::new(
                            ErrorKind::Unsupported,
                            format!("cannot connect to {name}: {}", printable(&reason)),
                        ));
                    }
                    (_, purpose) => purpose.fail(lost(format!("{name} answered another question"))),
                }
            }
            _ => {}
        }
    }

    pub fn tick(&mut self, now: Instant, poller: &Poller) {
        self.greetings.retain(|_, greeting| {
            !greeting.dial.as_ref().is_some_and(|dial| dial.purpose.is_abandoned())
        });
        let limit_of = |greeting: &Greeting| match &greeting.dial {
            Some(Dial { purpose: Purpose::Join { reach_within: Some(limit), .. }, .. })
                if net::getpeername(&greeting.socket).is_err() =>
            {
                *limit
            }
            // Later addresses get their share of the time.
            Some(dial) => dial.limit / (dial.addresses.len() as u32 + 1),
            None => self.node.config.timeout,
        };
        let late = self.greetings.iter().filter(|(_, greeting)| {
            now.saturating_duration_since(greeting.since) >= limit_of(greeting)
        });
        let late: Vec<_> = late.map(|(key, greeting)| (*key, limit_of(greeting))).collect();
        for (key, limit) in late {
            if let Some(greeting) = self.greetings.remove(&key) {
                self.turn_away(greeting, lost(format!("no answer within {limit:?}")), poller);
            }
        }
        for (_, attempt, error) in
            self.deadlines.extract_if(.., |(at, attempt, _)| *at <= now || attempt.is_resolved())
        {
            attempt.resolve(Err(error));
        }
        self.resume(poller);
    }

    pub fn close(&mut self, why: &Error) {
        let under_way =
            std::mem::take(&mut self.greetings).into_values().filter_map(|greeting| greeting.dial);
        under_way
            .chain(self.node.mailbox.close().dials)
            .for_each(|dial| dial.purpose.fail(why.clone()));
    }
}

impl Greeting {
    /// Goes as far as the socket allows. Gives what to wait for, or `None` when all is said.
    fn exchange(&mut self, node: &Node) -> Result<Option<EventFlags>> {
        loop {
            if !self.flush()? {
                return Ok(Some(EventFlags::OUT));
            }
            if self.outcome.is_some() {
                return Ok(None);
            }
            let mut buffer = [0; 4096];
            let wanted = self.handshake.wanted().min(buffer.len());
            let count = match net::recv(&self.socket, &mut buffer[..wanted], RecvFlags::empty()) {
                Ok((0, _)) => return Err(lost("it closed the connection during the handshake")),
                Ok((count, _)) => count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(Some(EventFlags::IN)),
                Err(cause) => return Err(lost(io::Error::from(cause))),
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
                (Some(Event::Trusted), Some(dial)) => self.say(node, &hello(node, &dial.purpose)),
                (Some(Event::Message(bytes)), Some(_)) => {
                    let (mut welcome, appendix) = decode(&bytes)?;
                    if let Welcome::New { introduction, .. } = &mut welcome {
                        introduction.take_in(appendix, self.ends()?)?;
                    }
                    self.outcome = Some(Outcome::Welcomed(welcome));
                }
                (Some(Event::Message(bytes)), None) => {
                    let (welcome, outcome) = match welcome(node, decode(&bytes)?, self.ends()?) {
                        Ok((welcome, outcome)) => (welcome, Ok(outcome)),
                        Err(error) => (Welcome::Refused(error.to_string()), Err(error)),
                    };
                    self.say(node, &welcome);
                    self.outcome = Some(outcome?);
                }
                _ => {}
            }
        }
    }

    fn say(&mut self, node: &Node, message: &impl serde::Serialize) {
        self.handshake.send(&encode(&(message, Appendix { timeout: node.config.timeout })));
    }

    /// As the kernel has them: dialling a wildcard reaches loopback.
    fn ends(&self) -> Result<Ends> {
        let read = || {
            let here = SocketAddr::try_from(net::getsockname(&self.socket)?)?.ip();
            let there = net::getpeername(&self.socket)?.ok_or(Errno::NOTCONN)?.try_into()?;
            io::Result::Ok(Ends { here, there })
        };
        read().map_err(lost)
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
            Ok(Owner::Closed) => Err(lost("it closed the connection during the handshake")),
            Ok(Owner::Unknown) => Err(not_own_user(unknown)),
            Err(cause) => match Errno::from_io_error(&cause) {
                Some(Errno::NOTCONN) => Err(lost(cause)),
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
                Err(cause) => return Err(lost(io::Error::from(cause))),
            }
        }
        Ok(true)
    }
}

fn hello(node: &Node, purpose: &Purpose) -> Hello {
    match purpose {
        Purpose::Connect(request) => {
            Hello::New { introduction: Introduction::of(node), label: request.label.clone() }
        }
        Purpose::Join { driver, rail, .. } => {
            Hello::Join { connection: driver.identity.id, rail: *rail }
        }
    }
}

fn welcome(
    node: &Node,
    (hello, appendix): (Hello, Option<Appendix>),
    ends: Ends,
) -> Result<(Welcome, Outcome)> {
    match hello {
        Hello::New { label, .. } if label.len() > MAX_LABEL => Err(lost("its label is oversized")),
        Hello::New { mut introduction, label } => {
            introduction.take_in(appendix, ends)?;
            let admitted = Admitted::new(node, &introduction, label)?;
            Ok((
                Welcome::New { introduction: Introduction::of(node), connection: admitted.id() },
                Outcome::Accept(admitted),
            ))
        }
        Hello::Join { connection, rail } => {
            let peers = node.peers();
            let mut open =
                peers.iter().filter(|peer| peer.identity.is_inbound && peer.ended.get().is_none());
            let driver = open
                .find(|peer| peer.identity.id == connection)
                .ok_or_else(|| lost("that connection is closed"))?;
            Ok((Welcome::Joined, Outcome::Join(driver.clone(), rail)))
        }
    }
}

fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<(T, Option<Appendix>)> {
    let (message, rest) =
        postcard::take_from_bytes(bytes).map_err(|_| lost("its introduction is malformed"))?;
    Ok((message, postcard::from_bytes(rest).ok()))
}

fn lost(cause: impl std::fmt::Display + 'static) -> Error {
    Error::lost(cause)
}

fn too_slow(name: &str, limit: Duration) -> Error {
    lost(format!("cannot connect to {name}: no transport came up within {limit:?}"))
}
