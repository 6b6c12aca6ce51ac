//! The times that follow from `timeout`.

use std::time::Duration;

const LONGEST_HEARTBEAT: Duration = Duration::from_secs(5);
const LEAST_PATIENCE: Duration = Duration::from_millis(200);
const LEAST_GRACE: Duration = Duration::from_millis(200);
const LONGEST_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Timing {
    /// This engine's.
    pub timeout: Duration,
    /// The peer's, or this engine's if the peer has not told.
    pub peer_timeout: Duration,
}

impl Timing {
    /// Both ends keep the pace of the less patient one.
    pub fn shorter(self) -> Duration {
        self.timeout.min(self.peer_timeout)
    }

    /// How long one rail may be silent while others answer.
    pub fn patience(self) -> Duration {
        (self.shorter() / 5).max(LEAST_PATIENCE.min(self.shorter() / 2))
    }

    pub fn heartbeat(self) -> Duration {
        (self.shorter() / 8).min(LONGEST_HEARTBEAT)
    }

    /// The time past `timeout` in which a new socket can show that a cut has just ended.
    pub fn grace(self) -> Duration {
        (self.shorter() / 8).clamp(LEAST_GRACE, LONGEST_GRACE)
    }

    /// How often a silent peer is dialled afresh.
    pub fn urgent_retry(self) -> Duration {
        self.grace() / 4
    }
}
