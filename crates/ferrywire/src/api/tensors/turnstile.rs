//! Whose turn it is on a set of tensors.
//!
//! Transfers out of the set share a turn, and so do those into it. The two kinds go in the order of
//! asking. Nothing reports its end here: whoever comes next looks, and a thread keeps looking only
//! while someone waits for a running transfer.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use ferrywire_sys::sync::lock;

use super::contents::Contents;
use crate::api::lease::close_lease;
use crate::completion::Completion;
use crate::error::{Error, Result};
use crate::memory::{Keeper, Leased, PeersTurn, RegionCore};
use crate::poll::poll_until;
use crate::runtime::{Connection, Node, Queue};
use crate::wire::control::{Delivery, LeaseName, NoTurn, OperationId};

/// The set's version, which only matters to a transfer out of it.
type Verdict = std::result::Result<u64, NoTurn>;
type Answer = Box<dyn FnOnce(Verdict) + Send>;

pub enum Party {
    /// A transfer that this engine started.
    Own {
        connection: Weak<Connection>,
        id: OperationId,
        completion: Arc<Completion>,
    },
    Peers {
        name: LeaseName,
        leased: Arc<Leased<Connection>>,
    },
}

#[derive(Clone, Copy)]
pub struct Landing {
    pub is_whole: bool,
    /// A peer's write tells it at once. This engine's read learns it with the peer's turn.
    pub version: Option<u64>,
    /// The program expects it, so it does not wait for the end of an update.
    pub is_invited: bool,
}

struct Turn {
    party: Party,
    /// `None` for a transfer out of the set.
    landing: Option<Landing>,
    /// It can no longer succeed, and no longer changes the set.
    is_fenced: AtomicBool,
}

impl Turn {
    fn outcome(&self) -> Option<Result<u64>> {
        match &self.party {
            Party::Own { completion, .. } => completion.outcome(),
            Party::Peers { leased, .. } => leased.core.outcome(),
        }
    }

    /// A peer's write that has failed, and whose bytes may still land.
    fn is_stray(&self) -> bool {
        let Party::Peers { leased, .. } = &self.party else { return false };
        self.landing.is_some()
            && leased.core.outcome().is_some_and(|outcome| outcome.is_err())
            && !leased.core.is_settled.load(Acquire)
            && !self.is_fenced.load(Acquire)
    }

    fn is_over(&self) -> bool {
        self.is_fenced.load(Acquire) || (self.outcome().is_some() && !self.is_stray())
    }

    /// Tells `contents` what it has brought.
    fn report(&self, contents: &mut Contents) {
        let Some(Landing { is_whole, version, .. }) = self.landing else { return };
        let version = match &self.party {
            Party::Own { completion, .. } => completion.version(),
            Party::Peers { .. } => version,
        };
        // With no version it never began.
        if let Some(version) = version {
            let outcome = self.outcome().and_then(Result::ok);
            contents.land(outcome.map(|_| Delivery { version, is_whole }));
        }
    }

    /// Makes it fail. This engine's own read is over only once it has drained.
    fn cut_short(&self, node: &Node) -> Result<()> {
        match &self.party {
            Party::Peers { name, leased } => close_lease(node, name, leased)?,
            Party::Own { connection, id, .. } => {
                let why = Error::closed("the local tensors could not wait for the transfer's end");
                connection.upgrade().map(|it| it.with(|session| session.end_turn(*id, &why)));
                if self.landing.is_some() {
                    return Ok(());
                }
            }
        }
        self.is_fenced.store(true, Release);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    /// An update waits for the running transfers.
    Draining,
    Updating,
}

struct State {
    phase: Phase,
    contents: Contents,
    /// All of one kind.
    running: Vec<Arc<Turn>>,
    waiting: VecDeque<(Arc<Turn>, Answer)>,
    /// Since when running transfers have held up the first that waits.
    stalled_since: Option<Instant>,
    is_tended: bool,
}

impl State {
    fn has_landings(&self) -> bool {
        self.running.first().is_some_and(|turn| turn.landing.is_some())
    }

    fn forget_ended(&mut self) {
        for turn in self.running.extract_if(.., |turn| turn.is_over()) {
            turn.report(&mut self.contents);
        }
        if !self.has_landings() {
            self.contents.settle();
        }
        self.waiting.retain(|(turn, _)| turn.outcome().is_none());
    }

    fn may_start(&self, turn: &Turn) -> bool {
        match turn.landing {
            None => !self.has_landings(),
            Some(_) if self.has_landings() => !self.running.iter().any(|it| it.is_stray()),
            Some(_) => self.running.is_empty(),
        }
    }

    /// Starts those whose turn has come, and gives what to tell them.
    fn admit(&mut self) -> Vec<(Answer, Verdict)> {
        let mut answers = Vec::new();
        let mut is_blocked = false;
        for (turn, answer) in std::mem::take(&mut self.waiting) {
            is_blocked = match self.phase {
                Phase::Idle => is_blocked || !self.may_start(&turn),
                Phase::Draining => true,
                Phase::Updating => !turn.landing.is_some_and(|it| it.is_invited),
            };
            if is_blocked {
                self.waiting.push_back((turn, answer));
                continue;
            }
            let verdict = match turn.landing {
                Some(landing) => Ok(landing.version.unwrap_or_default()),
                None => self.contents.version().ok_or(NoTurn::Mixed),
            };
            self.running.extend(verdict.is_ok().then_some(turn));
            answers.push((answer, verdict));
            self.stalled_since = None;
        }
        let is_stalled = self.phase == Phase::Idle && !self.waiting.is_empty();
        self.stalled_since = is_stalled.then(|| self.stalled_since.unwrap_or_else(Instant::now));
        answers
    }
}

pub struct Turnstile {
    id: u64,
    regions: Vec<Arc<RegionCore>>,
    is_writable: bool,
    state: Mutex<State>,
}

impl Turnstile {
    pub fn new(id: u64, regions: Vec<Arc<RegionCore>>, is_writable: bool) -> Arc<Self> {
        let state = Mutex::new(State {
            phase: Phase::Idle,
            contents: Contents::new(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            stalled_since: None,
            is_tended: false,
        });
        Arc::new(Self { id, regions, is_writable, state })
    }

    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.forget_ended();
        state
    }

