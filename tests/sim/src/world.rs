//! Two connected engines, their network and their clock.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrywire::{Engine, Peer, RemoteRegion, Result, Settings, Transfer, simulation};
use ferrywire_transport::{self as transport, Link, Port, Transport};

use super::link::{Plug, ReliableLink};
use super::network::{Condition, Limits, Path, PathId, Shared};
use super::provider::{Nics, port};

const TICK: Duration = Duration::from_millis(100);

/// Host 0 dials host 1.
#[derive(Clone)]
pub struct Layout {
    pub transports: &'static str,
    pub timeout: Duration,
    /// Host 1's, where that is another.
    pub listener_timeout: Option<Duration>,
    pub limits: Limits,
    pub ports: [Vec<Port>; 2],
    /// What reaches what.
    pub paths: BTreeMap<PathId, Path>,
    pub rdma_streams: bool,
    /// From host 0's memory to each of its ports.
    pub distances: Vec<u8>,
}

impl Layout {
    /// A handshake socket, and `count` isolated rails, each on its own subnet.
    pub fn rails(transports: &'static str, count: usize) -> Self {
        let host = |host: usize| {
            let nic =
                |rail| port(&format!("nic{rail}"), &[("v2", &format!("10.0.{rail}.{}", host + 1))]);
            (0..count).map(nic).collect()
        };
        let paths = (0..count).map(|rail| PathId::Ports(rail, rail)).chain([PathId::Socket(0)]);
        Self {
            transports,
            timeout: Duration::from_secs(10),
            listener_timeout: None,
            limits: Limits::default(),
            ports: [host(0), host(1)],
            paths: paths.map(|id| (id, Path::default())).collect(),
            rdma_streams: true,
            distances: Vec::new(),
        }
    }
}

pub struct World {
    pub engines: [Engine; 2],
    pub peers: [Peer; 2],
    /// A frozen host's engine does nothing. Its NICs carry on.
    pub frozen: [bool; 2],
    network: Shared,
    clock: Arc<AtomicU64>,
    tick: Duration,
    next_tick: Duration,
}

