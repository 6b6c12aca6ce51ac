//! What a session knows of its rails: which work, which carry data, and what is in flight on each.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use ferrywire_transport::{self as transport, Capabilities, PortPair, Position};

use super::ids::{OperationIndex, RailIndex};
use super::liveness::Liveness;
use super::pace::Pace;
use super::stopwatch::RailWatch;
use crate::latency::Latency;
use crate::stats::RailStats;
use crate::wire::control::RailId;
use crate::wire::frame::MAX_BULK;

/// The most that may be unacknowledged on one rail, whatever its link asks for.
pub const MAX_WINDOW: u64 = 64 << 20;
pub const MOST_RAILS: usize = 1024;
const LEAST_FLOW_WINDOW: u64 = 256 << 10;

/// A stretch of one operation's blocks that is on a rail.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub operation: OperationIndex,
    pub at: Position,
    pub bytes: u64,
    /// What it takes of the rail's window.
    pub cost: u64,
    /// Where its frame ends in the stream, if that points into its region.
    pub frame_end: u64,
    /// When it was started, if it is to be timed.
    pub started: Option<Duration>,
}

/// Something that the other end has yet to answer.
#[derive(Clone, Copy)]
pub enum Request {
    Probe,
    Chunk(Chunk),
    /// A NIC's atomic, as a chunk of no bytes. It is only ever posted.
    Addition(Chunk),
    /// The oldest ordered frame that has no answer.
    Ordered,
}

impl Request {
    #[inline]
    pub fn chunk(&self) -> Option<Chunk> {
        if let Self::Chunk(chunk) | Self::Addition(chunk) = self { Some(*chunk) } else { None }
    }
}

/// Why a rail is to be dropped.
pub struct Fault {
    pub cause: transport::Error,
    /// The path is sound, so it is dialled again at once.
    pub blameless: bool,
}

impl Fault {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: transport::Error::failed(cause), blameless: false }
    }

    pub fn blameless(cause: &str) -> Self {
        Self { blameless: true, ..Self::new(cause) }
    }

    pub fn still_using_region() -> Self {
        Self::blameless("it was still using a region that has been closed")
    }

    pub fn is_hang_up(&self) -> bool {
        self.cause.kind() == transport::ErrorKind::HungUp
    }
}

impl From<transport::Error> for Fault {
    fn from(cause: transport::Error) -> Self {
        Self { blameless: matches!(cause.kind(), transport::ErrorKind::Refused { .. }), cause }
    }
}

/// What never changes about a rail.
pub struct RailInfo {
    pub id: RailId,
    /// Its two ends.
    pub name: String,
    pub transport: &'static str,
    /// `None` for a socket.
    pub route: Option<PortPair>,
    pub can: Capabilities,
    /// Dropping its link counts as a copy: `handle_copy_ended` follows its `DropRail`.
    pub closes_slowly: bool,
    pub is_encrypted: bool,
    /// It is a socket to another host.
    pub crosses_network: bool,
    /// A frame that is sent after a write arrives only once that has landed.
    pub stream_follows_writes: bool,
}

pub struct RailState {
    pub info: RailInfo,
    /// False until it has answered a probe.
    pub is_up: bool,
    /// Its transport is the active one.
    pub carries_data: bool,
    /// Other lanes between its ports carry the bulk.
    pub is_for_messages: bool,
    /// It is a flow that is about to be given up, so it gets no more chunks.
    pub is_draining: bool,
    /// What it may have in flight, however slow it has been.
    least_window: u64,
    pub fault: Option<Fault>,
    /// Sent on the stream, oldest first.
    pub requests: VecDeque<Request>,
    /// Posted natively, oldest first.
    pub posts: VecDeque<Request>,
    /// The cost of the chunks in flight.
    pub backlog: u64,
    /// How much of the stream is known to have left.
    pub sent: u64,
    /// The link took nothing at the last post, and has completed nothing since.
    pub is_full: bool,
    /// It takes no large chunk at the moment.
    pub is_congested: bool,
    /// Another thread is using it, so it takes no chunk at the moment.
    pub is_busy: bool,
    /// The bytes that the copier is gathering for it.
    pub gathering: u64,
    /// What this round may add to a batch that it has begun, whatever the window.
    pub batch_room: u64,
    /// Acknowledgements that came on a message, and wait for the next turn so that its reader
    /// need not wait for them.
    pub late_acks: u16,
    pub pace: Pace,
    pub liveness: Liveness,
    pub watch: RailWatch,
    /// Once it is up: the dialler's number for its path, which a replacement has too.
    pub path: u16,
    pub bytes: u64,
}

