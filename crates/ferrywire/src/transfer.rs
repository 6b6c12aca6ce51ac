//! The handle on an operation.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::connection::OperationId;
use crate::driver::{Driver, Effort};
use crate::wait::{SPIN, drive, park, thread_waker};
use crate::{Error, ErrorKind, RemoteRegion, Result};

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
    fn outcome(&self) -> Option<Result<u64>> {
        let outcome = || self.failure.get().cloned().map_or(Ok(self.value.load(Relaxed)), Err);
        self.has_ended.load(Acquire).then(outcome)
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
    Region(RemoteRegion),
    Names(Vec<String>),
}

/// An operation that has been submitted. Poll it, wait for it, or `.await` it on any executor.
///
/// Its value is the count of bytes moved, a received message's length, or an atomic's old value.
/// Dropping it lets the operation run on; the engine keeps its memory alive until it ends.
pub struct Transfer(State);

enum State {
    Done(u64),
    Submitted { driver: Arc<Driver>, id: OperationId, completion: Arc<Completion> },
}

impl Transfer {
    pub(crate) fn done(value: u64) -> Self {
        Self(State::Done(value))
    }

    pub(crate) fn submitted(
        driver: Arc<Driver>,
        id: OperationId,
        completion: Arc<Completion>,
    ) -> Self {
        Self(State::Submitted { driver, id, completion })
    }

    /// Waits until it has ended, and gives its value if it succeeded.
    #[inline]
    pub fn wait(&self) -> Result<u64> {
        self.wait_for(None)
    }

    /// As [`wait`](Self::wait), but gives [`ErrorKind::Timeout`] if it is still running after `limit`.
    #[inline]
    pub fn wait_timeout(&self, limit: Duration) -> Result<u64> {
        self.wait_for(Some(limit))
    }

    /// Makes some progress, and gives the outcome if it has ended.
    #[inline]
    pub fn try_wait(&self) -> Option<Result<u64>> {
        self.outcome().or_else(|| {
            if let State::Submitted { driver, .. } = &self.0 {
                driver.progress(Effort::Polling);
            }
            self.outcome()
        })
    }

    /// Whether it has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.try_wait().is_some()
    }

    /// Starts no more of it, and returns at once. What has started drains; it then ends as
    /// succeeded, as [`Cancelled`](ErrorKind::Cancelled) or as [`PeerLost`](ErrorKind::PeerLost).
    pub fn cancel(&self) {
        if let (State::Submitted { driver, id, .. }, None) = (&self.0, self.outcome()) {
            driver.with(|connection| connection.cancel(*id));
        }
    }

    /// The outcome if it has ended, without making progress.
    #[doc(hidden)]
    #[inline]
    pub fn outcome(&self) -> Option<Result<u64>> {
        match &self.0 {
            State::Done(value) => Some(Ok(*value)),
            State::Submitted { driver, completion, .. } => {
                completion.outcome().or_else(|| driver.node.check_process().err().map(Err))
            }
        }
    }

    /// When a write, a read or a notification ended. `None` while it runs, and if it ended inside
    /// the call that started it.
    #[doc(hidden)]
    pub fn ended_at(&self) -> Option<Instant> {
        let State::Submitted { driver, completion, .. } = &self.0 else { return None };
        let at = completion.has_ended.load(Acquire).then(|| completion.ended_at.load(Relaxed));
        driver.node.clock.instant(Duration::from_nanos(at.filter(|&at| at > 0)?))
    }

    pub(crate) fn answer(&self) -> Option<&Answer> {
        let State::Submitted { completion, .. } = &self.0 else { return None };
        completion.answer.get().map(|answer| &**answer)
    }

    #[inline]
    pub(crate) fn wait_for(&self, timeout: Option<Duration>) -> Result<u64> {
        match &self.0 {
            State::Done(value) => Ok(*value),
            State::Submitted { driver, id, .. } => self.drive(driver, *id, timeout),
        }
    }

    fn drive(&self, driver: &Arc<Driver>, id: OperationId, limit: Option<Duration>) -> Result<u64> {
        let sleep = |left| {
            if driver.wake_at_end(id, &thread_waker()) {
                park(left);
            }
        };
        let turn = || driver.progress(Effort::Waiting);
        drive(limit, SPIN, || self.outcome(), turn, sleep).unwrap_or_else(|| {
            let (peer, limit) = (&driver.identity.address, limit.unwrap_or_default());
            let message = format!("the transfer with peer {peer} is still running after {limit:?}");
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }
}

impl Future for &Transfer {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        if let (State::Submitted { driver, id, .. }, None) = (&self.0, self.outcome()) {
            driver.wake_at_end(*id, context.waker());
        }
        self.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Future for Transfer {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("outcome", &self.outcome()).finish()
    }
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
