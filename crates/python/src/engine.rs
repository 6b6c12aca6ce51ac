//! `ferrywire.Engine` and its notifications.

use std::sync::Arc;
use std::time::Duration;

use ferrywire::{Access, ConnectOptions, MAX_NAME, Settings};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::awaiting::{self, Finish};
use crate::broadcast::Broadcast;
use crate::errors::{OrRaise, invalid, type_name};
use crate::events::Events;
use crate::files::{self, Opening};
use crate::integers::integer;
use crate::lease::Lease;
use crate::memory::Pinned;
use crate::pages::Pages;
use crate::peer::{Direction, Peer};
use crate::region::Region;
use crate::registry::{Registry, Shared};
use crate::tensors::Tensors;
use crate::transfer::Transfer;
use crate::{deferred, logging, modules, process, stats, streams, text, waiting};

/// Owns regions and connections, and serves its peers from a background thread.
///
/// A setting left at `None` comes from its `FERRYWIRE_*` variable, or else is the default:
/// `listen="127.0.0.1:0"`, the fastest transport that works, `timeout=10.0` seconds without
/// progress. Listening beyond loopback needs a `token`, or `insecure=True`. Sockets between hosts
/// are encrypted unless both ends have `encrypt=False`. Further keywords are the other settings,
/// such as `gid_index` and `socket_dir`.
#[pyclass(frozen, weakref, module = "ferrywire")]
pub struct Engine {
    pub inner: Arc<ferrywire::Engine>,
    pub registry: Registry,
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

fn connect_options(
    py: Python<'_>,
    token: Option<&str>,
    timeout: Option<f64>,
) -> PyResult<ConnectOptions> {
    logging::refresh(py)?;
    let mut options = ConnectOptions::new();
    if let Some(token) = token {
        options = options.token(token);
    }
    if timeout.is_some() {
        options = options.timeout(waiting::seconds(timeout)?.unwrap_or(Duration::MAX));
    }
    Ok(options)
}

/// Under what name, and with what rights, memory is offered to peers.
pub struct Offer {
    pub name: String,
    pub access: Access,
    is_unnamed: bool,
}

impl Offer {
    pub fn new(name: Option<&str>, writable: bool, shared: bool) -> PyResult<Self> {
        let access = match (shared, writable) {
            (false, _) => Access::Local,
            (true, true) => Access::ReadWrite,
            (true, false) => Access::ReadOnly,
        };
        let is_unnamed = name.is_none();
        let name = match name {
            None => ferrywire::secret_name().or_raise()?,
            Some(name) if name.len() <= MAX_NAME => name.into(),
            Some(name) => {
                let len = name.len();
                return Err(invalid(format!("a name has 1 to {MAX_NAME} bytes, not {len}")));
            }
        };
        Ok(Self { name, access, is_unnamed })
    }

    pub fn is_shared(&self) -> bool {
        self.access != Access::Local
    }

    /// Dropping the handle of a named region is normal: peers find it by its name.
    pub fn warns_if_dropped(&self) -> bool {
        self.is_unnamed && self.is_shared()
    }
}

impl Engine {
    pub fn start(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        logging::refresh(py)?;
        Ok(Self::adopt(Arc::new(waiting::detached(py, || ferrywire::Engine::new(settings))?)))
    }

    pub fn adopt(inner: Arc<ferrywire::Engine>) -> Self {
        process::track(&inner);
        Self { inner, registry: Registry::default() }
    }

    pub fn register_pinned(
        this: &Bound<'_, Self>,
        mut pinned: Pinned,
        offer: &Offer,
    ) -> PyResult<Region> {
        pinned.check_writable(offer)?;
        let (engine, current_stream) = (&this.get().inner, pinned.current_stream.take());
        let region = waiting::detached(this.py(), || {
            // SAFETY: the range is mapped, and is kept so by its owner or by a drop-in's caller.
            unsafe { engine.register_raw(&offer.name, pinned.into_raw(), offer.access) }
        })?;
        Ok(Region::new(this, region, false, offer, current_stream))
    }

