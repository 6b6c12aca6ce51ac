//! A peer that outlasts its connections.
//!
//! No call here waits for the peer. A request starts on the caller's thread if the connection is
//! open and its regions are known. Otherwise it waits in a queue, and a thread dials, looks the
//! regions up and starts it: see [`super::dialler`].

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, RwLock};
use std::time::Duration;

use ferrywire::{Cause, ConnectOptions, Error, ErrorKind, Peer, Plan, Result, Then, Transfer};
use ferrywire_sys::sync::{lock, read, write};

use super::dialler;
use super::directory::Directory;
use super::local::{Local, Reservation};
use super::request::{Request, Running, Spec};
use super::work::{Cutoff, Work};
use crate::peer::Direction;

/// About what a waiting request takes, and each of its blocks.
const REQUEST_BYTES: usize = 512;
const BLOCK_BYTES: usize = 24;

/// How to reach a peer, and what to expect of it.
pub struct Target {
    pub address: String,
    pub options: ConnectOptions,
    /// The name of a region that this peer has, and no other process at its address would.
    pub identity_region: Option<String>,
    /// Whether the peer is asked which regions it has. Otherwise the caller names them.
    pub lists: bool,
    /// Whether the caller asked for a path within this host.
    pub expects_shm: bool,
    /// How long a request may wait to start.
    pub limit: Duration,
    /// How long one dial may take. Shorter than `limit`, as the kernel backs off its SYN retries.
    pub dial_limit: Duration,
}

pub struct Waiting {
    pub request: Arc<Request>,
    _reservation: Reservation,
}

#[derive(Default)]
pub struct Queue {
    /// Oldest first. A request stays here until it has started, which keeps notifications in order.
    pub waiting: VecDeque<Waiting>,
    /// Running requests that can be retried on an overlapping registration if theirs is closed.
    pub watched: Vec<Arc<Request>>,
    /// The peer is to be dialled, or asked about regions, even if no request waits.
    pub wants_contact: bool,
    pub has_thread: bool,
}

/// A request's blocks, sorted into the regions of one connection.
pub struct Planned {
    peer: Peer,
    incarnation: u64,
    cutoff: Cutoff,
    plan: Plan,
    may_overlap: bool,
}

impl Planned {
    pub fn bytes(&self) -> u64 {
        self.plan.bytes()
    }

    pub fn is_stale(&self) -> bool {
        self.peer.is_closed()
    }
}

/// The time from losing the peer until it answers again.
#[derive(Default)]
pub struct Outage {
    pub is_on: bool,
    /// Why the latest one began, until that is asked for.
    pub unreported: Option<Error>,
}

impl Outage {
    pub fn note(&mut self, why: &Error) {
        if !std::mem::replace(&mut self.is_on, true) {
            self.unreported = Some(why.clone());
        }
    }
}

pub struct Link {
    pub local: Arc<Local>,
    pub target: Target,
    pub directory: RwLock<Directory>,
    pub queue: Mutex<Queue>,
    pub has_work: Condvar,
    /// The standalone notifications that may still be on their way, oldest first.
    notifications: Mutex<VecDeque<Arc<Transfer>>>,
    /// Why the last dial failed, if it was turned down and not just unanswered.
    pub refusal: Mutex<Option<Error>>,
    /// A request has failed for want of the peer, which has not answered since.
    pub is_lost: AtomicBool,
    pub outage: Mutex<Outage>,
    is_closed: AtomicBool,
}

impl Link {
    pub fn new(local: Arc<Local>, target: Target) -> Arc<Self> {
        Arc::new(Self {
            local,
            target,
            directory: RwLock::default(),
            queue: Mutex::default(),
            has_work: Condvar::new(),
            notifications: Mutex::default(),
            refusal: Mutex::default(),
            is_lost: AtomicBool::new(false),
            outage: Mutex::default(),
            is_closed: AtomicBool::new(false),
        })
    }

