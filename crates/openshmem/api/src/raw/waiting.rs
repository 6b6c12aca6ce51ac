//! Waiting for other ranks, and leaving without stranding them.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrywire::{Atomic, AtomicOp, Error, ErrorKind, Result};

use super::presence::Presence;
use super::teams::{GPU_QUESTION, PRESENCE};
use super::{Pe, lock, threads};

/// How often a wait looks for a reason to give up.
const SLICE: Duration = Duration::from_millis(100);
const SLICES_PER_INQUIRY: u64 = 5;
/// A message names no more ranks than this.
const MAX_NAMED: usize = 8;

/// Every rank's presence, by rank, at a time when none was running.
type Standstill = Vec<Presence>;

impl Pe {
    /// Waits until `look` finds something, a rank is lost, or no rank is left that could help.
    #[inline]
    pub fn wait_for<T>(&self, look: impl FnMut() -> Option<T>) -> Result<T> {
        self.wait_on(None, look)
    }

    /// Also fails if `needed`, a rank without which `look` finds nothing, has left.
    #[inline]
    pub(super) fn wait_on<T>(
        &self,
        needed: Option<usize>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        for _ in 0..self.spins {
            if let Some(found) = look() {
                return Ok(found);
            }
            std::hint::spin_loop();
        }
        let mut found = None;
        loop {
            self.wait_long(needed, &mut || {
                found = found.take().or_else(&mut look);
                found.is_some()
            })?;
            if let Some(found) = found {
                return Ok(found);
            }
        }
    }

    /// Waits until some of the `mask` bits of this rank's word are set, and returns those.
    #[inline(always)]
    pub(super) fn await_bits(
        &self,
        needed: Option<usize>,
        word: *mut u8,
        load: Atomic,
        mask: u64,
    ) -> Result<u64> {
        let set = move |bits: u64| Some(bits & mask).filter(|&set| set != 0);
        match &self.gpu {
            Some(gpu) if gpu.contains(word) => {
                self.wait_on(needed, || gpu.apply(word, load).map(set).transpose())?
            }
            // SAFETY: callers name an aligned, symmetric word.
            _ => self.wait_on(needed, move || set(unsafe { load.apply(word) })),
        }
    }

