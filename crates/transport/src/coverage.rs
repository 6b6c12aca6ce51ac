//! Which NICs a region is registered with.
//!
//! Registering takes up to seconds a NIC, and each NIC maps only so many pages. So GPU memory goes
//! to its nearest NICs, which are the only ones that reach it at full speed, and to others on demand.

use std::panic::resume_unwind;
use std::sync::{Mutex, OnceLock};
use std::thread;

use ferrywire_sys::sync::lock;

use crate::{Error, Memory, Result};

/// For the error of a NIC that has refused host memory.
pub(crate) const HUGE_PAGES: &str = "A NIC maps only so many pages for all processes together, as \
    little as 4 GiB of 4 KiB pages: put large regions on huge pages (hugetlbfs, or transparent huge \
    pages with madvise)";

/// How a NIC stands to some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    pub distance: u8,
    pub is_up: bool,
}

/// One region's registration with each NIC that has it. None is ever taken back.
pub(crate) struct Coverage<T> {
    parts: Box<[OnceLock<T>]>,
    /// So that two callers do not both pay for one NIC.
    extending: Mutex<()>,
}

impl<T: Send + Sync> Coverage<T> {
    pub fn new(nics: usize) -> Self {
        Self { parts: (0..nics).map(|_| OnceLock::new()).collect(), extending: Mutex::new(()) }
    }

    #[inline]
    pub fn get(&self, nic: usize) -> Option<&T> {
        self.parts.get(nic)?.get()
    }

    pub fn iter(&self) -> impl Iterator<Item = Option<&T>> {
        self.parts.iter().map(OnceLock::get)
    }

    /// Registers with one NIC, unless that has been done.
    pub fn extend(&self, nic: usize, register: impl FnOnce() -> Result<T>) -> Result<()> {
        let _alone = lock(&self.extending);
        self.add(nic, register)
    }

    fn add(&self, nic: usize, register: impl FnOnce() -> Result<T>) -> Result<()> {
        let part =
            (self.parts.get(nic)).ok_or_else(|| Error::failed(format!("there is no NIC {nic}")))?;
        if part.get().is_none() {
            let registered = register()?;
            part.get_or_init(|| registered);
        }
        Ok(())
    }

    /// Makes a region's first registrations. It fails, with the best NIC's error, only if none
    /// takes the memory.
    pub fn fill(
        &self,
        memory: &Memory,
        nics: &[Reach],
        register: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<()> {
        let mut best_first: Vec<_> = (0..nics.len()).collect();
        let rank = |&nic: &usize| (!nics[nic].is_up, nics[nic].distance);
        best_first.sort_by_key(rank);
        let go_together = |a: &usize, b: &usize| memory.device.is_none() || rank(a) == rank(b);
        let mut failures = Vec::new();
        for round in best_first.chunk_by(go_together) {
            let outcomes = in_parallel(round, |nic| self.add(nic, || register(nic)));
            failures.extend(outcomes.into_iter().filter_map(Result::err));
            if round.iter().any(|&nic| self.get(nic).is_some()) {
                if let Some(first) = failures.first() {
                    let (failed, all) = (failures.len(), nics.len());
                    tracing::warn!("a region goes without {failed} of {all} NICs: {first}");
                }
                return Ok(());
            }
        }
        Err(failures.into_iter().next().unwrap_or_else(|| Error::failed("there is no NIC")))
    }
}

/// Works on the first NIC here, and on each of the others on a thread of its own.
fn in_parallel(nics: &[usize], work: impl Fn(usize) -> Result<()> + Sync) -> Vec<Result<()>> {
    let work = &work;
    thread::scope(|scope| {
        let start = |&nic: &usize| {
            let thread = thread::Builder::new().name("ferrywire-pin".into());
            thread.spawn_scoped(scope, move || {
                ferrywire_sys::block_signals();
                work(nic)
            })
        };
        let others: Vec<_> = nics[1..].iter().map(start).collect();
        let mut outcomes = vec![work(nics[0])];
        for (thread, &nic) in others.into_iter().zip(&nics[1..]) {
            outcomes.push(match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
                // The process may be at its limit of threads.
                Err(_) => work(nic),
            });
        }
        outcomes
    })
}
