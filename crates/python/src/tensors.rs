//! `ferrywire.Tensors` and `ferrywire.RemoteTensors`.

use std::collections::HashMap;
use std::sync::Arc;

use ferrywire::Tensor;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyTuple};

use crate::deferred::Owner;
use crate::engine::{Engine, Offer};
use crate::errors::{invalid, type_name};
use crate::memory::Pinned;
use crate::region::closed_error;
use crate::registry::{self, Clear, Handle, Shared, Watched};
use crate::shard::Shard;
use crate::streams::{self, CurrentStream, Home};
use crate::update::Update;
use crate::{awaiting, deferred, modules, waiting};

/// Named tensors of this process. They stay registered until they are closed.
///
/// Change them only inside `update`, and a reader gets one whole version or an error.
#[pyclass(frozen, module = "ferrywire")]
pub struct Tensors {
    handle: Arc<Handle<Watched>>,
    /// The name by which peers ask for them.
    #[pyo3(get)]
    name: String,
    /// The bytes of all the tensors, with tied ones counted under each name.
    #[pyo3(get)]
    nbytes: u64,
    warns_if_dropped: bool,
    engine: Py<Engine>,
}

/// An address in a tensor's memory, and how to find the stream that works on it.
type Origin = (usize, Option<CurrentStream>);

fn describe(
    object: &Bound<'_, PyAny>,
    given: Option<ferrywire::Shard>,
    offer: &Offer,
) -> PyResult<(Tensor, Origin)> {
    type Place = Option<(Vec<u64>, Vec<u64>)>;
    let (array, own, storage): (Bound<'_, PyAny>, Place, Option<usize>) =
        modules::TENSORS.get(object.py())?.call_method1("unwrap", (object,))?.extract()?;
    if given.is_some() && own.is_some() {
        return Err(invalid("a DTensor brings its own shard, so leave it out of shards"));
    }
    let mut pinned = Pinned::strided(&array)?;
    pinned.check_writable(offer)?;
    let origin = (pinned.address(), pinned.current_stream.take());
    let mut tensor = pinned.into_tensor()?;
    if let Some(shard) = given.or(own.map(|(shape, start)| ferrywire::Shard::new(&shape, &start))) {
        tensor = tensor.shard(shard);
    }
    if let Some(storage) = storage {
        tensor = tensor.storage(storage);
    }
    Ok((tensor, origin))
}

/// Puts the tensor's name in front of what is wrong with it.
fn naming(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let message = format!("cannot register the tensor {name:?}: {}", error.value(py));
    if error.is_instance_of::<PyValueError>(py) {
        invalid(message)
    } else if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else {
        error
    }
}

fn mapping<'a, 'py>(
    object: &'a Bound<'py, PyAny>,
    what: &str,
) -> PyResult<&'a Bound<'py, PyMapping>> {
    let refuse = |_| PyTypeError::new_err(format!("{what}, not a {}", type_name(object)));
    object.cast().map_err(refuse)
}

fn shards_by_name(shards: &Bound<'_, PyAny>) -> PyResult<HashMap<String, ferrywire::Shard>> {
    let items = mapping(shards, "shards maps names to Shards")?.items()?;
    let pair = |item: Bound<'_, PyAny>| {
        let (name, shard): (String, Bound<'_, Shard>) = item.extract()?;
        Ok((name, shard.get().0.clone()))
    };
    items.iter().map(pair).collect()
}

/// The GPUs of the regions, each with the streams of its tensors' frameworks.
fn homes(regions: &[ferrywire::Region], origins: Vec<Origin>) -> Vec<Home> {
    let holding = |(address, current_stream): Origin| {
        let after = regions.partition_point(|region| region.as_ptr().addr() <= address);
        Some((regions.get(after.checked_sub(1)?)?, current_stream))
    };
    streams::homes(origins.into_iter().filter_map(holding))
}

impl Tensors {
    pub fn register(
        engine: &Bound<'_, Engine>,
        tensors: &Bound<'_, PyAny>,
        shards: Option<&Bound<'_, PyAny>>,
        offer: &Offer,
    ) -> PyResult<Self> {
        let py = engine.py();
        let tensors = mapping(tensors, "tensors maps names to arrays, as a state_dict does")?;
        let mut shards = shards.map(shards_by_name).transpose()?.unwrap_or_default();
        let watch = modules::TENSORS.get(py)?.call_method1("Watch", (tensors,))?;
        let (mut named, mut origins) = (Vec::new(), Vec::new());
        for item in watch.getattr("tensors")?.try_iter()? {
            let (name, object): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item?.extract()?;
            let name: String = name.extract().map_err(|_| {
                PyTypeError::new_err(format!("a tensor's name is a str, not {}", type_name(&name)))
            })?;
            let described = describe(&object, shards.remove(&name), offer);
            let (tensor, origin) = described.map_err(|error| naming(py, &name, error))?;
            named.push((name, tensor));
            origins.push(origin);
        }
        if let Some(name) = shards.keys().min() {
            return Err(invalid(format!("shards has {name:?}, which is not among the tensors")));
        }
        watch.call_method0("start")?;

        let inner = &engine.get().inner;
        let register = || inner.register_tensors(&offer.name, named, offer.access);
        let tensors = waiting::detached(py, register)?;
        let homes = homes(tensors.regions(), origins);
        let watched = Watched { tensors, watch: Arc::new(Owner::new(watch.unbind())) };
        let (handle, registry) = (Handle::new(watched.clone(), homes), &engine.get().registry);
        registry.add_pin(&handle);
        if offer.is_shared() {
            registry.add_shared(&offer.name, Shared::Tensors(handle.clone()));
        }
        let mut this = Self::of_handle(engine, &watched, handle);
        this.warns_if_dropped = offer.warns_if_dropped();
        Ok(this)
    }

    pub fn of_handle(
        engine: &Bound<'_, Engine>,
        Watched { tensors, .. }: &Watched,
        handle: Arc<Handle<Watched>>,
    ) -> Self {
        let (name, nbytes) = (tensors.name().into(), tensors.bytes());
        Self { handle, name, nbytes, warns_if_dropped: false, engine: engine.clone().unbind() }
    }

    pub fn inner(&self) -> PyResult<ferrywire::Tensors> {
        self.handle.get().map(|it| it.tensors).ok_or_else(|| closed_error(&self.name))
    }

    pub fn homes(&self) -> &[Home] {
        &self.handle.homes
    }

    /// Raises if a tensor of the program's is no longer the memory that was registered.
    pub fn check_unmoved(&self, py: Python<'_>) -> PyResult<()> {
        let watched = self.handle.get().ok_or_else(|| closed_error(&self.name))?;
        match watched.watch.bind(py).call_method0("first_moved")?.extract::<Option<String>>()? {
            None => Ok(()),
            Some(name) => Err(invalid(format!(
                "the tensor {name:?} has moved since it was registered, as after model.to(), so \
                 transfers would use its old memory: close {:?} and register the tensors again",
                self.name
            ))),
        }
    }

    /// Waits for what `stream` still has to do to the tensors, on GPUs and in page-locked memory.
    pub fn finish_gpu_work(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        streams::finish(py, self.homes(), stream)?;
        let watched = self.handle.get().ok_or_else(|| closed_error(&self.name))?;
        watched.watch.bind(py).call_method1("finish_copies", (stream,)).map(drop)
    }

    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(tensors) = self.inner() else { return Ok(()) };
        waiting::wait(py, |slice| tensors.drain(Some(slice)))
    }
}

