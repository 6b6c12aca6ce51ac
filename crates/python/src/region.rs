//! `ferrywire.Region` and `ferrywire.RemoteRegion`.

use std::ffi::c_int;
use std::sync::Arc;

use ferrywire::ErrorKind;
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::engine::{Engine, Offer};
use crate::errors::{OrRaise, exception};
use crate::integers::integer;
use crate::memory::dlpack;
use crate::registry::{self, Clear, Handle, Shared};
use crate::streams::{self, CurrentStream, Home};
use crate::{awaiting, deferred, waiting};

pub fn closed_error(name: &str) -> PyErr {
    exception(ErrorKind::Closed, format!("region {name:?} is closed"))
}

/// Memory or a file of this process that peers can reach by name. It stays registered until it is closed.
///
/// An allocated region exports DLPack, and the buffer protocol or, on a GPU, the CUDA array
/// interface. Its views outlive `close`.
#[pyclass(frozen, weakref, module = "ferrywire")]
pub struct Region {
    handle: Arc<Handle<ferrywire::Region>>,
    /// The name by which peers ask for it.
    #[pyo3(get)]
    name: String,
    /// Its size in bytes.
    #[pyo3(get)]
    nbytes: u64,
    allocated: bool,
    dlpack_device: (i32, i32),
    warns_if_dropped: bool,
    engine: Py<Engine>,
}

impl Region {
    /// The object for a new registration.
    pub fn new(
        engine: &Bound<'_, Engine>,
        region: ferrywire::Region,
        allocated: bool,
        offer: &Offer,
        current_stream: Option<CurrentStream>,
    ) -> Self {
        let homes = streams::homes([(&region, current_stream)]);
        let (handle, registry) = (Handle::new(region.clone(), homes), &engine.get().registry);
        if !allocated {
            registry.add_pin(&handle);
        }
        if offer.is_shared() {
            registry.add_shared(&offer.name, Shared::Region { handle: handle.clone(), allocated });
        }
        let mut this = Self::of_handle(engine, &region, handle, allocated);
        this.warns_if_dropped = offer.warns_if_dropped();
        this
    }

    pub fn of_handle(
        engine: &Bound<'_, Engine>,
        region: &ferrywire::Region,
        handle: Arc<Handle<ferrywire::Region>>,
        allocated: bool,
    ) -> Self {
        Self {
            name: region.name().into(),
            nbytes: region.len(),
            handle,
            allocated,
            dlpack_device: dlpack::device_of(region),
            warns_if_dropped: false,
            engine: engine.clone().unbind(),
        }
    }

    #[inline]
    pub fn inner(&self) -> PyResult<ferrywire::Region> {
        self.handle.get().ok_or_else(|| closed_error(&self.name))
    }

    #[inline]
    pub fn homes(&self) -> &[Home] {
        &self.handle.homes
    }

    /// Waits for this side's transfers that use it.
    pub fn drain(&self, py: Python<'_>) -> PyResult<()> {
        let Some(region) = self.handle.get() else { return Ok(()) };
        waiting::wait(py, |slice| region.drain(Some(slice)))
    }

    fn exported(&self) -> PyResult<ferrywire::Region> {
        if !self.allocated {
            let message = "only an allocated region has views: use the object that was registered";
            return Err(PyBufferError::new_err(message));
        }
        self.inner()
    }
}

#[pymethods]
impl Region {
    /// Whether it, or its engine, has been closed.
    #[getter]
    pub fn closed(&self) -> bool {
        self.handle.get().is_none_or(|region| region.is_closed())
    }

    /// What offsets in it, and lengths, are multiples of: 1, but for a file with `O_DIRECT`.
    #[getter]
    fn alignment(&self) -> PyResult<u64> {
        Ok(self.inner()?.alignment())
    }

    /// Reads an aligned 64-bit word atomically. The data that a signal follows is visible after it.
    fn load(&self, offset: &Bound<'_, PyAny>) -> PyResult<u64> {
        let (py, offset, region) = (offset.py(), integer(offset, "offset")?, self.inner()?);
        py.detach(|| region.load(offset)).or_raise()
    }

    /// Withdraws the region. Once this returns, no peer's byte lands in it.
    ///
    /// Raises `MemoryBusy` if a peer on this host that maps it is frozen in a copy;
    /// call it again.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(region) = self.handle.get() else { return Ok(()) };
        deferred::flush_after(py, || {
            waiting::offloaded(py, move || region.close())?;
            self.engine.get().registry.remove_closed(&self.name);
            // Allocated memory must live as long as this object: `torch.frombuffer` holds only that.
            if !self.allocated {
                self.handle.clear();
            }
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

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let region = this.get().exported()?;
        if region.is_on_device() {
            let message = "the CPU cannot reach a region on a GPU: view it with torch.from_dlpack";
            return Err(PyBufferError::new_err(message));
        }
        let (address, len) = (region.as_ptr().cast(), region.len() as isize);
        // SAFETY: `view` is the interpreter's. It takes a reference to this object, whose handle
        // keeps allocated memory mapped.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    /// Exports an allocated region as a one-dimensional `uint8` tensor.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let region = self.exported()?;
        if dl_device.is_some_and(|device| device != self.dlpack_device) || copy == Some(true) {
            return Err(PyBufferError::new_err("a region exports only its own memory, uncopied"));
        }
        // On a GPU any stream will do, as the region has queued no work for it to wait for.
        if !region.is_on_device() && stream.is_some_and(|stream| stream != -1) {
            return Err(PyBufferError::new_err("a region in host memory takes no stream"));
        }
        dlpack::export(py, region, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.dlpack_device
    }

    /// Describes a region that was allocated on a GPU as a one-dimensional `uint8` array.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        // Libraries probe for this attribute, and expect this exception.
        let region =
            self.exported().ok().filter(ferrywire::Region::is_on_device).ok_or_else(|| {
                PyAttributeError::new_err(
                    "only a region allocated on a GPU has the CUDA array interface",
                )
            })?;
        let address = if region.is_empty() { 0 } else { region.as_ptr().addr() };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("data", (address, false))?;
        interface.set_item("shape", (region.len(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("strides", py.None())?;
        interface.set_item("stream", py.None())?;
        Ok(interface)
    }

    fn __repr__(&self) -> String {
        let state = if self.closed() { ", closed" } else { "" };
        format!("<ferrywire.Region {:?}, {} bytes{state}>", self.name, self.nbytes)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.warns_if_dropped && !self.closed() {
            registry::warn_of_leak(&self.name);
        }
    }
}

/// A peer's region, for transfers with that peer.
#[pyclass(frozen, module = "ferrywire")]
pub struct RemoteRegion(pub ferrywire::RemoteRegion);

#[pymethods]
impl RemoteRegion {
    /// The name that its owner gave it.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Its size in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.len()
    }

    /// What offsets in it, and lengths, are multiples of: 1, but for a file with `O_DIRECT`.
    #[getter]
    fn alignment(&self) -> u64 {
        self.0.alignment()
    }

    /// Whether its owner lets peers write it.
    #[getter]
    fn writable(&self) -> bool {
        self.0.is_writable()
    }

    /// Whether it is known to have been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.0.is_closed()
    }

    fn __repr__(&self) -> String {
        format!("<ferrywire.RemoteRegion {:?}, {} bytes>", self.0.name(), self.0.len())
    }
}
