//! The engine under test, with its regions, its peer and its running operations.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ferrywire::{
    Access, Atomic, AtomicOp, Block, Cause, Connecting, Engine, Error, Lease, Listing, Lookup,
    Peer, Region, RemoteRegion, Settings, Then, Transfer, simulation,
};
use ferrywire_transport::{self as transport, Transport};

use crate::memory::{Guarded, LEN};
use crate::network::{Network, Nics, OURS, THEIRS};

/// The bits of an input's first byte.
pub mod setup {
    pub const LISTENS: u8 = 1;
    /// Its rails have remote access. Otherwise they are sockets.
    pub const RDMA: u8 = 2;
    /// Its writable memory is reached through the copier.
    pub const STAGED: u8 = 4;
    /// The input starts as soon as the handshake has ended.
    pub const EARLY: u8 = 8;
}

const TICK: Duration = Duration::from_millis(100);
/// Where this engine's own reads and receives may land.
const LANDING: std::ops::Range<usize> = 1024..3072;

pub struct Host {
    pub engine: Engine,
    pub network: Network,
    clock: Arc<AtomicU64>,
}

impl Host {
    pub fn new(network: &Network, side: usize, transports: &str) -> Self {
        let settings = Settings::new()
            .transports(transports)
            .timeout(Duration::from_secs(2))
            .notifications(true);
        let clock = Arc::<AtomicU64>::default();
        let open = |name: &str| match name {
            "tcp" => transport::open(name, &Default::default()),
            _ => Ok(Arc::new(Nics { network: network.clone(), side }) as Arc<dyn Transport>),
        };
        let engine = simulation::engine(&settings, &format!("host{side}"), clock.clone(), open);
        Self { engine: engine.expect("an engine"), network: network.clone(), clock }
    }

    /// Turns until nothing moves. True if anything did.
    pub fn settle(&self, peer: &Peer, runs_copies: bool) -> bool {
        let mut turns = 0;
        while (runs_copies && simulation::run_task(&self.engine)) | simulation::turn(peer) {
            turns += 1;
            assert!(turns < 1_000_000, "the engine is busy for ever");
        }
        check(peer.error());
        turns > 0
    }

    pub fn tick(&self, peer: &Peer) {
        self.clock.fetch_add(TICK.as_nanos() as u64, Relaxed);
        simulation::tick(peer);
    }

    /// Ends each dial with a new socket, which also goes to `other`.
    pub fn answer_dials(&self, peer: &Peer, other: Option<(&Peer, usize)>) {
        for (rail, _) in simulation::dials(&self.engine) {
            let mut ends = self.network.socket().map(Some);
            if let Some((other, side)) = other {
                simulation::socket_joined(other, rail, Ok(ends[side].take().unwrap()));
            }
            simulation::socket_joined(peer, rail, Ok(ends.into_iter().flatten().next().unwrap()));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.engine.close();
        // Mail keeps a connection alive, and no worker is there to throw it away.
        simulation::dials(&self.engine);
    }
}

fn check(error: Option<Error>) {
    if let Some(error) = error {
        assert_ne!(error.cause(), Some(Cause::Bug), "{error}");
    }
}

pub struct Scene {
    pub host: Host,
    pub peer: Peer,
    /// Dropping it would give the connection up.
    _attempt: Connecting,
    /// In the order of `memory`.
    regions: Vec<Region>,
    pub leases: Vec<Lease>,
    remote: Option<RemoteRegion>,
    transfers: Vec<Transfer>,
    lookups: Vec<Lookup>,
    listings: Vec<Listing>,
    /// Last, to outlive the engine.
    memory: [Guarded; 4],
}

impl Scene {
    /// A second engine sets the connection up, and is then cut off. `overhear` gets the network
    /// whenever this engine is about to read what that one has sent.
    pub fn new(setup: u8, mut overhear: impl FnMut(&Network)) -> Self {
        let has = |bit| setup & bit != 0;
        let network = Network::default();
        let transports = if has(setup::RDMA) { "rc,tcp" } else { "tcp" };
        let mut memory = [
            Guarded::new("writable", Access::ReadWrite, 0..LEN),
            Guarded::new("read-only", Access::ReadOnly, 0..0),
            Guarded::new("local", Access::Local, 0..0),
            Guarded::new("landing", Access::Local, LANDING),
        ];
        let [host, other] = [OURS, THEIRS].map(|side| Host::new(&network, side, transports));
        let register = |(index, memory): (usize, &mut Guarded)| {
            // SAFETY: the scene drops its engine before its memory.
            unsafe { memory.register(&host.engine, has(setup::STAGED) && index != 1) }
        };
        let regions = memory.iter_mut().enumerate().map(register).collect();
        other.engine.register("theirs", vec![0; LEN], Access::ReadWrite).expect("a region");

        let dialler = if has(setup::LISTENS) { THEIRS } else { OURS };
        let hosts = [&host, &other];
        let mut socket = network.socket();
        socket.swap(0, dialler);
        let addresses = [1, 2].map(|port| SocketAddr::from(([192, 0, 2, 2], port))).to_vec();
        let engines = [&hosts[dialler].engine, &hosts[1 - dialler].engine];
        let (attempt, mut peers) =
            simulation::connect(engines, socket, addresses).expect("a connection");
        peers.swap(0, dialler);

        let mut remote = None;
        if !has(setup::EARLY) {
            let mut settle = || loop {
                let listener = Some((&peers[1 - dialler], 1 - dialler));
                let moved = other.settle(&peers[THEIRS], true);
                overhear(&network);
                if !(host.settle(&peers[OURS], true) || moved) {
                    break;
                }
                hosts[dialler].answer_dials(&peers[dialler], listener);
                overhear(&network);
            };
            settle();
            let lookup = peers[OURS].start_lookup("theirs").expect("a look-up");
            let _theirs = ["writable", "read-only"].map(|name| peers[THEIRS].start_lookup(name));
            settle();
            remote = Some(lookup.try_wait().expect("an answer").expect("their region"));
        }
        // So that its goodbye does not arrive.
        network.cables().iter_mut().for_each(|cable| cable.is_stalled = true);
        drop(other);
        network.cables().iter_mut().for_each(|cable| cable.is_stalled = false);

        let [peer, _] = peers;
        let (transfers, lookups, listings) = Default::default();
        let leases = (0..3).map(|_| host.engine.lease().expect("a lease")).collect();
        Self {
            host,
            peer,
            _attempt: attempt,
            regions,
            leases,
            remote,
            transfers,
            lookups,
            listings,
            memory,
        }
    }