impl RailState {
    #[inline]
    pub fn works(&self) -> bool {
        self.is_up && self.fault.is_none()
    }

    #[inline]
    pub fn works_for_data(&self) -> bool {
        self.works() && self.carries_data
    }

    pub fn is_socket(&self) -> bool {
        self.info.route.is_none()
    }

    pub fn lane(&self) -> u8 {
        self.info.route.as_ref().map_or(0, |route| route.lane)
    }

    /// The most that it may have in flight.
    #[inline]
    pub fn window(&self) -> u64 {
        match self.info.crosses_network {
            true => self.pace.window.clamp(self.least_window, MAX_WINDOW),
            false => self.info.can.window,
        }
    }

    #[inline]
    pub fn awaits_answer(&self) -> bool {
        !self.requests.is_empty() || !self.posts.is_empty()
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.requests.iter().chain(&self.posts).filter_map(Request::chunk)
    }

    pub fn posted_chunks(&self) -> impl Iterator<Item = Chunk> {
        self.posts.iter().filter_map(Request::chunk)
    }
}

#[derive(Default)]
pub struct Rails {
    all: Vec<Option<RailState>>,
    /// The transport that was agreed, and the one of the sockets if both ends allow it for data.
    selected: Option<(&'static str, Option<&'static str>)>,
    /// The transport whose rails carry data now.
    pub active: &'static str,
    data_rails: usize,
    has_faults: bool,
    wants_stamp: bool,
    /// Rises whenever a rail comes, goes or changes its role.
    pub generation: u64,
    /// One for each path that has worked.
    records: BTreeMap<u16, RailStats>,
}

