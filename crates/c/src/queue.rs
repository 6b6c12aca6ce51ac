//! Waiting for any of many things, on a thread or in an event loop.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use ferrywire::{CompletionQueue, Engine, Error, ErrorKind, Event, Events, Notification, Result};

use crate::arguments::{limit, make, required};
use crate::engine::ferrywire_engine;
use crate::errors::{Failure, contain, ferrywire_status, guard, remember};
use crate::leases::ferrywire_lease;
use crate::notifications::ferrywire_notification;
use crate::peers::ferrywire_peer;
use crate::transfers::ferrywire_transfer;

/// Gives the ends of transfers and leases, notifications, and peers that come and go.
pub struct ferrywire_queue(CompletionQueue<Happening>);

/// Something that a queue was waiting for.
#[repr(C)]
pub struct ferrywire_completion {
    /// What it was added with.
    pub key: u64,
    /// If it is not FERRYWIRE_OK, ferrywire_last_error() tells the rest.
    pub status: ferrywire_status,
    /// What a transfer, or a lease's, has moved.
    pub bytes: u64,
    /// A notification, for you to free, or NULL.
    pub notification: *mut ferrywire_notification,
    /// A peer that has connected or, with a failure, has gone. It is for you to free, or NULL.
    pub peer: *mut ferrywire_peer,
}

/// A watch brings its source, so that it can go on.
enum Happening {
    Ended(Result<u64>),
    Notified(Arc<Engine>, Result<Notification>),
    Event(Events, Result<Event>),
}

impl ferrywire_queue {
    fn watch_notifications(&self, key: u64, engine: Arc<Engine>) {
        self.0.push(key, async move {
            let next = engine.next_notification().await;
            Happening::Notified(engine, next)
        });
    }

    fn watch_peers(&self, key: u64, events: Events) {
        self.0.push(key, async move {
            let next = events.next_event().await;
            Happening::Event(events, next)
        });
    }

    fn complete(&self, key: u64, happening: Happening) -> ferrywire_completion {
        let mut completion = ferrywire_completion {
            key,
            status: ferrywire_status::FERRYWIRE_OK,
            bytes: 0,
            notification: ptr::null_mut(),
            peer: ptr::null_mut(),
        };
        let outcome = match happening {
            Happening::Ended(outcome) => outcome.map(|bytes| completion.bytes = bytes),
            Happening::Notified(engine, next) => next.map(|notification| {
                self.watch_notifications(key, engine);
                completion.notification = handle(ferrywire_notification(notification));
            }),
            Happening::Event(events, next) => {
                if next.as_ref().err().map(Error::kind) != Some(ErrorKind::Closed) {
                    self.watch_peers(key, events);
                }
                next.and_then(|event| {
                    let (peer, outcome) = match event {
                        Event::Connected(peer) => (peer, Ok(())),
                        Event::Disconnected(peer, why) => (peer, Err(why)),
                        _ => return Err(Error::new(ErrorKind::Unsupported, "an unknown event")),
                    };
                    completion.peer = handle(ferrywire_peer::new(peer));
                    outcome
                })
            }
        };
        if let Err(error) = outcome {
            completion.status = remember(error.into());
        }
        completion
    }
}

fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_queue_new(
    result: *mut *mut ferrywire_queue,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe { make(result, || Ok(ferrywire_queue(CompletionQueue::new()?))) }
}

/// A descriptor for epoll, or -1 for NULL. When it is readable, pop with a timeout of 0 until
/// FERRYWIRE_TIMEOUT. Neither read nor close it.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_fd(queue: Option<&ferrywire_queue>) -> c_int {
    queue.map_or(-1, |queue| queue.0.as_raw_fd())
}

/// Gives one completion when the transfer ends. Its handle may be freed before that.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_add_transfer(
    queue: Option<&ferrywire_queue>,
    key: u64,
    transfer: Option<&ferrywire_transfer>,
) -> ferrywire_status {
    guard(|| {
        let transfer = required(transfer, "transfer")?.0.clone();
        required(queue, "queue")?.0.push(key, async move { Happening::Ended((&*transfer).await) });
        Ok(())
    })
}

/// Gives one completion, with what ferrywire_lease_wait would.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_add_lease(
    queue: Option<&ferrywire_queue>,
    key: u64,
    lease: Option<&ferrywire_lease>,
) -> ferrywire_status {
    guard(|| {
        let lease = required(lease, "lease")?.inner.clone();
        required(queue, "queue")?.0.push(key, async move { Happening::Ended((&*lease).await) });
        Ok(())
    })
}

/// Gives a completion for each of the engine's notifications, and one that fails when it closes.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_watch_notifications(
    queue: Option<&ferrywire_queue>,
    key: u64,
    engine: Option<&ferrywire_engine>,
) -> ferrywire_status {
    guard(|| {
        let engine = required(engine, "engine")?.inner.clone();
        required(queue, "queue")?.watch_notifications(key, engine);
        Ok(())
    })
}

/// Gives a completion for each connection that opens or ends from now on. One with no peer says
/// that the engine has closed, or with FERRYWIRE_QUEUE_FULL that some were not popped in time.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_watch_peers(
    queue: Option<&ferrywire_queue>,
    key: u64,
    engine: Option<&ferrywire_engine>,
) -> ferrywire_status {
    guard(|| {
        required(queue, "queue")?.watch_peers(key, required(engine, "engine")?.inner.events());
        Ok(())
    })
}

/// Waits for the next completion, which goes to one thread. That has a status of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_queue_pop(
    queue: Option<&ferrywire_queue>,
    timeout: f64,
    result: *mut ferrywire_completion,
) -> ferrywire_status {
    guard(|| {
        let (queue, result) =
            (required(queue, "queue")?, required(NonNull::new(result), "result")?);
        let (key, happening) = match limit(timeout)? {
            Some(Duration::ZERO) => queue.0.try_pop().ok_or(Failure::NotYet)?,
            limit => queue.0.pop(limit)?,
        };
        // SAFETY: the header's contract.
        unsafe { result.write(queue.complete(key, happening)) };
        Ok(())
    })
}

/// Frees the queue, with the completions that are still in it. Transfers run on.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_queue_free(queue: Option<Box<ferrywire_queue>>) {
    contain(|| drop(queue));
}
