//! Two connected engines, their network and their clock.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrywire::{Engine, Peer, RemoteRegion, Result, Settings, Transfer, simulation};
use ferrywire_test_support::Random;
use ferrywire_transport::{self as transport, Link, Port, Transport};

use super::link::{Plug, ReliableLink};
use super::network::{Call, Condition, Limits, Path, PathId, Shared};
use super::provider::{Kind, Nics, port};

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
    /// From each host's memory to each of its ports.
    pub distances: [Vec<u8>; 2],
    /// The longest wait for the next task or step of a copy. With none, they run at once.
    pub task_delay: Duration,
    /// The least time between the engines' turns. With none, they see each packet as it arrives.
    pub turn_every: Duration,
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
            distances: Default::default(),
            task_delay: Duration::ZERO,
            turn_every: Duration::ZERO,
        }
    }
}

/// The distances of a GPU that shares a PCI switch with one of so many ports, on one of two sockets.
pub fn beside(port: usize, ports: usize) -> Vec<u8> {
    let socket = |port: usize| 2 * port / ports;
    let distance = |other| {
        if other == port {
            0
        } else if socket(other) == socket(port) {
            3
        } else {
            5
        }
    };
    (0..ports).map(distance).collect()
}

pub struct World {
    pub engines: [Engine; 2],
    pub peers: [Peer; 2],
    /// A frozen host's engine does nothing. Its NICs carry on.
    pub frozen: [bool; 2],
    /// The hosts whose tasks and copies wait, while their engines carry on.
    pub stalled: [bool; 2],
    /// How many steps of mapped copies have been taken, and how many tasks of the pools have run.
    pub copy_steps: u64,
    pub tasks: u64,
    /// A second connection's ends, and its first cable.
    bystanders: Option<([Peer; 2], u64)>,
    task_delay: Duration,
    turn_every: Duration,
    next_task: Option<Duration>,
    random: Random,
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
                let distances = layout.distances[side].clone();
                let kind = match name {
                    "rc" => Kind::Reliable,
                    "uc" => Kind::Lossy,
                    _ => Kind::Mapping,
                };
                let nics = Nics {
                    network: network.clone(),
                    side,
                    kind,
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
            stalled: [false; 2],
            copy_steps: 0,
            tasks: 0,
            bystanders: None,
            task_delay: layout.task_delay,
            turn_every: layout.turn_every,
            next_task: None,
            random: Random(!seed),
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

    /// Makes a second connection between the engines. It dials no further sockets.
    pub fn connect_bystanders(&mut self) -> [Peer; 2] {
        let first_cable = self.network.lock().next_id();
        let (engines, links) = (self.engines.each_ref(), socket(&self.network, 0));
        let (connecting, peers) = simulation::connect(engines, links, Vec::new()).expect("open");
        self.bystanders = Some((peers.clone(), first_cable));
        self.run_until(Duration::from_secs(600), |_| connecting.try_wait().is_some());
        connecting.try_wait().expect("connecting hangs").expect("a sound network connects");
        peers
    }

    /// Makes each of a host's links of the first connection panic in `call`, `after` more calls.
    pub fn plant_bug(&mut self, host: usize, call: Call, after: u32) {
        let end = self.bystanders.as_ref().map_or(u64::MAX, |(_, first_cable)| *first_cable);
        for (_, cable) in self.network.lock().cables.range_mut(..end) {
            cable.ends[host].panics = Some((call, after));
        }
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

    /// The ports on which a host has tried to register a region.
    pub fn registering_ports(&self, host: usize) -> Vec<usize> {
        let network = self.network.lock();
        network.registrations.keys().filter(|key| key.0 == host).map(|key| key.1).collect()
    }

    /// Makes a port refuse every registration from now on.
    pub fn fill_port(&mut self, host: usize, port: usize) {
        self.network.lock().full_ports.push((host, port));
    }

    /// The largest power of two at whose multiples all of the NICs' requests have started.
    pub fn request_alignment(&self) -> u64 {
        1 << self.network.lock().request_offsets.trailing_zeros().min(63)
    }

    /// Gives the newest link a rate of its own.
    pub fn slow_newest_link(&mut self, bytes_per_second: f64) {
        let mut network = self.network.lock();
        let newest = network.cables.values_mut().next_back().expect("there is a link");
        newest.bytes_per_second = Some(bytes_per_second);
    }

    /// Resets one link, counting from the oldest.
    pub fn reset_link(&mut self, place: usize) {
        self.network.lock().reset(place);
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
            let limit = self.next_task.into_iter().fold(end.min(self.next_tick), Duration::min);
            let earliest = limit.min(network.now + self.turn_every);
            network.now = network.next_event(earliest, limit);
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
        self.turn_until_idle();
        if self.now() >= self.next_tick {
            self.awake().for_each(simulation::tick);
            self.next_tick = self.now() + self.tick;
        }
        if !self.task_delay.is_zero() {
            self.run_due_task();
        }
        for (rail, to) in simulation::dials(&self.engines[0]) {
            self.dial(rail, to.port().into());
        }
    }

    fn awake(&self) -> impl Iterator<Item = &Peer> {
        let bystanders = self.bystanders.iter().flat_map(|(peers, _)| peers);
        let peers = self.peers.iter().chain(bystanders).zip(self.frozen.into_iter().cycle());
        peers.filter(|(_, frozen)| !frozen).map(|(peer, _)| peer)
    }

    fn turn_until_idle(&mut self) {
        for _ in 0..1_000_000 {
            let ran = self.task_delay.is_zero() && self.run_task();
            if !self.awake().fold(ran, |moved, peer| simulation::turn(peer) | moved) {
                return;
            }
        }
        panic!("the engines are busy for ever");
    }

    /// Anything that happens may leave a task, so it is followed by a look for one.
    fn run_due_task(&mut self) {
        let now = self.now();
        if self.next_task.take_if(|at| *at <= now).is_some() {
            if !self.run_task() {
                return;
            }
            self.turn_until_idle();
        }
        self.next_task.get_or_insert_with(|| now + self.random.up_to(self.task_delay));
    }

    /// Runs one task, or one step of a copy, on either host. False if there is none.
    fn run_task(&mut self) -> bool {
        let first = self.random.below(4);
        (first..first + 4).any(|choice| {
            let host = choice % 2;
            if self.frozen[host] || self.stalled[host] {
                return false;
            }
            let (ran, count) = match choice / 2 % 2 {
                0 => (simulation::run_task(&self.engines[host]), &mut self.tasks),
                _ => (simulation::copy_step(&self.peers[host]), &mut self.copy_steps),
            };
            *count += u64::from(ran);
            ran
        })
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
