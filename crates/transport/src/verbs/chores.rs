//! Slow kernel calls that a link hands to its provider's thread, as other peers wait for its turn.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, OnceLock};

use ferrywire_sys::Fd;
use ferrywire_sys::sync::lock;
use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result};

type Chore = Box<dyn FnOnce() + Send>;

/// What waits for that thread.
pub(super) struct Chores {
    /// `None` once the thread has been told to stop.
    waiting: Mutex<Option<Vec<Chore>>>,
    /// Readable when there is news.
    pub bell: Fd,
}

impl Chores {
    pub fn new() -> Result<Self> {
        let bell = Fd::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
            .map_err(|cause| Error::os("making an event descriptor", cause))?;
        Ok(Self { waiting: Mutex::new(Some(Vec::new())), bell })
    }

    /// Gives the chore back if no thread will come for it.
    fn offer(&self, chore: Chore) -> Option<Chore> {
        // A forked child has neither the thread nor any right to the lock.
        if self.bell.is_inherited() {
            return Some(chore);
        }
        match &mut *lock(&self.waiting) {
            Some(waiting) => waiting.push(chore),
            None => return Some(chore),
        }
        self.ring();
        None
    }

    fn ring(&self) {
        // It fails only if it is rung already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Does what waits. False once it has been closed.
    pub fn serve(&self) -> bool {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let taken = lock(&self.waiting).as_mut().map(std::mem::take);
        taken.map(|chores| chores.into_iter().for_each(|chore| chore())).is_some()
    }

    /// Does what is left. Later chores are done by whoever has them.
    pub fn close(&self) {
        let left = lock(&self.waiting).take();
        self.ring();
        left.into_iter().flatten().for_each(|chore| chore());
    }
}

/// Where one device's chores go. Until it is connected, they are done on the spot.
#[derive(Clone, Default)]
pub(super) struct Helper(OnceLock<Arc<Chores>>);

impl Helper {
    pub fn connect(&self, chores: &Arc<Chores>) {
        self.0.get_or_init(|| chores.clone());
    }

    pub fn run(&self, chore: impl FnOnce() + Send + 'static) {
        let left = match self.0.get() {
            Some(chores) => chores.offer(Box::new(chore)),
            None => return chore(),
        };
        if let Some(chore) = left {
            chore();
        }
    }

    pub fn defer_drop<T: Send + 'static>(&self, value: T) -> Deferred<T> {
        Deferred { value: ManuallyDrop::new(value), helper: self.clone() }
    }
}

/// A value whose drop is a chore.
pub(super) struct Deferred<T: Send + 'static> {
    value: ManuallyDrop<T>,
    helper: Helper,
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        self.helper.run(move || drop(value));
    }
}