impl World {
    /// Connects the engines, or gives the dialler's error.
    pub fn new(seed: u64, layout: Layout) -> Result<Self> {
        let is_socket = |id: &&PathId| matches!(id, PathId::Socket(_));
        let sockets = (0..layout.paths.keys().filter(is_socket).count())
            .map(|index| SocketAddr::from(([0; 4], index as u16)))
            .collect();
        let (network, clock) = (
            Shared::new(seed, layout.limits, layout.paths, layout.ports),
            Arc::<AtomicU64>::default(),
        );
        let timeouts = [layout.timeout, layout.listener_timeout.unwrap_or(layout.timeout)];
        let tick = TICK.min(timeouts[0].min(timeouts[1]) / 10);
        let engine = |side: usize| {
            let settings = Settings::new()
                .transports(layout.transports)
                .timeout(timeouts[side])
                .notifications(true);
            simulation::engine(&settings, &format!("host{side}"), clock.clone(), |name| {
                if name == "tcp" {
                    return transport::open(name, &Default::default());
                }
                let distances = if side == 0 { layout.distances.clone() } else { Vec::new() };
                let nics = Nics {
                    network: network.clone(),
                    side,
                    is_reliable: name == "rc",
                    has_streams: layout.rdma_streams,
                    distances,
                };
                transport::Result::Ok(Arc::new(nics) as Arc<dyn Transport>)
            })
        };
        let engines = [engine(0)?, engine(1)?];
        let (connecting, peers) =
            simulation::connect(engines.each_ref(), socket(&network, 0), sockets)?;
        let mut world = Self {
            engines,
            peers,
            frozen: [false; 2],
            network,
            clock,
            tick,
            next_tick: Duration::ZERO,
        };
        world.run_until(layout.timeout * 2, |world| {
            world.peers[0].is_closed() || !world.peers[0].transport().is_empty()
        });
        connecting.try_wait().expect("connecting neither succeeded nor failed")?;
        Ok(world)
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.clock.load(Ordering::Relaxed))
    }

    pub fn set(&mut self, path: PathId, condition: Condition) {
        self.network.lock().set(path, condition);
    }

    /// Cuts every path for `time`. The sockets then stay silent for as long again.
    pub fn cut_for(&mut self, time: Duration) {
        let paths: Vec<_> = self.network.lock().paths.keys().copied().collect();
        paths.iter().for_each(|&path| self.set(path, Condition::Silent));
        self.run_for(time);
        paths.iter().for_each(|&path| self.set(path, Condition::Up));
        self.network.lock().back_off(time);
    }

    pub fn replace_port(&mut self, host: usize, index: usize, port: Port) {
        self.network.lock().ports[host][index] = port;
    }

    /// How often a path has been dialled.
    pub fn dials(&self, path: PathId) -> u64 {
        self.network.lock().dials.get(&path).copied().unwrap_or(0)
    }

    /// How many links either host still holds.
    pub fn links(&self) -> usize {
        self.network
            .lock()
            .cables
            .values()
            .flat_map(|cable| &cable.ends)
            .filter(|end| !end.is_dropped)
            .count()
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Runs until `done`, which is asked after everything that happens. False if `limit` passes first.
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&Self) -> bool) -> bool {
        let end = self.now() + limit;
        loop {
            self.settle();
            if done(self) {
                return true;
            }
            if self.now() >= end {
                return false;
            }
            let mut network = self.network.lock();
            network.now =
                network.next_event().unwrap_or(end).min(end).min(self.next_tick).max(network.now);
            self.clock.store(network.now.as_nanos() as u64, Ordering::Relaxed);
        }
    }

    pub fn wait(&mut self, transfer: &Transfer) -> Result<u64> {
        self.run_until(Duration::from_secs(600), |_| transfer.outcome().is_some());
        transfer.outcome().expect("a transfer hangs")
    }

    /// The other host's region, as `host` sees it.
    pub fn region(&mut self, host: usize, name: &str) -> Result<RemoteRegion> {
        let lookup = self.peers[host].start_lookup(name)?;
        self.run_until(Duration::from_secs(600), |_| lookup.try_wait().is_some());
        lookup.try_wait().expect("a lookup hangs")
    }

    /// Does all that is due now.
    fn settle(&mut self) {
        self.network.lock().deliver();
        let awake = || {
            self.peers.iter().zip(self.frozen).filter(|(_, frozen)| !frozen).map(|(peer, _)| peer)
        };
        let mut turns = 0;
        let run_tasks = || {
            let engines = self.engines.iter().zip(self.frozen).filter(|(_, frozen)| !frozen);
            engines.fold(false, |ran, (engine, _)| simulation::run_task(engine) | ran)
        };
        while awake().fold(run_tasks(), |moved, peer| simulation::turn(peer) | moved) {
            turns += 1;
            assert!(turns < 1_000_000, "the engines are busy for ever");
        }
        if self.now() >= self.next_tick {
            awake().for_each(simulation::tick);
            self.next_tick = self.now() + self.tick;
        }
        for (rail, to) in simulation::dials(&self.engines[0]) {
            self.dial(rail, to.port().into());
        }
    }

    fn dial(&self, rail: u32, index: usize) {
        let is_up = self.network.lock().paths[&PathId::Socket(index)].condition == Condition::Up;
        if !is_up || self.frozen[1] || self.peers[1].is_closed() {
            return simulation::socket_joined(&self.peers[0], rail, Err("refused".into()));
        }
        let [dialled, accepted] = socket(&self.network, index);
        simulation::socket_joined(&self.peers[1], rail, Ok(accepted));
        simulation::socket_joined(&self.peers[0], rail, Ok(dialled));
    }
}

fn socket(network: &Shared, index: usize) -> [Box<dyn Link>; 2] {
    let cable = network.lock().lay(PathId::Socket(index), "");
    [0, 1].map(|side| {
        ReliableLink::boxed(Plug { network: network.clone(), cable, side }, true, false)
    })
}
