//! Notices a neighbour's death, and broadcasts that, an abort or the job's end over the tree.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::store::Store;
use super::tree::{Branch, Inbox, Tree};
use super::{Deadline, lock};
use ferrywire::{Error, ErrorKind, Result};

const NEWS_TAG: u64 = 0;
const MAX_REASON: usize = 1000;
/// How long a rank that is going down waits for its neighbours.
const PATIENCE: Duration = Duration::from_secs(1);

/// A rank that died or aborted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    /// Which rank it was.
    pub rank: usize,
    /// The status that it passed to `abort`, if it did.
    pub status: Option<i32>,
    /// What happened, in words.
    pub reason: String,
}

impl Loss {
    #[cold]
    pub(super) fn error(&self) -> Error {
        Error::new(ErrorKind::PeerLost, self.to_string())
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        let reason = self.reason.escape_debug();
        match self.status {
            Some(status) => write!(f, "rank {rank} ended the job with status {status}: {reason}"),
            None => write!(f, "rank {rank} was lost: {reason}"),
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Notice {
    Goodbye,
    Lost(Loss),
}

type Action = Box<dyn FnOnce(&Loss) + Send>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Watching,
    /// This rank has left, or is aborting: it ignores its neighbours.
    Over,
    Spreading,
    /// The loss has been passed on, and is in `Tree::loss`.
    Lost,
}

struct State {
    phase: Phase,
    actions: Vec<Action>,
}

struct Shared {
    tree: Arc<Tree>,
    /// Taken by whoever makes the final report to the launcher.
    store: Mutex<Option<Box<dyn Store>>>,
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Watch {
    shared: Arc<Shared>,
    thread: Thread,
}

impl Watch {
    pub(super) fn start(tree: Arc<Tree>, store: Box<dyn Store>) -> Result<Self> {
        let state = Mutex::new(State { phase: Phase::Watching, actions: Vec::new() });
        let store = Mutex::new(Some(store));
        let shared = Arc::new(Shared { tree, store, state, changed: Condvar::new() });
        let watcher = shared.clone();
        let thread = thread::Builder::new().name("ferrywire-job".into());
        let watch = move || {
            ferrywire_sys::block_signals();
            watcher.watch();
        };
        let thread = (thread.spawn(watch))
            .map_err(|error| Error::new(ErrorKind::System, format!("no thread: {error}")))?;
        Ok(Self { shared, thread: thread.thread().clone() })
    }

    pub fn on_loss(&self, action: Action) {
        let mut state = lock(&self.shared.state);
        match self.shared.tree.loss.get() {
            Some(loss) => {
                drop(state);
                action(loss);
            }
            None => state.actions.push(action),
        }
    }

    pub fn await_loss(&self, limit: Duration) {
        self.shared.await_end(limit);
    }

    pub fn stop(&self) {
        self.shared.advance(Phase::Over);
        self.thread.unpark();
    }

    /// Broadcasts a loss that this rank has detected, unless another was reported first.
    pub fn report(&self, loss: Loss) {
        if self.shared.advance(Phase::Spreading) {
            self.shared.spread(loss, None);
        }
    }

    pub fn abort(&self, mut loss: Loss) {
        if !self.shared.advance(Phase::Over) {
            return self.await_loss(PATIENCE * 3);
        }
        let Some(mut store) = lock(&self.shared.store).take() else { return };
        loss.reason.truncate(loss.reason.floor_char_boundary(MAX_REASON));
        store.blame(&loss);
        let tree = &self.shared.tree;
        tell(tree.branches(), &Notice::Lost(loss.clone()));
        let failure = loss.status.filter(|&status| status != 0 && store.takes_abort());
        let loss = tree.loss.get_or_init(|| loss);
        let Some(status) = failure else {
            tree.hang_up();
            return store.finish();
        };
        // The launcher kills at once, so the others get a moment to flush their output.
        let deadline = Deadline::after(Some(PATIENCE / 2));
        while tree.branches().any(|(_, peer)| !peer.is_closed())
            && deadline.nap(String::new).is_ok()
        {}
        tree.hang_up();
        store.abort(status, &loss.reason);
    }

    pub(super) fn leave(&self, deadline: Deadline) -> Result<()> {
        let tree = &self.shared.tree;
        tree.gather_leavers(deadline)?;
        if tree.parent.is_none() {
            self.stop();
        }
        if !self.shared.await_end(deadline.left().unwrap_or(Duration::MAX)) {
            return Err(deadline.missed("the other ranks to leave the job"));
        }
        tree.check()?;
        tell(tree.children.iter(), &Notice::Goodbye);
        if let Some(mut store) = lock(&self.shared.store).take() {
            store.finish();
        }
        Ok(())
    }
}

impl Shared {
    /// Ends the watching, unless something else has.
    fn advance(&self, phase: Phase) -> bool {
        let mut state = lock(&self.state);
        let first = state.phase == Phase::Watching;
        if first {
            state.phase = phase;
            self.changed.notify_all();
        }
        first
    }

    fn await_end(&self, limit: Duration) -> bool {
        let running = |state: &mut State| matches!(state.phase, Phase::Watching | Phase::Spreading);
        let waited = self.changed.wait_timeout_while(lock(&self.state), limit, running);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    fn watch(&self) {
        match self.next_news() {
            Some((source, Notice::Lost(loss))) if self.advance(Phase::Spreading) => {
                self.spread(loss, Some(source));
            }
            _ => drop(self.advance(Phase::Over)),
        }
    }

    /// With the neighbour that it came from.
    fn next_news(&self) -> Option<(usize, Notice)> {
        let lost = |rank, reason| Some((rank, Notice::Lost(Loss { rank, status: None, reason })));
        // A connection that this rank has closed itself, as at its exit, tells nothing of the other.
        let failed = |rank, error: Error| match error.kind() {
            ErrorKind::Closed if self.tree.engine.is_closed() => None,
            _ => lost(rank, error.to_string()),
        };
        let mut inboxes = Vec::new();
        for (rank, peer) in self.tree.branches() {
            match Inbox::post(&self.tree.engine, peer, NEWS_TAG, 2 * MAX_REASON) {
                Ok(inbox) => inboxes.push((*rank, inbox)),
                Err(error) => return failed(*rank, error),
            }
        }
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        while lock(&self.state).phase == Phase::Watching {
            for (rank, inbox) in &mut inboxes {
                let _ = Pin::new(&mut inbox.transfer).poll(&mut Context::from_waker(&waker));
                match inbox.take().map(|bytes| bytes.map(|bytes| postcard::from_bytes(&bytes))) {
                    None => {}
                    Some(Ok(Ok(notice))) => return Some((*rank, notice)),
                    Some(Ok(Err(error))) => return lost(*rank, format!("malformed news: {error}")),
                    Some(Err(error)) => return failed(*rank, error),
                }
            }
            thread::park();
        }
        None
    }

    fn spread(&self, loss: Loss, source: Option<usize>) {
        let others = self.tree.branches().filter(|(rank, _)| Some(*rank) != source);
        tell(others, &Notice::Lost(loss.clone()));
        if let Some(mut store) = lock(&self.store).take() {
            store.blame(&loss);
            // Otherwise Hydra takes this rank's exit for a crash, and kills the rank that is
            // aborting before it has stated the job's status.
            if loss.status.is_some() {
                store.finish();
            }
        }
        let mut state = lock(&self.state);
        let loss = self.tree.loss.get_or_init(|| loss);
        state.phase = Phase::Lost;
        let actions = std::mem::take(&mut state.actions);
        drop(state);
        self.changed.notify_all();
        actions.into_iter().for_each(|action| action(loss));
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A neighbour that cannot be told is gone already.
fn tell<'a>(neighbours: impl Iterator<Item = &'a Branch>, notice: &Notice) {
    let Ok(bytes) = postcard::to_stdvec(notice) else { return };
    let sends: Vec<_> =
        neighbours.flat_map(|(_, peer)| peer.send_bytes(NEWS_TAG, &bytes)).collect();
    let deadline = Deadline::after(matches!(notice, Notice::Lost(_)).then_some(PATIENCE));
    for send in sends {
        let _ = deadline.left().map_or_else(|| send.wait(), |left| send.wait_timeout(left));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_rank_s_reason_cannot_forge_a_line() {
        let loss = Loss { rank: 1, status: None, reason: "a\nb\x1b[2J".into() };
        assert_eq!(loss.to_string(), r"rank 1 was lost: a\nb\u{1b}[2J");
    }
}
