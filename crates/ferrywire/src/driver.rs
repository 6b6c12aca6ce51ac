//! A connection behind its lock, and the agreement on which thread drives it.
//!
//! A quiet connection is *cold*: its descriptors are armed, and the background thread wakes for
//! them. A busy one is *hot*: it is polled, by a waiting thread if there is one, else by that thread.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::Waker;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Direction, Link, Sleep};

use crate::connecting::Attempt;
use crate::connection::{
    CREDIT_STEP, Choice, Connection, Effects, OperationId, Plan, Turn, charge,
};
use crate::mapped::{CopyJob, Step, release_windows};
use crate::node::Node;
use crate::reactor::{Dial, Purpose};
use crate::{Error, Peer, PeerStats};

/// This much effort between two looks tells the background thread that another drives the peer.
pub(crate) const DRIVEN: u32 = 8;

/// What never changes about a connection.
pub(crate) struct Identity {
    pub id: u128,
    /// The other engine's.
    pub address: String,
    pub label: Vec<u8>,
    pub is_inbound: bool,
    pub takes_notifications: bool,
    /// The other engine's, if it has told.
    pub timeout: Option<std::time::Duration>,
    /// For dialling further sockets.
    pub token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// The caller will be back at once.
    Waiting,
    /// The caller may not be back for a long time.
    Polling,
}

/// Work that went straight through a mapping, and never saw the connection.
#[derive(Default)]
struct Direct {
    written: AtomicU64,
    read: AtomicU64,
    transfers: AtomicU64,
}

/// What the background thread and callers tell each other without the lock.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Signals {
    pub is_hot: AtomicBool,
    /// Rises as callers drive the connection. Lost updates do no harm.
    pub effort: AtomicU32,
    /// A copy of [`Connection::work`].
    pub work: AtomicU64,
    /// The next turn, whoever takes it, is to sweep or to tick.
    pub wants_sweep: AtomicBool,
    pub wants_tick: AtomicBool,
    /// The caller that drove it has gone to sleep.
    pub handed_back: AtomicBool,
    /// Threads that wait for the lock. Pollers keep off it meanwhile.
    contenders: AtomicU32,
    pub has_copies: AtomicBool,
}

pub(crate) struct Driver {
    pub node: Arc<Node>,
    /// Its place among the engine's peers.
    pub serial: u64,
    pub identity: Arc<Identity>,
    pub signals: Signals,
    /// Set once the connection is established.
    pub transport: OnceLock<&'static str>,
    pub ended: OnceLock<Error>,
    connection: Mutex<Connection>,
    copies: Mutex<VecDeque<Arc<CopyJob>>>,
    direct: Direct,
    /// How many of its notifications are in the inbox. Changed under the inbox's lock.
    pub unread: AtomicUsize,
    /// The credit of notifications taken, and not yet returned.
    taken: AtomicU64,
    attempt: Mutex<Option<Arc<Attempt>>>,
}

/// What a turn found.
#[derive(Clone, Copy, Default)]
pub(crate) struct Found {
    pub activity: bool,
    pub work: bool,
    /// Set only by the background thread's turns.
    pub is_mid_frame: bool,
}

impl Driver {
    /// Adds a connection to its engine. The dialling end has a plan, and someone to tell.
    pub fn start(
        node: &Arc<Node>,
        identity: Identity,
        socket: Box<dyn Link>,
        common: Vec<Choice>,
        dialled: Option<(Plan, Arc<Attempt>)>,
    ) -> crate::Result<Arc<Self>> {
        let (identity, (plan, attempt)) = (Arc::new(identity), dialled.unzip());
        let driver = node.add_peer(|serial| {
            Arc::new_cyclic(|driver| {
                let connection = Connection::new(
                    node.clone(),
                    driver.clone(),
                    identity.clone(),
                    socket,
                    common,
                    plan,
                );
                Self {
                    node: node.clone(),
                    serial,
                    identity,
                    signals: Signals::default(),
                    transport: OnceLock::new(),
                    ended: OnceLock::new(),
                    connection: Mutex::new(connection),
                    copies: Mutex::default(),
                    direct: Direct::default(),
                    unread: AtomicUsize::new(0),
                    taken: AtomicU64::new(0),
                    attempt: Mutex::new(attempt),
                }
            })
        })?;
        driver.stir();
        Ok(driver)
    }

