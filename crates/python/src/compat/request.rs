//! A transfer that may have to wait for a connection, or start again on another registration.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Peer, Result, Transfer};
use ferrywire_sys::sync::{lock, read};

use super::link::{Link, is_transient};
use super::work::{Cutoff, Work};
use crate::peer::Direction;
use crate::streams::Marks;
use crate::transfer::still_running;

/// How long an abandoned transfer may take to drain before its connection is closed.
const DRAIN: Duration = Duration::from_millis(500);

/// What a caller asks for.
pub struct Spec {
    pub work: Arc<Work>,
    pub direction: Direction,
    pub notification: Option<Vec<u8>>,
    pub posted: Instant,
    /// The GPU work that it must follow, which the dialler's thread takes and waits for.
    pub behind: Mutex<Marks>,
}

/// A request that has been submitted to the engine.
pub struct Running {
    pub transfer: Arc<Transfer>,
    pub peer: Peer,
    /// The peer's incarnation when it started.
    pub incarnation: u64,
    pub cutoff: Cutoff,
    pub bytes: u64,
    /// After merging.
    pub blocks: usize,
    pub may_overlap: bool,
}

enum Stage {
    Waiting,
    /// With the time at which the call that started it returned.
    Running(Running, Instant),
    /// Holds the time of success, or the error.
    Ended(Result<Instant>),
}

struct State {
    stage: Stage,
    /// The incarnation of the peer for which it first started.
    incarnation: Option<u64>,
    cutoff: Cutoff,
    is_cancelled: bool,
    bytes: u64,
    blocks: usize,
}

impl State {
    fn run(&mut self, running: Running) {
        self.incarnation = Some(running.incarnation);
        self.cutoff = running.cutoff;
        self.bytes = running.bytes;
        self.blocks = running.blocks;
        self.stage = Stage::Running(running, Instant::now());
    }
}

pub struct Request {
    pub spec: Spec,
    state: Mutex<State>,
    stopped_waiting: Condvar,
}

impl Request {
    pub fn waiting(spec: Spec, bytes: u64, cutoff: Cutoff) -> Arc<Self> {
        let state = State {
            stage: Stage::Waiting,
            incarnation: None,
            cutoff,
            is_cancelled: false,
            bytes,
            blocks: 0,
        };
        Arc::new(Self { spec, state: Mutex::new(state), stopped_waiting: Condvar::new() })
    }

    pub fn running(spec: Spec, running: Running) -> Arc<Self> {
        let request = Self::waiting(spec, 0, running.cutoff);
        lock(&request.state).run(running);
        request
    }

