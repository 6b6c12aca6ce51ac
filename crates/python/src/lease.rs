//! `ferrywire.Lease`.

use std::sync::Arc;

use ferrywire::{ErrorKind, LeaseId};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::awaiting::{self, finish};
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::peer::bytes_of;
use crate::waiting;

/// Permission for one transfer by a peer, which `close` takes back. Dropping it closes it too.
#[pyclass(frozen, module = "ferrywire")]
pub struct Lease {
    /// `None` only while it is being dropped.
    inner: Option<Arc<ferrywire::Lease>>,
    _engine: Py<Engine>,
}

/// The `lease` argument of a transfer.
pub fn id_in(argument: &Bound<'_, PyAny>) -> PyResult<LeaseId> {
    LeaseId::from_bytes(&bytes_of(argument, "a lease's id")?).or_raise()
}

impl Lease {
    pub fn new(engine: &Bound<'_, Engine>) -> PyResult<Self> {
        let lease = engine.get().inner.lease().or_raise()?;
        Ok(Self { inner: Some(Arc::new(lease)), _engine: engine.clone().unbind() })
    }

    fn inner(&self) -> &Arc<ferrywire::Lease> {
        self.inner.as_ref().expect("it has not been dropped")
    }
}

#[pymethods]
impl Lease {
    /// 16 bytes. Send them by any channel to the peer, which passes them as `lease=`.
    #[getter]
    fn id<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.inner().id().as_bytes())
    }

    /// Returns once its transfer has succeeded.
    ///
    /// Raises `Closed` if it was closed first, `Cancelled` if the transfer failed at the peer, and
    /// `PeerLost`. After `Timeout` it is still open. In each case, close it before reusing the memory.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        waiting::wait_timeout(
            py,
            waiting::seconds(timeout)?,
            |slice| self.inner().wait_timeout(slice).map(drop),
            |_, limit| format!("the lease's transfer did not end within {limit:?}"),
        )
    }

    /// Whether its transfer has succeeded. `wait(0)` tells a failure from one that is still to come.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner().is_done())
    }

    /// Takes the memory back. Once this returns, no byte of its write lands, and its read cannot
    /// succeed with later bytes.
    ///
    /// Raises `MemoryBusy` if the peer maps the memory and is frozen in a copy; call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        waiting::detached(py, || self.inner().close())
    }

    /// `close` for asyncio. If it is cancelled, it ends only once the closing has.
    fn close_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::close(this)
    }

    /// Cancelling the `await` leaves the lease open.
    fn __await__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let lease = self.inner().clone();
        let ended = async move { (&*lease).await.map(|_| finish(None::<bool>)) };
        awaiting::coroutine(py, ended)?.call_method0("__await__")
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::enter(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        awaiting::close(this)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> &'static str {
        match self.inner().outcome().map(|outcome| outcome.map_err(|error| error.kind())) {
            None => "<ferrywire.Lease open>",
            Some(Ok(_)) => "<ferrywire.Lease succeeded>",
            Some(Err(ErrorKind::Closed)) => "<ferrywire.Lease closed>",
            Some(Err(_)) => "<ferrywire.Lease failed>",
        }
    }
}

impl Drop for Lease {
    /// Closing may wait for a peer, and for threads of this process that need the GIL.
    fn drop(&mut self) {
        let lease = self.inner.take();
        Python::try_attach(|py| py.detach(|| drop(lease)));
    }
}
