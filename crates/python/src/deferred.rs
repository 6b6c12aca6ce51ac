//! Work that needs the GIL, deferred: emitting log records and releasing Python objects.
//!
//! The engine logs and drops owners on any thread and under its own locks, where neither waiting
//! for the GIL nor running a finaliser is safe. So both are queued. A Python thread that is inside
//! a call anyway empties the queue; if there is none, a short-lived thread does.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use ferrywire_sys::fork;
use pyo3::prelude::*;

use crate::lock;
use crate::logging::Record;

/// Records beyond this many, of about 4 KiB at most, are counted and dropped.
const MAX_BACKLOG: usize = 4096;

enum Item {
    Log(Record),
    Release(Py<PyAny>),
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// How many of the items are log records.
    records: usize,
    dropped_records: u64,
    /// Threads that will empty the queue before they return.
    flushers: usize,
    has_thread: bool,
    stopped: bool,
}

impl Queue {
    fn take(&mut self) -> Option<Item> {
        let item = self.items.pop_front();
        if let Some(Item::Log(_)) = item {
            self.records -= 1;
            if self.dropped_records > 0 && self.records < MAX_BACKLOG / 2 {
                let notice = Record::of_dropped(std::mem::take(&mut self.dropped_records));
                self.items.push_back(Item::Log(notice));
                self.records += 1;
            }
        }
        item
    }
}

/// This process's queue. A forked child makes its own, as its parent's may have been locked.
fn queue() -> &'static Mutex<Queue> {
    static CURRENT: AtomicPtr<(u64, Mutex<Queue>)> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from a box that is never freed.
        match unsafe { current.as_ref() } {
            Some((epoch, queue)) if *epoch == fork::epoch() => return queue,
            _ => {
                let fresh = Box::into_raw(Box::new((fork::epoch(), Mutex::default())));
                let _ =
                    CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
            }
        }
    }
}

/// Keeps a Python object alive, and may be dropped anywhere.
pub struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn new(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.as_ref().expect("it has not been dropped").bind(py)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(object) = self.0.take() {
            push(&mut lock(queue()), Item::Release(object));
        }
    }
}

pub fn log(record: Record) {
    let mut queue = lock(queue());
    if queue.records < MAX_BACKLOG {
        queue.records += 1;
        push(&mut queue, Item::Log(record));
    } else {
        queue.dropped_records += 1;
    }
}

fn push(queue: &mut Queue, item: Item) {
    queue.items.push_back(item);
    if queue.flushers == 0 {
        start_thread(queue);
    }
}

fn start_thread(queue: &mut Queue) {
    if !(queue.has_thread || queue.stopped) {
        let builder = std::thread::Builder::new().name("ferrywire-log".into());
        queue.has_thread = builder.spawn(run_thread).is_ok();
    }
}

fn run_thread() {
    loop {
        let flushed = Python::try_attach(flush).is_some();
        let mut queue = lock(queue());
        if queue.items.is_empty() || !flushed {
            queue.has_thread = false;
            return;
        }
    }
}

/// Runs `work`, and flushes on this thread whatever has been queued by its end.
pub fn flush_after<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    struct Flusher(&'static Mutex<Queue>);
    impl Drop for Flusher {
        fn drop(&mut self) {
            let mut queue = lock(self.0);
            queue.flushers -= 1;
            if !queue.items.is_empty() {
                start_thread(&mut queue);
            }
        }
    }

    let flusher = Flusher(queue());
    lock(flusher.0).flushers += 1;
    let result = work();
    flush(py);
    result
}

pub fn flush(py: Python<'_>) {
    // A destructor can get here while an exception propagates.
    let propagating = PyErr::take(py);
    loop {
        let item = lock(queue()).take();
        match item {
            Some(Item::Log(record)) => record.emit(py),
            Some(Item::Release(object)) => object.drop_ref(py),
            None => break,
        }
    }
    if let Some(error) = propagating {
        error.restore(py);
    }
}

/// Starts no more threads, and tells whether the last one has gone.
pub fn stop() -> bool {
    let mut queue = lock(queue());
    queue.stopped = true;
    !queue.has_thread
}
