//! A set of operations that complete together.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use ferrywire::{Result, Transfer};

use super::atomics::Fetched;
use super::{Pe, lock};

/// A program that never calls `quiet` waits here, so that copies of its puts do not pile up.
const MAX_PENDING: usize = 1024;

#[derive(Default)]
pub struct Context {
    /// Spares the lock while everything goes through mapped memory.
    busy: AtomicBool,
    pending: Mutex<VecDeque<Pending>>,
}

struct Pending {
    rank: usize,
    transfer: Transfer,
    fetched: Option<Fetched>,
}

impl Context {
    pub const fn new() -> Self {
        Self { busy: AtomicBool::new(false), pending: Mutex::new(VecDeque::new()) }
    }

    /// Completes every operation so far.
    #[inline]
    pub fn quiet(&self, pe: &Pe) -> Result<()> {
        self.fence(pe)?;
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Orders the operations so far before later ones. Transfers are unordered, even to one rank
    /// (they may take different rails), so this waits for them.
    #[inline]
    pub fn fence(&self, pe: &Pe) -> Result<()> {
        fence(Ordering::Release);
        if self.busy.load(Ordering::Acquire) { self.drain(pe, |_| true) } else { Ok(()) }
    }

    /// Completes the operations so far on some ranks, and waits for no other.
    pub fn quiet_ranks(&self, pe: &Pe, ranks: &[usize]) -> Result<()> {
        ranks.iter().try_for_each(|&rank| pe.check_rank(rank))?;
        if self.busy.load(Ordering::Acquire) {
            self.drain(pe, |rank| ranks.contains(&rank))?;
        }
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Ends the operations so far, whether or not they have happened.
    pub fn cancel(&self) {
        let mut pending = lock(&self.pending);
        pending.iter().for_each(|operation| operation.transfer.cancel());
        pending.drain(..).for_each(|operation| drop(operation.transfer.wait()));
        self.busy.store(false, Ordering::Release);
    }

    /// Drops the context but not its operations, which must not be using the caller's memory.
    pub(super) fn let_run(mut self) {
        *self.busy.get_mut() = false;
    }

    /// The lock is held throughout, so that another thread's `quiet` waits too.
    fn drain(&self, pe: &Pe, chosen: impl Fn(usize) -> bool) -> Result<()> {
        let mut pending = lock(&self.pending);
        // Each is waited for even after a failure: only an ended transfer has let go of its memory.
        let mut outcome = Ok(());
        for _ in 0..pending.len() {
            match pending.pop_front() {
                Some(oldest) if chosen(oldest.rank) => outcome = outcome.and(oldest.finish(pe)),
                other => pending.extend(other),
            }
        }
        self.busy.store(!pending.is_empty(), Ordering::Release);
        outcome.map_err(|(rank, error)| pe.failed(rank, error))
    }

    pub(super) fn track(
        &self,
        pe: &Pe,
        rank: usize,
        submitted: Result<Transfer>,
        fetched: Option<Fetched>,
    ) -> Result<()> {
        let transfer = submitted.map_err(|error| pe.failed(rank, error))?;
        let mut pending = lock(&self.pending);
        pending.push_back(Pending { rank, transfer, fetched });
        self.busy.store(true, Ordering::Release);
        loop {
            let full = pending.len() > MAX_PENDING;
            match pending.pop_front_if(|oldest| full || oldest.transfer.outcome().is_some()) {
                Some(oldest) => {
                    oldest.finish(pe).map_err(|(rank, error)| pe.failed(rank, error))?
                }
                None => return Ok(()),
            }
        }
    }
}

impl Drop for Context {
    /// Only a failed collective, or a world that never left, has anything here.
    fn drop(&mut self) {
        if *self.busy.get_mut() {
            self.cancel();
        }
    }
}

impl Pending {
    fn finish(self, pe: &Pe) -> std::result::Result<(), (usize, ferrywire::Error)> {
        let store = |value| self.fetched.map_or(Ok(()), |fetched| fetched.store(pe, value));
        self.transfer.wait().and_then(store).map_err(|error| (self.rank, error))
    }
}
