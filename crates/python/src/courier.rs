//! Carries log records and released objects to Python.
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

enum Parcel {
    Log(Record),
    Release(Py<PyAny>),
}

#[derive(Default)]
struct Queue {
    parcels: VecDeque<Parcel>,
    /// How many of the parcels are log records.
    records: usize,
    dropped_records: u64,
    /// Threads that will empty the queue before they leave.
    attendants: usize,
    has_thread: bool,
    stopped: bool,
}

impl Queue {
    fn take(&mut self) -> Option<Parcel> {
        let parcel = self.parcels.pop_front();
        if let Some(Parcel::Log(_)) = parcel {
            self.records -= 1;
            if self.dropped_records > 0 && self.records < MAX_BACKLOG / 2 {
                let notice = Record::of_dropped(std::mem::take(&mut self.dropped_records));
                self.parcels.push_back(Parcel::Log(notice));
                self.records += 1;
            }
        }
        parcel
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
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(object) = self.0.take() {
            post(&mut lock(queue()), Parcel::Release(object));
        }
    }
}

pub fn log(record: Record) {
    let mut queue = lock(queue());
    if queue.records < MAX_BACKLOG {
        queue.records += 1;
        post(&mut queue, Parcel::Log(record));
    } else {
        queue.dropped_records += 1;
    }
}

fn post(queue: &mut Queue, parcel: Parcel) {
    queue.parcels.push_back(parcel);
    if queue.attendants == 0 {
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
        let delivered = Python::try_attach(deliver).is_some();
        let mut queue = lock(queue());
        if queue.parcels.is_empty() || !delivered {
            queue.has_thread = false;
            return;
        }
    }
}

/// Runs `work`, and delivers on this thread what has been queued by its end.
pub fn attend<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    struct Attendant(&'static Mutex<Queue>);
    impl Drop for Attendant {
        fn drop(&mut self) {
            let mut queue = lock(self.0);
            queue.attendants -= 1;
            if !queue.parcels.is_empty() {
                start_thread(&mut queue);
            }
        }
    }

    let attendant = Attendant(queue());
    lock(attendant.0).attendants += 1;
    let result = work();
    deliver(py);
    result
}

pub fn deliver(py: Python<'_>) {
    // A destructor can get here while an exception propagates.
    let propagating = PyErr::take(py);
    loop {
        let parcel = lock(queue()).take();
        match parcel {
            Some(Parcel::Log(record)) => record.emit(py),
            Some(Parcel::Release(object)) => object.drop_ref(py),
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