impl Rails {
    pub fn add(&mut self, mut info: RailInfo, megabits: u64) -> RailIndex {
        info.can.chunk = info.can.chunk.clamp(1, MAX_BULK);
        info.can.window = info.can.window.clamp(1, MAX_WINDOW);
        // A new flow is taken to be as fast as the others, or they would all wait for it.
        let is_alike = |rail: &&RailState| rail.info.crosses_network && info.crosses_network;
        let pace = self.iter().find(is_alike).map_or(Pace::new(megabits), |it| it.pace.guess());
        let index = self.all.iter().position(Option::is_none).unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() - 1
        });
        self.all[index] = Some(RailState {
            least_window: info.can.window,
            info,
            is_up: false,
            carries_data: false,
            is_for_messages: false,
            is_draining: false,
            fault: None,
            requests: VecDeque::new(),
            posts: VecDeque::new(),
            backlog: 0,
            sent: 0,
            is_full: false,
            is_congested: false,
            is_busy: false,
            gathering: 0,
            batch_room: 0,
            late_acks: 0,
            pace,
            liveness: Liveness::default(),
            watch: RailWatch::default(),
            path: 0,
            bytes: 0,
        });
        self.assign_roles();
        RailIndex(index)
    }

    /// A rail has been proven, and may carry data.
    pub fn bring_up(&mut self, index: RailIndex, path: u16, peer: &str) {
        let rail = &mut self[index];
        if std::mem::replace(&mut rail.is_up, true) {
            return;
        }
        rail.path = path;
        let name = rail.info.name.clone();
        let RailInfo { transport, is_encrypted: encrypted, .. } = rail.info;
        let old = self.records.get(&path).map(|old| (old.bytes, old.failures, old.latency));
        let (bytes, failures, latency) = old.unwrap_or_default();
        if failures > 0 {
            tracing::info!("peer {peer}: the {transport} rail {name} is back");
        } else {
            tracing::debug!("peer {peer}: the {transport} rail {name} is up");
        }
        let oldest = Duration::ZERO;
        self.records.insert(
            path,
            RailStats { name, transport, up: true, encrypted, bytes, failures, latency, oldest },
        );
        self.assign_roles();
    }

    /// Takes a rail out. It counts as a failure if it has a fault.
    pub fn remove(&mut self, index: RailIndex) -> Option<RailState> {
        let rail = self.all.get_mut(index.0)?.take()?;
        let has_replacement = self.iter().any(|other| other.is_up && other.path == rail.path);
        if let Some(record) = self.records.get_mut(&rail.path).filter(|_| rail.is_up) {
            record.up = has_replacement;
            record.failures += u64::from(rail.fault.is_some());
            record.bytes += rail.bytes;
            record.latency.add(&rail.watch.latency);
            if rail.is_socket() && rail.fault.as_ref().is_some_and(|fault| fault.blameless) {
                record.failures -= 1;
                self.fold_record(rail.path);
            }
        }
        while self.all.pop_if(|slot| slot.is_none()).is_some() {}
        self.assign_roles();
        Some(rail)
    }

    /// The count of flows to each address is to go `from` one `to` another. The newest go first.
    pub fn drain_flows(&mut self, from: u8, to: u8) {
        let mut flows = self.indices(|rail| rail.works_for_data() && rail.info.crosses_network);
        flows.sort_by_key(|&index| self[index].path);
        let kept = (flows.len() * usize::from(to)).div_ceil(from.into());
        for (place, index) in flows.into_iter().enumerate() {
            self[index].is_draining = place >= kept;
        }
        self.generation += 1;
    }

    /// These flows are no longer wanted. Those that are up are forgotten when they are dropped.
    pub fn retire(&mut self, paths: &[u16]) {
        for &path in paths {
            if self.records.get(&path).is_some_and(|record| !record.up) {
                self.fold_record(path);
            }
        }
    }

    /// A flow is no longer needed, so the first socket takes over its counts.
    fn fold_record(&mut self, path: u16) {
        let Some(old) = self.records.remove(&path) else { return };
        let empty = RailStats { bytes: 0, failures: 0, latency: Latency::default(), ..old };
        let first = self.records.entry(0).or_insert(empty);
        first.latency.add(&old.latency);
        first.bytes += old.bytes;
        first.failures += old.failures;
    }

    /// Marks a rail to be dropped. The first fault stands.
    #[cold]
    pub fn fail(&mut self, index: RailIndex, fault: Fault) {
        if let Some(rail) = self.get_mut(index) {
            rail.fault.get_or_insert(fault);
            self.has_faults = true;
        }
    }

    #[inline]
    pub fn has_faults(&self) -> bool {
        self.has_faults
    }

    pub fn next_faulty(&mut self) -> Option<RailIndex> {
        let found = self.indices(|rail| rail.fault.is_some()).first().copied();
        self.has_faults = found.is_some();
        found
    }

    pub fn select(&mut self, transport: &'static str, fallback: Option<&'static str>) {
        self.selected = Some((transport, fallback));
        self.assign_roles();
    }

    /// The selected transport is active while it has a rail, and else the fallback.
    fn assign_roles(&mut self) {
        self.generation += 1;
        let Some((selected, fallback)) = self.selected else { return };
        let has_rail = self.iter().any(|rail| rail.works() && rail.info.transport == selected);
        let active = fallback.filter(|_| !has_rail).unwrap_or(selected);
        self.active = active;
        self.iter_mut().for_each(|rail| rail.carries_data = rail.info.transport == active);
        self.data_rails = self.iter().filter(|rail| rail.works_for_data()).count();

        let mut top_lanes = BTreeMap::new();
        let working = self.iter().filter(|rail| rail.works());
        for route in working.filter_map(|rail| rail.info.route.as_ref()) {
            let top = top_lanes.entry((route.local_port, route.remote_port)).or_default();
            *top = route.lane.max(*top);
        }
        let is_alone = self.data_rails <= 1;
        for rail in self.iter_mut() {
            let window = rail.info.can.window;
            let top_lane = (rail.info.route.as_ref())
                .and_then(|route| top_lanes.get(&(route.local_port, route.remote_port)));
            rail.is_for_messages = top_lane.is_some_and(|&top| top >= 2) && rail.lane() == 0;
            rail.least_window = if is_alone { window } else { window.min(LEAST_FLOW_WINDOW) };
        }
    }

    #[inline]
    pub fn data_rails(&self) -> usize {
        self.data_rails
    }

    /// Whether several rails may share a transfer.
    #[inline]
    pub fn may_stripe(&self) -> bool {
        self.data_rails > 1 || self.all.len() > 2
    }

    /// The rail for ordered frames: one that carries data, and else the `present` one.
    pub fn best_stream(&self, present: Option<RailIndex>) -> Option<RailIndex> {
        let streams = self.entries().filter(|(_, rail)| rail.works() && rail.info.can.stream);
        let best =
            streams.min_by_key(|&(index, rail)| (!rail.carries_data, Some(index) != present));
        best.map(|(index, _)| index)
    }

    pub fn are_all_paths_up(&self) -> bool {
        self.records.values().all(|record| record.up)
    }

    /// Adds a request that carries some of a transfer, and may time it.
    #[inline]
    pub fn push(&mut self, index: RailIndex, request: Request, is_post: bool) {
        let rail = &mut self[index];
        let queue = if is_post { &mut rail.posts } else { &mut rail.requests };
        queue.push_back(request);
        if rail.watch.sent(is_post, queue.len()) {
            self.wants_stamp = true;
        }
    }

    /// Takes the oldest request of a queue, which has its answer.
    #[inline]
    pub fn pop(&mut self, index: RailIndex, is_post: bool) -> Option<Request> {
        let rail = self.all.get_mut(index.0)?.as_mut()?;
        if rail.watch.answered(is_post) {
            self.wants_stamp = true;
        }
        if is_post { rail.posts.pop_front() } else { rail.requests.pop_front() }
    }

    #[inline]
    pub fn wants_stamp(&self) -> bool {
        self.wants_stamp
    }

    pub fn stamp(&mut self, now: Duration) {
        if std::mem::take(&mut self.wants_stamp) {
            self.iter_mut().for_each(|rail| rail.watch.stamp(now));
        }
    }

    /// `oldest` gives the age of the oldest transfer on a rail.
    pub fn stats(&self, oldest: impl Fn(RailIndex, &RailState) -> Duration) -> Vec<RailStats> {
        let mut records = self.records.clone();
        for (index, rail) in self.entries().filter(|(_, rail)| rail.is_up) {
            records.entry(rail.path).and_modify(|record| {
                record.bytes += rail.bytes;
                record.latency.add(&rail.watch.latency);
                record.oldest = record.oldest.max(oldest(index, rail));
            });
        }
        records.into_values().collect()
    }

    pub fn find(&self, id: RailId) -> Option<RailIndex> {
        self.entries().find(|(_, rail)| rail.info.id == id).map(|(index, _)| index)
    }

    pub fn indices(&self, which: impl Fn(&RailState) -> bool) -> Vec<RailIndex> {
        self.entries().filter(|(_, rail)| which(rail)).map(|(index, _)| index).collect()
    }

    /// One more than the highest index in use.
    #[inline]
    pub fn span(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn get(&self, index: RailIndex) -> Option<&RailState> {
        self.all.get(index.0)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, index: RailIndex) -> Option<&mut RailState> {
        self.all.get_mut(index.0)?.as_mut()
    }

    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = (RailIndex, &RailState)> {
        self.all
            .iter()
            .enumerate()
            .filter_map(|(index, rail)| Some((RailIndex(index), rail.as_ref()?)))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &RailState> {
        self.all.iter().flatten()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RailState> {
        self.all.iter_mut().flatten()
    }
}

impl Index<RailIndex> for Rails {
    type Output = RailState;

    #[inline]
    fn index(&self, index: RailIndex) -> &RailState {
        self.get(index).expect("the rail has not been dropped")
    }
}

impl IndexMut<RailIndex> for Rails {
    #[inline]
    fn index_mut(&mut self, index: RailIndex) -> &mut RailState {
        self.get_mut(index).expect("the rail has not been dropped")
    }
}
