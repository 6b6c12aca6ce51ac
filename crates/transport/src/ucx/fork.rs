//! Keeps a forked child away from the UCX event thread that it did not inherit.
//!
//! UCX starts that thread with a process's first worker and stops it with the last. In a child it
//! believes that the thread still runs, and would add the child's sockets to the parent's poller.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};
use ferrywire_sys::fork;

/// The fork epoch of the live workers in the upper half, and their count in the lower.
static WORKERS: AtomicU64 = AtomicU64::new(0);

pub struct EventThreadUser(());

impl EventThreadUser {
    pub fn new() -> Result<Self> {
        fork::watch();
        let epoch = fork::epoch() << 32;
        let join = |state: u64| match u64::from(state as u32) {
            0 => Some(epoch + 1),
            count => (state - count == epoch).then_some(state + 1),
        };
        WORKERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, join).map_err(|_| {
            Error::failed(
                "UCX does not work in a forked child of a process that was using it; \
                 start the child with spawn, or before connecting",
            )
        })?;
        Ok(Self(()))
    }
}

impl Drop for EventThreadUser {
    fn drop(&mut self) {
        WORKERS.fetch_sub(1, Ordering::Relaxed);
    }
}
