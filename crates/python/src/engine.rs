//! `ferrywire.Engine` and its notifications.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferrywire::{Access, ConnectOptions, MAX_NAME, Settings};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::awaiting::{self, Finish};
use crate::errors::{OrRaise, invalid, type_name};
use crate::integers::integer;
use crate::memory::Pinned;
use crate::pages::Pages;
use crate::peer::Peer;
use crate::region::{Clear, Region};
use crate::{deferred, lock, logging, process, stats, text, waiting};

/// Owns regions and connections, and serves its peers from a background thread.
///
/// A setting left at `None` comes from its `FERRYWIRE_*` variable, or else is the default:
/// `listen="127.0.0.1:0"`, the fastest transport that works, `timeout=10.0` seconds without
/// progress. Listening beyond loopback needs a `token`, or `insecure=True`. Further keywords are
/// the RDMA settings, such as `gid_index`.
#[pyclass(frozen, weakref, module = "ferrywire")]
pub struct Engine {
    pub inner: Arc<ferrywire::Engine>,
    /// The handles that keep a caller's object pinned, to be cleared when the engine closes.
    pins: Mutex<Vec<Weak<dyn Clear>>>,
}

/// A setting in the syntax of its environment variable.
fn setting_text(name: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let items: Vec<String> = value.extract().map_err(|_| {
            PyTypeError::new_err(format!("{name} takes a string or a list of strings"))
        })?;
        if items.is_empty() {
            return Err(invalid(format!("{name} is an empty list; pass None for the default")));
        }
        Ok(items.join(","))
    } else if let Ok(flag) = value.extract::<bool>() {
        Ok(flag.to_string())
    } else if value.is_instance_of::<PyString>() || value.extract::<f64>().is_ok() {
        Ok(value.str()?.to_string())
    } else {
        let kind = type_name(value);
        Err(PyTypeError::new_err(format!("{name} takes a string or a number, not {kind}")))
    }
}

/// Adds every keyword that is not `None` with `add`.
pub fn with_keywords(
    mut settings: Settings,
    keywords: Option<&Bound<'_, PyDict>>,
    add: fn(Settings, &str, String) -> Settings,
) -> PyResult<Settings> {
    for (name, value) in keywords.into_iter().flatten() {
        let name: String = name.extract()?;
        if !value.is_none() {
            settings = add(settings, &name, setting_text(&name, &value)?);
        }
    }
    Ok(settings)
}

pub fn access(writable: bool) -> Access {
    if writable { Access::ReadWrite } else { Access::ReadOnly }
}

fn name_or_secret(name: Option<&str>) -> PyResult<String> {
    match name {
        None => ferrywire::secret_name().or_raise(),
        Some(name) if name.len() <= MAX_NAME => Ok(name.into()),
        Some(name) => Err(invalid(format!("a name has 1 to {MAX_NAME} bytes, not {}", name.len()))),
    }
}

impl Engine {
    pub fn start(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        logging::refresh(py)?;
        Ok(Self::adopt(Arc::new(waiting::detached(py, || ferrywire::Engine::new(settings))?)))
    }

    pub fn adopt(inner: Arc<ferrywire::Engine>) -> Self {
        process::track(&inner);
        Self { inner, pins: Mutex::default() }
    }

    pub fn register_pinned(
        this: &Bound<'_, Self>,
        name: &str,
        pinned: Pinned,
        writable: bool,
    ) -> PyResult<Region> {
        pinned.check_writable(name, writable)?;
        let (py, engine) = (this.py(), this.get());
        let region = waiting::detached(py, || {
            let memory = pinned.into_raw();
            // SAFETY: the range is mapped, and is kept so by its owner or by a drop-in's caller.
            unsafe { engine.inner.register_raw(name, memory, access(writable)) }
        })?;
        let region = Region::new(this, region, false);
        engine.release_on_close(&region.handle);
        Ok(region)
    }

    pub fn release_on_close(&self, handle: &Arc<impl Clear + 'static>) {
        let mut pins = lock(&self.pins);
        if pins.len() == pins.capacity() {
            pins.retain(|pin| pin.strong_count() > 0);
            let live = pins.len();
            pins.reserve(live);
        }
        pins.push(Arc::downgrade(handle) as Weak<dyn Clear>);
    }

    pub fn dial(
        this: &Bound<'_, Self>,
        address: String,
        options: ConnectOptions,
    ) -> PyResult<Peer> {
        let (py, engine) = (this.py(), this.get().inner.clone());
        logging::refresh(py)?;
        let peer = deferred::flush_after(py, || {
            // Name resolution can block.
            let dial = waiting::offloaded(py, move || engine.start_connect(&address, options))?;
            waiting::wait(py, None, |slice| dial.wait(Some(slice)))
        })?;
        Ok(Peer::new(this, peer))
    }

    /// Waits for the transfers that this side has started.
    pub fn drain(&self, py: Python<'_>) -> PyResult<()> {
        waiting::wait(py, None, |slice| self.inner.drain(Some(slice)))
    }

