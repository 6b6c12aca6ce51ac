//! This process's engines, and their end at interpreter exit.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ferrywire_sys::fork;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::{deferred, lock, waiting};

/// How long exit waits for stalled transfers, and for a close that a frozen peer holds up.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// Each with the fork epoch in which it was made.
static ENGINES: Mutex<Vec<(u64, Weak<ferrywire::Engine>)>> = Mutex::new(Vec::new());
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();

pub fn track(engine: &Arc<ferrywire::Engine>) {
    lock(&ENGINES).push((fork::epoch(), Arc::downgrade(engine)));
}

pub fn untrack(engine: &Arc<ferrywire::Engine>) {
    lock(&ENGINES).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(engine));
}

pub fn engines() -> Vec<Arc<ferrywire::Engine>> {
    let engines = lock(&ENGINES);
    let own = engines.iter().filter(|(epoch, _)| *epoch == fork::epoch());
    own.filter_map(|(_, engine)| engine.upgrade()).collect()
}

pub fn is_exiting() -> bool {
    EXITING_THREAD.get().is_some()
}

pub fn another_thread_is_exiting() -> bool {
    EXITING_THREAD.get().is_some_and(|id| *id != thread::current().id())
}

/// How many transfers have ended, and how many bytes have been posted.
fn progress(engine: &ferrywire::Engine) -> (u64, u64) {
    let totals = engine.totals();
    let bytes = engine.stats().iter().flat_map(|peer| &peer.rails).map(|rail| rail.bytes).sum();
    (totals.transfers + totals.failures, bytes)
}

/// Waits for the transfers that are running now, for as long as they move.
fn drain(py: Python<'_>, engine: &ferrywire::Engine) -> PyResult<()> {
    let (mut before, running) = py.detach(|| (progress(engine), engine.totals().in_flight));
    // A daemon thread may go on posting for ever.
    let enough = before.0 + running;
    loop {
        let attempt = |slice| engine.drain(Some(slice));
        match waiting::wait_timeout(py, Some(EXIT_GRACE), attempt, |_, _| String::new()) {
            Err(error) if error.is_instance_of::<PyTimeoutError>(py) => {}
            outcome => return outcome,
        }
        let now = py.detach(|| progress(engine));
        if now == before || now.0 >= enough {
            return Ok(());
        }
        before = now;
    }
}

/// Lets running transfers finish, unless the program is dying of an exception. Then closes every
/// engine, before the interpreter frees memory that was registered by address.
#[pyfunction]
pub fn shut_down(py: Python<'_>, is_clean: bool) {
    let _ = EXITING_THREAD.set(thread::current().id());
    if is_clean {
        // Ctrl-C ends the wait, and closing then logs what was cut short.
        let _ = engines().iter().try_for_each(|engine| drain(py, engine));
    }
    // Starting a thread can fail this late, so fall back to closing on this one.
    let close = |engine: Arc<ferrywire::Engine>| {
        let shared = engine.clone();
        let closer = thread::Builder::new().spawn(move || shared.close());
        closer.inspect_err(|_| drop(engine.close()))
    };
    let closers: Vec<_> = engines().into_iter().flat_map(close).collect();
    let deadline = Instant::now() + EXIT_GRACE;
    py.detach(|| {
        while !(deferred::stop() && closers.iter().all(|closer| closer.is_finished()))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_micros(200));
        }
    });
    deferred::flush(py);
}
