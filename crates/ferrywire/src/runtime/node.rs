//! What an engine's handles, connections and threads share.

use std::collections::HashSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrywire_sys::fork;
use ferrywire_sys::sync::{lock, write};
use ferrywire_transport::{Memory, Segment};

use super::addresses::Addresses;
use super::clock::Clock;
use super::crowding::Crowding;
use super::events::Subscribers;
use super::inbox::{Inbox, Sender};
use super::mailbox::Mailbox;
use super::providers::Providers;
use super::storage::Storage;
use super::wakers::wake_all;
use crate::budget::Budget;
use crate::copier::Copier;
use crate::error::{Error, Result};
use crate::limits::{FILE_BUFFER, MAX_NAME, QUEUED_LIMIT, UNMATCHED_LIMIT};
use crate::memory::{
    Allocations, BufferBudget, Coverage, Directory, Keepers, LeaseCore, Loans, OpenLeases, Owner,
    RegionCore, host_memory,
};
use crate::pool::{self, Pool};
use crate::settings::Config;
use crate::stats::Counters;
use crate::wire::control::LeaseName;

/// Calls that may block. Readying an RDMA queue pair, for one, waits for the neighbour's address:
/// seconds, if nothing answers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    /// The first rail of a connection, for which a caller is waiting.
    FirstRail,
    /// Further rails and redials on one local port.
    Port(u8),
    /// Reading the host's ports and interfaces.
    Survey,
    /// Resolving host names.
    Names,
    /// Filling and dropping mappings of peers' memory.
    Mappings,
    /// Making buffers on GPUs.
    GpuBuffers,
    /// Making and dropping buffers for files.
    FileBuffers,
    /// Registering regions on further ports.
    Registering,
    /// Dropping the links of the connection with this serial number.
    Closing(u64),
    /// Waiting for a turn on the set of tensors with this id.
    Turns(u64),
}

impl pool::Key for Queue {
    fn width(self) -> usize {
        match self {
            Self::Survey | Self::Turns(_) => 1,
            Self::Port(_) | Self::Mappings | Self::GpuBuffers | Self::Closing(_) => 2,
            Self::FirstRail | Self::Names | Self::FileBuffers => 4,
            Self::Registering => 8,
        }
    }
}

pub(crate) struct Shared<C> {
    pub config: Config,
    pub address: String,
    /// Where sockets can be dialled.
    pub addresses: Addresses,
    pub clock: Clock,
    pub blocking: Pool<Queue>,
    pub copier: Copier,
    pub storage: Arc<Storage>,
    pub inbox: Inbox<C>,
    pub subscribers: Subscribers<C>,
    pub queued: Arc<Budget>,
    pub unmatched: Arc<Budget>,
    pub allocations: Allocations,
    pub loans: Loans,
    pub leases: OpenLeases<C>,
    pub keepers: Keepers<C>,
    gpu_buffers: BufferBudget,
    file_buffers: BufferBudget,
    /// One for each worker that may run. The first is the main worker's.
    pub mailboxes: Box<[Mailbox<C>]>,
    pub crowding: Crowding,
    pub threads: Mutex<Vec<JoinHandle<()>>>,
    pub providers: Mutex<Arc<Providers>>,
    pub regions: Mutex<Directory>,
    /// The labels of the diallers that are refused. It is held while an inbound peer is added.
    pub fenced: Mutex<HashSet<Vec<u8>>>,
    peers: Mutex<Peers<C>>,
    /// Rises when a peer comes or goes.
    peers_version: AtomicU64,
    next_id: AtomicU64,
    is_closed: AtomicBool,
    fork_epoch: u64,
}

struct Peers<C> {
    /// Oldest first. Replaced on change, so that a reader can keep it without the lock.
    live: Arc<[Arc<C>]>,
    retired: Counters,
    /// Those that have ended. A receive on one may still start a copy.
    departed: Vec<Weak<C>>,
}

/// The peers as a waiting thread last saw them.
pub(crate) struct PeerList<C>(Option<(u64, Arc<[Arc<C>]>)>);