    pub fn version(&self) -> Option<u64> {
        let state = self.current();
        let is_changing = state.phase == Phase::Updating || state.has_landings();
        state.contents.version().filter(|_| !is_changing)
    }

    /// Calls `answer` once the turn has come, now or on another thread. Hold no lock.
    pub fn enter(
        self: &Arc<Self>,
        node: &Arc<Node>,
        party: Party,
        landing: Option<Landing>,
        answer: Answer,
    ) {
        let turn = Arc::new(Turn { party, landing, is_fenced: AtomicBool::new(false) });
        lock(&self.state).waiting.push_back((turn, answer));
        self.advance(node, self.current());
    }

    fn advance(self: &Arc<Self>, node: &Arc<Node>, mut state: MutexGuard<'_, State>) {
        let answers = state.admit();
        let needs_thread =
            state.stalled_since.is_some() && !std::mem::replace(&mut state.is_tended, true);
        drop(state);
        answers.into_iter().for_each(|(answer, verdict)| answer(verdict));
        if needs_thread {
            let (this, shared) = (self.clone(), node.clone());
            node.blocking.start(Queue::Turns(self.id), move || {
                poll_until(Duration::MAX, || shared.is_closed() || this.tend(&shared));
            });
        }
    }

    /// One look for those that wait. True once no running transfer holds any of them up.
    fn tend(self: &Arc<Self>, node: &Arc<Node>) -> bool {
        // One that cannot be fenced keeps its turn, and those behind it give up in time.
        let _ = self.cut_short(node, Turn::is_stray);
        self.advance(node, self.current());
        let mut state = lock(&self.state);
        let Some(since) = state.stalled_since else {
            state.is_tended = false;
            return true;
        };
        if since.elapsed() < node.config.timeout {
            return false;
        }
        // Reads give way to writes. Two sets that read each other would else wait for ever.
        if state.has_landings() {
            let refused = state.waiting.pop_front();
            drop(state);
            refused.into_iter().for_each(|(_, answer)| answer(Err(NoTurn::Busy)));
        } else {
            let readers = state.running.clone();
            drop(state);
            readers.iter().for_each(|turn| _ = turn.cut_short(node));
        }
        false
    }

    fn cut_short(&self, node: &Node, is_chosen: impl Fn(&Turn) -> bool) -> Result<()> {
        let running = self.current().running.clone();
        running.iter().filter(|turn| is_chosen(turn)).try_for_each(|turn| turn.cut_short(node))
    }

    /// Returns once the program has the set to itself. After `limit`, running transfers fail.
    pub fn begin_update(self: &Arc<Self>, node: &Arc<Node>, limit: Duration) -> Result<u64> {
        let mut state = lock(&self.state);
        if state.phase != Phase::Idle {
            return Err(Error::invalid("the tensors are already being updated"));
        }
        state.phase = Phase::Draining;
        state.stalled_since = None;
        drop(state);

        let is_drained = || self.current().running.iter().all(|turn| turn.is_stray());
        poll_until(limit, is_drained);
        let fenced = self.cut_short(node, |_| true);
        poll_until(Duration::MAX, || fenced.is_err() || self.current().running.is_empty());

        let mut state = self.current();
        state.phase = if fenced.is_ok() { Phase::Updating } else { Phase::Idle };
        let next = state.contents.next_version();
        self.advance(node, state);
        fenced.map(|()| next)
    }

    /// `None` leaves the set with no version.
    pub fn end_update(self: &Arc<Self>, node: &Arc<Node>, version: Option<u64>) -> Result<()> {
        let fenced = self.cut_short(node, Turn::is_stray);
        let mut state = self.current();
        state.contents.set(version.filter(|_| fenced.is_ok()));
        state.phase = Phase::Idle;
        self.advance(node, state);
        fenced
    }
}

impl Keeper<Connection> for Turnstile {
    fn aliased(&self, writes: bool) -> Option<Vec<Arc<RegionCore>>> {
        if writes { self.is_writable.then(|| self.regions.clone()) } else { Some(Vec::new()) }
    }

    fn ask(self: Arc<Self>, turn: PeersTurn<Connection>) {
        let PeersTurn { connection, claim, name, leased, write, is_invited } = turn;
        let landing = write.map(|Delivery { version, is_whole }| Landing {
            is_whole,
            version: Some(version),
            is_invited,
        });
        let asker = Arc::downgrade(&connection);
        let answer = move |verdict| {
            asker.upgrade().map(|it| it.with(|session| session.handle_turn(claim, verdict)));
        };
        self.enter(&connection.node, Party::Peers { name, leased }, landing, Box::new(answer));
    }
}