    pub fn is_notification(&self) -> bool {
        matches!(*self.spec.work, Work::Notification)
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.state).bytes
    }

    pub fn blocks(&self) -> usize {
        lock(&self.state).blocks
    }

    fn time_left(&self, link: &Link) -> Duration {
        link.target.limit.saturating_sub(self.spec.posted.elapsed())
    }

    fn end(&self, link: &Link, state: &mut State, outcome: Result<Instant>) {
        if let Err(error) = &outcome {
            if error.kind() == ErrorKind::PeerLost && link.peer().is_none() {
                link.is_lost.store(true, Relaxed);
                lock(&link.outage).note(error);
            }
            // A standalone notification has no handle to report the failure on.
            if self.is_notification() && error.kind() != ErrorKind::Closed {
                tracing::warn!("a notification was not sent: {error}");
            }
        }
        if let Stage::Waiting = std::mem::replace(&mut state.stage, Stage::Ended(outcome)) {
            self.stopped_waiting.notify_all();
        }
    }

    /// Fails it, unless it has started.
    pub fn fail_if_waiting(&self, link: &Link, why: Error) {
        let mut state = lock(&self.state);
        if let Stage::Waiting = state.stage {
            self.end(link, &mut state, Err(why));
        }
    }

    /// Whether it has yet to start. One that has waited too long ends here.
    pub fn is_waiting(&self, link: &Link) -> bool {
        let mut state = lock(&self.state);
        self.expire(link, &mut state);
        matches!(state.stage, Stage::Waiting)
    }

    fn expire(&self, link: &Link, state: &mut State) {
        if matches!(state.stage, Stage::Waiting) && self.time_left(link).is_zero() {
            let (address, limit) = (&link.target.address, link.target.limit);
            let message =
                format!("peer {address} has not answered for {limit:?}; it is frozen or cut off");
            self.end(link, state, Err(Error::new(ErrorKind::PeerLost, message)));
        }
    }

    /// Starts it, now that the peer has answered on `peer`. If that has closed, it keeps waiting.
    pub fn start(self: &Arc<Self>, link: &Arc<Link>, peer: &Peer) {
        let behind = std::mem::take(&mut *lock(&self.spec.behind));
        if let Err(error) = behind.wait() {
            return self.fail_if_waiting(link, error);
        }
        let mut state = lock(&self.state);
        self.expire(link, &mut state);
        if !matches!(state.stage, Stage::Waiting) {
            return;
        }
        if let Work::Probe = *self.spec.work {
            return self.end(link, &mut state, Ok(Instant::now()));
        }
        let started = if state
            .incarnation
            .is_some_and(|incarnation| incarnation != read(&link.directory).incarnation)
        {
            let message = format!("peer {} has restarted", link.target.address);
            Err(Error::new(ErrorKind::PeerLost, message))
        } else {
            let planned = link.plan(&self.spec.work, state.cutoff);
            planned.and_then(|planned| link.start(&self.spec, planned))
        };
        match started {
            Ok(running) => {
                let may_overlap = running.may_overlap;
                state.run(running);
                drop(state);
                self.stopped_waiting.notify_all();
                if may_overlap {
                    link.watch(self);
                }
            }
            Err(error) if is_transient(&error) && has_ended(peer) => {}
            Err(error) => self.end(link, &mut state, Err(error)),
        }
    }

    /// Whether retrying after this error is safe, and there is time left for it.
    fn may_retry(&self, link: &Link, peer: &Peer, error: &Error) -> bool {
        let is_safe = match error.kind() {
            // A region was closed, so the notification that would follow the data was not sent.
            ErrorKind::Closed if !peer.is_closed() => true,
            // The peer may have fenced this side, and have other data there by now.
            _ if matches!(*self.spec.work, Work::Offsets { .. }) => false,
            // Only the peer knows whether a notification arrived.
            ErrorKind::Closed | ErrorKind::PeerLost => self.spec.notification.is_none(),
            _ => false,
        };
        is_safe && !link.is_closed() && !self.time_left(link).is_zero()
    }

    /// When it succeeded or why it failed, if it has ended.
    pub fn outcome(self: &Arc<Self>, link: &Arc<Link>) -> Option<Result<Instant>> {
        let mut state = lock(&self.state);
        self.expire(link, &mut state);
        let (running, started) = match &state.stage {
            Stage::Waiting => return None,
            Stage::Running(running, started) => (running, *started),
            Stage::Ended(outcome) => return Some(outcome.clone()),
        };
        let outcome = match running.transfer.outcome()? {
            Ok(_) => Ok(running.transfer.ended_at().unwrap_or(started)),
            Err(error) if !state.is_cancelled && self.may_retry(link, &running.peer, &error) => {
                state.stage = Stage::Waiting;
                drop(state);
                if link.enqueue(self).is_ok() {
                    return None;
                }
                self.fail_if_waiting(link, error);
                return self.outcome(link);
            }
            Err(error) => Err(error),
        };
        self.end(link, &mut state, outcome.clone());
        Some(outcome)
    }

    /// Whether the engine has it.
    pub fn is_running(&self) -> bool {
        matches!(lock(&self.state).stage, Stage::Running(..))
    }

    /// `None` unless the engine has it.
    pub fn transfer(&self) -> Option<Arc<Transfer>> {
        match &lock(&self.state).stage {
            Stage::Running(running, _) => Some(running.transfer.clone()),
            _ => None,
        }
    }

    /// [`ErrorKind::Timeout`] means that it has not ended within `limit`.
    pub fn wait(self: &Arc<Self>, link: &Arc<Link>, limit: Duration) -> Result<Instant> {
        let began = Instant::now();
        let mut left = limit;
        loop {
            if let Some(transfer) = self.transfer() {
                let _ = transfer.wait_timeout(left);
            } else {
                let nap = left.min(self.time_left(link));
                let is_waiting = |state: &mut State| matches!(state.stage, Stage::Waiting);
                let woken =
                    self.stopped_waiting.wait_timeout_while(lock(&self.state), nap, is_waiting);
                drop(woken.unwrap_or_else(PoisonError::into_inner));
            }
            if let Some(outcome) = self.outcome(link) {
                return outcome;
            }
            left = limit.saturating_sub(began.elapsed());
            if left.is_zero() {
                let message = still_running(&link.target.address, limit);
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    /// Starts no more of it, and returns at once.
    pub fn cancel(&self, link: &Link) {
        let mut state = lock(&self.state);
        state.is_cancelled = true;
        match &state.stage {
            Stage::Waiting => {
                let cancelled = Error::new(ErrorKind::Cancelled, "the transfer was cancelled");
                self.end(link, &mut state, Err(cancelled));
            }
            Stage::Running(running, _) => running.transfer.cancel(),
            Stage::Ended(_) => {}
        }
    }

    /// Ends it so that nothing more of it leaves or lands here. If that takes closing the
    /// connection, the other requests on it start again on a new one.
    pub fn abandon(&self, link: &Link) {
        self.cancel(link);
        let (transfer, peer) = match &lock(&self.state).stage {
            Stage::Running(running, _) => (running.transfer.clone(), running.peer.clone()),
            _ => return,
        };
        if transfer.wait_timeout(DRAIN).is_err() && transfer.outcome().is_none() {
            // Closing can fail only if the peer maps this side's memory, which it never does here.
            let _ = peer.close();
            let _ = transfer.wait();
        }
    }
}

/// A connection closes its regions just before itself, both under its lock. `stats` takes that
/// lock, so `is_closed` is accurate afterwards.
fn has_ended(peer: &Peer) -> bool {
    drop(peer.stats());
    peer.is_closed()
}
