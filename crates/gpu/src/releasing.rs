//! Giving memory back on threads of its own. The driver may wait for running kernels, and the last
//! handle may be dropped under a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use ferrywire_sys::fork;

/// Bounded, as a kernel may run for ever.
const GRACE: Duration = Duration::from_millis(500);

pub static FREEING: Releases = Releases::new("ferrywire-free");
pub static UNPINNING: Releases = Releases::new("ferrywire-unpin");

/// The threads of one kind.
pub struct Releases {
    name: &'static str,
    /// How many run, below the fork epoch in which they started. A child has none of its parent's.
    running: AtomicU64,
}

struct Running(&'static Releases);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Release);
    }
}

impl Releases {
    const fn new(name: &'static str) -> Self {
        Self { name, running: AtomicU64::new(0) }
    }

    /// Drops `value` on a new thread, or here if none can be had.
    pub fn start(&'static self, value: impl Send + 'static) {
        await_at_exit();
        fork::watch();
        let none = fork::epoch() << 32;
        self.running.fetch_max(none, Relaxed);
        self.running.fetch_add(1, Relaxed);
        let in_order = (value, Running(self));
        let _ = thread::Builder::new().name(self.name.into()).spawn(|| drop(in_order));
    }

    pub fn is_idle(&self) -> bool {
        self.running.load(Acquire) <= fork::epoch() << 32
    }
}

/// Waits briefly for this process's threads that free or unpin memory.
pub fn await_releases() {
    let started = Instant::now();
    while !(FREEING.is_idle() && UNPINNING.is_idle()) && started.elapsed() < GRACE {
        thread::sleep(Duration::from_micros(200));
    }
}

/// A region can outlive its engine. Exit handlers run last first, so this precedes the driver's.
fn await_at_exit() {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn handler() {
        await_releases();
    }
    if !IS_INSTALLED.swap(true, Relaxed) {
        // SAFETY: the handler is a plain function, which also runs if this library is unloaded.
        unsafe { libc::atexit(handler) };
    }
}