    /// Waits for the transfers that this side has started.
    pub fn drain(&self, py: Python<'_>) -> PyResult<()> {
        waiting::wait(py, |slice| self.inner.drain(Some(slice)))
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
            token=None, insecure=None, encrypt=None, timeout=None, notifications=None, **settings)"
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
    /// With `shared=False` no peer does: it serves only this side's own transfers, and is released
    /// once it is dropped and they have ended.
    #[pyo3(signature = (array, *, name=None, writable=true, shared=true))]
    fn register(
        this: &Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        name: Option<&str>,
        writable: bool,
        shared: bool,
    ) -> PyResult<Region> {
        let offer = Offer::new(name, writable, shared)?;
        let register = || Self::register_pinned(this, Pinned::new(array)?, &offer);
        deferred::flush_after(this.py(), register)
    }

    /// Makes a region of zeroed memory that peers on this host can map, which is fastest.
    ///
    /// View it with `memoryview`, `numpy.frombuffer` or `torch.from_dlpack`. With a `device` such
    /// as `"cuda:1"` it is on that GPU, and `torch.from_dlpack` or `cupy.asarray` views it.
    #[pyo3(signature = (nbytes, *, device=None, name=None, writable=true, shared=true))]
    fn allocate(
        this: &Bound<'_, Self>,
        nbytes: &Bound<'_, PyAny>,
        device: Option<&Bound<'_, PyAny>>,
        name: Option<&str>,
        writable: bool,
        shared: bool,
    ) -> PyResult<Region> {
        let (py, engine) = (this.py(), &this.get().inner);
        let (offer, len) = (Offer::new(name, writable, shared)?, integer(nbytes, "nbytes")?);
        let gpu: Option<usize> = match device {
            Some(device) => {
                modules::DEVICES.get(py)?.call_method1("gpu_of", (device,))?.extract()?
            }
            None => None,
        };
        let current_stream = gpu.map(|_| streams::of_allocation(py)).transpose()?;
        let region = waiting::detached(py, || match gpu {
            Some(gpu) => engine.allocate_on_gpu(&offer.name, len, offer.access, gpu),
            None => engine.allocate(&offer.name, len, offer.access),
        })?;
        Ok(Region::new(this, region, true, &offer, current_stream))
    }

    /// Offers a paged KV cache: one array, or a list with one or more for each layer.
    ///
    /// `axis` is the dimension that block ids index. The dimensions after it make up a page; those
    /// before it, such as K and V, each have a page for every id.
    #[pyo3(signature = (layers, *, name=None, axis=0, writable=true, shared=true))]
    fn register_pages(
        this: &Bound<'_, Self>,
        layers: &Bound<'_, PyAny>,
        name: Option<&str>,
        axis: isize,
        writable: bool,
        shared: bool,
    ) -> PyResult<Pages> {
        let offer = Offer::new(name, writable, shared)?;
        let register = || Pages::register(this, layers, axis, &offer);
        deferred::flush_after(this.py(), register)
    }

