//! Waiting for any of many operations.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_sys::{Fd, fork};
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::block_on;
use crate::runtime::{Waiter, WakerList, wake_all};

/// Gives the outcomes of transfers, or of any other futures, in the order in which they end.
///
/// Its descriptor is readable while an outcome may be waiting, for `epoll` or any event loop: call
/// [`try_pop`](Self::try_pop) until that gives `None`. Each outcome is given once, to one thread.
///
/// ```
/// # use ferrywire::{Access, CompletionQueue, Engine, Settings};
/// # let (owner, engine) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// # owner.register("kv", vec![0; 8], Access::ReadWrite)?;
/// # let peer = engine.connect(owner.address())?;
/// # let remote = peer.region("kv")?;
/// let queue = CompletionQueue::new()?;
/// for request in 0..8 {
///     queue.push(request, peer.put(b"x", &remote, request)?);
/// }
/// while !queue.is_empty() {
///     let (request, outcome) = queue.pop(None)?;
///     assert!(request < 8 && outcome? == 1);
/// }
/// # Ok::<(), ferrywire::Error>(())
/// ```
pub struct CompletionQueue<T = Result<u64>> {
    entries: Mutex<Slab<Entry<T>>>,
    woken: Arc<Woken>,
}

struct Entry<T> {
    key: u64,
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    waker: Waker,
    outcome: Option<T>,
}

/// The places of the entries that are worth polling. The descriptor is readable while there is one.
struct Woken {
    places: Mutex<VecDeque<usize>>,
    event: Fd,
    sleepers: WakerList,
    fork_epoch: u64,
}

impl Woken {
    fn push(&self, place: usize) {
        let mut places = lock(&self.places);
        // A forked child shares the descriptor with its parent.
        if places.is_empty() && fork::epoch() == self.fork_epoch {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
        places.push_back(place);
        drop(places);
        wake_all(self.sleepers.take());
    }

    fn pop(&self) -> Option<usize> {
        let mut places = lock(&self.places);
        let place = places.pop_front()?;
        if places.is_empty() && fork::epoch() == self.fork_epoch {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        Some(place)
    }
}

struct WakePlace(Weak<Woken>, usize);

impl Wake for WakePlace {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|woken| woken.push(self.1));
    }
}

impl<T> Entry<T> {
    fn has_ended(&mut self) -> bool {
        if self.outcome.is_none()
            && let Poll::Ready(outcome) =
                self.future.as_mut().poll(&mut Context::from_waker(&self.waker))
        {
            self.outcome = Some(outcome);
        }
        self.outcome.is_some()
    }
}

impl<T> CompletionQueue<T> {
    /// An empty queue.
    pub fn new() -> Result<Self> {
        fork::watch();
        let event = Fd::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
            .map_err(|cause| Error::system("cannot make the queue's descriptor", cause))?;
        let woken = Woken {
            places: Mutex::default(),
            event,
            sleepers: WakerList::default(),
            fork_epoch: fork::epoch(),
        };
        Ok(Self { entries: Mutex::default(), woken: Arc::new(woken) })
    }

    /// Adds an operation, whose outcome will come with `key`.
    pub fn push(&self, key: u64, operation: impl Future<Output = T> + Send + 'static) {
        let mut entries = lock(&self.entries);
        let place = entries.vacant_key();
        let waker = Arc::new(WakePlace(Arc::downgrade(&self.woken), place)).into();
        entries.insert(Entry { key, future: Box::pin(operation), waker, outcome: None });
        if entries[place].has_ended() {
            self.woken.push(place);
        }
    }

    /// An outcome and its key, if one is waiting.
    pub fn try_pop(&self) -> Option<(u64, T)> {
        while let Some(place) = self.woken.pop() {
            let mut entries = lock(&self.entries);
            if entries.get_mut(place).is_some_and(Entry::has_ended) {
                let entry = entries.remove(place);
                drop(entries);
                return Some((entry.key, entry.outcome?));
            }
        }
        None
    }

    /// Waits for an outcome. `None` waits for ever, as another thread may add an operation.
    pub fn pop(&self, timeout: Option<Duration>) -> Result<(u64, T)> {
        let mut waiter = Waiter::new(&self.woken.sleepers);
        block_on(timeout, |waker| waiter.poll(waker, || self.try_pop())).ok_or_else(|| {
            let message =
                format!("nothing in the queue ended within {:?}", timeout.unwrap_or_default());
            Error::new(ErrorKind::Timeout, message)
        })
    }

    /// How many operations have been added and not popped.
    pub fn len(&self) -> usize {
        lock(&self.entries).len()
    }

    /// Whether every operation has been popped.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T> AsFd for CompletionQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.woken.event.as_fd()
    }
}

impl<T> AsRawFd for CompletionQueue<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len()).finish()
    }
}
