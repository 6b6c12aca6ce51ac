//! The outcome of an operation, shared between its connection and its handle.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::memory::RemoteCore;

/// Where an operation leaves its outcome. Only the holder of its connection's lock writes it.
#[derive(Default)]
pub(crate) struct Completion {
    has_ended: AtomicBool,
    value: AtomicU64,
    /// In nanoseconds of the engine's clock, or 0 if it was not timed.
    ended_at: AtomicU64,
    failure: OnceLock<Error>,
    /// Set before the outcome, by a question to the peer.
    pub answer: OnceLock<Box<Answer>>,
}

impl Completion {
    #[inline]
    pub fn end(&self, outcome: Result<u64>, at: Duration) {
        self.ended_at.store(at.as_nanos() as u64, Relaxed);
        match outcome {
            Ok(value) => self.value.store(value, Relaxed),
            Err(error) => drop(self.failure.set(error)),
        }
        self.has_ended.store(true, Release);
    }

    #[inline]
    pub fn outcome(&self) -> Option<Result<u64>> {
        let outcome = || self.failure.get().cloned().map_or(Ok(self.value.load(Relaxed)), Err);
        self.has_ended.load(Acquire).then(outcome)
    }

    /// `None` while it runs, and if it was not timed.
    pub fn ended_at(&self) -> Option<Duration> {
        let at = self.has_ended.load(Acquire).then(|| self.ended_at.load(Relaxed));
        at.filter(|&at| at > 0).map(Duration::from_nanos)
    }

    /// The version of the tensors that it has begun to move.
    pub fn version(&self) -> Option<u64> {
        if let Answer::Version(version) = **self.answer.get()? { Some(version) } else { None }
    }

    /// Whether it holds only a number, and so can serve again.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.failure.get().is_none() && self.answer.get().is_none()
    }

    /// Readies a plain one for another operation, or replaces it while a handle still has it.
    #[inline]
    pub fn renew(this: &mut Arc<Self>) {
        if Arc::strong_count(this) > 1 {
            return *this = Arc::default();
        }
        // Pairs with the drop of the last handle, whose reads must not see the next outcome.
        fence(Acquire);
        this.has_ended.store(false, Relaxed);
    }
}

pub(crate) enum Answer {
    Region(Arc<RemoteCore>),
    Names(Vec<String>),
    /// Of the tensors that a transfer has begun to move.
    Version(u64),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_serves_again_only_once_no_handle_has_it() {
        let mut place = Arc::<Completion>::default();
        let handle = place.clone();
        place.end(Ok(7), Duration::ZERO);
        Completion::renew(&mut place);
        assert!(place.outcome().is_none());
        place.end(Ok(8), Duration::ZERO);
        assert_eq!(handle.outcome().unwrap().unwrap(), 7);

        let before = Arc::as_ptr(&place);
        Completion::renew(&mut place);
        assert!(place.outcome().is_none() && Arc::as_ptr(&place) == before);
        place.end(Err(Error::closed("no")), Duration::ZERO);
        assert!(!place.is_plain() && place.outcome().unwrap().is_err());
    }
}