    pub const OPERATIONS: u8 = 16;

    pub fn start(&mut self, operation: u8) {
        let Self { peer, regions, .. } = self;
        let [_, read_only, _, landing] = &regions[..] else { unreachable!() };
        let (at, room) = (LANDING.start as u64, LANDING.len() as u64);
        let blocks = [Block::new(at, 0, 40), Block::new(at + 40, 2000, room - 40)];
        let add = Atomic::u64(AtomicOp::Add(1));
        // The peer is a script, which takes any name.
        let leased = Then::nothing().lease(self.leases[0].id());
        let started = match (operation % Self::OPERATIONS, &self.remote) {
            (0, _) => peer.receive(0, landing, at, room),
            (1, _) => peer.receive(1, landing, at + room - 16, 16),
            (2, _) => peer.send_bytes(0, b"small"),
            (3, _) => peer.send_bytes(1, &[1; 17 << 10]),
            (4, _) => peer.notify(b"note"),
            (5, _) => peer.flush(),
            (6, _) => return self.lookups.extend(peer.start_lookup("other")),
            (7, _) => return self.listings.extend(peer.start_listing("")),
            (_, None) => return,
            (8, Some(remote)) => peer.read(landing, remote, &blocks),
            (9, Some(remote)) => peer.read_then(landing, remote, &blocks[..1], Then::notify(b"n")),
            (10, Some(remote)) => peer.write(read_only, remote, &blocks),
            (11, Some(remote)) => {
                peer.write_then(read_only, remote, &blocks, Then::signal(remote, 8, add))
            }
            (12, Some(remote)) => peer.put(b"put", remote, 3),
            (13, Some(remote)) => peer.write_then(read_only, remote, &blocks, leased),
            (14, Some(remote)) => peer.read_then(landing, remote, &blocks, leased),
            (_, Some(remote)) => peer.atomic(remote, 0, add),
        };
        match started {
            Ok(transfer) => self.transfers.push(transfer),
            Err(error) => check(Some(error)),
        }
    }

    pub fn cancel(&self, which: u8) {
        self.transfers.iter().rev().nth(which.into()).into_iter().for_each(Transfer::cancel);
    }

    pub fn close_region(&mut self, which: u8) {
        let which = usize::from(which) % self.regions.len();
        self.regions[which].close().expect("a close");
        self.memory[which].forbid_changes();
    }

    pub fn close_lease(&self, which: u8) {
        self.leases[usize::from(which) % self.leases.len()].close().expect("a close");
    }

    /// Takes notifications, and uses the last region that was found from now on.
    pub fn collect(&mut self) {
        while let Ok(Some(_)) = self.host.engine.try_notification() {}
        let found = self.lookups.iter().rev().find_map(|lookup| lookup.try_wait()?.ok());
        self.remote = found.or(self.remote.take());
        self.peer.stats();
    }

    /// Closes the engine, and checks what is left.
    pub fn finish(self) {
        self.host.engine.close().expect("a close");
        check(self.peer.error());
        let transfers = self.transfers.iter().map(|it| it.try_wait().map(Result::err));
        let lookups = self.lookups.iter().map(|it| it.try_wait().map(Result::err));
        let listings = self.listings.iter().map(|it| it.try_wait().map(Result::err));
        let leases = self.leases.iter().map(|it| it.outcome().map(Result::err));
        for (index, outcome) in transfers.chain(lookups).chain(listings).chain(leases).enumerate() {
            check(outcome.unwrap_or_else(|| panic!("operation {index} outlives its engine")));
        }
        self.memory.iter().for_each(Guarded::check);
    }
}
