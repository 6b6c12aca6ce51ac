//! `ferrywire.Shard`.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::invalid;
use crate::integers::integer;

/// Where a tensor lies in a larger one: the whole's `shape`, and the index of its first element.
#[pyclass(frozen, eq, hash, module = "ferrywire")]
#[derive(PartialEq, Hash)]
pub struct Shard(pub ferrywire::Shard);

fn sizes(sequence: &Bound<'_, PyAny>, what: &str) -> PyResult<Vec<u64>> {
    sequence.try_iter()?.map(|size| integer(&size?, what)).collect()
}

#[pymethods]
impl Shard {
    #[new]
    fn new(shape: &Bound<'_, PyAny>, start: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (shape, start) = (sizes(shape, "shape")?, sizes(start, "start")?);
        if shape.len() != start.len() {
            return Err(invalid(format!("start {start:?} is no index into the shape {shape:?}")));
        }
        Ok(Self(ferrywire::Shard::new(&shape, &start)))
    }

    /// The whole's shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The index in the whole of the tensor's first element.
    #[getter]
    fn start<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.start())
    }

    fn __getnewargs__(&self) -> (&[u64], &[u64]) {
        (self.0.shape(), self.0.start())
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("ferrywire.Shard(shape={}, start={})", self.shape(py)?, self.start(py)?))
    }
}
