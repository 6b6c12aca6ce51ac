//! What a connection holds, and what other threads may do to it without its locks.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use ferrywire_sys::copy::prefetch_for_write;
use ferrywire_sys::sync::lock;
use ferrywire_transport::{Direction, Link, Offer, Port};

use super::buffers::{FileBuffers, Packing};
use super::handover::{Handover, pending};
use super::slots::Slots;
use super::spread::Spread;
use crate::completion::Completion;
use crate::copier::{Copied, CopyQueue, Order, Outcome, SteppedCopy};
use crate::error::{Error, Result};
use crate::memory::RegionCore;
use crate::rail::Rail;
use crate::runtime::dial::Attempt;
use crate::runtime::inbox::Sender;
use crate::runtime::mailbox::Mail;
use crate::runtime::node::Shared;
use crate::runtime::providers::describe_rail;
use crate::runtime::wakers::WakerList;
use crate::session::{Choice, Chunk, Config, DialPlan, Linking, RailIndex, Session, Timing};
use crate::stats::Counters;
use crate::wire::control::{Declined, FileFault, OperationId, RailId};
use crate::wire::frame::{Header, Verdict};
use crate::wire::hello::Features;

pub(crate) type Node = Shared<Connection>;

/// A longer gap between ticks is a pause.
pub const LONGEST_GAP: Duration = Duration::from_millis(250);

/// What never changes about a connection.
pub(crate) struct Identity {
    pub id: u128,
    /// The other engine's.
    pub address: String,
    pub label: Vec<u8>,
    pub is_inbound: bool,
    pub takes_notifications: bool,
    /// The other engine's, if it has told.
    pub timeout: Option<Duration>,
    /// What the handshake agreed on.
    pub version: u16,
    pub features: Features,
    /// For dialling further sockets.
    pub token: Option<String>,
}

/// What workers and callers tell each other. Lost updates do no harm.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Signals {
    /// Rises as callers drive the connection.
    pub effort: AtomicU32,
    /// Rises with what a caller is waiting for, or is likely to follow up.
    pub work: AtomicU64,
    /// The caller that drove it has gone to sleep.
    pub handed_back: AtomicBool,
}

/// Work that went straight through a mapping, and never saw the session.
#[derive(Default)]
struct Direct {
    written: AtomicU64,
    read: AtomicU64,
    transfers: AtomicU64,
}

/// How a frame goes on once the copier has done its part.
pub enum Resume {
    Reply(Header),
    /// It needed no copy, and its answer has waited for its turn.
    Decided(Header, Verdict),
    /// With the rest of an ordered frame.
    Written(Header, Vec<u8>),
    Applied(Header),
    Landed(OperationId),
    /// It is no frame: the rail's link has been dropped.
    Dropped,
}

/// A link that another thread is dropping.
pub struct Dropping {
    pub rail: RailId,
    /// It was working on some of a region.
    pub borrows: bool,
    /// The acknowledgement of the peer's fence, with its rail and its weight there.
    pub answer: Option<(RailId, u64, Resume)>,
}

type Made<T> = std::result::Result<T, Declined>;

/// Something that another thread has finished.
pub enum Input {
    /// With the frame's weight on its rail.
    Copied(RailId, u64, Resume, Outcome),
    Delivered(OperationId, Outcome),
    /// With the table of its frame.
    Gathered((OperationId, RailId, Chunk), Vec<u8>, Outcome),
    MappedCopies(Vec<(OperationId, Copied)>),
    FileServed(OperationId, Option<FileFault>),
    Buffer(OperationId, Option<Arc<RegionCore>>),
    Socket(RailId, Made<Box<dyn Link>>),
    Offered(Linking, Made<(Box<dyn Offer>, Vec<u8>)>),
    Answered(Linking, Made<(Box<dyn Link>, Vec<u8>)>),
    Completed(Linking, Made<Box<dyn Link>>),
    Ports(usize, Vec<Port>),
    /// Whoever asked for the connection has stopped waiting.
    Unwanted,
}

/// What the session's lock guards.
pub struct Core {
    pub session: Session,
    /// The copier's jobs, the mapped copies and the drops whose ends have yet to be taken in.
    pub copies: usize,
    pub dropping: Vec<Dropping>,
    /// Those who wait for an outcome that a drop holds back.
    pub late_wakers: Vec<Waker>,
    /// The rails that are not read until a copy has ended.
    pub suspended: Vec<RailIndex>,
    pub mapped: HashMap<OperationId, Arc<SteppedCopy>>,
    /// Jobs that start when the lock is released.
    pub orders: Vec<Order>,
    /// Half links that wait for the peer's answer.
    pub offers: HashMap<RailId, Box<dyn Offer>>,
    pub parked: Vec<Rail>,
    pub attempt: Option<Arc<Attempt<Connection>>>,
    /// The generation of the rails for which the slots were last marked as polled.
    pub generation: u64,
    pub submissions: u32,
    /// It has ended, its last copy too, and has left the engine's list.
    pub is_retired: bool,
    /// The addresses that the session was last told of, and when to look again.
    pub addresses: (Vec<SocketAddr>, Duration),
    /// After a panic: the operations to fail once no copy runs.
    pub abandoned: Option<Vec<(Arc<Completion>, Vec<Waker>)>>,
}

