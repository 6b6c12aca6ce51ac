//! Copies that may be slow: those of GPU memory and of mapped files, and large ones.
//!
//! A GPU copy waits for its GPU and a file's pages for their disk, so those run as jobs on threads
//! of their own, and report when they end. Streams reach such memory through [`Stage`]s.

mod mapped;
mod staging;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::Error;
pub(crate) use mapped::{Interruption, MappedCopy, MappedQueue, Unmapping, copy_blocks};
pub(crate) use staging::{Stage, Staging};

use crate::atomic::Atomic;
use crate::memory::{CopyFailure, RegionCore};
use crate::pool::{self, Pool};
use crate::wire::frame::Piece;

/// The jobs of one queue run in order, apart from mapped copies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    /// What has arrived from the connection with this serial number.
    Inbound(u64),
    Outbound(u64),
    Mapped(u64),
}

impl pool::Key for Queue {
    fn width(self) -> usize {
        if let Self::Mapped(_) = self { 2 } else { 1 }
    }
}

pub(crate) enum Job {
    /// Copies pieces of the region, end to end, into a stage.
    Gather(Vec<Piece>),
    /// Copies a stage into pieces of the region.
    Scatter(Vec<Piece>, Stage),
    Atomic {
        offset: u64,
        atomic: Atomic,
    },
}

pub(crate) enum Output {
    Gathered(Stage),
    /// An atomic's old value, or 0.
    Value(u64),
}

pub(crate) type Outcome = Result<Output, CopyFailure>;

pub(crate) struct Copier {
    pub staging: Arc<Staging>,
    pub pool: Pool<Queue>,
}

impl Copier {
    /// Without threads, a simulation runs the jobs.
    pub fn new(has_threads: bool) -> Self {
        let options = pool::Options {
            name: "ferrywire-copy",
            most_threads: if has_threads { 64 } else { 0 },
            // The next chunk of a transfer comes sooner than a sleeping thread wakes.
            spin: Duration::from_micros(100),
            linger: Duration::from_secs(1),
        };
        Self { staging: Arc::default(), pool: Pool::new(options) }
    }

    /// Starts a job, and calls `done` on the job's thread.
    ///
    /// # Safety
    /// The pieces or the word lie within the region, which is writable if the job writes. A stage
    /// that is scattered holds all the pieces.
    pub unsafe fn start(
        &self,
        queue: Queue,
        region: Arc<RegionCore>,
        job: Job,
        done: impl FnOnce(Outcome) + Send + 'static,
    ) {
        let staging = self.staging.clone();
        self.pool.start(queue, move || {
            // SAFETY: the caller's contract.
            let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { run(&staging, &region, job) }));
            // Whoever learns of the end may free the memory.
            drop(region);
            let bug =
                |_| Err(Error::failed("the copy panicked; this is a bug in ferrywire").into());
            done(outcome.unwrap_or_else(bug));
        });
    }
}

/// # Safety
/// As for [`Copier::start`].
unsafe fn run(staging: &Arc<Staging>, region: &RegionCore, job: Job) -> Outcome {
    let _inside = region.gate().enter().ok_or(CopyFailure::Closed)?;
    let copied = match job {
        Job::Gather(pieces) => {
            let len = pieces.iter().map(|piece| piece.1 as usize).sum();
            staging.grow(region, len);
            let stage = staging.take(region, len)?;
            // SAFETY: the caller's contract, the gate keeps the memory, and the stage is as long.
            let gathered = unsafe { region.gather(pieces.into_iter(), stage.span().address) };
            gathered.map(|()| Output::Gathered(stage.compact()))
        }
        Job::Scatter(pieces, stage) => {
            let span = stage.span();
            // SAFETY: the caller's contract, and the gate keeps the memory.
            let scattered = unsafe { region.scatter(pieces.into_iter(), span.address) };
            drop(stage);
            staging.grow(region, span.len);
            scattered.map(|()| Output::Value(0))
        }
        Job::Atomic { offset, atomic } => {
            // SAFETY: as above.
            unsafe { region.apply(offset, atomic) }.map(Output::Value)
        }
    };
    Ok(copied?)
}
