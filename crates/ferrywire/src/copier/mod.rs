//! Copies that may be slow: those of GPU memory and of files, and large ones.
//!
//! A GPU copy waits for its GPU and a file's pages for their disk, so those run as jobs on threads
//! of their own, and report when they end. Streams reach such memory through [`Stage`]s.

pub(crate) mod device;
mod disk;
mod jobs;
mod mapped;
mod pinning;
mod staging;
mod stepped;

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use disk::{DiskQueue, FileBlocks, copy_with_files};
use ferrywire_sys::sync::lock;
use ferrywire_transport::Error;
pub(crate) use jobs::{Job, Outcome, Output};
pub(crate) use mapped::{Unmapping, copy_blocks, copy_claims, step_size};
pub(crate) use staging::{Stage, Staging};
pub(crate) use stepped::{Claim, Copied, CopyQueue, Interruption, StepSize, SteppedCopy};

use self::jobs::Work;
use crate::limits::STAGED_BATCH;
use crate::memory::{CopyFailure, RegionCore};
use crate::pool::{self, Pool};

/// Each is for the connection with this serial number. Jobs of one queue end in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    /// What has arrived.
    Inbound(u64),
    Outbound(u64),
    /// Steps of mapped copies, and of packed ones. Two run at once, so that they overlap.
    Mapped(u64),
    Packed(u64),
}

impl pool::Key for Queue {
    fn width(self) -> usize {
        if matches!(self, Self::Mapped(_) | Self::Packed(_)) { 2 } else { 1 }
    }
}

/// Work for the program, which may never end, so that nothing waits for its threads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detached {
    /// Waiting for one of its streams.
    Stream { gpu: usize, handle: usize },
    /// Calling its wakers.
    Wakers,
}

impl pool::Key for Detached {
    fn width(self) -> usize {
        1
    }
}

/// A job, and whom to tell of its end, on the job's thread.
pub(crate) struct Order {
    queue: Queue,
    work: Work,
    is_wanted: Option<Box<dyn FnOnce() -> bool + Send>>,
    done: Box<dyn FnOnce(Outcome) + Send>,
}

impl Order {
    /// # Safety
    /// The job's pieces or its word lie within their regions, which are writable where it writes.
    /// A stage or a buffer holds all the pieces. Only [`Job::Nothing`] has no region.
    pub unsafe fn new(
        queue: Queue,
        region: Option<Arc<RegionCore>>,
        job: Job,
        done: impl FnOnce(Outcome) + Send + 'static,
    ) -> Self {
        Self { queue, work: Work { region, job }, is_wanted: None, done: Box::new(done) }
    }

    /// Has `is_wanted` asked just before the job runs. If not, it fails as if its region were closed.
    pub fn only_if(self, is_wanted: impl FnOnce() -> bool + Send + 'static) -> Self {
        Self { is_wanted: Some(Box::new(is_wanted)), ..self }
    }
}

type Waiting = Mutex<BTreeMap<Queue, VecDeque<Order>>>;

pub(crate) struct Copier {
    pub staging: Arc<Staging>,
    pub pool: Pool<Queue>,
    /// A packed step waits for a job at the peer, whose own steps may be waiting for jobs here. So
    /// they must not take the jobs' threads.
    pub packers: Pool<Queue>,
    /// Its threads have no limit but their queues', so that stuck disks cannot take them all.
    pub disks: Pool<DiskQueue>,
    pub detached: Pool<Detached>,
    waiting: Arc<Waiting>,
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
        Self {
            staging: Arc::default(),
            pool: Pool::new(options),
            packers: Pool::new(pool::Options { name: "ferrywire-pack", ..options }),
            disks: Pool::new(pool::Options {
                name: "ferrywire-disk",
                most_threads: if has_threads { usize::MAX } else { 0 },
                ..options
            }),
            detached: Pool::new(pool::Options { name: "ferrywire-wait", ..options }),
            waiting: Arc::default(),
        }
    }

    /// Jobs that are started together, or that wait together, share driver calls.
    pub fn start(&self, orders: Vec<Order>) {
        let mut waiting = lock(&self.waiting);
        let mut unserved = Vec::new();
        for order in orders {
            let queue = waiting.entry(order.queue).or_default();
            unserved.extend(queue.is_empty().then_some(order.queue));
            queue.push_back(order);
        }
        drop(waiting);
        for queue in unserved {
            let (staging, waiting) = (self.staging.clone(), self.waiting.clone());
            self.pool.start(queue, move || while run_batch(&staging, &waiting, queue) {});
        }
    }

    /// Drops the jobs that have not started, and waits for the rest.
    pub fn close(&self) {
        self.disks.close();
        self.packers.close();
        self.pool.close();
        let unstarted = std::mem::take(&mut *lock(&self.waiting));
        drop(unstarted);
        self.staging.clear();
    }
}

/// Runs a queue's first job with those that go with it. True if others were left waiting.
fn run_batch(staging: &Arc<Staging>, waiting: &Waiting, queue: Queue) -> bool {
    let mut all = lock(waiting);
    let Some(orders) = all.get_mut(&queue) else { return false };
    let (mut taken, mut bytes) = (Vec::<Order>::new(), 0);
    while let Some(order) = orders.pop_front_if(|next| {
        taken.first().is_none_or(|first| bytes < STAGED_BATCH && first.work.goes_with(&next.work))
    }) {
        bytes += order.work.job.bytes();
        taken.push(order);
    }
    let has_more = !orders.is_empty();
    if !has_more {
        all.remove(&queue);
    }
    drop(all);

    let (mut batch, mut listeners) = (Vec::new(), Vec::new());
    for Order { work, is_wanted, done, .. } in taken {
        let runs = is_wanted.is_none_or(|is_wanted| is_wanted());
        batch.extend(runs.then_some(work));
        listeners.push((done, runs));
    }
    // The regions are let go first, as whoever learns of the end may free the memory.
    let outcomes = catch_unwind(AssertUnwindSafe(|| jobs::run(staging, batch)));
    let bug = || Err(Error::failed("the copy panicked; this is a bug in ferrywire").into());
    let mut outcomes = outcomes.unwrap_or_default().into_iter();
    for (done, has_run) in listeners {
        done(if has_run { outcomes.next().unwrap_or_else(bug) } else { Err(CopyFailure::Closed) });
    }
    has_more
}