impl Core {
    /// Whether a link that is being dropped may still use the memory of an operation that has
    /// ended. Its own chunks end only with its fence, unless the connection ends.
    #[inline]
    pub fn withholds_outcomes(&self) -> bool {
        self.dropping.iter().any(|link| link.borrows || self.session.error().is_some())
    }
}

pub(crate) enum Cooling {
    /// The worker is rid of it. Its links want a turn after this long at the latest.
    Done(Option<Duration>),
    HasWork,
}

pub(crate) struct Connection {
    pub node: Arc<Node>,
    /// Its place among the engine's peers.
    pub serial: u64,
    pub identity: Identity,
    pub signals: Signals,
    /// Set once the connection is established.
    pub transport: OnceLock<&'static str>,
    pub ended: OnceLock<Error>,
    pub end_wakers: WakerList,
    pub(super) core: Mutex<Core>,
    pub(super) slots: Slots,
    pub(super) handover: Handover,
    pub(super) spread: Spread,
    /// The links that have left their rails, and still exist.
    pub(super) undropped: AtomicUsize,
    pub(super) inputs: Mutex<Vec<Input>>,
    /// Mapped copies for workers and waiting threads, and those for the copier's threads.
    pub(super) cpu_copies: CopyQueue,
    pub(super) slow_copies: CopyQueue,
    pub(super) packed_copies: CopyQueue,
    pub(super) packing: Packing,
    pub(super) file_buffers: FileBuffers,
    /// The coarse time before which the next tick comes, unless the process is stopped.
    pub(super) tick_due: AtomicU64,
    /// A copy of [`Session::is_holding`].
    pub(super) is_holding: AtomicBool,
    /// The credit of notifications taken, and not yet returned.
    pub(super) taken: AtomicU64,
    /// The [`Link::next_store`] of the rail that sent last. 0 once it has been prefetched.
    next_store: AtomicUsize,
    /// The worker that holds it while it is hot.
    worker: AtomicUsize,
    direct: Direct,
    unread: AtomicUsize,
}

impl Sender for Connection {
    fn unread(&self) -> &AtomicUsize {
        &self.unread
    }
}

impl Connection {
    /// Adds a connection to its engine. The dialling end has a plan, and someone to tell.
    pub fn start(
        node: &Arc<Node>,
        identity: Identity,
        socket: Box<dyn Link>,
        transports: Vec<Choice>,
        dialled: Option<(DialPlan, Arc<Attempt<Self>>)>,
    ) -> Result<Arc<Self>> {
        let (plan, attempt) = dialled.unzip();
        let timeout = node.config.timeout;
        let config = Config {
            peer: &identity.address,
            timing: Timing { timeout, peer_timeout: identity.timeout.unwrap_or(timeout) },
            takes_notifications: node.config.options.notifications,
            queued: &node.queued,
            unmatched: &node.unmatched,
            transports,
            plan,
        };
        let core = Mutex::new(Core {
            session: Session::new(config, describe_rail(0, &*socket, None), node.clock.now())
                .with_features(identity.features),
            copies: 0,
            dropping: Vec::new(),
            late_wakers: Vec::new(),
            suspended: Vec::new(),
            mapped: HashMap::new(),
            orders: Vec::new(),
            offers: HashMap::new(),
            parked: Vec::new(),
            attempt,
            generation: 0,
            submissions: 0,
            is_retired: false,
            addresses: (Vec::new(), Duration::ZERO),
            abandoned: None,
        });
        let slots = Slots::default();
        *slots.get(RailIndex(0)).lock() = Some(Box::new(Rail::new(0, socket, true)));
        slots.mark_used(RailIndex(0));
        let connection = node.add_peer(|serial| Self {
            node: node.clone(),
            serial,
            identity,
            signals: Signals::default(),
            transport: OnceLock::new(),
            ended: OnceLock::new(),
            end_wakers: WakerList::default(),
            core,
            slots,
            handover: Handover::cold(),
            spread: Spread::default(),
            undropped: AtomicUsize::new(0),
            inputs: Mutex::default(),
            cpu_copies: CopyQueue::default(),
            slow_copies: CopyQueue::default(),
            packed_copies: CopyQueue::default(),
            packing: Packing::default(),
            file_buffers: FileBuffers::default(),
            tick_due: AtomicU64::new(u64::MAX),
            is_holding: AtomicBool::new(false),
            taken: AtomicU64::new(0),
            next_store: AtomicUsize::new(0),
            worker: AtomicUsize::new(0),
            direct: Direct::default(),
            unread: AtomicUsize::new(0),
        })?;
        connection.expect_tick();
        connection.request(pending::SESSION);
        Ok(connection)
    }

