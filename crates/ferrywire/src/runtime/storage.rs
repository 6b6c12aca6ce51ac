//! Transfers between an engine's own memory and its own files, which need no connection.
//!
//! A transfer has one task in the queue of each disk that it uses. That takes a step's blocks and
//! queues the next task before it copies, so steps overlap and transfers take turns.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrywire_gpu::Event;
use ferrywire_sys::file::LONGEST;
use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, Direction};
use slab::Slab;

use super::wakers::wake_all;
use crate::budget::{Account, Budget};
use crate::completion::Completion;
use crate::copier::{Copier, Detached, DiskQueue, FileBlocks, Staging, copy_with_files};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{QUEUED_LIMIT, STAGED_BATCH};
use crate::memory::RegionCore;
use crate::pool::Pool;
use crate::wire::control::FileShape;

/// A step of small blocks ends after this many, so that a `close` does not wait long for it.
const STEP_BLOCKS: usize = 4096;

pub(crate) struct Storage {
    disks: Pool<DiskQueue>,
    staging: Arc<Staging>,
    running: Mutex<Running>,
}

struct Running {
    transfers: Slab<Arc<FileTransfer>>,
    account: Account,
}

pub(crate) struct FileTransfer {
    storage: Arc<Storage>,
    direction: Direction,
    total: u64,
    /// Its place among those that are running, and its share of the limit on queued work.
    place: usize,
    charge: usize,
    /// The ids of its regions, in order.
    regions: Vec<u64>,
    state: Mutex<State>,
    started: Instant,
    /// Its time of ending counts from `started`.
    pub completion: Completion,
}

#[derive(Default)]
struct State {
    /// What no step has taken, each part's blocks in reverse. Files of one shape can share a stage.
    left: BTreeMap<FileShape, VecDeque<FileBlocks>>,
    /// The ends of growing files, which wait until all the rest has been written.
    ends: Vec<FileBlocks>,
    steps: usize,
    failure: Option<Error>,
    wakers: Vec<Waker>,
    has_ended: bool,
}

impl Storage {
    pub fn new(copier: &Copier, budget: &Arc<Budget>) -> Arc<Self> {
        let running = Mutex::new(Running { transfers: Slab::new(), account: Account::new(budget) });
        Arc::new(Self { disks: copier.disks.clone(), staging: copier.staging.clone(), running })
    }

    /// The transfers that use the region with this id, or all.
    pub fn running(&self, region: Option<u64>) -> Vec<Arc<FileTransfer>> {
        let uses = |it: &&Arc<FileTransfer>| {
            region.is_none_or(|region| it.regions.binary_search(&region).is_ok())
        };
        lock(&self.running).transfers.iter().map(|(_, it)| it).filter(uses).cloned().collect()
    }

    /// Stops the transfers that use a region whose gate has been closed.
    pub fn withdraw(&self, region: &RegionCore) {
        self.running(Some(region.id)).iter().for_each(|it| it.stop(region.closed_error()));
    }

    /// A transfer that moves nothing until it is launched.
    ///
    /// # Safety
    /// There are blocks, and no part or block is empty. They lie within both regions and are aligned
    /// for their files, they add up to `total`, and the destinations are writable.
    pub unsafe fn start(
        self: &Arc<Self>,
        (direction, total): (Direction, u64),
        mut parts: Vec<FileBlocks>,
    ) -> Result<Arc<FileTransfer>> {
        // Steps go through a file in order, so that neighbours share a request.
        parts.iter_mut().for_each(|part| part.blocks.sort_unstable_by_key(|it| Reverse(it.remote)));
        let mut regions: Vec<_> = parts.iter().flat_map(|it| [it.memory.id, it.file.id]).collect();
        regions.sort_unstable();
        let size = |part: &FileBlocks| size_of::<FileBlocks>() + size_of_val(&part.blocks[..]);
        let charge = size_of::<FileTransfer>() + parts.iter().map(size).sum::<usize>();
        let charge = charge.min(QUEUED_LIMIT / 4);

        let ends = if direction == Direction::Write { take_ends(&mut parts) } else { Vec::new() };

        let mut running = lock(&self.running);
        // Checked under the lock, so that whoever closes one of them later finds this transfer.
        let both = || parts.iter().chain(&ends).flat_map(|part| [&part.memory, &part.file]);
        if let Some(closed) = both().find(|region| region.gate().is_closed()) {
            return Err(closed.closed_error());
        }
        running.account.charge(charge).map_err(|_| queue_full())?;
        let mut state = State { ends, ..State::default() };
        state.add(parts);
        let transfer = Arc::new(FileTransfer {
            storage: self.clone(),
            direction,
            total,
            place: running.transfers.vacant_key(),
            charge,
            regions,
            state: Mutex::new(state),
            started: Instant::now(),
            completion: Completion::default(),
        });
        running.transfers.insert(transfer.clone());
        Ok(transfer)
    }
}

