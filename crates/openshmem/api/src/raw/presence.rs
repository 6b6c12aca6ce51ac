//! What a rank shows the others of itself: that it runs, is stalled, or has left.
//!
//! A wait on a word cannot know which rank would write it. It is a deadlock only if every rank has
//! left or is *stalled*: each of its threads is in a wait or sleeps until another wakes it, its GPU
//! is idle, and all that it sent has landed.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};

use super::threads::Sleepers;

/// One symmetric word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Running,
    /// `stall` changes whenever a thread has run outside a wait. `looks` counts the rounds in which
    /// every waiting thread has polled without success.
    Stalled {
        stall: u32,
        looks: u32,
    },
    /// `cause` is the rank itself, or the one whose leaving failed a wait of this one.
    Left {
        cause: usize,
    },
}

const STALLED: u64 = 1 << 62;
const LEFT: u64 = 1 << 63;
const STALLS: u32 = 1 << 30;

impl Presence {
    pub fn pack(self) -> u64 {
        match self {
            Self::Running => 0,
            Self::Stalled { stall, looks } => STALLED | u64::from(stall) << 32 | u64::from(looks),
            Self::Left { cause } => LEFT | cause as u64,
        }
    }

    pub fn unpack(word: u64) -> Self {
        if word & LEFT != 0 {
            Self::Left { cause: word as u32 as usize }
        } else if word & STALLED != 0 {
            Self::Stalled { stall: (word >> 32) as u32 % STALLS, looks: word as u32 }
        } else {
            Self::Running
        }
    }

    /// Whether the rank has only polled since `earlier`, at least `times` times and without success.
    pub fn has_idled_since(self, earlier: Self, times: u32) -> bool {
        match (earlier, self) {
            (Self::Left { .. }, _) => true,
            (Self::Stalled { stall, looks }, Self::Stalled { stall: now, looks: more }) => {
                stall == now && more.wrapping_sub(looks) >= times
            }
            _ => false,
        }
    }
}

/// This rank's threads that have waited for long.
#[derive(Default)]
pub(super) struct Waiters {
    /// Whether each has polled without success since `looks` last rose.
    threads: HashMap<i32, bool>,
    /// The program's other threads at the last look.
    sleepers: Option<Sleepers>,
    stall: u32,
    looks: u32,
    gpu_wait: Option<GpuWait>,
    pub has_left: bool,
}

/// A thread that waits for the GPU's work, as no driver call just says whether there is any.
struct GpuWait {
    thread: JoinHandle<()>,
    /// The program's other threads when it began. `None` once a waiting thread has gone on.
    sleepers: Option<Sleepers>,
}

impl Waiters {
    pub fn contains(&self, thread: i32) -> bool {
        self.threads.contains_key(&thread)
    }

    /// Notes that `thread` has polled without success. `sleepers` is `None` if another thread may run.
    pub fn looked(&mut self, thread: i32, sleepers: Option<Sleepers>) -> Presence {
        self.threads.insert(thread, true);
        if sleepers != self.sleepers {
            self.sleepers = sleepers;
            self.stall = (self.stall + 1) % STALLS;
        }
        if self.sleepers.is_none() {
            return Presence::Running;
        }
        if self.threads.values().all(|&looked| looked) {
            self.threads.values_mut().for_each(|looked| *looked = false);
            self.looks = self.looks.wrapping_add(1);
        }
        Presence::Stalled { stall: self.stall, looks: self.looks }
    }

    /// Whether `finish`, which waits for the GPU, has run since any thread could launch a kernel.
    pub fn is_gpu_idle(&mut self, now: &Sleepers, finish: impl FnOnce() + Send + 'static) -> bool {
        match &self.gpu_wait {
            Some(wait) if !wait.thread.is_finished() => false,
            Some(wait) if wait.sleepers.as_ref() == Some(now) => true,
            _ => {
                let thread = thread::Builder::new().name("ferrywire-idle".into()).spawn(finish);
                let sleepers = Some(now.clone());
                self.gpu_wait = thread.ok().map(|thread| GpuWait { thread, sleepers });
                false
            }
        }
    }

    pub fn resumed(&mut self, thread: i32) {
        self.gpu_wait.iter_mut().for_each(|wait| wait.sleepers = None);
        self.threads.remove(&thread);
        self.stall = (self.stall + 1) % STALLS;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_counts_only_once_every_waiting_thread_has_had_one() {
        let mut waiters = Waiters::default();
        assert_eq!(waiters.looked(1, None), Presence::Running);
        let [first, second, third] = [2, 2, 1].map(|thread| waiters.looked(thread, Some(vec![])));
        assert!(!second.has_idled_since(first, 1) && third.has_idled_since(first, 1));
    }

    #[test]
    fn a_rank_that_ran_in_between_has_not_idled() {
        let mut waiters = Waiters::default();
        let [first, second, woken] =
            [5, 5, 6].map(|sleeps| waiters.looked(1, Some(vec![(2, sleeps)])));
        assert!(second.has_idled_since(first, 1) && !woken.has_idled_since(second, 0));
        waiters.resumed(1);
        assert!(!waiters.looked(1, Some(vec![(2, 6)])).has_idled_since(woken, 0));
        assert!(!Presence::Left { cause: 0 }.has_idled_since(first, 0));
    }

    #[test]
    fn a_gpu_is_not_idle_once_a_thread_may_have_launched_a_kernel() {
        let mut waiters = Waiters::default();
        let becomes_idle = |waiters: &mut Waiters, sleeps| {
            let mut is_idle = || waiters.is_gpu_idle(&vec![(2, sleeps)], || ());
            assert!(!is_idle());
            while !is_idle() {
                thread::yield_now();
            }
        };
        becomes_idle(&mut waiters, 5);
        becomes_idle(&mut waiters, 6);
        waiters.resumed(1);
        becomes_idle(&mut waiters, 6);
    }

    proptest::proptest! {
        #[test]
        fn a_presence_survives_its_word(stall in 0..STALLS, looks: u32, cause: u32) {
            let left = Presence::Left { cause: cause as usize };
            for presence in [Presence::Running, Presence::Stalled { stall, looks }, left] {
                assert_eq!(Presence::unpack(presence.pack()), presence);
            }
        }
    }
}
