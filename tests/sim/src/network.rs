//! The wires, and the NICs at their ends, which act without the engines.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::verbs::uc::Header;
use ferrywire_transport::{Error, ErrorKind, Link, Memory, Port};

use ferrywire_test_support::Random;

/// The port of each host whose NIC applies atomics.
pub const ATOMIC_PORT: usize = 0;
/// When an RDMA NIC gives up on a packet.
const RETRIES_EXCEEDED: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathId {
    /// A TCP rail. 0 is the handshake's.
    Socket(usize),
    /// From a port of the dialling host to one of the listening host.
    Ports(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// Nothing passes and nobody is told. Reliable packets come through late, once it is up again.
    Silent,
    /// As `Silent`, for what this host sends.
    Mute(usize),
    /// Packets are lost, and both ends are told.
    Down,
}

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub condition: Condition,
    pub bytes_per_second: f64,
    /// What the network lets one link have of that.
    pub link_bytes_per_second: f64,
    pub delay: Duration,
    pub jitter: Duration,
    /// The percentage of datagrams that is lost, and that is repeated.
    pub loss: u64,
    /// Only addresses of this class get through.
    pub only_class: Option<&'static str>,
}

impl Default for Path {
    fn default() -> Self {
        let (delay, jitter) = (Duration::from_micros(5), Duration::ZERO);
        Self {
            condition: Condition::Up,
            bytes_per_second: 12.5e9,
            link_bytes_per_second: f64::INFINITY,
            delay,
            jitter,
            loss: 0,
            only_class: None,
        }
    }
}

/// The sizes of every link.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub chunk: u64,
    pub window: u64,
    /// The most blocks posted and not complete.
    pub queue_depth: usize,
    /// The most of those that are reads. ConnectX and ionic NICs allow 16 on a queue pair.
    pub read_depth: usize,
    /// The most stream bytes sent and not read.
    pub stream_buffer: usize,
    pub lanes: u8,
    /// Whether an RDMA NIC reports a packet that it cannot deliver.
    pub retries_run_out: bool,
    /// Whether a queue pair says that its stream follows its writes.
    pub stream_follows_writes: bool,
    /// Whether a socket says that it leads to another host.
    pub crosses_network: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            chunk: 512 << 10,
            window: 2 << 20,
            queue_depth: 512,
            read_depth: usize::MAX,
            stream_buffer: 128 << 10,
            lanes: 1,
            retries_run_out: true,
            stream_follows_writes: true,
            crosses_network: false,
        }
    }
}

/// An offset or an address, and a length.
pub type Run = (usize, usize);

pub enum Packet {
    Bytes(Vec<u8>),
    HangUp,
    Write { key: u64, runs: Vec<Run>, bytes: Vec<u8> },
    Read { key: u64, runs: Vec<Run>, into: Vec<Run> },
    Done { into: Vec<Run>, bytes: Vec<u8> },
    Add { key: u64, offset: usize, value: u64 },
    Added { old: u64 },
    Refused,
}

impl Packet {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) | Self::Write { bytes, .. } | Self::Done { bytes, .. } => {
                bytes.len()
            }
            _ => 0,
        }
    }
}

/// A method of a reliable link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Send,
    Receive,
    Post,
    Poll,
}

#[derive(Default)]
pub struct End {
    pub is_dropped: bool,
    pub error: Option<Error>,
    pub arrived: VecDeque<u8>,
    pub has_hung_up: bool,
    /// Stream bytes from this end that the other has not read.
    pub unread: usize,
    pub completed: usize,
    pub fetched: VecDeque<u64>,
    /// Waiting for their turn on the path, with the times since when.
    queued: VecDeque<(Duration, Packet)>,
    /// When its last turn began, and the earliest that its link's own rate allows the next.
    last_turn: Duration,
    next_turn: Duration,
    /// On their way from this end, with their times of arrival.
    wire: VecDeque<(Duration, Packet)>,
    /// On their way to this end, in no order.
    pub datagrams: Vec<(Duration, Header, Vec<u8>)>,
    pub alarm: Option<Duration>,
    /// The method that is to panic, and after how many more calls.
    pub panics: Option<(Call, u32)>,
    /// For a link that is yet to be made at this end: see `ReliableLink::mapping`.
    pub mapper: Option<Box<dyn Link>>,
}

pub struct Cable {
    pub path: PathId,
    pub class: String,
    pub ends: [End; 2],
    /// Until when its retransmission timer keeps it silent.
    pub backed_off_until: Duration,
    /// A rate for this link alone, in the place of its path's for one link.
    pub bytes_per_second: Option<f64>,
}

