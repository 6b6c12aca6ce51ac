//! This side of an engine's links: its regions by address, and what all the links share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_sys::fork;
use ferrywire_sys::sync::{read, write};
use pyo3::prelude::*;

use super::runs::Runs;
use super::table::{Span, Table};
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::integers::Batch;
use crate::region::Region;
use crate::streams::Marks;

/// The memory that an engine's waiting requests may take.
const MAX_BACKLOG: usize = 1 << 30;
/// How long the requests that still wait for a connection may hold up the end of a program.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The calling thread's default stream, then the legacy one, which that stream's work follows.
const DEFAULT_STREAMS: [usize; 2] = [2, 0];

pub const THIS_PROCESS: &str = "this process";

pub struct Local {
    pub engine: Arc<ferrywire::Engine>,
    pub table: RwLock<Table<ferrywire::Region>>,
    /// Whether the table has ever held GPU memory.
    has_gpu_memory: AtomicBool,
    backlog: AtomicUsize,
    fork_epoch: u64,
}

impl Local {
    /// Call before taking a lock: in a forked child, a thread that is gone may hold it.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if fork::epoch() == self.fork_epoch {
            return Ok(());
        }
        let message = "this engine belongs to the parent process; a forked child starts its own";
        Err(Error::new(ErrorKind::Closed, message))
    }

    /// Marks the work on the default streams of the GPUs that the blocks' local sides are on.
    pub fn mark_default_streams(&self, blocks: &Batch) -> Result<Marks> {
        let mut gpus = Vec::new();
        let table = read(&self.table);
        let mut finder = table.finder(|_| true);
        for block in blocks.iter() {
            if let Some(gpu) = finder.find(block.local).and_then(|extent| extent.region.gpu())
                && !gpus.iter().any(|&(seen, _)| seen == gpu)
            {
                gpus.push((gpu, block.local as usize));
            }
        }
        drop(table);
        let mut marks = Marks::default();
        gpus.iter().try_for_each(|&(_, address)| marks.add(address, &DEFAULT_STREAMS))?;
        Ok(marks)
    }

    #[inline]
    pub fn has_gpu_memory(&self) -> bool {
        self.has_gpu_memory.load(Relaxed)
    }

    /// Counts `bytes` of a waiting request, unless the backlog is full.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation> {
        let reservation = Reservation { local: self.clone(), bytes };
        if self.backlog.fetch_add(bytes, Relaxed) < MAX_BACKLOG {
            return Ok(reservation);
        }
        let message = "1 GiB of requests already wait for peers that do not answer";
        Err(Error::new(ErrorKind::QueueFull, message))
    }
}

/// A request's share of the backlog.
pub struct Reservation {
    local: Arc<Local>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.local.backlog.fetch_sub(self.bytes, Relaxed);
    }
}

#[cold]
pub fn unregistered(address: u64, owner: &str) -> Error {
    let message = format!("{address:#x} is not in memory that {owner} has registered");
    Error::new(ErrorKind::NotFound, message)
}

/// An engine's regions, by address.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct LocalSpace {
    pub local: Arc<Local>,
    pub engine: Py<Engine>,
}

#[pymethods]
impl LocalSpace {
    #[new]
    fn new(engine: Py<Engine>) -> Self {
        let local = Local {
            engine: engine.get().inner.clone(),
            table: RwLock::default(),
            has_gpu_memory: AtomicBool::new(false),
            backlog: AtomicUsize::new(0),
            fork_epoch: fork::epoch(),
        };
        Self { local: Arc::new(local), engine }
    }

    /// `serial` is higher for each newer region.
    fn insert(&self, address: u64, serial: usize, region: &Region) -> PyResult<()> {
        self.local.check_process().or_raise()?;
        let region = region.inner()?;
        self.local.has_gpu_memory.fetch_or(region.is_on_device(), Relaxed);
        write(&self.local.table).insert(Span::new(address, region.len(), serial), region);
        Ok(())
    }

    fn remove(&self, address: u64, serial: usize, length: u64) {
        if self.local.check_process().is_ok() {
            write(&self.local.table).remove(Span::new(address, length, serial));
        }
    }

    /// Raises `NotFound` unless every block is registered.
    fn check(&self, runs: &Runs) -> PyResult<()> {
        self.local.check_process().or_raise()?;
        runs.check(&read(&self.local.table), THIS_PROCESS).or_raise()
    }

    /// Gives the requests that wait for a connection a moment to start.
    fn flush(&self, py: Python<'_>) {
        let (local, began) = (&self.local, Instant::now());
        let is_waiting = || local.check_process().is_ok() && local.backlog.load(Relaxed) > 0;
        py.detach(|| {
            while is_waiting() && began.elapsed() < FLUSH_TIMEOUT {
                std::thread::sleep(Duration::from_millis(1));
            }
            if is_waiting() {
                tracing::warn!(
                    "transfers or notifications were dropped, as their peer had not answered yet; \
                     wait for them before the engine or the program ends"
                );
            }
        });
    }
}