    /// Offers named tensors, such as a `state_dict`, with any strides and without a copy.
    ///
    /// `shards` says by name where a tensor lies in a larger one. A tensor with no `Shard` is
    /// whole, and a `DTensor` brings its own. The other keywords are those of `register`.
    #[pyo3(signature = (tensors, *, name=None, writable=true, shared=true, shards=None))]
    fn register_tensors(
        this: &Bound<'_, Self>,
        tensors: &Bound<'_, PyAny>,
        name: Option<&str>,
        writable: bool,
        shared: bool,
        shards: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Tensors> {
        let offer = Offer::new(name, writable, shared)?;
        deferred::flush_after(this.py(), || Tensors::register(this, tensors, shards, &offer))
    }

    /// Makes a region of a file: a path, or an open file or descriptor, which is duplicated.
    ///
    /// `nbytes` defaults to the file's size, and may be more; the file grows as it is written. A
    /// path is opened read-only unless it is `writable`. `create` makes it if it is missing, `direct`
    /// passes the page cache by, and with `sync` a write succeeds only once it is on the disk.
    #[pyo3(signature = (
        file, *, nbytes=None, name=None, create=false, direct=false, sync=false, writable=true,
        shared=true
    ))]
    #[allow(clippy::too_many_arguments)]
    fn register_file(
        this: &Bound<'_, Self>,
        file: &Bound<'_, PyAny>,
        nbytes: Option<&Bound<'_, PyAny>>,
        name: Option<&str>,
        create: bool,
        direct: bool,
        sync: bool,
        writable: bool,
        shared: bool,
    ) -> PyResult<Region> {
        let offer = Offer::new(name, writable, shared)?;
        let len = nbytes.map(|nbytes| integer(nbytes, "nbytes")).transpose()?;
        files::register(this, file, (len, writable), Opening { create, direct, sync }, &offer)
    }

    /// Starts copying blocks from this engine's memory to its file, as `Peer.write` would.
    #[pyo3(signature = (memory, memory_offsets, file, file_offsets, lengths, *, stream=None))]
    fn store(
        this: &Bound<'_, Self>,
        memory: &Region,
        memory_offsets: &Bound<'_, PyAny>,
        file: &Region,
        file_offsets: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let columns = [memory_offsets, file_offsets, lengths];
        files::start(this, Direction::Write, (memory, file), columns, stream)
    }

    /// Starts copying blocks from this engine's file to its memory, as `Peer.read` would.
    #[pyo3(signature = (memory, memory_offsets, file, file_offsets, lengths, *, stream=None))]
    fn load(
        this: &Bound<'_, Self>,
        memory: &Region,
        memory_offsets: &Bound<'_, PyAny>,
        file: &Region,
        file_offsets: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let columns = [memory_offsets, file_offsets, lengths];
        files::start(this, Direction::Read, (memory, file), columns, stream)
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
        let (py, engine) = (this.py(), &this.get().inner);
        let options = connect_options(py, token, timeout)?;
        let peer = deferred::flush_after(py, || {
            let connecting = py.detach(|| engine.start_connect(&address, options)).or_raise()?;
            waiting::wait(py, |slice| connecting.wait(Some(slice)))
        })?;
        Ok(Peer::new(this, peer))
    }

    /// `connect` for asyncio. Cancelling it gives the attempt up.
    #[pyo3(signature = (address, *, token=None, timeout=None))]
    fn connect_async<'py>(
        this: Py<Self>,
        py: Python<'py>,
        address: String,
        token: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = connect_options(py, token, timeout)?;
        awaiting::coroutine(py, async move {
            let peer = this.get().inner.start_connect(&address, options)?.await?;
            let wrap = move |py: Python<'_>| Peer::new(this.bind(py), peer).into_py_any(py);
            Ok(Box::new(wrap) as Finish)
        })
    }

    /// Opens the broadcast of these tensors, to which peers subscribe by their name.
    fn broadcast(this: &Bound<'_, Self>, tensors: Py<Tensors>) -> PyResult<Broadcast> {
        Broadcast::new(this, tensors)
    }

    /// Opens a lease: permission for one transfer by a peer, which can be taken back.
    fn lease(this: &Bound<'_, Self>) -> PyResult<Lease> {
        Lease::new(this)
    }

    /// The connections that open and end from now on. Each call gives a reader of its own.
    fn events(this: &Bound<'_, Self>) -> Events {
        Events::new(this)
    }

    /// The open regions, paged caches and tensors that peers can reach, by name, dropped ones too.
    fn regions<'py>(this: &Bound<'py, Self>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let wrap = |shared| match shared {
            Shared::Region { handle, allocated } => {
                let region = Region::of_handle(this, &handle.get()?, handle, allocated);
                Some(region.into_bound_py_any(this.py()))
            }
            Shared::Tensors(handle) => {
                Some(Tensors::of_handle(this, &handle.get()?, handle).into_bound_py_any(this.py()))
            }
            Shared::Pages(handle) => {
                Some(Pages::of_handle(this, &handle.get()?, handle).into_bound_py_any(this.py()))
            }
        };
        this.get().registry.open().into_iter().filter_map(wrap).collect()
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
        let note = waiting::wait_timeout(
            this.py(),
            timeout,
            |slice| engine.notification(Some(slice)),
            |_, limit| format!("no notification came within {limit:?}"),
        )?;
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
            self.registry.clear();
            Ok(())
        })
    }

    /// `close` for asyncio. If it is cancelled, it ends only once the closing has.
    fn close_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::close(this)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::enter(this)
    }

    #[pyo3(signature = (*exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        awaiting::leave(this, exception)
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
            Python::try_attach(|py| {
                deferred::flush_after(py, || {
                    let _ = py.detach(|| self.inner.close());
                    self.registry.clear();
                });
            });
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
