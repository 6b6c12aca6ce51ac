//! What `Tensors.update` gives.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::integers::integer;
use crate::tensors::Tensors;
use crate::{lock, waiting};

/// The context manager of `Tensors.update`.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Update {
    tensors: Py<Tensors>,
    version: Option<u64>,
    timeout: Option<Duration>,
    stream: Option<Py<PyAny>>,
    entered: Mutex<Option<ferrywire::Update>>,
}

impl Update {
    pub fn new(
        tensors: Py<Tensors>,
        version: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
        stream: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let version = version.map(|version| integer(version, "version")).transpose()?;
        let limit = waiting::seconds(timeout)?.unwrap_or(Duration::MAX);
        let timeout = timeout.map(|_| limit);
        Ok(Self { tensors, version, timeout, stream, entered: Mutex::default() })
    }

    fn check_ready(&self, py: Python<'_>) -> PyResult<()> {
        let tensors = self.tensors.get();
        tensors.check_unmoved(py)?;
        tensors.finish_gpu_work(py, self.stream.as_ref().map(|stream| stream.bind(py)))
    }
}

#[pymethods]
impl Update {
    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        self.tensors.get().check_unmoved(py)?;
        let (tensors, version, timeout) = (self.tensors.get().inner()?, self.version, self.timeout);
        let update = waiting::offloaded(py, move || tensors.update(version, timeout))?;
        *lock(&self.entered) = Some(update);
        Ok(())
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = exception.py();
        let Some(update) = lock(&self.entered).take() else { return Ok(()) };
        let is_clean = exception.iter().all(|part| part.is_none());
        match is_clean.then(|| self.check_ready(py)) {
            Some(Ok(())) => waiting::detached(py, || update.publish().map(drop)),
            failure => {
                py.detach(|| drop(update));
                failure.unwrap_or(Ok(()))
            }
        }
    }
}