impl<C: Sender> Shared<C> {
    pub fn new(
        config: Config,
        address: String,
        addresses: Addresses,
        providers: Providers,
        clock: Clock,
    ) -> Arc<Self> {
        let blocking = pool::Options {
            name: "ferrywire-link",
            most_threads: if clock.is_real() { usize::MAX } else { 0 },
            spin: Duration::ZERO,
            linger: Duration::ZERO,
        };
        let (copier, queued) = (Copier::new(clock.is_real()), Budget::new(QUEUED_LIMIT));
        Arc::new(Self {
            mailboxes: (0..config.workers).map(|_| Mailbox::new()).collect(),
            blocking: Pool::new(blocking),
            storage: Storage::new(&copier, &queued),
            copier,
            config,
            address,
            addresses,
            clock,
            inbox: Inbox::new(),
            subscribers: Subscribers::new(),
            queued,
            unmatched: Budget::new(UNMATCHED_LIMIT),
            allocations: Allocations::default(),
            loans: Loans::default(),
            leases: OpenLeases::default(),
            keepers: Keepers::default(),
            gpu_buffers: BufferBudget::default(),
            file_buffers: BufferBudget::default(),
            crowding: Crowding::default(),
            threads: Mutex::default(),
            providers: Mutex::new(Arc::new(providers)),
            regions: Mutex::default(),
            fenced: Mutex::default(),
            peers: Mutex::new(Peers {
                live: Arc::default(),
                retired: Counters::default(),
                departed: Vec::new(),
            }),
            peers_version: AtomicU64::new(0),
            next_id: AtomicU64::new(1),
            is_closed: AtomicBool::new(false),
            fork_epoch: fork::epoch(),
        })
    }

