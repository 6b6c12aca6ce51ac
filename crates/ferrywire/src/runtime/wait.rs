//! How a thread waits: it drives progress, spins briefly, yields, then sleeps.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long to go on polling after the last work: enough for a megabyte to go and come back.
pub(crate) const SPIN: Duration = Duration::from_millis(1);
/// How long to poll for something that may be far off. Front ends repeat such waits ten times a second.
pub(crate) const IDLE_SPIN: Duration = Duration::from_micros(200);
/// A yield that takes longer than this let another thread run.
const SWITCH: Duration = Duration::from_nanos(1500);
/// One that takes longer than this gave a whole time slice to an unrelated thread.
const SLICE: Duration = Duration::from_millis(1);
const CROWDED_FOR: Duration = Duration::from_millis(30);
const CROWDED_SPIN: Duration = Duration::from_micros(20);
const TURNS_PER_CLOCK: u32 = 16;

thread_local! {
    /// How many yields in a row ran another thread, which may be the one that this thread waits for.
    static SWITCHES: Cell<u32> = const { Cell::new(0) };
    /// Until then, sleeping gets the core back sooner than yielding does.
    static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    static UNPARK: Waker = unpark_waker();
}

/// Paces a polling loop that is finding no work.
pub(crate) struct Spinner {
    patience: Duration,
    turns: u32,
    idle_since: Option<Instant>,
}

impl Spinner {
    pub fn new(patience: Duration) -> Self {
        Self { patience, turns: 0, idle_since: None }
    }

    /// Call after work.
    pub fn reset(&mut self) {
        *self = Self::new(SPIN);
    }

    /// Call after an idle turn. False means that it is time to sleep.
    #[inline]
    pub fn pause(&mut self) -> bool {
        self.turns += 1;
        if !self.turns.is_multiple_of(TURNS_PER_CLOCK) && SWITCHES.get() == 0 {
            std::hint::spin_loop();
            return true;
        }
        self.pause_by_the_clock()
    }

    fn pause_by_the_clock(&mut self) -> bool {
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if is_crowded(now) {
            return idle < CROWDED_SPIN;
        }
        if idle > self.patience {
            return false;
        }
        if idle > SWITCH || SWITCHES.get() > 0 {
            thread::yield_now();
            let away = now.elapsed();
            let has_switched = away > SWITCH && away < SLICE;
            SWITCHES.set(if has_switched { SWITCHES.get().saturating_add(1) } else { 0 });
            if away >= SLICE {
                CROWDED_UNTIL.set(Some(now + away + CROWDED_FOR));
            }
        }
        true
    }
}

/// Whether a yield has lately cost this thread a whole time slice.
pub(crate) fn is_crowded(now: Instant) -> bool {
    CROWDED_UNTIL.get().is_some_and(|until| now < until)
}

/// Whether this thread keeps taking turns with another on one core.
pub(crate) fn shares_core() -> bool {
    SWITCHES.get() >= 3
}

/// Calls `turn` until `ready` yields a value or `timeout` passes. When turns find no work, at
/// first for `patience`, it calls `sleep` with the time that is left.
#[inline]
pub(crate) fn drive<T>(
    timeout: Option<Duration>,
    patience: Duration,
    mut ready: impl FnMut() -> Option<T>,
    mut turn: impl FnMut() -> bool,
    mut sleep: impl FnMut(Option<Duration>),
) -> Option<T> {
    if let Some(value) = ready() {
        return Some(value);
    }
    let mut spinner = Spinner::new(patience);
    let mut started = None;
    let mut has_spun = false;
    loop {
        let worked = turn();
        if let Some(value) = ready() {
            return Some(value);
        }
        if worked {
            spinner.reset();
            has_spun = false;
        } else if !has_spun && timeout != Some(Duration::ZERO) {
            has_spun = !spinner.pause();
            if !has_spun && !spinner.turns.is_multiple_of(TURNS_PER_CLOCK) {
                continue;
            }
        }
        let left = timeout.map(|limit| {
            let now = Instant::now();
            limit.saturating_sub(now - *started.get_or_insert(now))
        });
        if left == Some(Duration::ZERO) {
            return None;
        }
        if has_spun {
            sleep(left);
        }
    }
}

/// Sleeps until `poll` gives a value or `timeout` passes.
pub(crate) fn block_on<T>(
    timeout: Option<Duration>,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    let started = Instant::now();
    loop {
        if let Poll::Ready(value) = poll(&thread_waker()) {
            return Some(value);
        }
        let left = timeout.map(|limit| limit.saturating_sub(started.elapsed()));
        if left == Some(Duration::ZERO) {
            return None;
        }
        park(left);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unpark_waker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// A waker that ends this thread's [`park`].
pub(crate) fn thread_waker() -> Waker {
    UNPARK.try_with(Waker::clone).unwrap_or_else(|_| unpark_waker())
}

pub(crate) fn park(limit: Option<Duration>) {
    limit.map_or_else(thread::park, thread::park_timeout);
}
