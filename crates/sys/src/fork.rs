//! Noticing a `fork`, and taking the parent's descriptors away from the child.

use std::cell::UnsafeCell;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static EPOCH: AtomicU64 = AtomicU64::new(0);

/// A number that changes in a forked child, once [`watch`] has been called.
#[inline]
pub fn epoch() -> u64 {
    EPOCH.load(Relaxed)
}

/// Installs the fork handlers. Later calls do nothing.
pub fn watch() {
    // Unlike `std::sync::Once`, this survives a fork by another thread in mid-call.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn install() {
        // SAFETY: the handlers are plain functions, and the child's is async-signal-safe.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(disown)) };
    }
    // SAFETY: only `pthread_once` touches the static.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}

/// The descriptors that a child must lose.
pub(super) struct Descriptors {
    owned: Vec<bool>,
}

impl Descriptors {
    pub(super) fn set(&mut self, fd: RawFd, owned: bool) {
        let index = fd as usize;
        if index >= self.owned.len() {
            self.owned.resize(index + 1, false);
        }
        self.owned[index] = owned;
    }
}

/// A C mutex, because one fork handler locks it and another unlocks it.
struct Table {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    descriptors: UnsafeCell<Descriptors>,
}

// SAFETY: the descriptors are only reached under the mutex.
unsafe impl Sync for Table {}

static TABLE: Table = Table {
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    descriptors: UnsafeCell::new(Descriptors { owned: Vec::new() }),
};

/// Runs `change` while no thread can fork. It must not open or drop an `Fd`.
pub(super) fn hold<T>(change: impl FnOnce(&mut Descriptors) -> T) -> T {
    struct Held;
    impl Drop for Held {
        fn drop(&mut self) {
            unlock();
        }
    }
    watch();
    lock();
    let _held = Held;
    // SAFETY: the mutex is held.
    change(unsafe { &mut *TABLE.descriptors.get() })
}

extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(TABLE.mutex.get()) };
}

extern "C" fn unlock() {
    // SAFETY: every caller pairs with an earlier `lock` on its thread.
    unsafe { libc::pthread_mutex_unlock(TABLE.mutex.get()) };
}

/// Puts an inert file behind each number, so that a stale handle cannot reach a file that the
/// child opens later.
extern "C" fn disown() {
    EPOCH.fetch_add(1, Relaxed);
    // SAFETY: `lock` ran before the fork, and the child has one thread.
    let owned = unsafe { &mut (*TABLE.descriptors.get()).owned };
    // SAFETY: the path ends in a zero.
    let inert = unsafe { libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC) };
    for (fd, owned) in (0..).zip(owned) {
        // SAFETY: an `Fd` owns the number, and never closes it in a child.
        unsafe {
            if std::mem::take(owned) && libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
    }
    // SAFETY: it was opened above, or is -1.
    unsafe { libc::close(inert) };
    unlock();
}