    /// Whether this is a forked child's copy, whose locks and threads are not to be trusted.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        fork::epoch() != self.fork_epoch
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::closed(
                "this engine belongs to the parent process; a forked child starts its own",
            ));
        }
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// From now on it takes no new peer, region or claim.
    pub fn mark_closed(&self) {
        self.is_closed.store(true, Release);
        wake_all(self.leases.close(&engine_closed()));
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_process()?;
        if self.is_closed() { Err(engine_closed()) } else { Ok(()) }
    }

    /// Lets no peer claim a lease from now on, and fails it unless it has ended.
    pub fn end_lease(&self, name: &LeaseName, lease: &LeaseCore) {
        self.leases.remove(name);
        if lease.outcome().is_none() {
            lease.end(Err(Error::closed("the lease is closed")));
        }
        wake_all(lease.take_wakers());
    }

    /// A simulated engine has no thread that would.
    pub fn run_simulated_tasks(&self) {
        while !self.clock.is_real() && (self.copier.pool.run_one() || self.blocking.run_one()) {}
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn providers(&self) -> Arc<Providers> {
        lock(&self.providers).clone()
    }

    pub fn peers(&self) -> Arc<[Arc<C>]> {
        if self.is_inherited() { Arc::default() } else { lock(&self.peers).live.clone() }
    }

    /// The peers, and the counters of those that have gone.
    pub fn peers_and_retired(&self) -> (Arc<[Arc<C>]>, Counters) {
        let peers = lock(&self.peers);
        (peers.live.clone(), peers.retired)
    }

    /// The peers that have gone, and to which something still has a handle.
    pub fn departed_peers(&self) -> Vec<Arc<C>> {
        lock(&self.peers).departed.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn peer_list(&self) -> PeerList<C> {
        PeerList(None)
    }

    /// As [`Self::peers`], but it takes no lock unless they have changed.
    #[inline]
    pub fn refresh<'a>(&self, list: &'a mut PeerList<C>) -> &'a [Arc<C>] {
        let version = self.peers_version.load(Acquire);
        list.0.take_if(|(seen, _)| *seen != version);
        &list.0.get_or_insert_with(|| (version, self.peers())).1
    }

    /// `make` is given the peer's serial number. The peers stay in order of those.
    pub fn add_peer(&self, make: impl FnOnce(u64) -> C) -> Result<Arc<C>> {
        let mut peers = lock(&self.peers);
        self.check_open()?;
        let peer = Arc::new(make(self.next_id()));
        peers.live = peers.live.iter().cloned().chain([peer.clone()]).collect();
        self.peers_version.fetch_add(1, Release);
        Ok(peer)
    }

    pub fn retire_peer(&self, peer: &Arc<C>, counters: &Counters) {
        let mut peers = lock(&self.peers);
        peers.live = peers.live.iter().filter(|other| !Arc::ptr_eq(other, peer)).cloned().collect();
        peers.retired.add(&Counters { in_flight: 0, ..*counters });
        peers.departed.retain(|other| other.strong_count() > 0);
        peers.departed.push(Arc::downgrade(peer));
        self.peers_version.fetch_add(1, Release);
    }

    /// Fails early, before memory is allocated or pinned for a name that cannot be had.
    pub fn check_name(&self, name: &str) -> Result<()> {
        self.check_process()?;
        self.check_name_in(&lock(&self.regions), name)
    }

    fn check_name_in(&self, regions: &Directory, name: &str) -> Result<()> {
        self.check_open()?;
        if name.is_empty() || name.len() > MAX_NAME {
            let len = name.len();
            return Err(Error::invalid(format!(
                "a region's name has 1 to {MAX_NAME} bytes, not {len}"
            )));
        }
        if regions.find(name).is_some() {
            return Err(Error::invalid(format!("the region name {name:?} is in use")));
        }
        Ok(())
    }

    fn register(&self, region: RegionCore) -> Result<Arc<RegionCore>> {
        let region = Arc::new(region);
        if region.file.is_some() {
            return Ok(region);
        }
        let registrations = self.providers().register(&region.name, &region.memory)?;
        region.coverage.get_or_init(|| {
            registrations.iter().map(|one| one.as_deref().map(Coverage::of)).collect()
        });
        *write(&region.registrations) = registrations;
        Ok(region)
    }

    /// Registers a region on more of a provider's ports, side by side, and then calls `done`.
    pub fn extend_region(
        &self,
        region: &Arc<RegionCore>,
        provider: usize,
        ports: &[usize],
        done: impl FnOnce() + Send + Sync + 'static,
    ) {
        let done = Arc::new(done);
        for &port in ports {
            let (region, done) = (region.clone(), done.clone());
            self.blocking.start(Queue::Registering, move || {
                region.extend(provider, port);
                call_if_last(done);
            });
        }
        call_if_last(done);
    }

    /// A buffer of up to `len` bytes for packed transfers, on the GPU of `beside`. No peer finds it by name.
    pub fn make_gpu_buffer(&self, beside: &RegionCore, len: u64) -> Result<Arc<RegionCore>> {
        let gpu = beside.memory.device.as_ref().ok_or_else(|| Error::invalid("it is on no GPU"))?;
        let share = self.gpu_buffers.take(len, "GPU buffers")?;
        let (len, share) = (share.len, Some(share));
        let mut buffer =
            RegionCore::on_gpu(self.next_id(), "", len, share, || gpu.allocate_beside(len))?;
        buffer.is_published = true;
        buffer.memory.writable = true;
        self.register(buffer)
    }

    /// A buffer in host memory for the file route. No peer finds it by name.
    pub fn make_file_buffer(&self) -> Result<Arc<RegionCore>> {
        let share = self.file_buffers.take(FILE_BUFFER, "buffers for files")?;
        let segment = Segment::allocate(FILE_BUFFER, true).map(Arc::new);
        let segment =
            segment.map_err(|cause| Error::system("cannot make a file's buffer", cause))?;
        let memory = host_memory(segment.address(), FILE_BUFFER);
        let memory = Memory { segment: Some(segment), writable: true, ..memory };
        let mut buffer =
            RegionCore::new(self.next_id(), "", memory, Owner::Engine(Box::new(share)));
        buffer.is_published = true;
        self.register(buffer)
    }

    /// Registers a region with every provider, and lets peers find it if it is to be published.
    pub fn add_region(&self, region: RegionCore) -> Result<Arc<RegionCore>> {
        let region = self.register(region)?;
        let mut regions = lock(&self.regions);
        self.check_name_in(&regions, &region.name)?;
        if region.is_published {
            regions.insert(region.clone())?;
        } else {
            regions.insert_local(&region);
        }
        Ok(region)
    }
}

pub(crate) fn engine_closed() -> Error {
    Error::closed("the engine is closed")
}

fn call_if_last(call: Arc<impl FnOnce()>) {
    if let Some(call) = Arc::into_inner(call) {
        call();
    }
}