    pub fn peer(&self) -> Option<Peer> {
        read(&self.directory).peer().cloned()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.local.check_process()?;
        if self.is_closed() { Err(self.closed_error()) } else { Ok(()) }
    }

    fn closed_error(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("peer {} has been removed", self.target.address))
    }

    /// Starts an outage if the last connection ended without a goodbye.
    pub fn note_lost_connection(&self) -> MutexGuard<'_, Outage> {
        let mut outage = lock(&self.outage);
        if let Some(why) = read(&self.directory).ending()
            && why.kind() == ErrorKind::PeerLost
            && why.cause() != Some(Cause::PeerClosed)
        {
            outage.note(&why);
        }
        outage
    }

    /// Dials in the background if need be, and looks up the regions that are new.
    pub fn contact(self: &Arc<Self>) -> Result<()> {
        self.check_open()?;
        let directory = read(&self.directory);
        if directory.peer().is_some() && !directory.has_unresolved() {
            return Ok(());
        }
        drop(directory);
        let mut queue = lock(&self.queue);
        queue.wants_contact = true;
        self.wake_dialler(&mut queue)
    }

    /// Notes the names of some of the peer's regions.
    pub fn learn<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let mut directory = write(&self.directory);
        names.into_iter().for_each(|name| directory.learn(name));
    }

    /// Validates what it can without a connection, and gives the number of bytes.
    pub fn check(&self, work: &Work) -> Result<u64> {
        let (local, directory) = (read(&self.local.table), read(&self.directory));
        work.check(&local, (!self.target.lists).then_some(&directory.table), &self.target.address)
    }

    /// For a request that is posted now. A peer that is asked for its regions may have any.
    fn cutoff(&self) -> Cutoff {
        let local = read(&self.local.table).newest();
        let known = read(&self.directory).table.newest();
        Cutoff { local, remote: if self.target.lists { usize::MAX } else { known } }
    }

    pub fn plan(&self, work: &Work, cutoff: Cutoff) -> Result<Planned> {
        let (local, directory) = (read(&self.local.table), read(&self.directory));
        let address = &self.target.address;
        let Some(peer) = directory.peer().cloned() else {
            return Err(Error::new(ErrorKind::PeerLost, format!("{address} is not connected")));
        };
        Ok(Planned {
            peer,
            incarnation: directory.incarnation,
            cutoff: Cutoff {
                local: cutoff.local.min(local.newest()),
                remote: cutoff.remote.min(directory.table.newest()),
            },
            plan: work.plan(&local, &directory, cutoff, address)?,
            may_overlap: local.has_overlapped() || directory.table.has_overlapped(),
        })
    }

    /// Hands a request to the engine. After an error, its notification has not been sent.
    pub fn start(&self, spec: &Spec, planned: Planned) -> Result<Running> {
        let Planned { peer, incarnation, cutoff, plan, may_overlap } = planned;
        let notification = spec.notification.as_deref();
        let transfer = if let Work::Notification = *spec.work {
            let transfer = Arc::new(peer.notify(notification.unwrap_or_default())?);
            self.unfinished_notifications().push_back(transfer.clone());
            transfer
        } else {
            let then = notification.map_or_else(Then::nothing, Then::notify);
            Arc::new(match spec.direction {
                Direction::Write => peer.write_plan(&plan, then)?,
                Direction::Read => peer.read_plan(&plan, then)?,
            })
        };
        Ok(Running {
            transfer,
            peer,
            incarnation,
            cutoff,
            bytes: plan.bytes(),
            blocks: plan.blocks(),
            may_overlap: may_overlap && plan.bytes() > 0,
        })
    }

    /// Starts a request with its plan, or queues it if the plan is missing or stale.
    pub fn post(self: &Arc<Self>, spec: Spec, planned: Option<Planned>) -> Result<Arc<Request>> {
        match planned.map(|planned| self.start(&spec, planned)) {
            Some(Ok(running)) => {
                let may_overlap = running.may_overlap;
                let request = Request::running(spec, running);
                if may_overlap {
                    self.watch(&request);
                }
                Ok(request)
            }
            Some(Err(error)) if !is_transient(&error) => Err(error),
            _ => {
                let bytes = self.check(&spec.work)?;
                let request = Request::waiting(spec, bytes, self.cutoff());
                self.enqueue(&request).map(|()| request)
            }
        }
    }

    /// Sends a standalone notification, behind every one that still waits.
    pub fn post_notification(self: &Arc<Self>, spec: Spec) -> Result<()> {
        if lock(&self.queue).waiting.is_empty() {
            match self.plan(&spec.work, Cutoff::UNLIMITED).and_then(|it| self.start(&spec, it)) {
                Err(error) if is_transient(&error) => {}
                started => return started.map(drop),
            }
        }
        // Nothing else would tell a caller that only sends notifications that the peer has gone.
        let refusal = lock(&self.refusal).clone();
        match refusal {
            Some(refusal) => {
                self.is_lost.store(true, Relaxed);
                self.contact().and(Err(refusal))
            }
            None => self.enqueue(&Request::waiting(spec, 0, Cutoff::UNLIMITED)),
        }
    }

    pub fn enqueue(self: &Arc<Self>, request: &Arc<Request>) -> Result<()> {
        let Spec { work, notification, .. } = &request.spec;
        let bytes = work.len().saturating_mul(BLOCK_BYTES).min(u32::MAX as usize);
        let bytes = REQUEST_BYTES + bytes + notification.as_ref().map_or(0, Vec::len);
        let waiting =
            Waiting { request: request.clone(), _reservation: self.local.reserve(bytes)? };
        let mut queue = lock(&self.queue);
        self.check_open()?;
        self.wake_dialler(&mut queue)?;
        queue.waiting.push_back(waiting);
        Ok(())
    }

    pub fn watch(self: &Arc<Self>, request: &Arc<Request>) {
        let mut queue = lock(&self.queue);
        // Without a thread, it still carries on when its caller polls it.
        if queue.has_thread || self.wake_dialler(&mut queue).is_ok() {
            queue.watched.push(request.clone());
        }
    }

    fn wake_dialler(self: &Arc<Self>, queue: &mut Queue) -> Result<()> {
        if queue.has_thread {
            self.has_work.notify_one();
            return Ok(());
        }
        let link = self.clone();
        let thread = std::thread::Builder::new().name("ferrywire-dial".into());
        if let Err(cause) = thread.spawn(move || dialler::run(&link)) {
            return Err(Error::new(ErrorKind::System, format!("starting a thread: {cause}")));
        }
        queue.has_thread = true;
        Ok(())
    }

    pub fn unfinished_notifications(&self) -> MutexGuard<'_, VecDeque<Arc<Transfer>>> {
        let mut notifications = lock(&self.notifications);
        while notifications.front().is_some_and(|notification| notification.outcome().is_some()) {
            notifications.pop_front();
        }
        notifications
    }

    /// Ends every transfer, for good. Standalone notifications go on in the background.
    pub fn close(self: &Arc<Self>) {
        if self.local.check_process().is_err() {
            return;
        }
        let queue = lock(&self.queue);
        if self.is_closed.swap(true, Relaxed) {
            return;
        }
        for Waiting { request, .. } in &queue.waiting {
            if !request.is_notification() {
                request.fail_if_waiting(self, self.closed_error());
            }
        }
        drop(queue);
        let Some(peer) = self.peer() else { return };
        let notifications = self.unfinished_notifications().len() as u64;
        let carries_only_notifications =
            notifications > 0 && peer.stats().counters.in_flight <= notifications;
        if !carries_only_notifications || self.wake_dialler(&mut lock(&self.queue)).is_err() {
            // Closing can fail only if the peer maps this side's memory, which it never does here.
            let _ = peer.close();
        }
    }
}

/// Whether reconnecting, or looking the regions up again, may clear this error.
pub fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed | ErrorKind::NotFound)
}
