//! Turns raw addresses, as Mooncake and NIXL callers give them, into offsets in regions.

use ferrywire::{Block, Error, ErrorKind, Result};
use pyo3::prelude::*;

use super::runs::{Runs, Selection};
use crate::errors::{OrRaise, invalid};
use crate::integers::Batch;
use crate::peer::Peer;
use crate::plan::{Builder, Plan};
use crate::region::{Region, RemoteRegion};

/// Batches up to this size are planned with the GIL held: some tens of microseconds.
const FEW_BLOCKS: usize = 8192;

struct Extent<R> {
    start: u64,
    end: u64,
    region: R,
}

/// Regions by address. They may be equal, nested or overlapping.
struct Table<R> {
    /// Without those that lie inside another, so that both starts and ends ascend.
    extents: Vec<Extent<R>>,
    owner: String,
}

impl<R> Table<R> {
    fn new(mut extents: Vec<Extent<R>>, owner: &str) -> Self {
        extents.sort_by_key(|extent| (extent.start, std::cmp::Reverse(extent.end)));
        extents.dedup_by(|next, kept| next.end <= kept.end);
        Self { extents, owner: owner.into() }
    }

    /// The region that holds `address`. `hint` is the last one found, and is updated.
    #[inline]
    fn find(&self, address: u64, hint: &mut usize) -> Result<&Extent<R>> {
        let holds = |extent: &&Extent<R>| (extent.start..extent.end).contains(&address);
        if let Some(extent) = self.extents.get(*hint).filter(holds) {
            return Ok(extent);
        }
        *hint = self.extents.partition_point(|extent| extent.start <= address).saturating_sub(1);
        self.extents.get(*hint).filter(holds).ok_or_else(|| self.missing(address))
    }

    #[cold]
    fn missing(&self, address: u64) -> Error {
        let message = format!("{address:#x} is not in memory that {} has registered", self.owner);
        Error::new(ErrorKind::NotFound, message)
    }

    fn check_range(&self, mut address: u64, len: u64, hint: &mut usize) -> Result<()> {
        let end = address.saturating_add(len);
        while address < end {
            address = self.find(address, hint)?.end;
        }
        Ok(())
    }

    fn check(&self, runs: &Runs) -> Result<()> {
        let mut hint = 0;
        for run in runs.iter() {
            // The gaps between a run's blocks need not be registered.
            if self.check_range(run.address, run.span(), &mut hint).is_err() {
                let mut blocks = (0..run.count).map(|index| run.address + index * run.stride);
                blocks.try_for_each(|address| self.check_range(address, run.len, &mut hint))?;
            }
        }
        Ok(())
    }
}

/// This process's regions, by address.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct LocalSpace(Table<ferrywire::Region>);

#[pymethods]
impl LocalSpace {
    #[new]
    fn new(regions: Vec<(u64, PyRef<'_, Region>)>) -> PyResult<Self> {
        let extent = |(start, region): (u64, PyRef<'_, Region>)| {
            region.inner().map(|region| Extent { start, end: start + region.len(), region })
        };
        let extents = regions.into_iter().map(extent).collect::<PyResult<_>>()?;
        Ok(Self(Table::new(extents, "this process")))
    }

    /// Raises `NotFound` unless every block is registered.
    fn check(&self, runs: &Runs) -> PyResult<()> {
        self.0.check(runs).or_raise()
    }
}

/// A peer's regions, by their addresses in that peer.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct RemoteSpace {
    table: Table<ferrywire::RemoteRegion>,
    #[pyo3(get)]
    peer: Py<Peer>,
}

impl RemoteSpace {
    /// `blocks` hold addresses. One that crosses into a neighbouring region is split.
    fn resolve(
        &self,
        py: Python<'_>,
        local: &LocalSpace,
        blocks: impl ExactSizeIterator<Item = Result<Block>> + Send,
    ) -> PyResult<Plan> {
        let few = blocks.len() <= FEW_BLOCKS;
        let build = || {
            let (mut builder, mut local_hint, mut remote_hint) = (Builder::default(), 0, 0);
            for block in blocks {
                let mut rest = block?;
                while rest.len > 0 {
                    let here = local.0.find(rest.local, &mut local_hint)?;
                    let there = self.table.find(rest.remote, &mut remote_hint)?;
                    let len = rest.len.min(here.end - rest.local).min(there.end - rest.remote);
                    let piece = Block::new(rest.local - here.start, rest.remote - there.start, len);
                    builder.push(
                        (local_hint, &here.region),
                        (remote_hint, &there.region),
                        piece,
                    )?;
                    rest = Block::new(rest.local + len, rest.remote + len, rest.len - len);
                }
            }
            Ok(builder)
        };
        let builder = if few { build() } else { py.detach(build) };
        Ok(builder.or_raise()?.finish(py, self.peer.get()))
    }
}

#[pymethods]
impl RemoteSpace {
    #[new]
    fn new(peer: Py<Peer>, regions: Vec<(u64, PyRef<'_, RemoteRegion>)>) -> Self {
        let extents = regions.into_iter().map(|(start, region)| {
            let region = region.0.clone();
            Extent { start, end: start.saturating_add(region.len()), region }
        });
        Self { table: Table::new(extents.collect(), peer.get().inner.address()), peer }
    }

    /// Raises `NotFound` unless every block is registered.
    fn check(&self, runs: &Runs) -> PyResult<()> {
        self.table.check(runs).or_raise()
    }

    /// Pairs local with remote addresses. Raises `NotFound` for one that is not registered.
    fn plan(
        &self,
        local: &LocalSpace,
        local_addresses: &Bound<'_, PyAny>,
        remote_addresses: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<Plan> {
        let batch = Batch::new([
            (local_addresses, "local addresses"),
            (remote_addresses, "remote addresses"),
            (lengths, "lengths"),
        ])?;
        self.resolve(lengths.py(), local, batch.iter().map(Ok))
    }

    /// Pairs the blocks that the indices choose; `None` chooses them all.
    fn plan_runs(
        &self,
        py: Python<'_>,
        local: &LocalSpace,
        local_runs: &Runs,
        local_indices: Option<&Bound<'_, PyAny>>,
        remote_runs: &Runs,
        remote_indices: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Plan> {
        let mut here = Selection::new(local_runs, local_indices, "local_indices")?;
        let mut there = Selection::new(remote_runs, remote_indices, "remote_indices")?;
        let (count, remote_count) = (here.len(), there.len());
        if count != remote_count || count == 0 {
            return Err(invalid(format!(
                "{count} local and {remote_count} remote blocks are chosen"
            )));
        }
        let blocks = (0..count).map(move |at| {
            let ((local, len), (remote, remote_len)) = (here.block(at)?, there.block(at)?);
            if len != remote_len {
                let message =
                    format!("block {at} has {len} bytes here, but {remote_len} at the peer");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            Ok(Block::new(local, remote, len))
        });
        self.resolve(py, local, blocks)
    }
}