#[pymethods]
impl Tensors {
    /// The tensors' names, in the order of registration.
    #[getter]
    fn names(&self) -> PyResult<Vec<String>> {
        Ok(self.inner()?.names().map(String::from).collect())
    }

    /// The last update's version, or that of a transfer which has filled them since; at first 0.
    /// `None` while they are being changed, and if they may hold a mixture.
    #[getter]
    fn version(&self) -> Option<u64> {
        self.handle.get()?.tensors.version()
    }

    /// Whether they, or their engine, have been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.handle.get().is_none_or(|it| it.tensors.is_closed())
    }

    /// A context manager inside which to change the tensors. Its end publishes `version`, by
    /// default one more than the last, once the work on `stream` is done: see `Peer.write`.
    ///
    /// Entering waits for running transfers. After `timeout` seconds, by default the engine's, they
    /// fail. New ones wait for its end, except this side's reads and peers' writes under a lease.
    /// If the block raises, or a tensor has moved, reads fail until the next update.
    #[pyo3(signature = (version=None, *, timeout=None, stream=None))]
    fn update(
        this: Py<Self>,
        version: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
        stream: Option<Py<PyAny>>,
    ) -> PyResult<Update> {
        Update::new(this, version, timeout, stream)
    }

    /// Withdraws every tensor. Once this returns, no peer's byte lands in them.
    ///
    /// Raises `MemoryBusy` if a peer on this host that maps one is frozen in a copy;
    /// call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(tensors) = self.inner() else { return Ok(()) };
        deferred::flush_after(py, || {
            waiting::offloaded(py, move || tensors.close())?;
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
        format!("<ferrywire.Tensors {:?}, {} bytes>", self.name, self.nbytes)
    }
}

impl Drop for Tensors {
    fn drop(&mut self) {
        if self.warns_if_dropped && !self.closed() {
            registry::warn_of_leak(&self.name);
        }
    }
}

/// A peer's named tensors, for transfers with that peer. It keeps their plans, so keep it.
#[pyclass(frozen, module = "ferrywire")]
pub struct RemoteTensors(pub ferrywire::RemoteTensors);

#[pymethods]
impl RemoteTensors {
    /// The name that their owner gave them.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The tensors' names, in the order of registration.
    #[getter]
    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    /// The bytes of all the tensors, with tied ones counted under each name.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn __repr__(&self) -> String {
        format!("<ferrywire.RemoteTensors {:?}, {} bytes>", self.name(), self.nbytes())
    }
}