/// Takes the last bytes off each file that these writes grow by several requests. Those end in any
/// order, and a file that has its full size must have no hole: readers take it to be complete.
fn take_ends(parts: &mut Vec<FileBlocks>) -> Vec<FileBlocks> {
    // By file: its count of blocks, and the offset and the part of its last one.
    let mut files = HashMap::<u64, (usize, (u64, usize))>::new();
    for (index, part) in parts.iter().enumerate() {
        let (count, last) = files.entry(part.file.id).or_insert((0, (0, index)));
        *count += part.blocks.len();
        *last = (*last).max((part.blocks[0].remote, index));
    }
    let mut ends = Vec::new();
    for (count, (_, index)) in files.into_values() {
        let FileBlocks { memory, file, blocks } = &mut parts[index];
        let (last, alignment) = (blocks[0], file.file_shape().unwrap_or_default().alignment);
        let size = file.open_file().and_then(|open| open.size).unwrap_or(u64::MAX);
        if last.remote + last.len <= size || (count == 1 && last.len <= LONGEST as u64) {
            continue;
        }
        let kept = last.len.saturating_sub(alignment.max(4096).into());
        let end = Block::new(last.local + kept, last.remote + kept, last.len - kept);
        ends.push(FileBlocks { memory: memory.clone(), file: file.clone(), blocks: vec![end] });
        blocks[0].len = kept;
        blocks.retain(|block| block.len > 0);
    }
    parts.retain(|part| !part.blocks.is_empty());
    ends
}

impl State {
    fn add(&mut self, parts: Vec<FileBlocks>) {
        for part in parts {
            let shape = part.file.file_shape().unwrap_or_default();
            self.left.entry(shape).or_default().push_back(part);
        }
    }

    /// Drops what has not started. True if there was any.
    fn give_up(&mut self) -> bool {
        !std::mem::take(&mut self.left).is_empty() | !std::mem::take(&mut self.ends).is_empty()
    }

    /// Takes the blocks of the next step on files of this shape.
    fn take_step(&mut self, shape: FileShape) -> Vec<FileBlocks> {
        let mut step = Vec::new();
        let Some(parts) = self.left.get_mut(&shape) else { return step };
        let (mut bytes, mut count) = (STAGED_BATCH, STEP_BLOCKS);
        while let Some(part) = parts.front_mut().filter(|_| bytes > 0 && count > 0) {
            let mut blocks = Vec::new();
            while let Some(next) = part.blocks.last_mut().filter(|_| bytes > 0 && count > 0) {
                // What one request can hold stays whole, and so lands from its start on.
                if next.len > bytes && next.len <= LONGEST as u64 {
                    bytes = 0;
                    break;
                }
                let len = next.len.min(bytes);
                blocks.push(Block::new(next.local, next.remote, len));
                *next = Block::new(next.local + len, next.remote + len, next.len - len);
                part.blocks.pop_if(|rest| rest.len == 0);
                bytes -= len;
                count -= 1;
            }
            step.push(FileBlocks { memory: part.memory.clone(), file: part.file.clone(), blocks });
            parts.pop_front_if(|part| part.blocks.is_empty());
        }
        step.pop_if(|part| part.blocks.is_empty());
        if parts.is_empty() {
            self.left.remove(&shape);
        }
        step
    }
}