impl Cable {
    /// Loses what is on it, and tells both ends.
    fn cut(&mut self) {
        for end in &mut self.ends {
            end.queued.clear();
            end.wire.clear();
            end.error.get_or_insert(match self.path {
                PathId::Socket(_) => Error::new(ErrorKind::HungUp, "connection reset"),
                PathId::Ports(..) => Error::failed("the port is down"),
            });
        }
    }
}

pub struct Network {
    pub now: Duration,
    pub random: Random,
    pub limits: Limits,
    pub paths: BTreeMap<PathId, Path>,
    pub ports: [Vec<Port>; 2],
    pub cables: BTreeMap<u64, Cable>,
    pub memories: BTreeMap<u64, Memory>,
    /// How often each path has been dialled.
    pub dials: BTreeMap<PathId, u64>,
    /// How often each host has registered a region on each port.
    pub registrations: BTreeMap<(usize, usize), u64>,
    /// The hosts' ports that register nothing.
    pub full_ports: Vec<(usize, usize)>,
    /// The offsets at which a NIC's requests have started in the remote region, ORed together.
    pub request_offsets: u64,
    /// The ends that have packets queued.
    waiting: BTreeSet<(u64, usize)>,
    free_at: BTreeMap<(PathId, usize), Duration>,
    last_id: u64,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Network>>);