    fn wait_long(&self, needed: Option<usize>, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let (mut standstill, mut stall, mut has_asked) = (None, None, false);
        for slice in 1_u64.. {
            match self.job().engine().wait_until(Some(SLICE), &mut *ready) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                outcome => return outcome.map_err(|error| self.job().explain(error)),
            }
            // The job only watches its tree; a signal may have been lost on another connection.
            self.check_routes()?;
            if !slice.is_multiple_of(SLICES_PER_INQUIRY) {
                continue;
            }
            if let Some(rank) = needed
                && let Presence::Left { cause } = self.presence_of(rank)?
                && !ready()
            {
                return Err(self.stranded(&[cause], "without this call"));
            }
            if stall.get_or_insert_with(|| Stall(self)).look(ready)? {
                break;
            }
            if let Some(left) = self.hopeless(&mut standstill)? {
                if self.kernels.is_none() || has_asked {
                    return Err(self.stranded(&left, "and no other rank can end this wait"));
                }
                self.ask_about_gpus()?;
                (standstill, has_asked) = (None, true);
            }
        }
        Ok(())
    }

    /// A kernel may yet end a wait that no host can. But waiting for a GPU would break a graph
    /// capture, so ranks look at theirs only once a rank has left and every host has stalled.
    fn ask_about_gpus(&self) -> Result<()> {
        let (word, set) = (self.world_word(GPU_QUESTION), Atomic::u64(AtomicOp::Swap(1)));
        // SAFETY: the word lies in the world's slot.
        (0..self.size())
            .try_for_each(|rank| unsafe { self.fetch_atomic(word, set, rank) }.map(drop))
    }

    /// The ranks that have left, once it is certain that no rank will ever run again.
    ///
    /// Two equal snapshots show a moment at which no rank ran and nothing was in flight. A rank
    /// whose poll starts after that moment and fails will wait for ever. One poll may have started
    /// earlier, so each rank must fail two more.
    fn hopeless(&self, standstill: &mut Option<Standstill>) -> Result<Option<Vec<usize>>> {
        let have_idled = |earlier: &Standstill, now: &Standstill, times| {
            now.iter().zip(earlier).all(|(now, &earlier)| now.has_idled_since(earlier, times))
        };
        let Some(now) = self.survey()? else { return Ok(None) };
        let Some(earlier) = standstill.as_ref().filter(|earlier| have_idled(earlier, &now, 0))
        else {
            *standstill = self.survey()?.filter(|again| have_idled(&now, again, 0));
            return Ok(None);
        };
        let cause = |presence: &Presence| match *presence {
            Presence::Left { cause } => Some(cause),
            _ => None,
        };
        let mut left: Vec<_> = now.iter().filter_map(cause).collect();
        left.sort();
        left.dedup();
        Ok((!left.is_empty() && have_idled(earlier, &now, 2)).then_some(left))
    }

    /// Asking a rank takes a connection, so only the lowest rank that is still present asks all.
    fn survey(&self) -> Result<Option<Standstill>> {
        let mut all = Vec::new();
        for rank in (0..self.rank()).rev().chain(self.rank()..self.size()) {
            match self.presence_of(rank)? {
                Presence::Running => return Ok(None),
                Presence::Stalled { .. } if rank < self.rank() => return Ok(None),
                presence => all.push(presence),
            }
        }
        all[..self.rank()].reverse();
        Ok(Some(all))
    }

    #[cold]
    fn stranded(&self, left: &[usize], consequence: &str) -> Error {
        self.missed.get_or_init(|| left[0]);
        let names: Vec<_> =
            left.iter().take(MAX_NAMED).map(|rank| format!("rank {rank}")).collect();
        let who = match left.len() {
            1 => format!("{} has", names[0]),
            2..=MAX_NAMED => format!("{} have", names.join(", ")),
            count => format!("{} and {} more have", names.join(", "), count - MAX_NAMED),
        };
        Error::new(ErrorKind::PeerLost, format!("{who} finalized or exited {consequence}"))
    }

    /// For a program that polls in a loop of its own and has found nothing.
    pub fn idle(&self) {
        if !self.job().engine().progress() && self.crowded {
            std::thread::yield_now();
        }
    }

    pub(super) fn announce_leaving(&self) -> Result<()> {
        self.flush_routes()?;
        let mut waiters = lock(&self.waiters);
        waiters.has_left = true;
        self.show(Presence::Left { cause: self.missed.get().copied().unwrap_or(self.rank()) });
        Ok(())
    }

    /// Whoever sees this rank as stalled or gone must have had all its signals.
    fn flush_routes(&self) -> Result<()> {
        for (rank, route) in self.links.iter().enumerate() {
            route.peer().map(|peer| self.finish(rank, peer.flush())).transpose()?;
        }
        Ok(())
    }

    fn show(&self, presence: Presence) {
        self.own(self.world_word(PRESENCE)).store(presence.pack(), Ordering::SeqCst);
    }

    fn presence_of(&self, rank: usize) -> Result<Presence> {
        let load = Atomic::u64(AtomicOp::Load);
        // SAFETY: the word lies in the world's slot.
        unsafe { self.fetch_atomic(self.world_word(PRESENCE), load, rank) }.map(Presence::unpack)
    }

    fn world_word(&self, offset: usize) -> *mut u8 {
        (self.world().words + offset) as *mut u8
    }

    /// Whether a thread runs none of the program's code, or only as part of its GPU's work.
    fn is_library_thread(&self, id: i32) -> bool {
        self.library_threads.contains(&id)
            || threads::is_named(id, "ferrywire")
            || self.kernels.is_some() && threads::is_named(id, "cuda")
    }
}

/// Counts the calling thread as waiting until this is dropped.
struct Stall<'a>(&'a Pe);

impl Stall<'_> {
    /// Polls once more, and publishes a failure to the other ranks.
    fn look(&self, ready: &mut dyn FnMut() -> bool) -> Result<bool> {
        let pe = self.0;
        let mut waiters = lock(&pe.waiters);
        let me = threads::current();
        let counts = |&id: &i32| id != me && !waiters.contains(id) && !pe.is_library_thread(id);
        let mut sleepers = threads::sleepers(counts);
        let is_asked = pe.own(pe.world_word(GPU_QUESTION)).load(Ordering::SeqCst) != 0;
        if let Some(gpu) = pe.kernels.filter(|_| is_asked) {
            // A GPU that has failed runs nothing either.
            sleepers = sleepers.filter(|all| waiters.is_gpu_idle(all, move || drop(gpu.finish())));
        }
        if sleepers.is_some() {
            pe.flush_routes()?;
        }
        if ready() {
            return Ok(true);
        }
        let presence = waiters.looked(me, sleepers);
        if !waiters.has_left {
            pe.show(presence);
        }
        Ok(false)
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let mut waiters = lock(&self.0.waiters);
        waiters.resumed(threads::current());
        if !waiters.has_left {
            self.0.show(Presence::Running);
        }
    }
}
