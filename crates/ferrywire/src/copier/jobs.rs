//! The copier's jobs. Neighbours that go the same way on one GPU share a driver call.

use std::sync::Arc;

use ferrywire_transport::{Error, Move, Place};

use super::staging::{Stage, Staging};
use crate::atomic::Atomic;
use crate::memory::{CopyFailure, RegionCore};
use crate::wire::frame::Piece;

pub(crate) enum Job {
    /// Copies pieces of the region, end to end, into a stage.
    Gather(Vec<Piece>),
    /// Copies a stage into pieces of the region.
    Scatter(Vec<Piece>, Stage),
    Atomic {
        offset: u64,
        atomic: Atomic,
    },
    /// The region is a buffer on a GPU. Copies pieces of other regions into it, end to end.
    Pack(Vec<(Arc<RegionCore>, Vec<Piece>)>),
    /// The reverse.
    Unpack(Vec<(Arc<RegionCore>, Vec<Piece>)>),
    /// Only keeps its place in the queue.
    Nothing,
}

pub(crate) enum Output {
    Gathered(Stage),
    /// An atomic's old value, or 0.
    Value(u64),
}

pub(crate) type Outcome = Result<Output, CopyFailure>;

/// A job whose pieces or word lie within their regions, which are writable where it writes.
pub(crate) struct Work {
    pub(super) region: Option<Arc<RegionCore>>,
    pub(super) job: Job,
}

impl Job {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Scatter(..) | Self::Atomic { .. } | Self::Unpack(_))
    }

    /// The staging that it takes.
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Gather(pieces) | Self::Scatter(pieces, _) => pieces.iter().map(|it| it.1).sum(),
            _ => 0,
        }
    }
}

impl Work {
    pub(super) fn goes_with(&self, other: &Self) -> bool {
        let gpu = |work: &Self| Some(work.region.as_ref()?.memory.device.as_ref()?.gpu_id());
        let is_alike = matches!(
            (&self.job, &other.job),
            (Job::Gather(_), Job::Gather(_)) | (Job::Scatter(..), Job::Scatter(..))
        );
        is_alike && gpu(self).is_some() && gpu(self) == gpu(other)
    }
}

/// Runs one job, or several that go with each other, and gives each one's outcome.
pub(super) fn run(staging: &Arc<Staging>, batch: Vec<Work>) -> Vec<Outcome> {
    let (regions, jobs): (Vec<_>, Vec<_>) = batch.into_iter().map(|it| (it.region, it.job)).unzip();
    let mut call = DriverCall::default();
    let mut holds = Vec::new();
    let mut outcomes = Vec::new();
    for (region, job) in regions.iter().zip(jobs) {
        let Some(region) = region else {
            outcomes.push(Ok(Output::Value(0)));
            continue;
        };
        outcomes.push(enter(region).and_then(|inside| {
            holds.push(inside);
            start(staging, region, job, &mut call)
        }));
    }
    let Some(region) = regions.iter().flatten().next() else { return outcomes };
    let copied = call.make(region);
    // So that the next payload to arrive finds room.
    staging.grow(region);
    outcomes.into_iter().map(|outcome| outcome.and_then(|it| copied.clone().map(|()| it))).collect()
}

/// The moves between one GPU and stages.
#[derive(Default)]
struct DriverCall {
    moves: Vec<Move>,
    is_scatter: bool,
    has_pageable: bool,
    /// Kept until the moves are made.
    sources: Vec<Stage>,
}

impl DriverCall {
    fn add(&mut self, region: &RegionCore, pieces: &[Piece], stage: &Stage) {
        self.has_pageable |= !stage.is_pinned();
        add_moves(&mut self.moves, region, pieces, stage.span().address.addr(), self.is_scatter);
    }

    fn make(self, region: &RegionCore) -> Result<(), CopyFailure> {
        let device = region.memory.device.as_ref().filter(|_| !self.moves.is_empty());
        let Some(device) = device else { return Ok(()) };
        let host = if self.has_pageable { Place::Pageable } else { Place::Pinned };
        let (from, to) =
            if self.is_scatter { (host, Place::Device) } else { (Place::Device, host) };
        // SAFETY: the pieces are in range, their gates are held, and each stage is as long.
        Ok(unsafe { device.copy(&self.moves, from, to) }?)
    }
}

/// Does a job, or adds its moves to `call`. The caller is inside the region's gate.
fn start(staging: &Arc<Staging>, region: &RegionCore, job: Job, call: &mut DriverCall) -> Outcome {
    let is_on_device = region.memory.device.is_some();
    let len = job.bytes() as usize;
    match job {
        Job::Gather(pieces) => {
            staging.grow(region);
            let stage = staging.take(region, len)?;
            if is_on_device {
                call.add(region, &pieces, &stage);
            } else {
                // SAFETY: the pieces are in range, and the stage is as long.
                unsafe { region.gather(pieces.into_iter(), stage.span().address) }?;
            }
            return Ok(Output::Gathered(stage));
        }
        Job::Scatter(pieces, stage) if is_on_device => {
            call.is_scatter = true;
            call.add(region, &pieces, &stage);
            call.sources.push(stage);
        }
        // SAFETY: as above, and the region is writable.
        Job::Scatter(pieces, stage) => unsafe {
            region.scatter(pieces.into_iter(), stage.span().address)?
        },
        Job::Atomic { offset, atomic } => {
            // SAFETY: the word is in range and aligned, and writable if the atomic writes.
            return Ok(Output::Value(unsafe { region.apply(offset, atomic) }?));
        }
        Job::Pack(parts) => repack(region, &parts, false)?,
        Job::Unpack(parts) => repack(region, &parts, true)?,
        Job::Nothing => {}
    }
    Ok(Output::Value(0))
}

fn repack(
    buffer: &RegionCore,
    parts: &[(Arc<RegionCore>, Vec<Piece>)],
    is_scatter: bool,
) -> Result<(), CopyFailure> {
    let gpu = |region: &RegionCore| region.memory.device.as_ref().map(|device| device.gpu_id());
    let device = buffer.memory.device.as_ref();
    let device = device.filter(|_| parts.iter().all(|(region, _)| gpu(region) == gpu(buffer)));
    let device = device.ok_or_else(|| Error::failed("a peer asked to pack across GPUs"))?;
    let _inside = parts.iter().map(|(region, _)| enter(region)).collect::<Result<Vec<_>, _>>()?;
    let mut moves = Vec::new();
    let mut next = buffer.memory.address;
    for (region, pieces) in parts {
        next = add_moves(&mut moves, region, pieces, next, is_scatter);
    }
    // SAFETY: the pieces are in range and fit the buffer, and every gate is held.
    Ok(unsafe { device.copy(&moves, Place::Device, Place::Device) }?)
}

/// Pairs pieces with their places from `packed` on, and gives the address behind the last.
pub(super) fn add_moves(
    moves: &mut Vec<Move>,
    region: &RegionCore,
    pieces: &[Piece],
    mut packed: usize,
    is_scatter: bool,
) -> usize {
    for &(offset, len) in pieces.iter().filter(|piece| piece.1 > 0) {
        let (piece, len) = (region.memory.address + offset as usize, len as usize);
        let (from, to) = if is_scatter { (packed, piece) } else { (piece, packed) };
        moves.push(Move { from, to, len });
        packed += len;
    }
    packed
}

fn enter(region: &RegionCore) -> Result<ferrywire_sys::Entered<'_>, CopyFailure> {
    let inside = region.gate().enter().ok_or(CopyFailure::Closed)?;
    region.memory.device.iter().try_for_each(|device| device.check_mapping())?;
    Ok(inside)
}
