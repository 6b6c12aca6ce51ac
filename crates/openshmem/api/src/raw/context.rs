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
        if self.busy.load(Ordering::Acquire) { self.drain(pe) } else { Ok(()) }
    }

    /// Drops the context but not its operations, which must not be using the caller's memory.
    pub(super) fn let_run(mut self) {
        *self.busy.get_mut() = false;
    }

    /// The lock is held throughout, so that another thread's `quiet` waits too.
    fn drain(&self, pe: &Pe) -> Result<()> {
        let mut pending = lock(&self.pending);
        // Each is waited for even after a failure: only an ended transfer has let go of its memory.
        let mut outcome = Ok(());
        for oldest in pending.drain(..) {
            outcome = outcome.and(oldest.finish());
        }
        self.busy.store(false, Ordering::Release);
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
                Some(oldest) => oldest.finish().map_err(|(rank, error)| pe.failed(rank, error))?,
                None => return Ok(()),
            }
        }
    }
}

impl Drop for Context {
    /// Only a failed collective, or a world that never left, has anything here.
    fn drop(&mut self) {
        if *self.busy.get_mut() {
            let pending = lock(&self.pending);
            pending.iter().for_each(|operation| operation.transfer.cancel());
            pending.iter().for_each(|operation| drop(operation.transfer.wait()));
        }
    }
}

impl Pending {
    fn finish(self) -> std::result::Result<(), (usize, ferrywire::Error)> {
        let value = self.transfer.wait().map_err(|error| (self.rank, error))?;
        if let Some(fetched) = self.fetched {
            fetched.store(value);
        }
        Ok(())
    }
}
