//! What a case sees of the job: its rank, barriers and waits that all have a deadline.

use std::fmt::Display;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire::{ErrorKind, Peer, Transfer};
use ferrywire_job::Job;

use super::{Event, Order, lock, send};
use crate::report::CaseResult;

/// How often a wait looks whether the case has been given up.
const GLANCE: Duration = Duration::from_millis(50);

/// Why a case stops early on one rank.
#[derive(Clone, Debug)]
pub enum Stop {
    Failed {
        call_site: String,
        message: String,
        fatal: bool,
    },
    Skipped(String),
    /// Another rank has failed or skipped, and has said why.
    Abandoned,
}

impl Stop {
    /// A failure at the caller's file and line.
    #[track_caller]
    pub fn failed(message: impl Display) -> Self {
        Self::Failed { call_site: call_site(), message: message.to_string(), fatal: false }
    }

    /// The same, when no later case could run either.
    #[track_caller]
    pub fn fatal(message: impl Display) -> Self {
        Self::Failed { call_site: call_site(), message: message.to_string(), fatal: true }
    }
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::failed(error)
    }
}

#[track_caller]
fn call_site() -> String {
    let caller = Location::caller();
    format!("{}:{}", caller.file(), caller.line())
}

/// What the supervising thread tells the one that runs cases.
#[derive(Default)]
pub(super) struct SharedState {
    pub abandoned: AtomicBool,
    pub results: Mutex<Vec<CaseResult>>,
    /// This rank's failures in the current case, and on rank 1 those of rank 0, in case that is lost.
    pub failures: Mutex<Vec<String>>,
}

pub struct Rank {
    pub(super) job: Arc<Job>,
    pub(super) leader: Peer,
    pub(super) orders: Receiver<Order>,
    pub(super) shared: Arc<SharedState>,
    pub(super) timeout: Duration,
}

impl Rank {
    pub fn rank(&self) -> usize {
        self.job.rank()
    }

    pub fn size(&self) -> usize {
        self.job.size()
    }

    /// Its engine's notifications are the runner's.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The limit of each wait.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Looks at the results of the earlier cases, which are alike on every rank.
    pub fn with_results<T>(&self, look: impl FnOnce(&[CaseResult]) -> T) -> T {
        look(&lock(&self.shared.results))
    }

    /// Sends a failure to rank 0 now, so that it is reported whatever happens to this rank next.
    pub fn record(&self, stop: Stop) {
        let Stop::Failed { call_site, message, fatal } = stop else { return };
        let text = format!("[rank {}] {call_site}: {}", self.rank(), super::shorten(message));
        lock(&self.shared.failures).push(text.clone());
        let deputy = if self.rank() == 0 && self.size() > 1 { self.job.peer(1).ok() } else { None };
        let copy = deputy.map(|deputy| send(&deputy, &Order::Remember(text.clone())));
        for sent in
            copy.into_iter().chain([send(&self.leader, &Event::Failed { text, fatal })]).flatten()
        {
            let _ = sent.wait_timeout(self.timeout);
        }
    }

    #[track_caller]
    pub fn barrier(&self) -> Result<(), Stop> {
        self.all_gather(String::new()).map(drop)
    }

    /// A barrier that also gives every rank's text, by rank. Rank 0 keeps the deadline.
    #[track_caller]
    pub fn all_gather(&self, text: String) -> Result<Vec<String>, Stop> {
        self.check_wanted()?;
        send(&self.leader, &Event::Arrived { call_site: call_site(), text })
            .map_err(|_| Stop::Abandoned)?;
        match self.orders.recv() {
            Ok(Order::Release(texts)) => Ok(texts),
            _ => Err(Stop::Abandoned),
        }
    }

    /// Waits for a transfer; `what` names it in a failure.
    #[track_caller]
    pub fn finish(&self, what: impl Display, transfer: &Transfer) -> Result<u64, Stop> {
        self.wait(what, |limit| transfer.wait_timeout(limit))
    }

    /// Calls `attempt` with short limits until it ends in something other than `Timeout`.
    #[track_caller]
    pub fn wait<T>(
        &self,
        what: impl Display,
        mut attempt: impl FnMut(Duration) -> ferrywire::Result<T>,
    ) -> Result<T, Stop> {
        let start = Instant::now();
        loop {
            match attempt(GLANCE) {
                Ok(value) => return Ok(value),
                Err(error) if error.kind() == ErrorKind::Timeout => self.check_wanted()?,
                Err(error) => return Err(Stop::failed(format!("{what}: {error}"))),
            }
            if start.elapsed() >= self.timeout {
                let limit = self.timeout.as_secs_f64();
                return Err(Stop::failed(format!("waited {limit} s for {what}")));
            }
        }
    }

    fn check_wanted(&self) -> Result<(), Stop> {
        if self.shared.abandoned.load(Ordering::Acquire) { Err(Stop::Abandoned) } else { Ok(()) }
    }
}
