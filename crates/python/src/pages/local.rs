//! `ferrywire.Pages`.

use ferrywire::MAX_NAME;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::layout::{Array, Format, Layout};
use super::names::{self, ArrayName};
use crate::engine::{Engine, access};
use crate::errors::{invalid, room_for};
use crate::memory::Pinned;
use crate::region::{self, Region};
use crate::waiting;

/// A paged KV cache of this process. It stays registered until it is closed.
#[pyclass(frozen, module = "ferrywire")]
pub struct Pages {
    /// The name by which peers ask for it.
    #[pyo3(get)]
    name: String,
    pub(super) layout: Layout,
    pub(super) arrays: Vec<Region>,
    /// The empty regions that hold the name and tell the formats. They are opened before the
    /// arrays and closed after them, so that no peer finds arrays without their formats.
    labels: Vec<Region>,
}

fn pin_all(layers: &Bound<'_, PyAny>) -> PyResult<Vec<Pinned>> {
    if !(layers.is_instance_of::<PyList>() || layers.is_instance_of::<PyTuple>()) {
        return Ok(vec![Pinned::new(layers)?]);
    }
    let mut pinned = room_for(layers.len()?, "layers")?;
    for layer in layers.try_iter()? {
        pinned.push(Pinned::new(&layer?)?);
    }
    if pinned.is_empty() { Err(invalid("layers is empty")) } else { Ok(pinned) }
}

fn array_of(pinned: &Pinned, index: usize, axis: isize) -> PyResult<Array> {
    let shape = &pinned.shape;
    let at = if axis < 0 { axis + shape.len() as isize } else { axis } as usize;
    let fault = |fault| invalid(format!("layers[{index}], of shape {shape:?}, {fault}"));
    let pages = *shape.get(at).ok_or_else(|| fault(format!("has no axis {axis}")))?;
    let without_ones = |sizes: &[u64]| sizes.iter().copied().filter(|&size| size != 1).collect();
    let format = Format {
        dtype: names::short_dtype(&pinned.dtype),
        outer: without_ones(&shape[..at]),
        page: without_ones(&shape[at + 1..]),
    };
    Array::new(shape[..at].iter().product(), pages, pinned.len, Some(format))
        .ok_or_else(|| fault("has no pages of whole bytes".into()))
}

impl Pages {
    pub fn register(
        engine: &Bound<'_, Engine>,
        name: String,
        layers: &Bound<'_, PyAny>,
        axis: isize,
        writable: bool,
    ) -> PyResult<Self> {
        let pinned = pin_all(layers)?;
        let arrays = pinned.iter().enumerate().map(|(index, array)| array_of(array, index, axis));
        let layout = Layout(arrays.collect::<PyResult<_>>()?);
        let mut cache = Self { name, layout, arrays: Vec::new(), labels: Vec::new() };
        match cache.publish(engine, pinned, writable) {
            Ok(()) => Ok(cache),
            Err(error) => cache.close(engine.py()).and(Err(error)),
        }
    }

    fn publish(
        &mut self,
        engine: &Bound<'_, Engine>,
        pinned: Vec<Pinned>,
        writable: bool,
    ) -> PyResult<()> {
        let inner = &engine.get().inner;
        let label = |name: &str| {
            let register = || inner.register(name, Vec::new(), access(false));
            waiting::detached(engine.py(), register).map(|label| Region::new(engine, label, false))
        };
        self.labels.push(label(&self.name)?);
        let mut previous = None;
        for (index, array) in self.layout.0.iter().enumerate() {
            if let Some(format) = array.format.as_ref().filter(|&format| Some(format) != previous) {
                self.labels.push(label(&names::spell_format(&self.name, index, format))?);
                previous = Some(format);
            }
        }
        let arrays = pinned.len() as u64;
        for (index, memory) in pinned.into_iter().enumerate() {
            let Array { planes, pages, .. } = self.layout.0[index];
            let name = ArrayName { index: index as u64, arrays, planes, pages }.spell(&self.name);
            if name.len() > MAX_NAME {
                let excess = name.len() - MAX_NAME;
                return Err(invalid(format!(
                    "the cache's name is {excess} or more bytes too long"
                )));
            }
            self.arrays.push(Engine::register_pinned(engine, &name, memory, writable)?);
        }
        Ok(())
    }

    fn regions(&self) -> impl Iterator<Item = &Region> {
        // The name goes last, as whoever takes it next needs the others' names too.
        self.arrays.iter().chain(self.labels.iter().rev())
    }
}

#[pymethods]
impl Pages {
    /// How many block ids it has.
    #[getter]
    fn count(&self) -> u64 {
        self.layout.pages()
    }

    /// The bytes that one block id stands for, over all layers.
    #[getter]
    fn block_nbytes(&self) -> u64 {
        self.layout.bytes_per_id()
    }

    /// Whether it, or its engine, has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.regions().all(Region::closed)
    }

    /// Withdraws every layer. Once this returns, no peer's byte lands in them.
    ///
    /// Raises `Timeout` if a peer on this host that maps one is frozen in a copy; call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        region::close_all(py, self.regions())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let drain = |py| self.arrays.iter().try_for_each(|array| array.drain(py));
        waiting::leave_block(exception, drain, |py| self.close(py))
    }

    fn __repr__(&self) -> String {
        let (name, count, bytes) = (&self.name, self.count(), self.block_nbytes());
        format!("<ferrywire.Pages {name:?}, {count} blocks of {bytes} bytes>")
    }
}
