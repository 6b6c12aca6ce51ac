//! Waiting for what no event announces.

use std::thread;
use std::time::{Duration, Instant};

/// Waits, without spinning, for something that another thread or process is about to finish.
pub(crate) fn poll_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let (started, mut pause) = (Instant::now(), Duration::from_micros(20));
    while !done() {
        if started.elapsed() >= limit {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
    true
}
