//! `ferrywire.Pages` and `ferrywire.RemotePages`.

use std::sync::Arc;

use ferrywire::PageArray;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::engine::{Engine, Offer};
use crate::errors::{invalid, room_for};
use crate::memory::Pinned;
use crate::region::closed_error;
use crate::registry::{self, Clear, Handle, Shared};
use crate::streams::{self, Home};
use crate::{awaiting, deferred, waiting};

/// A paged KV cache of this process. It stays registered until it is closed.
#[pyclass(frozen, module = "ferrywire")]
pub struct Pages {
    handle: Arc<Handle<ferrywire::Pages>>,
    /// The name by which peers ask for it.
    #[pyo3(get)]
    name: String,
    /// How many block ids it has.
    #[pyo3(get)]
    count: u64,
    /// The bytes that one block id stands for, over all layers.
    #[pyo3(get)]
    block_nbytes: u64,
    warns_if_dropped: bool,
    engine: Py<Engine>,
}

fn pin_all(layers: &Bound<'_, PyAny>) -> PyResult<Vec<Pinned>> {
    if !(layers.is_instance_of::<PyList>() || layers.is_instance_of::<PyTuple>()) {
        return Ok(vec![Pinned::new(layers)?]);
    }
    let mut pinned = room_for(layers.len()?, "layers")?;
    for layer in layers.try_iter()? {
        pinned.push(Pinned::new(&layer?)?);
    }
    Ok(pinned)
}

/// A negative `axis` counts from the last dimension.
fn page_array(pinned: Pinned, index: usize, axis: isize) -> PyResult<PageArray> {
    let (dtype, shape) = (pinned.dtype.clone(), pinned.shape.clone());
    let origin = if axis < 0 { shape.len() } else { 0 };
    let Some(axis) = origin.checked_add_signed(axis) else {
        return Err(invalid(format!("layers[{index}], of shape {shape:?}, has no axis {axis}")));
    };
    // SAFETY: the memory's owner keeps it alive and in place.
    Ok(unsafe { PageArray::from_raw(pinned.into_raw(), &dtype, &shape, axis) })
}

impl Pages {
    pub fn register(
        engine: &Bound<'_, Engine>,
        layers: &Bound<'_, PyAny>,
        axis: isize,
        offer: &Offer,
    ) -> PyResult<Self> {
        let (mut arrays, mut current_streams) = (Vec::new(), Vec::new());
        for (index, mut pinned) in pin_all(layers)?.into_iter().enumerate() {
            pinned.check_writable(offer)?;
            current_streams.push(pinned.current_stream.take());
            arrays.push(page_array(pinned, index, axis)?);
        }
        let inner = &engine.get().inner;
        let register = || inner.register_pages(&offer.name, arrays, offer.access);
        let pages = waiting::detached(engine.py(), register)?;
        let homes = streams::homes(pages.arrays().iter().zip(current_streams));
        let (handle, registry) = (Handle::new(pages.clone(), homes), &engine.get().registry);
        registry.add_pin(&handle);
        if offer.is_shared() {
            registry.add_shared(&offer.name, Shared::Pages(handle.clone()));
        }
        let mut this = Self::of_handle(engine, &pages, handle);
        this.warns_if_dropped = offer.warns_if_dropped();
        Ok(this)
    }

    pub fn of_handle(
        engine: &Bound<'_, Engine>,
        pages: &ferrywire::Pages,
        handle: Arc<Handle<ferrywire::Pages>>,
    ) -> Self {
        Self {
            handle,
            name: pages.name().into(),
            count: pages.count(),
            block_nbytes: pages.block_bytes(),
            warns_if_dropped: false,
            engine: engine.clone().unbind(),
        }
    }

    pub fn inner(&self) -> PyResult<ferrywire::Pages> {
        self.handle.get().ok_or_else(|| closed_error(&self.name))
    }

    pub fn homes(&self) -> &[Home] {
        &self.handle.homes
    }

    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        let Some(pages) = self.handle.get() else { return Ok(()) };
        waiting::wait(py, |slice| pages.drain(Some(slice)))
    }
}

#[pymethods]
impl Pages {
    /// Whether it, or its engine, has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.handle.get().is_none_or(|pages| pages.is_closed())
    }

    /// Withdraws every layer. Once this returns, no peer's byte lands in them.
    ///
    /// Raises `MemoryBusy` if a peer on this host that maps one is frozen in a copy;
    /// call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(pages) = self.handle.get() else { return Ok(()) };
        deferred::flush_after(py, || {
            waiting::offloaded(py, move || pages.close())?;
            self.engine.get().registry.remove_closed(&self.name);
            self.handle.clear();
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
        let Self { name, count, block_nbytes, .. } = self;
        format!("<ferrywire.Pages {name:?}, {count} blocks of {block_nbytes} bytes>")
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.warns_if_dropped && !self.closed() {
            registry::warn_of_leak(&self.name);
        }
    }
}

/// A peer's paged KV cache, for transfers with that peer.
#[pyclass(frozen, module = "ferrywire")]
pub struct RemotePages(pub ferrywire::RemotePages);

#[pymethods]
impl RemotePages {
    /// The name that its owner gave it.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// How many block ids it has.
    #[getter]
    fn count(&self) -> u64 {
        self.0.count()
    }

    /// The bytes that one block id stands for, over all layers.
    #[getter]
    fn block_nbytes(&self) -> u64 {
        self.0.block_bytes()
    }

    fn __repr__(&self) -> String {
        let (name, count, bytes) = (self.name(), self.count(), self.block_nbytes());
        format!("<ferrywire.RemotePages {name:?}, {count} blocks of {bytes} bytes>")
    }
}