impl Shared {
    pub fn new(
        seed: u64,
        limits: Limits,
        paths: BTreeMap<PathId, Path>,
        ports: [Vec<Port>; 2],
    ) -> Self {
        let (now, cables, memories, dials, free_at, last_id) = Default::default();
        let (registrations, full_ports, request_offsets, waiting) = Default::default();
        let random = Random(seed);
        Self(Arc::new(Mutex::new(Network {
            now,
            random,
            limits,
            paths,
            ports,
            cables,
            memories,
            dials,
            registrations,
            full_ports,
            request_offsets,
            waiting,
            free_at,
            last_id,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Network> {
        lock(&self.0)
    }
}

impl Network {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn lay(&mut self, path: PathId, class: &str) -> u64 {
        let id = self.next_id();
        *self.dials.entry(path).or_default() += 1;
        let (class, backed_off_until) = (class.to_owned(), Duration::ZERO);
        self.cables.insert(
            id,
            Cable {
                path,
                class,
                ends: Default::default(),
                backed_off_until,
                bytes_per_second: None,
            },
        );
        id
    }

    pub fn end(&mut self, cable: u64, side: usize) -> &mut End {
        &mut self.cables.get_mut(&cable).expect("a cable lives as long as either end").ends[side]
    }

    fn passes(&self, cable: &Cable, from: usize) -> bool {
        self.paths.get(&cable.path).is_some_and(|path| {
            path.only_class.is_none_or(|class| class == cable.class)
                && (path.condition == Condition::Up || path.condition == Condition::Mute(1 - from))
        })
    }

    /// When `len` bytes would arrive that take the path from `start` on, or once it is free.
    fn arrival(&mut self, (id, from): (PathId, usize), start: Duration, len: usize) -> Duration {
        let path = self.paths.get(&id).copied().unwrap_or_default();
        let free_at = self.free_at.entry((id, from)).or_default();
        *free_at =
            start.max(*free_at) + Duration::from_secs_f64(len as f64 / path.bytes_per_second);
        *free_at + path.delay + self.random.up_to(path.jitter)
    }

    pub fn transmit(&mut self, cable: u64, from: usize, packet: Packet) {
        let now = self.now;
        self.end(cable, from).queued.push_back((now, packet));
        self.waiting.insert((cable, from));
    }

    /// The earliest that an end's oldest queued packet can leave.
    fn next_turn(&self, cable: &Cable, from: usize) -> Option<Duration> {
        let end = &cable.ends[from];
        let since = end.queued.front()?.0;
        let free_at = self.free_at.get(&(cable.path, from)).copied().unwrap_or_default();
        Some(since.max(end.next_turn).max(free_at))
    }

    /// Sends the next packet whose turn comes by `limit`, and gives its end. The links of a path
    /// share its rate, a packet each in turn, as a port's queue pairs do.
    fn take_turn(&mut self, limit: Duration) -> Option<(u64, usize)> {
        let turn = |&(id, from): &(u64, usize)| {
            let cable = self.cables.get(&id)?;
            Some((self.next_turn(cable, from)?, cable.ends[from].last_turn, id, from))
        };
        let first = self.waiting.iter().filter_map(turn).min();
        let (start, _, id, from) = first.filter(|&(start, ..)| start <= limit)?;
        let Cable { path, bytes_per_second, .. } = self.cables[&id];
        let cap = self.paths.get(&path).copied().unwrap_or_default().link_bytes_per_second;
        let (_, packet) = self.end(id, from).queued.pop_front()?;
        let alone = Duration::from_secs_f64(packet.len() as f64 / bytes_per_second.unwrap_or(cap));
        let at = self.arrival((path, from), start, packet.len()).max(start + alone);
        let end = self.end(id, from);
        (end.last_turn, end.next_turn) = (start, start + alone);
        end.wire.push_back((at, packet));
        if end.queued.is_empty() {
            self.waiting.remove(&(id, from));
        }
        Some((id, from))
    }

    pub fn transmit_datagram(&mut self, cable: u64, from: usize, header: Header, bytes: &[u8]) {
        let loss = self.paths.get(&self.cables[&cable].path).map_or(0, |path| path.loss);
        let copies =
            1 + u64::from(self.random.percent(loss)) - u64::from(self.random.percent(loss));
        for _ in 0..if self.passes(&self.cables[&cable], from) { copies } else { 0 } {
            let at = self.arrival((self.cables[&cable].path, from), self.now, bytes.len());
            self.end(cable, 1 - from).datagrams.push((at, header, bytes.to_vec()));
        }
    }

    pub fn set(&mut self, id: PathId, condition: Condition) {
        self.paths.entry(id).or_default().condition = condition;
        let broken = self
            .cables
            .values_mut()
            .filter(|cable| cable.path == id && condition == Condition::Down);
        broken.for_each(Cable::cut);
    }

    pub fn reset(&mut self, place: usize) {
        let count = self.cables.len().max(1);
        self.cables.values_mut().nth(place % count).into_iter().for_each(Cable::cut);
    }

    /// Keeps every socket that exists now silent for this long, as TCP's back-off does after a cut.
    pub fn back_off(&mut self, time: Duration) {
        let is_socket = |cable: &&mut Cable| matches!(cable.path, PathId::Socket(_));
        for cable in self.cables.values_mut().filter(is_socket) {
            cable.backed_off_until = self.now + time;
        }
    }

    pub fn unplug(&mut self, id: u64, side: usize) {
        self.end(id, side).is_dropped = true;
        if let PathId::Socket(_) = self.cables[&id].path {
            self.transmit(id, side, Packet::HangUp);
        }
        if self.end(id, 1 - side).is_dropped {
            self.cables.remove(&id);
        }
    }

    /// When the oldest packet from one end arrives (true), or is given up (false).
    fn due(&self, cable: &Cable, from: usize) -> Option<(Duration, bool)> {
        let &(at, _) = cable.ends[from].wire.front()?;
        let is_rdma = matches!(cable.path, PathId::Ports(..));
        if self.passes(cable, from) && !(is_rdma && cable.ends[1 - from].is_dropped) {
            return Some((at.max(cable.backed_off_until), true));
        }
        let is_reported =
            is_rdma && self.limits.retries_run_out && cable.ends[from].error.is_none();
        is_reported.then_some((at + RETRIES_EXCEEDED, false))
    }

    /// The time of the next arrival, within these bounds. The engines have nothing to do at a
    /// packet's turn, so those are taken on the way.
    pub fn next_event(&mut self, earliest: Duration, latest: Duration) -> Duration {
        let mut next = self.next_arrival().map_or(latest, |at| at.min(latest));
        while let Some((id, from)) = self.take_turn(next.max(earliest)) {
            next = self.due(&self.cables[&id], from).map_or(next, |(at, _)| at.min(next));
        }
        next.max(earliest).max(self.now)
    }

    fn next_arrival(&self) -> Option<Duration> {
        let of_end = |cable: &Cable, side: usize| {
            let end = &cable.ends[side];
            let own = end
                .datagrams
                .iter()
                .map(|datagram| datagram.0)
                .chain(end.alarm)
                .filter(|&at| at > self.now)
                .min();
            own.into_iter().chain(self.due(cable, side).map(|(at, _)| at)).min()
        };
        self.cables.values().flat_map(|cable| [of_end(cable, 0), of_end(cable, 1)]).flatten().min()
    }

    pub fn deliver(&mut self) {
        let is_due = |&(id, from): &(u64, usize)| {
            self.due(&self.cables[&id], from).is_some_and(|(at, _)| at <= self.now)
        };
        let wires: Vec<_> =
            self.cables.keys().flat_map(|&id| [(id, 0), (id, 1)]).filter(is_due).collect();
        for (id, from) in wires {
            while let Some((_, arrives)) =
                self.due(&self.cables[&id], from).filter(|&(at, _)| at <= self.now)
            {
                if !arrives {
                    self.end(id, from).error = Some(Error::failed("retries exceeded"));
                } else if let Some((_, packet)) = self.end(id, from).wire.pop_front() {
                    self.arrive(id, 1 - from, packet);
                }
            }
        }
    }

    fn arrive(&mut self, id: u64, side: usize, packet: Packet) {
        let end = self.end(id, side);
        if end.is_dropped || end.error.is_some() {
            return;
        }
        let answer = match packet {
            Packet::Bytes(bytes) => return end.arrived.extend(bytes),
            Packet::HangUp => return end.has_hung_up = true,
            Packet::Refused => {
                return end.error =
                    Some(Error::new(ErrorKind::Refused { post: 0 }, "remote access error"));
            }
            Packet::Done { into, bytes } => {
                // SAFETY: the contract of `Link::post`, as this end is alive and has not reported it.
                unsafe { scatter(&bytes, &into) };
                return end.completed += 1;
            }
            Packet::Added { old } => {
                end.fetched.push_back(old);
                return end.completed += 1;
            }
            Packet::Add { key, offset, value } => self.add((id, side), key, offset, value),
            Packet::Write { key, runs, bytes } => self.translate(key, runs, true).map(|runs| {
                // SAFETY: registered memory is valid, and the runs are within it.
                unsafe { scatter(&bytes, &runs) };
                Packet::Done { into: Vec::new(), bytes: Vec::new() }
            }),
            Packet::Read { key, runs, into } => {
                // SAFETY: as above.
                let read = |runs: Vec<Run>| unsafe { gather(&runs) };
                self.translate(key, runs, false)
                    .map(|runs| Packet::Done { into, bytes: read(runs) })
            }
        };
        if answer.is_none() {
            self.end(id, side).error = Some(Error::failed("refused the peer's access"));
        }
        self.transmit(id, side, answer.unwrap_or(Packet::Refused));
    }

    fn add(&self, (id, side): (u64, usize), key: u64, offset: usize, value: u64) -> Option<Packet> {
        let PathId::Ports(dialler, listener) = self.cables[&id].path else { return None };
        assert_eq!([dialler, listener][side], ATOMIC_PORT, "an atomic came through another NIC");
        assert!(self.memories.get(&key)?.nic_atomics, "an atomic came for a CPU's word");
        let word = self.translate(key, vec![(offset, 8)], true)?;
        // SAFETY: registered memory is valid, and the word is within it.
        unsafe {
            let old = u64::from_ne_bytes(gather(&word).try_into().ok()?);
            scatter(&old.wrapping_add(value).to_ne_bytes(), &word);
            Some(Packet::Added { old })
        }
    }

    /// Turns offsets into addresses, as a NIC that checks keys does.
    fn translate(&self, key: u64, runs: Vec<Run>, writes: bool) -> Option<Vec<Run>> {
        let one = |(offset, len): Run| {
            let memory = self.memories.get(&key).filter(|memory| memory.writable || !writes)?;
            ((offset + len) as u64 <= memory.len).then_some((memory.address + offset, len))
        };
        runs.into_iter().map(one).collect()
    }
}

/// # Safety
/// The runs are readable addresses.
pub unsafe fn gather(runs: &[Run]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(runs.iter().map(|run| run.1).sum());
    for &(address, len) in runs.iter().filter(|run| run.1 > 0) {
        // SAFETY: the caller's contract; the simulation has one thread.
        bytes.extend_from_slice(unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len)
        });
    }
    bytes
}

/// Spreads `bytes` over as many of the runs as they fill.
///
/// # Safety
/// The runs are writable addresses.
pub unsafe fn scatter(mut bytes: &[u8], runs: &[Run]) {
    for &(address, len) in runs {
        let (part, rest) = bytes.split_at(len.min(bytes.len()));
        // SAFETY: the caller's contract.
        unsafe {
            std::ptr::copy(
                part.as_ptr(),
                std::ptr::with_exposed_provenance_mut(address),
                part.len(),
            )
        };
        bytes = rest;
    }
}
