//! NIXL's files: regions that descriptor lists know by number, each with its registered ranges.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::RwLock;

use ferrywire::{Access, Block, Error, ErrorKind, FilePlan, Region, Result};
use ferrywire_sys::sync::{read, write};
use pyo3::prelude::*;

use super::local::{LocalSpace, THIS_PROCESS, unregistered};
use super::runs::{Pairing, Runs, Selection};
use super::table::{Span, Table};
use crate::errors::OrRaise;
use crate::transfer::Transfer;
use crate::{files, waiting};

/// A file's ranges bound its transfers, so its region is as long as any file can be.
const LONGEST: u64 = i64::MAX as u64;

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

struct File {
    region: Region,
    ranges: Table<()>,
}

/// A length of 0 means all of the file.
fn span(offset: u64, len: u64) -> Span {
    if len == 0 { Span::new(0, LONGEST, 0) } else { Span::new(offset, len, len as usize) }
}

/// The file with this number, if a range of it is registered.
fn find(files: &HashMap<u64, File>, number: u64, offset: u64, len: u64) -> Result<&Region> {
    let holds = |file: &&File| file.ranges.finder(|_| true).first_gap(offset, len).is_none();
    files.get(&number).filter(holds).map(|file| &file.region).ok_or_else(|| {
        let message = format!("{len} bytes at offset {offset} of file {number} are not registered");
        Error::new(ErrorKind::NotFound, message)
    })
}

/// An agent's files.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct FileSpace {
    space: Py<LocalSpace>,
    files: RwLock<HashMap<u64, File>>,
}

impl FileSpace {
    fn files(&self) -> Result<&RwLock<HashMap<u64, File>>> {
        self.space.get().local.check_process().map(|()| &self.files)
    }

    /// Sorts the blocks into the regions that are open now.
    fn plan(&self, pairing: &Pairing) -> Result<FilePlan> {
        let (files, table) = (read(self.files()?), read(&self.space.get().local.table));
        let (mut plan, mut memories) = (FilePlan::new(), table.finder(|_| true));
        for pair in pairing.with_remote_devices() {
            let (mut rest, number) = pair?;
            let file = find(&files, number, rest.remote, rest.len)?;
            // A block that crosses into a neighbouring region is split.
            while rest.len > 0 {
                let found = memories.find(rest.local);
                let memory = found.ok_or_else(|| unregistered(rest.local, THIS_PROCESS))?;
                let len = rest.len.min(memory.span.end - rest.local);
                let block = Block::new(rest.local - memory.span.start, rest.remote, len);
                plan.extend(&memory.region, file, &[block])?;
                rest = Block::new(rest.local + len, rest.remote + len, rest.len - len);
            }
        }
        Ok(plan)
    }
}

#[pymethods]
impl FileSpace {
    #[new]
    fn new(space: Py<LocalSpace>) -> Self {
        Self { space, files: RwLock::default() }
    }

    /// Has `number` stand for a duplicate of `fd` from now on. It keeps any ranges that it has.
    fn open(&self, py: Python<'_>, number: u64, fd: RawFd, name: &str) -> PyResult<()> {
        let (files, engine) = (self.files().or_raise()?, &self.space.get().local.engine);
        let region = files::of_descriptor(py, engine, (name, Access::Local), fd, Some(LONGEST))?;
        py.detach(|| {
            let mut files = write(files);
            let ranges = files.remove(&number).map(|old| old.ranges).unwrap_or_default();
            files.insert(number, File { region, ranges });
        });
        Ok(())
    }

    /// Takes a file out, for the caller to close.
    fn remove(&self, number: u64) -> PyResult<RemovedFile> {
        Ok(RemovedFile(write(self.files().or_raise()?).remove(&number).map(|file| file.region)))
    }

    fn add_range(&self, number: u64, offset: u64, length: u64) -> PyResult<()> {
        if let Some(file) = write(self.files().or_raise()?).get_mut(&number) {
            file.ranges.insert(span(offset, length), ());
        }
        Ok(())
    }

    fn remove_range(&self, number: u64, offset: u64, length: u64) -> PyResult<()> {
        if let Some(file) = write(self.files().or_raise()?).get_mut(&number) {
            file.ranges.remove(span(offset, length));
        }
        Ok(())
    }

    /// Raises `NotFound` unless every block is registered.
    fn check(&self, runs: &Runs) -> PyResult<()> {
        let files = read(self.files().or_raise()?);
        let mut blocks = runs.blocks();
        blocks
            .try_for_each(|(offset, len, number)| find(&files, number, offset, len).map(drop))
            .or_raise()
    }

    /// Pairs the blocks that the indices choose; `None` chooses them all.
    fn prepare(
        this: &Bound<'_, Self>,
        memory: &Runs,
        memory_indices: Option<Any>,
        files: &Runs,
        file_indices: Option<Any>,
    ) -> PyResult<FileJob> {
        let memory = Selection::new(memory, memory_indices, "local_indices")?;
        let pairing = Pairing::new(memory, Selection::new(files, file_indices, "remote_indices")?)?;
        let space = this.get();
        let nbytes = this.py().detach(|| space.plan(&pairing)).or_raise()?.bytes();
        Ok(FileJob { space: this.clone().unbind(), nbytes, blocks: pairing.len(), pairing })
    }
}

#[pyclass(frozen, module = "ferrywire._native")]
pub struct RemovedFile(Option<Region>);

#[pymethods]
impl RemovedFile {
    /// Once this returns, nothing more is written to it. It may wait for the disk.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        waiting::detached(py, || self.0.iter().try_for_each(Region::close))
    }
}

/// Checked blocks, ready to be stored or loaded any number of times. It keeps no region alive.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct FileJob {
    space: Py<FileSpace>,
    pairing: Pairing,
    #[pyo3(get)]
    nbytes: u64,
    #[pyo3(get)]
    blocks: usize,
}

#[pymethods]
impl FileJob {
    /// The seconds since a transfer ended.
    #[staticmethod]
    fn since_end(transfer: &Transfer) -> f64 {
        transfer.inner.ended_at().map_or(0.0, |at| at.elapsed().as_secs_f64())
    }

    fn start(&self, py: Python<'_>, read: bool) -> PyResult<Transfer> {
        let space = self.space.get().space.get();
        let engine = &space.local.engine;
        let started = py.detach(|| {
            let plan = self.space.get().plan(&self.pairing)?;
            if read { engine.load_plan(&plan) } else { engine.store_plan(&plan) }
        });
        Ok(Transfer::new(py, &space.engine, started.or_raise()?))
    }
}
