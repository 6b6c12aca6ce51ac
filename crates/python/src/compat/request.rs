//! A transfer that may have to wait for a connection, or start again on another registration.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Peer, Result, Transfer};
use ferrywire_sys::sync::{lock, read};

use super::link::{Link, may_pass};
use super::work::{Horizon, Work};
use crate::peer::Direction;

/// How long an abandoned transfer may take to drain before its connection is closed.
const DRAIN: Duration = Duration::from_millis(500);

/// What a caller asks for.
pub struct Order {
    pub work: Arc<Work>,
    pub direction: Direction,
    pub notice: Option<Vec<u8>>,
    pub posted: Instant,
}

/// An order in the hands of the engine.
pub struct Running {
    pub transfer: Arc<Transfer>,
    pub peer: Peer,
    /// The directory's, when it started.
    pub life: u64,
    pub horizon: Horizon,
    pub bytes: u64,
    /// After merging.
    pub blocks: usize,
    pub may_overlap: bool,
}

enum Stage {
    Waiting,
    /// With the time at which the call that started it returned.
    Running(Running, Instant),
    /// A success holds its time.
    Ended(Result<Instant>),
}

struct State {
    stage: Stage,
    /// The life of the peer for which it first started.
    life: Option<u64>,
    horizon: Horizon,
    is_cancelled: bool,
    bytes: u64,
    blocks: usize,
}

impl State {
    fn run(&mut self, running: Running) {
        self.life = Some(running.life);
        self.horizon = running.horizon;
        self.bytes = running.bytes;
        self.blocks = running.blocks;
        self.stage = Stage::Running(running, Instant::now());
    }
}

pub struct Request {
    pub order: Order,
    state: Mutex<State>,
    stopped_waiting: Condvar,
}

impl Request {
    pub fn waiting(order: Order, bytes: u64, horizon: Horizon) -> Arc<Self> {
        let state = State {
            stage: Stage::Waiting,
            life: None,
            horizon,
            is_cancelled: false,
            bytes,
            blocks: 0,
        };
        Arc::new(Self { order, state: Mutex::new(state), stopped_waiting: Condvar::new() })
    }

    pub fn running(order: Order, running: Running) -> Arc<Self> {
        let request = Self::waiting(order, 0, running.horizon);
        lock(&request.state).run(running);
        request
    }

    pub fn is_notice(&self) -> bool {
        matches!(*self.order.work, Work::Notice)
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.state).bytes
    }

    pub fn blocks(&self) -> usize {
        lock(&self.state).blocks
    }

    fn time_left(&self, link: &Link) -> Duration {
        link.target.limit.saturating_sub(self.order.posted.elapsed())
    }

    fn end(&self, link: &Link, state: &mut State, outcome: Result<Instant>) {
        if let Err(error) = &outcome {
            if error.kind() == ErrorKind::PeerLost && link.peer().is_none() {
                link.is_lost.store(true, Relaxed);
            }
            // It has no handle through which to say so.
            if self.is_notice() && error.kind() != ErrorKind::Closed {
                tracing::warn!("a notification was not sent: {error}");
            }
        }
        if let Stage::Waiting = std::mem::replace(&mut state.stage, Stage::Ended(outcome)) {
            self.stopped_waiting.notify_all();
        }
    }

    /// Fails it, unless it has started.
    pub fn give_up(&self, link: &Link, why: Error) {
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

    /// Starts it, now that the peer has answered on `peer`. If that has ended since, it waits on.
    pub fn start(self: &Arc<Self>, link: &Arc<Link>, peer: &Peer) {
        let mut state = lock(&self.state);
        self.expire(link, &mut state);
        if !matches!(state.stage, Stage::Waiting) {
            return;
        }
        if let Work::Probe = *self.order.work {
            return self.end(link, &mut state, Ok(Instant::now()));
        }
        let started = if state.life.is_some_and(|life| life != read(&link.directory).life) {
            let message = format!("peer {} has restarted", link.target.address);
            Err(Error::new(ErrorKind::PeerLost, message))
        } else {
            let planned = link.plan(&self.order.work, state.horizon);
            planned.and_then(|planned| link.start(&self.order, planned))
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
            Err(error) if may_pass(&error) && has_ended(peer) => {}
            Err(error) => self.end(link, &mut state, Err(error)),
        }
    }

    /// Whether a transfer that ended so may run again without harm, and with a chance.
    fn may_repeat(&self, link: &Link, peer: &Peer, error: &Error) -> bool {
        let is_safe = match error.kind() {
            // A region was closed, so the notice that would follow the data was not sent.
            ErrorKind::Closed if !peer.is_closed() => true,
            // Only the peer knows whether a notice arrived.
            ErrorKind::Closed | ErrorKind::PeerLost => self.order.notice.is_none(),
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
            Err(error) if !state.is_cancelled && self.may_repeat(link, &running.peer, &error) => {
                state.stage = Stage::Waiting;
                drop(state);
                if link.enqueue(self).is_ok() {
                    return None;
                }
                self.give_up(link, error);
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

    fn transfer(&self) -> Option<(Arc<Transfer>, Peer)> {
        match &lock(&self.state).stage {
            Stage::Running(running, _) => Some((running.transfer.clone(), running.peer.clone())),
            _ => None,
        }
    }

    /// One turn of progress, or as many as fit in `stint`. It never waits for a connection.
    pub fn drive(&self, stint: Option<Duration>) {
        let Some((transfer, _)) = self.transfer() else { return };
        match stint {
            Some(stint) => drop(transfer.wait_timeout(stint)),
            None => drop(transfer.try_wait()),
        }
    }

    /// [`ErrorKind::Timeout`] means that it has not ended within `limit`.
    pub fn wait(self: &Arc<Self>, link: &Arc<Link>, limit: Duration) -> Result<Instant> {
        let began = Instant::now();
        let mut left = limit;
        loop {
            if let Some((transfer, _)) = self.transfer() {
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
                let address = &link.target.address;
                let message =
                    format!("the transfer with peer {address} is still running after {limit:?}");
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
        let Some((transfer, peer)) = self.transfer() else { return };
        if transfer.wait_timeout(DRAIN).is_err() && transfer.outcome().is_none() {
            // It fails only where the peer has mapped this end's memory, and it maps none.
            let _ = peer.close();
            let _ = transfer.wait();
        }
    }
}

/// The regions of a connection that is ending look closed a moment before the connection does.
/// Reading its counters waits for that moment to pass.
fn has_ended(peer: &Peer) -> bool {
    drop(peer.stats());
    peer.is_closed()
}
