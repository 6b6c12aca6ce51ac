//! How long a poll makes progress. Doing so here, as `wait` does, lets the background thread sleep.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ferrywire::{Engine, Transfer};
use ferrywire_sys::sync::lock;
use pyo3::prelude::*;

/// A caller that polls again this soon is spinning, as NIXL's and MORI's callers do.
const SPINNING: Duration = Duration::from_micros(20);
/// How long each poll of such a caller makes progress before it returns.
const SPIN_SLICE: Duration = Duration::from_micros(100);

/// The polls of one transfer.
#[derive(Default)]
pub struct Polls {
    last: Mutex<Option<Instant>>,
}

impl Polls {
    /// Takes one turn of progress, or a slice of them for a caller that spins.
    pub fn drive(&self, py: Python<'_>, engine: &Engine, transfer: &Transfer) {
        if lock(&self.last).is_some_and(|then| then.elapsed() < SPINNING) {
            let _ = py.detach(|| transfer.wait_timeout(SPIN_SLICE));
        } else {
            py.detach(|| {
                if transfer.try_wait().is_none() {
                    engine.help();
                }
            });
        }
        *lock(&self.last) = Some(Instant::now());
    }
}
