//! `ferrywire.Broadcast`, `ferrywire.Delivery` and `ferrywire.Subscription`.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Progress, Relaying, Result};
use ferrywire_sys::sync::lock;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::deferred;
use crate::engine::Engine;
use crate::errors::{OrRaise, invalid, raise};
use crate::streams;
use crate::tensors::Tensors;
use crate::waiting;

/// A handle that serves one call at a time, and that another thread may close during it.
struct Slot<T: Send> {
    /// `None` during a call, and once it is closed.
    inner: Mutex<Option<T>>,
    is_closed: AtomicBool,
    noun: &'static str,
}

impl<T: Send> Slot<T> {
    fn new(inner: T, noun: &'static str) -> Self {
        Self { inner: Mutex::new(Some(inner)), is_closed: AtomicBool::new(false), noun }
    }

    fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) {
            return Err(Error::new(ErrorKind::Closed, format!("the {} is closed", self.noun)));
        }
        Ok(())
    }

    fn with<R>(&self, py: Python<'_>, call: impl FnOnce(&mut T) -> PyResult<R>) -> PyResult<R> {
        self.check_open().or_raise()?;
        let taken = lock(&self.inner).take();
        let mut inner =
            taken.ok_or_else(|| invalid(format!("another call is using the {}", self.noun)))?;
        let outcome = deferred::flush_after(py, || call(&mut inner));
        *lock(&self.inner) = Some(inner);
        if self.is_closed.load(Relaxed) {
            self.close(py);
        }
        outcome
    }

    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Relaxed);
        let inner = lock(&self.inner).take();
        py.detach(|| drop(inner));
    }

    /// Runs `work` without the GIL. Its watcher answers Ctrl-C and `close`, and calls `progress`.
    fn watched<R: Send>(
        &self,
        py: Python<'_>,
        progress: Option<&Py<PyAny>>,
        work: impl FnOnce(&mut dyn FnMut(Progress) -> Result<()>) -> Result<R> + Send,
    ) -> PyResult<Result<R>> {
        let report = |py: Python<'_>, now: Progress| {
            py.check_signals()?;
            deferred::flush(py);
            progress.map_or(Ok(()), |it| it.call1(py, (now.bytes, now.total)).map(drop))
        };
        let mut raised = None;
        let outcome = py.detach(|| {
            work(&mut |now| {
                raised = Python::try_attach(|py| report(py, now)).and_then(PyResult::err);
                match raised {
                    Some(_) => Err(Error::new(ErrorKind::Cancelled, "its program was interrupted")),
                    None => self.check_open(),
                }
            })
        });
        raised.map_or(Ok(outcome), Err)
    }
}

fn check_progress(py: Python<'_>, progress: Option<&Py<PyAny>>) -> PyResult<()> {
    if progress.is_some_and(|it| !it.bind(py).is_callable()) {
        let message = "progress is a function of the bytes so far and the bytes in all";
        return Err(pyo3::exceptions::PyTypeError::new_err(message));
    }
    Ok(())
}

/// Sends versions of some tensors to all who subscribe, in about the time that one would take.
#[pyclass(frozen, module = "ferrywire")]
pub struct Broadcast {
    slot: Slot<ferrywire::Broadcast>,
    tensors: Py<Tensors>,
    _engine: Py<Engine>,
}

impl Broadcast {
    pub fn new(engine: &Bound<'_, Engine>, tensors: Py<Tensors>) -> PyResult<Self> {
        let (inner, set) = (&engine.get().inner, tensors.get().inner()?);
        let broadcast = waiting::detached(engine.py(), || inner.broadcast(&set))?;
        let slot = Slot::new(broadcast, "broadcast");
        Ok(Self { slot, tensors, _engine: engine.clone().unbind() })
    }
}

#[pymethods]
impl Broadcast {
    /// Returns once at least this many receivers have subscribed.
    #[pyo3(signature = (receivers, timeout=None))]
    fn wait_for(&self, py: Python<'_>, receivers: i64, timeout: Option<f64>) -> PyResult<()> {
        let wanted = usize::try_from(receivers)
            .map_err(|_| invalid(format!("receivers is 0 or more, not {receivers}")))?;
        self.slot.with(py, |broadcast| {
            waiting::wait_timeout(
                py,
                waiting::seconds(timeout)?,
                |slice| {
                    self.slot.check_open().and_then(|()| broadcast.wait_for(wanted, Some(slice)))
                },
                |_, limit| format!("fewer than {wanted} receivers subscribed within {limit:?}"),
            )
        })
    }

    /// The addresses of the receivers that are subscribed now.
    fn receivers(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let peers =
            self.slot.with(py, |broadcast| py.detach(|| broadcast.receivers()).or_raise())?;
        Ok(peers.iter().map(|peer| peer.address().to_owned()).collect())
    }

