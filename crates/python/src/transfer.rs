//! `ferrywire.Transfer`.

use std::time::Duration;

use pyo3::prelude::*;

use crate::awaiting::{Pending, finish};
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::polling::Polls;
use crate::{modules, text, waiting};

/// A transfer under way. Wait for it or `await` it; dropping it lets it run on.
///
/// Cancelling an `await` of it cancels it, and the `await` ends only once it has. Use
/// `asyncio.shield` to keep it running.
#[pyclass(frozen, generic, module = "ferrywire")]
pub struct Transfer {
    pub inner: ferrywire::Transfer,
    /// Only a receive and an atomic give a value. The others give their version, if any.
    has_value: bool,
    polls: Polls,
    engine: Py<Engine>,
}

pub fn still_running(peer: &str, limit: Duration) -> String {
    format!("the transfer with peer {peer} is still running after {limit:?}")
}

impl Transfer {
    #[inline]
    pub fn new(py: Python<'_>, engine: &Py<Engine>, inner: ferrywire::Transfer) -> Self {
        Self { inner, has_value: false, polls: Polls::default(), engine: engine.clone_ref(py) }
    }

    pub fn with_value(self) -> Self {
        Self { has_value: true, ..self }
    }

    #[inline]
    fn result(&self, value: u64) -> Option<u64> {
        if self.has_value { Some(value) } else { self.inner.version() }
    }
}

#[pymethods]
impl Transfer {
    /// Returns once every byte is in the destination's memory, and raises if the transfer failed.
    ///
    /// It gives a received message's length, an atomic's old value, the version of the tensors
    /// that it moved, or else `None`.
    /// After `Timeout` or `KeyboardInterrupt` the transfer is still running.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<u64>> {
        let timeout = waiting::seconds(timeout)?;
        match self.inner.outcome() {
            Some(outcome) => outcome.or_raise(),
            None => waiting::wait_timeout(
                py,
                timeout,
                |slice| self.inner.wait_timeout(slice),
                |error, limit| match error.peer() {
                    Some(peer) => still_running(peer, limit),
                    None => format!("the transfer with a file is still running after {limit:?}"),
                },
            ),
        }
        .map(|value| self.result(value))
    }

    /// The version that a transfer of tensors has moved, once it has succeeded. Else `None`.
    #[getter]
    fn version(&self) -> Option<u64> {
        self.inner.version()
    }

    /// Whether it has ended, well or badly; `wait` tells which.
    fn done(&self, py: Python<'_>) -> bool {
        if self.inner.outcome().is_some() {
            return true;
        }
        self.polls.drive(py, &self.engine.get().inner, &self.inner);
        self.inner.outcome().is_some()
    }

    /// Posts nothing more, and returns at once. Its memory is free for reuse once it has ended.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.inner.cancel());
    }

    /// Cancels it and waits until it has ended, however that is. Its memory is then free for reuse.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.cancel(py);
        waiting::wait(py, |slice| match self.inner.wait_timeout(slice) {
            Err(error) if self.inner.outcome().is_none() => Err(error),
            _ => Ok(()),
        })
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        modules::LOOPS.get(this.py())?.call_method1("wait", (this,))?.call_method0("__await__")
    }

    // `send` and `throw` make it a coroutine. asyncio wraps any other awaitable in a task, and if
    // that is cancelled before its first step, the transfer would keep running.

    /// For asyncio, which runs a transfer as a coroutine.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(this: &Bound<'py, Self>, _value: Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        modules::LOOPS.get(this.py())?.call_method1("step", (this, this.py().None()))
    }

    /// For asyncio, which runs a transfer as a coroutine.
    #[pyo3(signature = (error, /))]
    fn throw<'py>(this: &Bound<'py, Self>, error: Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        modules::LOOPS.get(this.py())?.call_method1("step", (this, error))
    }

    fn _pending(this: Py<Self>) -> Pending {
        Pending::new(async move {
            let value = (&this.get().inner).await?;
            Ok(finish(this.get().result(value)))
        })
    }

    fn __repr__(&self) -> String {
        match self.inner.outcome() {
            None => "<ferrywire.Transfer running>".into(),
            Some(Ok(_)) => "<ferrywire.Transfer succeeded>".into(),
            Some(Err(error)) => {
                format!("<ferrywire.Transfer failed: {}>", text::message(&error.to_string()))
            }
        }
    }
}
