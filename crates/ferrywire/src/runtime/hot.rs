//! A worker's view of a hot connection.
//!
//! While a caller drives a connection, the worker backs off: being woken for
//! each reply would cost the caller its core. The worker takes over once the caller stops.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::connection::{Connection, DRIVEN};
use super::wait::SPIN;

/// The time between looks starts short, for a caller that waits once, and doubles.
const FIRST_BACKOFF: Duration = Duration::from_micros(100);
const LONGEST_BACKOFF: Duration = Duration::from_millis(1);
pub const SWEEP_EVERY: Duration = Duration::from_micros(500);
/// A connection with no work for this long goes cold, even if others keep the thread awake.
const COOLING: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It had work, and may have more.
    Work,
    /// It is worth polling for a while.
    Spin,
    Sleep(Instant),
    /// It can go cold.
    Nothing,
}

impl Need {
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Work, _) | (_, Self::Work) => Self::Work,
            (Self::Spin, _) | (_, Self::Spin) => Self::Spin,
            (Self::Sleep(one), Self::Sleep(other)) => Self::Sleep(one.min(other)),
            (need, Self::Nothing) | (Self::Nothing, need) => need,
        }
    }
}

pub struct Hot {
    pub connection: Arc<Connection>,
    /// Whether it has had work since the worker last weighed its load.
    pub has_worked: bool,
    /// Until when it is left to a caller, and for how long that was.
    backoff: Option<(Instant, Duration)>,
    effort_seen: u32,
    work_seen: u64,
    /// A caller that finds no work is left alone for as long as it would spin.
    renewable_until: Instant,
    /// Until when it is worth polling.
    warm_until: Option<Instant>,
    next_sweep: Instant,
}

impl Hot {
    pub fn new(connection: Arc<Connection>, now: Instant) -> Self {
        Self {
            effort_seen: connection.signals.effort.load(Relaxed),
            work_seen: connection.signals.work.load(Relaxed),
            connection,
            has_worked: false,
            backoff: None,
            renewable_until: now,
            warm_until: None,
            next_sweep: now,
        }
    }

    /// Does the worker's share. `has_spun` means that the worker has polled in vain for long.
    pub fn serve(&mut self, now: Instant, has_spun: bool) -> Need {
        let copied = self.connection.copy_step();
        if copied {
            self.has_worked = true;
            self.warm_until = Some(now + COOLING);
        }
        let is_warm = !has_spun && self.warm_until.is_some_and(|until| now < until);
        if let Some(until) = self.backs_off_until(now) {
            // Another large copy often follows at once, and waking for it would take longer.
            return if copied {
                Need::Work
            } else if is_warm {
                Need::Spin
            } else {
                Need::Sleep(until)
            };
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_EVERY;
            self.effort_seen = self.connection.signals.effort.load(Relaxed);
            self.connection.request_sweep();
        }
        let found = self.connection.turn(false);
        if found.work {
            self.has_worked = true;
            // A library that is moving a long payload reports nothing until all has gone.
            self.warm_until =
                Some(Instant::now() + if found.is_mid_frame { SPIN } else { COOLING });
        }
        if copied || found.activity {
            Need::Work
        } else if found.is_contended && has_spun {
            // The thread that holds the lock may be off its core.
            Need::Sleep(now + FIRST_BACKOFF)
        } else if found.is_contended
            || (is_warm && self.connection.ended.get().is_none())
            || (!has_spun && self.connection.is_spread())
        {
            Need::Spin
        } else {
            Need::Nothing
        }
    }

    /// Starts, renews or ends the backoff.
    fn backs_off_until(&mut self, now: Instant) -> Option<Instant> {
        let signals = &self.connection.signals;
        if signals.handed_back.load(Relaxed) && signals.handed_back.swap(false, Acquire) {
            self.backoff = None;
            self.effort_seen = signals.effort.load(Relaxed);
            return None;
        }
        // The caller's cache line is left alone until the backoff is over.
        if let Some((until, _)) = self.backoff.filter(|&(until, _)| now < until) {
            return Some(until);
        }
        let effort = signals.effort.load(Relaxed);
        let is_driven = effort.wrapping_sub(self.effort_seen) >= DRIVEN;
        let last = self.backoff.take();
        if !is_driven {
            return None;
        }
        let work = signals.work.load(Relaxed);
        if std::mem::replace(&mut self.work_seen, work) != work {
            self.renewable_until = now + SPIN;
        }
        self.effort_seen = effort;
        if now >= self.renewable_until {
            return None;
        }
        let length = last.map_or(FIRST_BACKOFF, |(_, length)| (length * 2).min(LONGEST_BACKOFF));
        self.backoff = Some((now + length, length));
        if last.is_none() && !self.connection.has_cpu_copies() {
            self.warm_until = None;
        }
        self.connection.request_sweep();
        Some(now + length)
    }
}