impl FileTransfer {
    /// Sets it moving once the GPUs have passed `events`.
    pub fn launch_after(
        self: &Arc<Self>,
        detached: &Pool<Detached>,
        events: Vec<(Detached, Box<dyn Event>)>,
    ) {
        let Some(&(stream, _)) = events.first() else { return self.launch() };
        let transfer = self.clone();
        detached.start(stream, move || match events.iter().try_for_each(|(_, it)| it.wait()) {
            Ok(()) => transfer.launch(),
            Err(cause) => transfer.stop(Error::system("cannot wait for the GPU stream", cause)),
        });
    }

    fn launch(self: &Arc<Self>) {
        let shapes: Vec<_> = lock(&self.state).left.keys().copied().collect();
        shapes.into_iter().for_each(|shape| self.queue_step(shape));
    }

    fn queue_step(self: &Arc<Self>, shape: FileShape) {
        let transfer = self.clone();
        self.storage.disks.start(DiskQueue::Local(shape.disk), move || transfer.step(shape));
    }

    fn step(self: &Arc<Self>, shape: FileShape) {
        let mut state = lock(&self.state);
        let step = state.take_step(shape);
        if step.is_empty() {
            return;
        }
        state.steps += 1;
        let next = state.left.get(&shape).and_then(VecDeque::front);
        // A file's page cache takes one writer at a time, and the others would spin on its lock.
        let is_cached_write = self.direction == Direction::Write && shape.alignment == 1;
        let must_wait = next.map(|next| {
            is_cached_write && next.file.id == step[0].file.id && !next.memory.needs_staging()
        });
        drop(state);
        if must_wait == Some(false) {
            self.queue_step(shape);
        }
        // SAFETY: the contract of `Storage::start`, and the step has at most a stage's bytes.
        let copied = unsafe { copy_with_files(&self.storage.staging, self.direction, &step) };
        // The caller may free the memory the moment that it sees the outcome.
        drop(step);
        if must_wait == Some(true) {
            self.queue_step(shape);
        }
        let mut state = lock(&self.state);
        state.steps -= 1;
        if let Err(failure) = copied {
            state.give_up();
            state.failure.get_or_insert(failure);
        }
        if state.steps == 0 && state.left.is_empty() && !state.ends.is_empty() {
            let ends = std::mem::take(&mut state.ends);
            state.add(ends);
            drop(state);
            return self.launch();
        }
        self.end_if_idle(state);
    }

    /// Starts no more steps. It still succeeds if all of them had started.
    pub fn stop(&self, why: Error) {
        let mut state = lock(&self.state);
        if state.give_up() {
            state.failure.get_or_insert(why);
        }
        self.end_if_idle(state);
    }

    fn end_if_idle(&self, mut state: MutexGuard<'_, State>) {
        if state.steps > 0 || !state.left.is_empty() || state.has_ended {
            return;
        }
        state.has_ended = true;
        // Never 0, which would mean that it was not timed.
        let now = self.started.elapsed().max(Duration::from_nanos(1));
        self.completion.end(state.failure.take().map_or(Ok(self.total), Err), now);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        let mut running = lock(&self.storage.running);
        running.transfers.remove(self.place);
        running.account.release(self.charge);
        drop(running);
        wake_all(wakers);
    }

    /// `None` while it runs.
    pub fn ended_at(&self) -> Option<Instant> {
        Some(self.started + self.completion.ended_at()?)
    }

    /// Asks for a wake-up when it ends, unless it has.
    pub fn wake_at_end(&self, waker: &Waker) {
        let mut state = lock(&self.state);
        if !state.has_ended && !state.wakers.iter().any(|known| known.will_wake(waker)) {
            state.wakers.push(waker.clone());
        }
    }
}

#[cold]
fn queue_full() -> Error {
    let message = format!(
        "queued work is at its limit of {} MiB, or memory is short; wait for some transfers, and \
         submit again",
        QUEUED_LIMIT >> 20
    );
    Error::new(ErrorKind::QueueFull, message)
}
