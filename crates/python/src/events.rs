//! `ferrywire.Events` and `ferrywire.Event`.

use ferrywire::ErrorKind;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyStopAsyncIteration};
use pyo3::prelude::*;

use crate::awaiting::{self, Finish};
use crate::engine::Engine;
use crate::errors::{OrRaise, raise};
use crate::peer::Peer;
use crate::{text, waiting};

/// Connections that open and end, whichever side made them, since `Engine.events` was called.
///
/// Iterate with `for` or `async for`, which end after the engine's last event. Up to 4,096 events
/// wait to be read; if more come, the oldest are dropped and one call raises `QueueFull`.
#[pyclass(frozen, module = "ferrywire")]
pub struct Events {
    inner: ferrywire::Events,
    engine: Py<Engine>,
}

/// Something that has happened to a connection.
#[pyclass(frozen, get_all, module = "ferrywire")]
pub struct Event {
    /// `"connected"` or `"disconnected"`.
    kind: &'static str,
    /// The connection.
    peer: Py<Peer>,
    /// Why it ended, or `None`.
    error: Option<Py<PyBaseException>>,
}

/// `None` once the engine is closed and its last event has been taken.
fn until_closed(
    next: ferrywire::Result<ferrywire::Event>,
) -> ferrywire::Result<Option<ferrywire::Event>> {
    match next {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
        next => next.map(Some),
    }
}

impl Events {
    pub fn new(engine: &Bound<'_, Engine>) -> Self {
        Self { inner: engine.get().inner.events(), engine: engine.clone().unbind() }
    }

    fn wrap(&self, py: Python<'_>, event: ferrywire::Event) -> PyResult<Event> {
        let (kind, peer, error) = match event {
            ferrywire::Event::Connected(peer) => ("connected", peer, None),
            ferrywire::Event::Disconnected(peer, why) => ("disconnected", peer, Some(why)),
            other => {
                let message = format!("Python has no form for the event {other:?}");
                return Err(raise(ferrywire::Error::new(ErrorKind::Unsupported, message)));
            }
        };
        Ok(Event {
            kind,
            peer: Py::new(py, Peer::new(self.engine.bind(py), peer))?,
            error: error.map(|error| raise(error).into_value(py)),
        })
    }
}

#[pymethods]
impl Events {
    /// Takes the next event, or raises `Timeout`.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Event> {
        let event = waiting::wait_timeout(
            py,
            waiting::seconds(timeout)?,
            |slice| self.inner.wait(Some(slice)),
            |_, limit| format!("no event came within {limit:?}"),
        )?;
        self.wrap(py, event)
    }

    /// Takes the next event, or gives `None` at once.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        let event = py.detach(|| self.inner.try_next()).or_raise()?;
        event.map(|event| self.wrap(py, event)).transpose()
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        let event = waiting::wait(py, |slice| until_closed(self.inner.wait(Some(slice))))?;
        event.map(|event| self.wrap(py, event)).transpose()
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__(this: Py<Self>, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        awaiting::coroutine(py, async move {
            let event = until_closed(this.get().inner.next_event().await)?;
            let wrap = move |py: Python<'_>| match event {
                Some(event) => this.get().wrap(py, event)?.into_py_any(py),
                None => Err(PyStopAsyncIteration::new_err(())),
            };
            Ok(Box::new(wrap) as Finish)
        })
    }
}

#[pymethods]
impl Event {
    fn __repr__(&self) -> String {
        let peer = text::message(self.peer.get().inner.address());
        format!("<ferrywire.Event {peer} {}>", self.kind)
    }
}