    fn wrap(this: &Bound<'_, Self>, note: &ferrywire::Notification) -> PyResult<Notification> {
        // Unlike `PyBytes::new`, this raises when there is no room.
        let data = PyBytes::new_with(this.py(), note.data().len(), |bytes| {
            bytes.copy_from_slice(note.data());
            Ok(())
        })?;
        Ok(Notification {
            peer: Py::new(this.py(), Peer::new(this, note.peer().clone()))?,
            data: data.unbind(),
        })
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(
        signature = (**settings),
        text_signature = "(*, listen=None, advertise=None, transports=None, devices=None, \
            token=None, insecure=None, timeout=None, notifications=None, **settings)"
    )]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        Self::start(py, with_keywords(Settings::new(), settings, Settings::set)?)
    }

    /// Where peers reach this engine: `host:port`, or `[v6]:port`.
    #[getter]
    fn address(&self) -> &str {
        self.inner.address()
    }

    /// Offers a contiguous array, tensor, buffer or DLPack object to peers, without a copy.
    ///
    /// `writable` is the peers' right. The object stays alive and in place until the region or
    /// the engine is closed. Without a `name`, only a peer that is told `region.name` finds it.
    #[pyo3(signature = (array, *, name=None, writable=true))]
    fn register(
        this: &Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        name: Option<&str>,
        writable: bool,
    ) -> PyResult<Region> {
        let register =
            || Self::register_pinned(this, &name_or_secret(name)?, Pinned::new(array)?, writable);
        deferred::flush_after(this.py(), register)
    }

    /// Makes a region of zeroed memory that peers on this host can map, which is fastest.
    ///
    /// View it with `memoryview`, `numpy.frombuffer` or `torch.from_dlpack`.
    #[pyo3(signature = (nbytes, *, name=None, writable=true))]
    fn allocate(
        this: &Bound<'_, Self>,
        nbytes: &Bound<'_, PyAny>,
        name: Option<&str>,
        writable: bool,
    ) -> PyResult<Region> {
        let engine = &this.get().inner;
        let name = name_or_secret(name)?;
        let len = integer(nbytes, "nbytes")?;
        let region =
            waiting::detached(this.py(), || engine.allocate(&name, len, access(writable)))?;
        Ok(Region::new(this, region, true))
    }

    /// Offers a paged KV cache: one array, or a list with one or more for each layer.
    ///
    /// `axis` is the dimension that block ids index. The dimensions after it make up a page; those
    /// before it, such as K and V, each have a page for every id.
    #[pyo3(signature = (layers, *, name=None, axis=0, writable=true))]
    fn register_pages(
        this: &Bound<'_, Self>,
        layers: &Bound<'_, PyAny>,
        name: Option<&str>,
        axis: isize,
        writable: bool,
    ) -> PyResult<Pages> {
        let register = || Pages::register(this, name_or_secret(name)?, layers, axis, writable);
        deferred::flush_after(this.py(), register)
    }

    /// Makes a new connection to the engine at `address`. Either side may start transfers on it.
    ///
    /// `token` and `timeout` default to this engine's.
    #[pyo3(signature = (address, *, token=None, timeout=None))]
    fn connect(
        this: &Bound<'_, Self>,
        address: String,
        token: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Peer> {
        let mut options = ConnectOptions::new();
        if let Some(token) = token {
            options = options.token(token);
        }
        if timeout.is_some() {
            options = options.timeout(waiting::seconds(timeout)?.unwrap_or(Duration::MAX));
        }
        Self::dial(this, address, options)
    }

    /// The open connections, oldest first, those that others made to this engine too.
    fn peers(this: &Bound<'_, Self>) -> Vec<Peer> {
        let engine = &this.get().inner;
        let peers = this.py().detach(|| engine.peers());
        peers.into_iter().map(|peer| Peer::new(this, peer)).collect()
    }

    /// Takes the next notification from any peer, or raises `Timeout`. A timeout of 0 polls.
    #[pyo3(signature = (timeout=None))]
    fn notification(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Notification> {
        let (engine, timeout) = (&this.get().inner, waiting::seconds(timeout)?);
        let note = waiting::wait(this.py(), timeout, |slice| engine.notification(Some(slice)))?;
        Self::wrap(this, &note)
    }

    /// `notification` for asyncio: `note = await engine.next_notification()`.
    fn next_notification(this: Py<Self>, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        awaiting::coroutine(py, async move {
            let note = this.get().inner.next_notification().await?;
            let wrap = move |py: Python<'_>| Self::wrap(this.bind(py), &note)?.into_py_any(py);
            Ok(Box::new(wrap) as Finish)
        })
    }

    /// The engine's counters, and under `"peers"` those of each open connection and its rails.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        stats::of(py, &self.inner)
    }

    /// Closes every region and peer, and ends running transfers. Closing twice is fine.
    ///
    /// A `with` block that raised nothing waits for its transfers first.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let engine = self.inner.clone();
        deferred::flush_after(py, || {
            waiting::offloaded(py, move || engine.close())?;
            process::untrack(&self.inner);
            let pins = std::mem::take(&mut *lock(&self.pins));
            pins.iter().filter_map(Weak::upgrade).for_each(|handle| handle.clear());
            Ok(())
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        waiting::exit_with(exception, |py| self.drain(py), |py| self.close(py))
    }

    fn __repr__(&self) -> String {
        format!("<ferrywire.Engine at {}>", text::message(self.inner.address()))
    }
}

impl Drop for Engine {
    /// Every region, peer and transfer holds its engine, so nothing can use this one any more.
    fn drop(&mut self) {
        process::untrack(&self.inner);
        if process::is_exiting() {
            // Exit has closed it, or has given up waiting for that.
            std::mem::forget(self.inner.clone());
        } else {
            Python::try_attach(|py| deferred::flush_after(py, || py.detach(|| self.inner.close())));
        }
    }
}

/// A peer's notification. Any data that it follows has arrived.
#[pyclass(frozen, get_all, module = "ferrywire")]
pub struct Notification {
    /// The connection that it came by.
    peer: Py<Peer>,
    /// The bytes that the peer sent.
    data: Py<PyBytes>,
}

#[pymethods]
impl Notification {
    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let data = self.data.bind(py).repr()?;
        let peer = text::message(self.peer.get().inner.address());
        Ok(format!("<ferrywire.Notification {data} from {peer}>"))
    }
}
