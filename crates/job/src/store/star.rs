//! A store for launchers that have none: every rank connects to a short-lived engine of rank 0.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::{ARRIVALS, Channel, Store, unpublished};
use crate::launcher::{Root, Stated, is_loopback};
use crate::secret_socket::SecretSocket;
use crate::tree::Tree;
use crate::{Deadline, UniqueId, key, label};
use ferrywire::{ConnectOptions, Engine, Error, ErrorKind, Peer, Result, Settings, random_token};
use ferrywire_host::text::join_address;

/// How long a rank 0 without a key waits before it says that other hosts cannot join.
const SILENCE: Duration = Duration::from_secs(5);

pub struct Star {
    launcher: &'static str,
    place: (usize, usize),
    /// This host's address on the way to rank 0.
    interface: Option<IpAddr>,
    channel: Channel,
    links: Option<Tree>,
    values: HashMap<String, Vec<Vec<u8>>>,
}

impl Star {
    pub fn meet(job: &Stated, settings: &Settings, deadline: Deadline) -> Result<Self> {
        // Ranks of another job that shares the port are not counted.
        let name = digest(&format!("{} {} {}", job.launcher, job.id, job.size));
        let settings = settings.clone().transports("tcp").listen("127.0.0.1:0");
        let meeting = Meeting { job, name, settings, deadline };
        let (links, channel, interface) = match &job.root {
            Root::ThisHost => (meeting.on_this_host()?, Channel::Private, None),
            Root::At { host, port } => {
                let hint = |error: Error| {
                    let place = join_address(host, *port);
                    let message = format!("meeting at {place} (FERRYWIRE_JOB_ROOT): {error}");
                    Error::new(error.kind(), message)
                };
                let route = RootPath::to(host, *port, job.spans_hosts).map_err(hint)?;
                let (links, channel) = meeting.at(&route).map_err(hint)?;
                (links, channel, route.interface)
            }
            Root::Invited(id) => {
                let (links, interface) = meeting.by_id(id).map_err(|error| {
                    let message =
                        format!("meeting at {}, the unique id's address: {error}", id.root);
                    Error::new(error.kind(), message)
                })?;
                (links, Channel::Proved(id.secret()), interface)
            }
            Root::Unknown => {
                return Err(crate::invalid(
                    "the launcher does not say where rank 0 is: set FERRYWIRE_JOB_ROOT=HOST:PORT",
                ));
            }
        };
        let launcher = job.launcher;
        let place = (job.rank, job.size);
        Ok(Self { launcher, place, interface, channel, links: Some(links), values: HashMap::new() })
    }
}

fn digest(text: &str) -> String {
    key::hex(&Sha256::digest(text)[..12])
}

/// How this rank reaches rank 0's port.
struct RootPath {
    root: SocketAddr,
    /// This host's address on that route, unless it is loopback.
    interface: Option<IpAddr>,
    /// What rank 0 binds.
    listen: SocketAddr,
    /// Some ranks are certainly not on rank 0's host.
    crosses_hosts: bool,
}

impl RootPath {
    fn to(host: &str, port: u16, spans_hosts: bool) -> Result<Self> {
        let found =
            (host, port).to_socket_addrs().map_err(|error| crate::invalid(error.to_string()))?;
        let found: Vec<_> = found.collect();
        let root = found.into_iter().min_by_key(SocketAddr::is_ipv6);
        let root = root.ok_or_else(|| crate::invalid("the host has no address"))?;
        let any = if root.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
        // Connecting a datagram socket sends nothing, and shows the route's source address.
        let routed = UdpSocket::bind((any, 0))
            .and_then(|probe| probe.connect(root).and_then(|()| probe.local_addr()))
            .map(|address| address.ip());
        // A host's own name often resolves to loopback there, and to its real address elsewhere.
        let interface = routed.ok().filter(|ip| !ip.is_loopback());
        // Scripts give `localhost` to the first of several hosts.
        let stays_local = is_loopback(host) && !spans_hosts;
        let listen = if stays_local { root.ip() } else { interface.unwrap_or(any) };
        let is_elsewhere = UdpSocket::bind((root.ip(), 0)).is_err();
        let crosses_hosts = is_elsewhere || spans_hosts && !is_loopback(host);
        Ok(Self { root, interface, listen: SocketAddr::new(listen, port), crosses_hosts })
    }
}

