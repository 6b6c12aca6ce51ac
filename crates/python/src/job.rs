//! `ferrywire.Job`: this process's place among the ranks that a launcher started.

use std::sync::Arc;

use ferrywire::Settings;
use ferrywire_job::JobOptions;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::engine::{Engine, with_keywords};
use crate::integers::integer;
use crate::peer::{Peer, payload};
use crate::{logging, waiting};

/// Joins the ranks that `ferrywire run`, `mpirun`, `srun` or `torchrun` started.
///
/// Every rank makes one, once. Without a launcher the job has one rank. `join_timeout` is how many
/// seconds the others may take to arrive; further keywords are those of `Engine`. As a context
/// manager it calls `leave` at the end of a block that raised nothing.
#[pyclass(frozen, module = "ferrywire")]
pub struct Job {
    inner: Arc<ferrywire_job::Job>,
    /// This rank's engine, which the other ranks can reach.
    #[pyo3(get)]
    engine: Py<Engine>,
}

#[pymethods]
impl Job {
    #[new]
    #[pyo3(signature = (*, join_timeout=None, **settings))]
    fn new(
        py: Python<'_>,
        join_timeout: Option<f64>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        logging::refresh(py)?;
        let settings = with_keywords(Settings::new(), settings, Settings::set)?;
        let mut options = JobOptions::new().settings(settings);
        if let Some(limit) = waiting::seconds(join_timeout)? {
            options = options.join_timeout(limit);
        }
        let job = waiting::offloaded(py, move || ferrywire_job::Job::join(options))?;
        let engine = Py::new(py, Engine::adopt(job.engine().clone()))?;
        Ok(Self { inner: Arc::new(job), engine })
    }

    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    /// This rank's connection to `rank`, made on first use.
    fn peer(&self, py: Python<'_>, rank: &Bound<'_, PyAny>) -> PyResult<Peer> {
        let (job, rank) = (self.inner.clone(), integer(rank, "rank")? as usize);
        let peer = waiting::offloaded(py, move || job.peer(rank))?;
        Ok(Peer::new(self.engine.bind(py), peer))
    }

    /// The rank at the other end of a connection that `peer` made on either side, or `None`.
    fn rank_of(&self, peer: &Peer) -> Option<usize> {
        self.inner.rank_of(&peer.inner)
    }

    /// Waits for every rank. Raises `PeerLost`, naming the rank, if one has died or left.
    #[pyo3(signature = (timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (job, timeout) = (self.inner.clone(), waiting::seconds(timeout)?);
        waiting::offloaded(py, move || job.barrier(timeout))
    }

    /// Gives every rank the bytes of all, in rank order.
    #[pyo3(signature = (data, *, timeout=None))]
    fn all_gather<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let (job, timeout) = (self.inner.clone(), waiting::seconds(timeout)?);
        let (py, data) = (data.py(), payload(data)?.into_owned());
        let all = waiting::offloaded(py, move || job.all_gather(&data, timeout))?;
        Ok(all.iter().map(|bytes| PyBytes::new(py, bytes)).collect())
    }

    /// Waits for every rank, then closes the engine. A rank that exits without it counts as lost.
    #[pyo3(signature = (timeout=None))]
    fn leave(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (job, timeout) = (self.inner.clone(), waiting::seconds(timeout)?);
        waiting::offloaded(py, move || job.leave(timeout))?;
        self.engine.get().close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if kind.is_none() { self.leave(kind.py(), None) } else { Ok(()) }
    }

    fn __repr__(&self) -> String {
        format!("<ferrywire.Job rank {} of {}>", self.rank(), self.size())
    }
}
