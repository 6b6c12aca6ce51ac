//! What an engine's handles, connections and background thread share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire_sys::fork;
use ferrywire_sys::sync::{lock, write};

use crate::addresses::Addresses;
use crate::allocations::Allocations;
use crate::budget::Budget;
use crate::connection::warn_of_dropped;
use crate::directory::Directory;
use crate::driver::Driver;
use crate::errands::Errands;
use crate::inbox::Inbox;
use crate::loans::{Loans, Scope};
use crate::memory::RegionCore;
use crate::providers::Providers;
use crate::reactor::Mailbox;
use crate::settings::Config;
use crate::wait::nap_until;
use crate::{Counters, Error, MAX_NAME, Result};

/// How long peers get to finish with a region's key before it is revoked under them.
const RELEASE_GRACE: Duration = Duration::from_millis(250);

/// The most memory that running operations take: their records, block lists and copied payloads.
pub(crate) const QUEUED_LIMIT: usize = 1 << 30;
/// The most memory that messages take while they wait for a receive.
pub(crate) const UNMATCHED_LIMIT: usize = 256 << 20;

pub(crate) enum Clock {
    Real(Instant),
    /// Nanoseconds, which a simulation advances.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub fn now(&self) -> Duration {
        match self {
            Self::Real(start) => start.elapsed(),
            Self::Virtual(nanoseconds) => Duration::from_nanos(nanoseconds.load(Relaxed)),
        }
    }

    /// The moment at which it read `time`.
    pub fn instant(&self, time: Duration) -> Option<Instant> {
        match self {
            Self::Real(start) => Some(*start + time),
            Self::Virtual(_) => None,
        }
    }
}

pub(crate) struct Node {
    pub config: Config,
    pub address: String,
    /// Where TCP rails can be dialled.
    pub addresses: Addresses,
    pub clock: Clock,
    pub errands: Errands,
    pub inbox: Inbox,
    pub queued: Arc<Budget>,
    pub unmatched: Arc<Budget>,
    pub allocations: Allocations,
    pub loans: Loans,
    pub mailbox: Mailbox,
    providers: Mutex<Arc<Providers>>,
    regions: Mutex<Directory>,
    peers: Mutex<Peers>,
    next_id: AtomicU64,
    is_closed: AtomicBool,
    fork_epoch: u64,
}

#[derive(Default)]
struct Peers {
    /// In order of their serial numbers. Replaced on change, so that readers hold no lock.
    live: Arc<[Arc<Driver>]>,
    retired: Counters,
}

impl Node {
    pub fn new(
        config: Config,
        address: String,
        addresses: Addresses,
        providers: Providers,
        clock: Clock,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            mailbox: Mailbox::new(matches!(clock, Clock::Real(_)))?,
            config,
            address,
            addresses,
            clock,
            errands: Errands::default(),
            inbox: Inbox::default(),
            queued: Budget::new(QUEUED_LIMIT),
            unmatched: Budget::new(UNMATCHED_LIMIT),
            allocations: Allocations::default(),
            loans: Loans::default(),
            providers: Mutex::new(Arc::new(providers)),
            regions: Mutex::default(),
            peers: Mutex::default(),
            next_id: AtomicU64::new(1),
            is_closed: AtomicBool::new(false),
            fork_epoch: fork::epoch(),
        }))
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

    pub fn check_open(&self) -> Result<()> {
        self.check_process()?;
        if self.is_closed() { Err(engine_closed()) } else { Ok(()) }
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn providers(&self) -> Arc<Providers> {
        lock(&self.providers).clone()
    }

    pub fn peers(&self) -> Arc<[Arc<Driver>]> {
        if self.is_inherited() { Arc::default() } else { lock(&self.peers).live.clone() }
    }

    pub fn add_peer(&self, make: impl FnOnce(u64) -> Arc<Driver>) -> Result<Arc<Driver>> {
        let mut peers = lock(&self.peers);
        self.check_open()?;
        let driver = make(self.next_id());
        peers.live = peers.live.iter().cloned().chain([driver.clone()]).collect();
        Ok(driver)
    }

    pub fn retire_peer(&self, serial: u64, counters: &Counters) {
        let mut peers = lock(&self.peers);
        peers.live = peers.live.iter().filter(|peer| peer.serial != serial).cloned().collect();
        peers.retired.add(&Counters { in_flight: 0, ..*counters });
    }

    pub fn totals(&self) -> Counters {
        if self.is_inherited() {
            return Counters::default();
        }
        let peers = lock(&self.peers);
        let (live, mut totals) = (peers.live.clone(), peers.retired);
        drop(peers);
        live.iter().for_each(|peer| totals.add(&peer.stats().counters));
        totals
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

    pub fn publish(&self, region: RegionCore) -> Result<Arc<RegionCore>> {
        let region = Arc::new(region);
        let name = &region.name;
        let registrations = self.providers().register(name, &region.memory)?;
        region.distances.get_or_init(|| {
            registrations.iter().map(|one| Some(one.as_ref()?.distances())).collect()
        });
        *write(&region.registrations) = registrations;
        let mut regions = lock(&self.regions);
        self.check_name_in(&regions, name)?;
        regions.insert(region.clone())?;
        Ok(region)
    }

    pub fn find_region(&self, name: &str) -> Option<Arc<RegionCore>> {
        lock(&self.regions).find(name).cloned()
    }

    /// Whether a peer that has found this region may be given its memory to map.
    pub fn may_lend(&self, region: &RegionCore) -> bool {
        self.allocations.may_lend(region, &lock(&self.regions))
    }

    /// Up to `count` names that sort after `after`.
    pub fn region_names(&self, after: &str, count: usize) -> Vec<String> {
        lock(&self.regions).after(after).take(count).map(|region| region.name.clone()).collect()
    }

    /// Each step may be repeated, so a second caller also returns only once the region is quiet.
    pub fn close_region(&self, region: &Arc<RegionCore>) -> Result<()> {
        self.withdraw(region);
        self.loans.recall(Scope::Region(region.id))
    }

    fn withdraw(&self, region: &Arc<RegionCore>) {
        region.gate.close();
        lock(&self.regions).remove(region);

        let mut busy = self.peers().to_vec();
        busy.retain(|peer| peer.with(|connection| connection.withdraw_region(region)));
        if let Clock::Real(_) = self.clock {
            nap_until(RELEASE_GRACE, || {
                busy.retain(|peer| peer.with(|connection| connection.nic_may_use(region.id)));
                busy.is_empty()
            });
        }
        for peer in busy {
            peer.with(|connection| connection.take_region_back(region.id));
        }
        // Only this process's own threads pass this gate, each for one bounded copy.
        nap_until(Duration::MAX, || region.gate.is_empty());
        write(&region.registrations).clear();
    }

    /// Ends every peer and region. Loans that are still out are the caller's to recall.
    pub fn close(&self, why: &Error) {
        self.is_closed.store(true, Release);
        for peer in self.peers().iter() {
            let running = peer.with(|connection| {
                connection.take_all_late_acks();
                let running = connection.running();
                connection.close(why.clone());
                running
            });
            if running > 0 {
                warn_of_dropped("the engine", running, &peer.identity.address);
            }
        }
        let regions: Vec<_> = lock(&self.regions).all().cloned().collect();
        regions.iter().for_each(|region| self.withdraw(region));
        self.inbox.close();
        self.errands.close();
        *lock(&self.providers) = Arc::default();
    }
}

pub(crate) fn engine_closed() -> Error {
    Error::closed("the engine is closed")
}
