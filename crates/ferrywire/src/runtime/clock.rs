//! An engine's time.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

pub(crate) enum Clock {
    Real(Instant),
    /// Nanoseconds, which a simulation advances.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub fn now(&self) -> Duration {
        match self {
            Self::Real(start) => start.elapsed(),
            Self::Virtual(nanoseconds) => Duration::from_nanos(nanoseconds.load(Relaxed)),
        }
    }

    /// To a few milliseconds and from another origin, but cheap enough to read for every frame.
    #[inline]
    pub fn coarse_nanoseconds(&self) -> u64 {
        match self {
            Self::Real(_) => {
                let time = clock_gettime(ClockId::MonotonicCoarse);
                time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
            }
            Self::Virtual(nanoseconds) => nanoseconds.load(Relaxed),
        }
    }

    /// Whether the engine has threads of its own, which a simulated one has not.
    pub fn is_real(&self) -> bool {
        matches!(self, Self::Real(_))
    }

    /// The moment at which it read `time`.
    pub fn instant(&self, time: Duration) -> Option<Instant> {
        match self {
            Self::Real(start) => Some(*start + time),
            Self::Virtual(_) => None,
        }
    }
}