    /// Runs `action` on the connection, and then does what that has left to be done.
    #[inline]
    pub fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut Connection) -> T) -> T {
        let connection = self.try_lock().unwrap_or_else(|| self.lock());
        self.run(connection, action).0
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, Connection>> {
        match self.connection.try_lock() {
            Ok(connection) => Some(connection),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Connection> {
        self.signals.contenders.fetch_add(1, Relaxed);
        let connection = lock(&self.connection);
        self.signals.contenders.fetch_sub(1, Relaxed);
        connection
    }

    #[inline]
    fn run<T>(
        self: &Arc<Self>,
        mut connection: MutexGuard<'_, Connection>,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> (T, Found) {
        let before = (connection.activity, connection.work);
        let value = action(&mut connection);
        let found = Found {
            activity: connection.activity != before.0,
            work: connection.work != before.1,
            is_mid_frame: false,
        };
        if found.work {
            self.signals.work.store(connection.work, Relaxed);
        }
        let effects = connection.effects.take();
        if let Some(effects) = &effects {
            // Under the lock, so that whoever sees an operation fail also sees why.
            effects.established.map(|transport| self.transport.set(transport));
            effects.ended.clone().map(|why| self.ended.set(why));
        }
        drop(connection);
        if let Some(effects) = effects {
            self.apply(*effects);
        }
        // What a cold connection was armed for may no longer be what it needs.
        if found.activity && !self.signals.is_hot.load(Relaxed) {
            self.stir();
        }
        (value, found)
    }

    fn apply(self: &Arc<Self>, effects: Effects) {
        if !effects.copies.is_empty() {
            let mut copies = lock(&self.copies);
            copies.extend(effects.copies);
            self.signals.has_copies.store(true, SeqCst);
            drop(copies);
            self.stir();
            self.node.mailbox.ring();
        }
        for (rail, to, reach_within) in effects.dials {
            let (token, purpose) = (
                self.identity.token.clone(),
                Purpose::Join { driver: self.clone(), rail, reach_within },
            );
            let limit = self.node.config.timeout.min(std::time::Duration::from_secs(3));
            self.node.mailbox.dial(Dial {
                name: to.to_string(),
                addresses: vec![to],
                token,
                limit,
                purpose,
            });
        }
        for errand in effects.errands {
            let driver = self.clone();
            let run = move || {
                if driver.ended.get().is_none() {
                    driver.with((errand.call)());
                }
            };
            match errand.queue {
                Some(queue) => self.node.errands.start(queue, Box::new(run)),
                None => run(),
            }
        }
        if !effects.closed_windows.is_empty() {
            release_windows(&self.node, effects.closed_windows);
        }
        if effects.established.is_some() || effects.ended.is_some() {
            let attempt = lock(&self.attempt).take();
            let outcome = match &effects.ended {
                Some(why) if self.transport.get().is_none() => Err(why.clone()),
                _ => Ok(Peer { driver: self.clone() }),
            };
            attempt.inspect(|attempt| attempt.resolve(outcome));
        }
        if effects.ended.is_some() {
            self.node.retire_peer(self.serial, &self.stats().counters);
        }
        effects.wakers.into_iter().for_each(Waker::wake);
    }

    /// Makes the connection hot.
    pub fn stir(self: &Arc<Self>) {
        if !self.signals.is_hot.swap(true, AcqRel) {
            self.node.mailbox.stir(self.clone());
        }
    }

    /// One turn, unless another thread is taking one.
    #[inline]
    pub fn turn(self: &Arc<Self>, foreground: bool) -> Option<Found> {
        if self.signals.contenders.load(Relaxed) > 0 {
            return None;
        }
        let take = |flag: &AtomicBool| flag.load(Relaxed) && flag.swap(false, Relaxed);
        let (is_mid_frame, found) = self.run(self.try_lock()?, |connection| {
            connection.turn(Turn { sweep: take(&self.signals.wants_sweep), foreground });
            if take(&self.signals.wants_tick) {
                connection.tick();
            }
            !foreground && connection.is_mid_frame()
        });
        Some(Found { is_mid_frame, ..found })
    }

    /// Keeps a cold connection's time. A hot one's is kept by its next turn.
    pub fn tick(self: &Arc<Self>) {
        if self.signals.is_hot.load(Acquire) {
            self.signals.wants_tick.store(true, Relaxed);
        } else if let Some(connection) = self.try_lock() {
            self.run(connection, Connection::tick);
        }
    }

    /// A caller's share of the work. True if it found any.
    #[inline]
    pub fn progress(self: &Arc<Self>, effort: Effort) -> bool {
        let worked = self.turn(true).is_some_and(|found| found.work) | self.copy_step();
        let weight = if effort == Effort::Waiting { DRIVEN } else { 1 + 2 * u32::from(worked) };
        self.signals.effort.store(self.signals.effort.load(Relaxed).wrapping_add(weight), Relaxed);
        worked
    }

    pub fn has_copies(&self) -> bool {
        self.signals.has_copies.load(Relaxed)
    }

    /// Copies one step of a mapped transfer. They take turns, so a small one never waits long.
    #[inline]
    pub fn copy_step(self: &Arc<Self>) -> bool {
        self.has_copies() && self.copy_next()
    }

    fn copy_next(self: &Arc<Self>) -> bool {
        loop {
            let mut copies = lock(&self.copies);
            let Some(job) = copies.pop_front() else {
                self.signals.has_copies.store(false, Relaxed);
                return false;
            };
            copies.push_back(job.clone());
            drop(copies);
            let step = job.step();
            if !matches!(step, Step::Copied) {
                let mut copies = lock(&self.copies);
                copies
                    .iter()
                    .rposition(|known| Arc::ptr_eq(known, &job))
                    .map(|at| copies.remove(at));
            }
            match step {
                Step::Drained => continue,
                Step::Copied => {}
                Step::Ended(copied) => self.with(|connection| connection.copy_ended(job, copied)),
            }
            return true;
        }
    }

    /// Makes the connection cold, once `arm` has had its descriptors. False if it has work.
    pub fn rest(self: &Arc<Self>, sleep: &mut Sleep, arm: impl FnOnce(&Sleep)) -> bool {
        let Some(mut connection) = self.try_lock() else { return false };
        connection.prepare_sleep(sleep);
        if sleep.limit.is_some_and(|limit| limit.is_zero()) || self.signals.has_copies.load(SeqCst)
        {
            return false;
        }
        // Under the lock, as that keeps the descriptors open.
        arm(sleep);
        self.signals.is_hot.store(false, SeqCst);
        drop(connection);
        if self.signals.has_copies.load(SeqCst) {
            self.stir();
        }
        true
    }

    /// Leaves the driving to the background thread, which wakes `waker` when the operation ends.
    /// False if it has ended.
    pub fn wake_at_end(self: &Arc<Self>, id: OperationId, waker: &Waker) -> bool {
        let is_running = self.with(|connection| connection.wake_at_end(id, waker));
        if is_running {
            self.hand_back();
        }
        is_running
    }

    pub fn hand_back(&self) {
        if self.signals.is_hot.load(Acquire) {
            self.signals.handed_back.store(true, Release);
            self.node.mailbox.ring();
        }
    }

    pub fn notification_taken(self: &Arc<Self>, len: usize) {
        if self.taken.fetch_add(charge(len), Relaxed) + charge(len) >= CREDIT_STEP {
            let amount = self.taken.swap(0, Relaxed);
            self.with(|connection| connection.notifications_taken(amount));
        }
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

    pub fn stats(&self) -> PeerStats {
        let mut stats = if self.node.is_inherited() {
            let (address, transport) =
                (self.identity.address.clone(), self.transport.get().map_or("", |name| name));
            PeerStats { address, transport, counters: Default::default(), rails: Vec::new() }
        } else {
            self.lock().stats()
        };
        stats.counters.bytes_written += self.direct.written.load(Relaxed);
        stats.counters.bytes_read += self.direct.read.load(Relaxed);
        stats.counters.transfers += self.direct.transfers.load(Relaxed);
        stats
    }
}