struct Meeting<'a> {
    job: &'a Stated,
    name: String,
    settings: Settings,
    deadline: Deadline,
}

impl Meeting<'_> {
    /// Rank 0 hands out a free loopback port and a token on its secret socket.
    fn on_this_host(&self) -> Result<Tree> {
        if self.job.rank == 0 {
            let token = random_token()?;
            let engine = Engine::new(self.settings.clone().token(&token).advertise("127.0.0.1"))?;
            let _server = SecretSocket::start(&self.name, format!("{} {token}", engine.address()))?;
            return self.gather(engine, || ());
        }
        loop {
            if let Some(invitation) = SecretSocket::fetch(&self.name, self.deadline)
                && let Some((address, token)) = invitation.split_once(' ')
            {
                let engine = Engine::new(self.settings.clone().token(token))?;
                let root = self.dial(&engine, address, ConnectOptions::new())?;
                return Ok(self.leaf(engine, root));
            }
            self.deadline.nap(|| "rank 0 to join (FERRYWIRE_JOIN_TIMEOUT)".into())?;
        }
    }

    fn at(&self, route: &RootPath) -> Result<(Tree, Channel)> {
        if self.settings.is_insecure()? || self.settings.value("token").is_some() {
            return Ok((self.as_configured(route)?, Channel::Open));
        }
        let keyed = key::load().and_then(|key| key::derive(&key, &self.name));
        if route.crosses_hosts {
            keyed.clone()?;
        }
        // The ranks may all be on this host, where the secret socket needs no key.
        let socket_name = digest(&format!("{} {}", self.name, route.root));
        let (links, secret) = match self.job.rank {
            0 => self.admit(route, &socket_name, keyed)?,
            _ => self.apply(route, &socket_name, keyed)?,
        };
        Ok((links, Channel::Proved(secret)))
    }

    /// Also gives this host's address on the way to rank 0.
    fn by_id(mut self, id: &UniqueId) -> Result<(Tree, Option<IpAddr>)> {
        let route = RootPath::to(&id.root.ip().to_string(), id.root.port(), false)?;
        if self.job.rank == 0 && route.crosses_hosts {
            return Err(crate::invalid("the id must be made on rank 0's host"));
        }
        self.settings = self.settings.token(&id.secret());
        // Only that address is reserved, and a route to it may start from another.
        let route = RootPath { listen: id.root, ..route };
        Ok((self.as_configured(&route)?, route.interface))
    }

    /// With the token of the settings, or with none.
    fn as_configured(&self, route: &RootPath) -> Result<Tree> {
        if self.job.rank == 0 {
            let engine = Engine::new(self.settings.clone().listen(&route.listen.to_string()))?;
            return self.gather(engine, || ());
        }
        let engine = Engine::new(self.settings.clone())?;
        loop {
            match self.dial(&engine, &route.root.to_string(), ConnectOptions::new()) {
                Ok(root) => return Ok(self.leaf(engine, root)),
                Err(error) => self.await_retry(error)?,
            }
        }
    }

    /// Rank 0's side. It cannot tell a refused rank from a stranger, so it goes on waiting.
    fn admit(
        &self,
        route: &RootPath,
        socket_name: &str,
        keyed: Result<String>,
    ) -> Result<(Tree, String)> {
        let secret = keyed.clone().or_else(|_| random_token())?;
        let _server = match SecretSocket::start(socket_name, secret.clone()) {
            Err(error) if keyed.is_err() => return Err(error),
            // Ranks with the key do without, should another user have taken the name.
            server => server.ok(),
        };
        let settings = self.settings.clone().token(&secret).listen(&route.listen.to_string());
        let start = Instant::now();
        let mut no_key = keyed.err();
        let gathered = self.gather(Engine::new(settings)?, || {
            if let Some(error) = no_key.take_if(|_| start.elapsed() > SILENCE) {
                tracing::warn!("only ranks on rank 0's host can join: {error}");
            }
        });
        let links = gathered.map_err(|error| match error.kind() {
            ErrorKind::Timeout => Error::new(error.kind(), format!("{error}; {}", key::ADVICE)),
            _ => error,
        })?;
        Ok((links, secret))
    }

    /// The other ranks' side.
    fn apply(
        &self,
        route: &RootPath,
        socket_name: &str,
        keyed: Result<String>,
    ) -> Result<(Tree, String)> {
        // Without a key, a guess still shows when rank 0 is there.
        let own = keyed.clone().or_else(|_| random_token())?;
        let engine = Engine::new(self.settings.clone().token(&own))?;
        let mut was_refused = false;
        loop {
            let secret =
                SecretSocket::fetch(socket_name, self.deadline).unwrap_or_else(|| own.clone());
            let options = ConnectOptions::new().token(&secret);
            match self.dial(&engine, &route.root.to_string(), options) {
                Ok(root) => return Ok((self.leaf(engine, root), secret)),
                Err(error) if error.kind() != ErrorKind::AccessDenied => self.await_retry(error)?,
                // Rank 0 may have bound its secret socket since the last fetch.
                Err(_) if !was_refused => was_refused = true,
                Err(error) => {
                    keyed?;
                    return Err(key::refusal(format!(
                        "rank 0 has another key, or is another job's ({error})"
                    )));
                }
            }
        }
    }

    fn await_retry(&self, error: Error) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) {
            return Err(error);
        }
        self.deadline.nap(|| format!("rank 0 (FERRYWIRE_JOIN_TIMEOUT): {error}"))
    }

    fn dial(&self, engine: &Engine, address: &str, options: ConnectOptions) -> Result<Peer> {
        let options = options.label(&label(&self.name, self.job.rank));
        engine.start_connect(address, options)?.wait(self.deadline.left())
    }

    fn leaf(&self, engine: Engine, root: Peer) -> Tree {
        Tree::new(Arc::new(engine), self.job.rank, self.job.size, Some((0, root)), Vec::new())
    }

    fn gather(&self, engine: Engine, meanwhile: impl FnMut()) -> Result<Tree> {
        let size = self.job.size;
        let children = Tree::accept(&engine, &self.name, 1..size, self.deadline, meanwhile)?;
        Ok(Tree::new(Arc::new(engine), 0, size, None, children))
    }
}

impl Store for Star {
    fn name(&self) -> &'static str {
        self.launcher
    }

    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn channel(&self) -> Channel {
        self.channel.clone()
    }

    fn publish(&mut self, key: &str, value: &str, deadline: Deadline) -> Result<()> {
        let links = self.links.as_ref().ok_or_else(|| deadline.missed(ARRIVALS))?;
        self.values.insert(key.into(), links.all_gather(value.as_bytes(), deadline)?);
        Ok(())
    }

    fn get(&mut self, rank: usize, key: &str, _: Deadline) -> Result<String> {
        let value = self.values.get(key).and_then(|values| values.get(rank));
        Ok(String::from_utf8_lossy(value.ok_or_else(|| unpublished(rank, key))?).into_owned())
    }

    fn reachable_address(&self) -> String {
        SocketAddr::new(self.interface.unwrap_or([0; 4].into()), 0).to_string()
    }

    fn joined(&mut self) {
        self.links = None;
        self.values = HashMap::new();
    }
}
