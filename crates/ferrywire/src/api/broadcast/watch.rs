//! Telling the calling program how far a broadcast has come.

use std::time::{Duration, Instant};

use crate::error::Result;

/// How often timers and new peers are looked at. Messages and pieces wake the thread at once.
pub(super) const TICK: Duration = Duration::from_millis(10);
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// How far a broadcast has come, at one receiver or at all of them together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have landed. At the source, a failed receiver's all count.
    pub bytes: u64,
    /// The bytes in all.
    pub total: u64,
}

pub(super) type Watcher<'a> = &'a mut dyn FnMut(Progress) -> Result<()>;

/// Comes due at once, and then ten times a second.
#[derive(Default)]
pub(super) struct Beat(Option<Instant>);

impl Beat {
    pub fn is_due(&mut self) -> bool {
        let is_due = self.0.is_none_or(|last| last.elapsed() >= REPORT_EVERY);
        if is_due {
            self.0 = Some(Instant::now());
        }
        is_due
    }
}
