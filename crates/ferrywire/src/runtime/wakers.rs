//! Tasks and threads that wait for something to change.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use ferrywire_sys::sync::lock;
use slab::Slab;

#[derive(Clone, Default)]
pub(crate) struct WakerList(Arc<Mutex<Slab<Option<Waker>>>>);

impl WakerList {
    /// Call after the change, and wake them once no lock is held.
    pub fn take(&self) -> Vec<Waker> {
        lock(&self.0).iter_mut().filter_map(|(_, waker)| waker.take()).collect()
    }
}

/// One place in a list, given up when it is dropped.
pub(crate) struct Waiter {
    list: WakerList,
    key: Option<usize>,
}

impl Waiter {
    pub fn new(list: &WakerList) -> Self {
        Self { list: list.clone(), key: None }
    }

    /// Gives what `look` finds, or else has `waker` woken at the next change.
    pub fn poll<T>(&mut self, waker: &Waker, mut look: impl FnMut() -> Option<T>) -> Poll<T> {
        let found = look().or_else(|| {
            let mut wakers = lock(&self.list.0);
            let key = *self.key.get_or_insert_with(|| wakers.insert(None));
            let old = wakers[key].replace(waker.clone());
            drop(wakers);
            drop(old);
            look()
        });
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let waker = lock(&self.list.0).remove(key);
            drop(waker);
        }
    }
}

/// A waker is the program's code, and may run on a thread that every peer depends on.
#[cold]
pub(crate) fn wake_all(wakers: Vec<Waker>) {
    for waker in wakers {
        if catch_unwind(AssertUnwindSafe(|| waker.wake())).is_err() {
            tracing::error!("a waker of this program has panicked");
        }
    }
}
