//! Calls that block: each releases the GIL, and the unbounded ones answer Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::deferred;
use crate::errors::{OrRaise, exception, invalid, raise_as, system};

/// How long a signal may go unnoticed.
const SLICE: Duration = Duration::from_millis(100);

/// Up to this many bytes, submitting costs less than giving the GIL away.
const SMALL: u64 = 16 << 10;

/// Runs `work`, without the GIL unless it concerns few bytes.
#[inline]
pub fn sized<T: Send>(py: Python<'_>, bytes: u64, work: impl FnOnce() -> T + Send) -> T {
    if bytes <= SMALL { work() } else { py.detach(work) }
}

/// As [`sized`], but any call into a GPU's driver may wait behind a kernel.
#[inline]
pub fn sized_on<T: Send>(
    py: Python<'_>,
    (bytes, uses_gpu): (u64, bool),
    work: impl FnOnce() -> T + Send,
) -> T {
    sized(py, if uses_gpu { u64::MAX } else { bytes }, work)
}

/// A timeout argument. `None` and infinity mean no limit.
#[inline]
pub fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    match timeout {
        None => Ok(None),
        Some(value) if value >= 0.0 => Ok(Duration::try_from_secs_f64(value).ok()),
        Some(value) => Err(invalid(format!("timeout takes seconds, 0 or more, not {value}"))),
    }
}

/// Waits in slices, and checks for signals between them. `attempt` waits for one slice, and gives
/// `Timeout` to go on.
#[inline]
pub fn wait<T: Send>(
    py: Python<'_>,
    attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    wait_timeout(py, None, attempt, |error, _| error.to_string())
}

/// As [`wait`], for at most `timeout`. `describe` then words the exception, as the last slice's
/// error knows only of that slice.
#[inline]
pub fn wait_timeout<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Result<T> + Send,
    describe: impl FnOnce(&Error, Duration) -> String,
) -> PyResult<T> {
    let limit = timeout.unwrap_or(Duration::MAX);
    let mut left = limit;
    // Most waits end in their first slice, and never read the clock here.
    let mut first_slice_ended = None;
    loop {
        match py.detach(|| attempt(left.min(SLICE))) {
            Err(error) if error.kind() == ErrorKind::Timeout && left > SLICE => {
                py.check_signals()?;
                deferred::flush(py);
                let waited = SLICE + first_slice_ended.get_or_insert_with(Instant::now).elapsed();
                left = limit.saturating_sub(waited);
            }
            Err(error) if error.kind() == ErrorKind::Timeout => {
                return Err(raise_as(&error, describe(&error, limit)));
            }
            outcome => return outcome.or_raise(),
        }
    }
}

/// Ends a `with` block. If that raised nothing, its transfers get to finish first.
pub fn exit_with<'py>(
    exception: &Bound<'py, PyTuple>,
    drain: impl FnOnce(Python<'py>) -> PyResult<()>,
    close: impl FnOnce(Python<'py>) -> PyResult<()>,
) -> PyResult<()> {
    let py = exception.py();
    let is_clean = exception.iter().all(|part| part.is_none());
    let drained = if is_clean { drain(py) } else { Ok(()) };
    // After Ctrl-C too, as the code that follows the block takes the memory to be its own.
    close(py).and(drained)
}

/// Runs bounded work without the GIL, then flushes what it logged or released.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    deferred::flush_after(py, || py.detach(work)).or_raise()
}

/// Runs work that cannot be sliced on a thread of its own. After Ctrl-C it finishes unobserved.
pub fn offloaded<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    deferred::flush_after(py, || {
        let (sender, mut receiver) = mpsc::sync_channel(1);
        let worker = std::thread::Builder::new()
            .name("ferrywire-call".into())
            .spawn(move || drop(sender.send(work())))
            .map_err(|cause| system("starting a thread", cause))?;
        loop {
            // A receiver is Send but not Sync.
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SLICE)) {
                Ok(outcome) => {
                    let _ = py.detach(|| worker.join());
                    return outcome.or_raise();
                }
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(exception(ErrorKind::System, "the call panicked"));
                }
            }
            deferred::flush(py);
        }
    })
}