    /// Sends the tensors' present version, and returns when each receiver has it or has failed.
    ///
    /// A receiver fails if it does not call `receive` within `timeout`, by default the engine's.
    /// `progress(bytes, total)` is called ten times a second, with the sums over all receivers.
    #[pyo3(signature = (timeout=None, *, progress=None))]
    fn send(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Delivery> {
        let timeout = waiting::seconds(timeout)?.or(timeout.map(|_| Duration::MAX));
        check_progress(py, progress.as_ref())?;
        let delivery = self.slot.with(py, |broadcast| {
            make_ready(py, self.tensors.get())?;
            let send = |watch: &mut dyn FnMut(_) -> _| broadcast.send_watching(timeout, watch);
            self.slot.watched(py, progress.as_ref(), send)?.or_raise()
        })?;
        let failed = PyDict::new(py);
        for (peer, error) in delivery.failed {
            failed.set_item(peer.address(), raise(error).into_value(py))?;
        }
        let updated = delivery.updated.iter().map(|peer| peer.address().to_owned()).collect();
        Ok(Delivery { version: delivery.version, updated, failed: failed.unbind() })
    }

    /// Ends every subscription. A `send` on another thread raises `Closed`.
    fn close(&self, py: Python<'_>) {
        self.slot.close(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// Checks that the tensors are where they were, and waits for the GPU's work on them.
fn make_ready(py: Python<'_>, tensors: &Tensors) -> PyResult<()> {
    tensors.check_unmoved(py)?;
    streams::finish(py, tensors.homes(), None)
}

/// What became of one version, from `Broadcast.send`.
#[pyclass(frozen, get_all, module = "ferrywire")]
pub struct Delivery {
    /// The version that was sent.
    version: u64,
    /// The addresses of the receivers that have all of it.
    updated: Vec<String>,
    /// The others' addresses, each with its exception.
    failed: Py<PyDict>,
}

#[pymethods]
impl Delivery {
    fn __repr__(&self, py: Python<'_>) -> String {
        let (version, updated, failed) = (self.version, self.updated.len(), self.failed.bind(py));
        format!("<ferrywire.Delivery of version {version} to {updated} receivers, failed={failed}>")
    }
}

/// A place in a peer's broadcast. Its tensors change only inside `receive`.
#[pyclass(frozen, module = "ferrywire")]
pub struct Subscription {
    slot: Slot<ferrywire::Subscription>,
    tensors: Py<Tensors>,
    /// It keeps the engine open.
    _peer: Py<PyAny>,
}

impl Subscription {
    pub fn new(
        handle: &Bound<'_, PyAny>,
        peer: ferrywire::Peer,
        name: String,
        tensors: Py<Tensors>,
        relay: bool,
    ) -> PyResult<Self> {
        let (set, relaying) =
            (tensors.get().inner()?, if relay { Relaying::On } else { Relaying::Off });
        let made = waiting::offloaded(handle.py(), move || peer.subscribe(&name, &set, relaying))?;
        Ok(Self { slot: Slot::new(made, "subscription"), tensors, _peer: handle.clone().unbind() })
    }

    fn await_offer(
        &self,
        py: Python<'_>,
        subscription: &mut ferrywire::Subscription,
        left: Option<Duration>,
    ) -> PyResult<()> {
        waiting::wait_timeout(
            py,
            left,
            |slice| self.slot.check_open().and_then(|()| subscription.wait(Some(slice))),
            |_, limit| format!("the source sent no version within {limit:.1?}"),
        )
    }
}

#[pymethods]
impl Subscription {
    /// Returns once the source is sending a version, and changes nothing.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.slot.with(py, |inner| self.await_offer(py, inner, waiting::seconds(timeout)?))
    }

    /// Takes the next version that the source sends, and gives its number.
    ///
    /// Raises `Timeout`, with nothing changed, if none has begun within `timeout`. After an error in
    /// the middle of a version the tensors have none. `progress(bytes, total)` is called ten times
    /// a second.
    #[pyo3(signature = (timeout=None, *, progress=None))]
    fn receive(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<u64> {
        let (limit, started) = (waiting::seconds(timeout)?, Instant::now());
        check_progress(py, progress.as_ref())?;
        self.slot.with(py, |inner| {
            loop {
                self.await_offer(py, inner, limit.map(|it| it.saturating_sub(started.elapsed())))?;
                make_ready(py, self.tensors.get())?;
                let receive = |watch: &mut dyn FnMut(_) -> _| {
                    inner.receive_watching(Some(Duration::ZERO), watch)
                };
                match self.slot.watched(py, progress.as_ref(), receive)? {
                    // The source has withdrawn its offer.
                    Err(error) if error.kind() == ErrorKind::Timeout && error.cause().is_none() => {
                    }
                    outcome => return outcome.or_raise(),
                }
            }
        })
    }

    /// Leaves the broadcast. A `receive` on another thread raises `Closed`.
    fn close(&self, py: Python<'_>) {
        self.slot.close(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
