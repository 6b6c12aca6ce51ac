//! `ferrywire.CompletionQueue`.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::errors::OrRaise;
use crate::transfer::Transfer;
use crate::waiting;

/// Gives transfers back in the order in which they end, well or badly. Each is given once.
///
/// `fileno` is readable while one may be waiting, for `select`, `epoll` or any event loop: then
/// call `poll` until it gives `None`.
#[pyclass(frozen, module = "ferrywire")]
pub struct CompletionQueue {
    inner: ferrywire::CompletionQueue<()>,
    /// Each `(key, transfer)`, by its number in `inner`. The garbage collector sees them here.
    entries: Py<PyDict>,
    next_number: AtomicU64,
}

impl CompletionQueue {
    fn take<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyAny>> {
        self.entries.bind(py).call_method1("pop", (number,))
    }
}

#[pymethods]
impl CompletionQueue {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        Ok(Self {
            inner: ferrywire::CompletionQueue::new().or_raise()?,
            entries: PyDict::new(py).unbind(),
            next_number: AtomicU64::new(0),
        })
    }

    /// Adds a transfer. `key` is any object, and comes back with it.
    fn push(&self, key: &Bound<'_, PyAny>, transfer: Py<Transfer>) -> PyResult<()> {
        let (py, number) = (key.py(), self.next_number.fetch_add(1, Relaxed));
        self.entries.bind(py).set_item(number, (key, &transfer))?;
        let ended = async move { drop((&transfer.get().inner).await) };
        py.detach(|| self.inner.push(number, ended));
        Ok(())
    }

    /// Waits for a transfer to end and gives `(key, transfer)`, or raises `Timeout`.
    #[pyo3(signature = (timeout=None))]
    fn wait<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let (number, ()) = waiting::wait_timeout(
            py,
            waiting::seconds(timeout)?,
            |slice| self.inner.pop(Some(slice)),
            |_, limit| format!("nothing in the queue ended within {limit:?}"),
        )?;
        self.take(py, number)
    }

    /// As `wait`, but gives `None` at once if none has ended.
    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        py.detach(|| self.inner.try_pop()).map(|(number, ())| self.take(py, number)).transpose()
    }

    /// The descriptor to watch. The queue owns it; never read or close it.
    fn fileno(&self) -> RawFd {
        self.inner.as_raw_fd()
    }

    fn __len__(&self, py: Python<'_>) -> usize {
        self.entries.bind(py).len()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.entries)
    }
}