    pub fn is_hot(&self) -> bool {
        self.handover.is_hot()
    }

    /// Whether a turn has something to do though nothing has arrived.
    pub fn has_pending(&self) -> bool {
        self.handover.has(pending::SESSION | pending::INPUTS)
    }

    #[inline]
    pub fn has_cpu_copies(&self) -> bool {
        self.handover.has(pending::COPIES)
    }

    #[inline]
    pub(super) fn request(self: &Arc<Self>, flags: u32) {
        if self.handover.request(flags) {
            self.move_to(0);
        }
    }

    /// Has the next turn, whoever takes it, look at every rail.
    pub fn request_sweep(self: &Arc<Self>) {
        self.request(pending::SWEEP);
    }

    /// What a cold connection was armed for may no longer be what it needs.
    #[inline]
    pub(super) fn heat(self: &Arc<Self>) {
        if self.handover.heat() {
            self.move_to(0);
        }
    }

    /// Sends a hot connection, which no worker holds, to one.
    pub fn move_to(self: &Arc<Self>, worker: usize) {
        self.worker.store(worker, Relaxed);
        self.node.mailboxes[worker].send(Mail::Hot(self.clone()));
    }

    pub(super) fn wake_worker(&self) {
        self.node.mailboxes[self.worker.load(Relaxed)].wake();
    }

    /// The caller that has been driving it is going to sleep.
    pub fn hand_back(&self) {
        if self.is_hot() {
            self.signals.handed_back.store(true, Release);
            self.wake_worker();
        }
    }

    pub(super) fn post(self: &Arc<Self>, input: Input) {
        lock(&self.inputs).push(input);
        self.request(pending::INPUTS);
        self.wake_worker();
    }

    /// A further socket has been authenticated, at either end, or could not be.
    pub fn socket_joined(
        self: &Arc<Self>,
        rail: RailId,
        link: std::result::Result<Box<dyn Link>, String>,
    ) {
        self.post(Input::Socket(
            rail,
            link.map_err(|reason| Declined { is_expected: false, reason }),
        ));
    }

    pub fn give_up(self: &Arc<Self>) {
        self.post(Input::Unwanted);
    }

    pub(super) fn expect_tick(&self) {
        let timeout = self.node.config.timeout.min(self.identity.timeout.unwrap_or(Duration::MAX));
        let gap = timeout.clamp(LONGEST_GAP / 2, LONGEST_GAP).as_nanos() as u64;
        self.tick_due.store(self.node.clock.coarse_nanoseconds() + gap, Release);
    }

    /// Whether this process seems to have been stopped.
    #[inline]
    pub(super) fn is_tick_overdue(&self) -> bool {
        self.node.clock.coarse_nanoseconds() > self.tick_due.load(Acquire)
    }

    /// Call about 100 ns before a frame is sent. Its cache line then comes from the peer's core
    /// while the frame is made; any earlier, and the peer's polling takes the line back.
    #[inline]
    pub fn expect_send(&self) {
        let address = self.next_store.load(Relaxed);
        if address != 0 {
            self.next_store.store(0, Relaxed);
            prefetch_for_write(std::ptr::without_provenance(address));
        }
    }

    #[inline]
    pub(super) fn note_sent(&self, rail: &Rail) {
        self.next_store.store(rail.link.next_store().unwrap_or(0), Relaxed);
    }

    /// Counts what went straight through a mapping, as a transfer of its own or as part of one.
    #[inline]
    pub fn count_direct(&self, direction: Direction, bytes: u64, is_whole: bool) {
        let counter =
            if direction == Direction::Write { &self.direct.written } else { &self.direct.read };
        counter.fetch_add(bytes, Relaxed);
        if is_whole {
            self.direct.transfers.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn add_direct(&self, counters: &mut Counters) {
        counters.bytes_written += self.direct.written.load(Relaxed);
        counters.bytes_read += self.direct.read.load(Relaxed);
        counters.transfers += self.direct.transfers.load(Relaxed);
    }
}
