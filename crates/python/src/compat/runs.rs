//! NIXL's descriptor lists: runs of equal blocks, numbered run after run.

use std::sync::Arc;

use ferrywire::{Block, Error, ErrorKind, Result};
use pyo3::prelude::*;

use super::local::unregistered;
use super::table::Table;
use crate::errors::invalid;
use crate::integers::{self, Column};

struct Run {
    address: u64,
    len: u64,
    /// A GPU's number, which is not needed, or a file's.
    device: u64,
    stride: u64,
    count: u64,
    /// The number of its first block.
    first: u64,
}

impl Run {
    /// From the start of its first block to the end of its last.
    fn span(&self) -> u64 {
        (self.count - 1) * self.stride + self.len
    }
}

#[derive(Default)]
struct List {
    runs: Vec<Run>,
    blocks: u64,
}

impl List {
    fn push(&mut self, row: &[u64]) -> PyResult<()> {
        let fault = |fault| invalid(format!("descriptor {} {fault}: {row:?}", self.runs.len()));
        let (address, len, device, stride, count) = match *row {
            [address, len, device] => (address, len, device, len, 1),
            [address, len, device, stride, count] => (address, len, device, stride, count),
            _ => return Err(fault("has neither 3 nor 5 fields")),
        };
        if count == 0 || stride < len {
            return Err(fault("has no blocks, or overlapping ones"));
        }
        let end = stride.checked_mul(count).and_then(|span| span.checked_add(address));
        let blocks = end.and(self.blocks.checked_add(count)).ok_or_else(|| fault("overflows"))?;
        if self.runs.try_reserve(1).is_err() {
            return Err(invalid("the descriptor list has too many items for the memory left"));
        }
        self.runs.push(Run { address, len, device, stride, count, first: self.blocks });
        self.blocks = blocks;
        Ok(())
    }
}

/// Made from rows of `(address, length, device)`, or of those and `(stride, count)`.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Runs(Arc<List>);

impl Runs {
    /// Each block's address, length and device.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        let of = |&Run { address, len, device, stride, count, .. }| {
            (0..count).map(move |index| (address + index * stride, len, device))
        };
        self.0.runs.iter().flat_map(of)
    }

    /// Fails unless every block lies in `owner`'s table.
    pub fn check<R>(&self, table: &Table<R>, owner: &str) -> Result<()> {
        let mut finder = table.finder(|_| true);
        for run in &self.0.runs {
            // The gaps between a run's blocks need not be registered.
            if finder.first_gap(run.address, run.span()).is_some() {
                let mut blocks = (0..run.count).map(|index| run.address + index * run.stride);
                if let Some(gap) = blocks.find_map(|address| finder.first_gap(address, run.len)) {
                    return Err(unregistered(gap, owner));
                }
            }
        }
        Ok(())
    }
}

#[pymethods]
impl Runs {
    #[new]
    fn new(rows: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut list = List::default();
        match integers::array(rows, "the descriptor list", 2)? {
            Some((values, shape)) => {
                values.chunks((shape[1] as usize).max(1)).try_for_each(|row| list.push(row))?;
            }
            None => {
                for row in rows.try_iter()? {
                    list.push(Column::new(&row?, "a descriptor")?.as_slice())?;
                }
            }
        }
        Ok(Self(Arc::new(list)))
    }
}

/// Some blocks of a list, by index.
pub struct Selection {
    list: Arc<List>,
    indices: Option<Vec<u64>>,
    what: &'static str,
}

impl Selection {
    /// `None` chooses every block.
    pub fn new(
        runs: &Runs,
        indices: Option<&Bound<'_, PyAny>>,
        what: &'static str,
    ) -> PyResult<Self> {
        let indices = indices.map(|indices| Column::new(indices, what)).transpose()?;
        Ok(Self { list: runs.0.clone(), indices: indices.map(Column::into_vec), what })
    }

    fn len(&self) -> usize {
        self.indices.as_ref().map_or(self.list.blocks as usize, Vec::len)
    }

    /// The address and length of the block chosen at position `at`. `last_run` is the run of the
    /// block before, and is updated.
    #[inline]
    fn block(&self, at: usize, last_run: &mut usize) -> Result<(u64, u64)> {
        let index = self.indices.as_ref().map_or(at as u64, |indices| indices[at]);
        let List { runs, blocks } = &*self.list;
        if index >= *blocks {
            let message =
                format!("{}[{at}] is {index}, but the list has {blocks} blocks", self.what);
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if *blocks == runs.len() as u64 {
            *last_run = index as usize;
        } else if index.wrapping_sub(runs[*last_run].first) >= runs[*last_run].count {
            *last_run = runs.partition_point(|run| run.first <= index) - 1;
        }
        let run = &runs[*last_run];
        Ok((run.address + (index - run.first) * run.stride, run.len))
    }
}

/// Local blocks, and as many remote ones.
pub struct Pairing {
    local: Selection,
    remote: Selection,
}

impl Pairing {
    pub fn new(local: Selection, remote: Selection) -> PyResult<Self> {
        let (count, remote_count) = (local.len(), remote.len());
        if count != remote_count || count == 0 {
            let message = format!("{count} local and {remote_count} remote blocks are chosen");
            return Err(invalid(message));
        }
        Ok(Self { local, remote })
    }

    pub fn len(&self) -> usize {
        self.local.len()
    }

    /// The blocks, which hold addresses.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Result<Block>> {
        self.with_remote_devices().map(|pair| Ok(pair?.0))
    }

    #[inline]
    pub fn with_remote_devices(&self) -> impl Iterator<Item = Result<(Block, u64)>> {
        let (mut local_run, mut remote_run) = (0, 0);
        (0..self.len()).map(move |at| {
            let (local, len) = self.local.block(at, &mut local_run)?;
            let (remote, remote_len) = self.remote.block(at, &mut remote_run)?;
            if len != remote_len {
                let message =
                    format!("block {at} has {len} bytes here, but {remote_len} at the peer");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            Ok((Block::new(local, remote, len), self.remote.list.runs[remote_run].device))
        })
    }
}
