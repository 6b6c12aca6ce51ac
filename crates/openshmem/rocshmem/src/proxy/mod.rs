//! The proxy: a thread that carries out the commands which kernels post in their contexts' rings.
//!
//! It never calls the GPU's driver, which a spinning kernel could block. The rings and the heaps
//! are host memory, so the engine does not call it either.

mod lane;
mod queue;
mod ring;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use ferrywire::{Access, Engine, ErrorKind, RawMemory, Region, Result};
use ferrywire_shmem::raw::Pe;

use crate::failure::{Alarm, Worker};
use crate::layout::Context;
use crate::{Block, Failure, Memory};
use lane::{Regions, Remote};
pub use queue::Target;
use queue::{Job, Queue};
use ring::Ring;

/// Every workgroup shares the default context, so its ring is the longer.
const DEFAULT_SLOTS: usize = 16384;
const SLOTS: usize = 1024;
/// A kernel cannot wake a thread. So the proxy polls for this long after its last work, which spans
/// the gaps between a model's layers, and then sleeps between looks, for 2 ms at most.
const SPIN: Duration = Duration::from_millis(50);
/// How long it sleeps before it looks whether the job is still whole.
const SLICE: Duration = Duration::from_millis(100);

pub struct Proxy {
    /// First, so that it ends before its memory goes.
    worker: Option<Worker>,
    rings: Vec<Ring>,
    region: Region,
    _memory: Block,
}

/// This rank's heap, which is host memory.
pub struct Heap {
    pub address: usize,
    pub len: usize,
    pub region: Region,
    /// Where it starts in the region.
    pub offset: u64,
}

impl Proxy {
    /// Connects to every rank now, so that no kernel waits for that.
    pub fn for_rank(pe: &Pe, memory: Memory, contexts: usize, alarm: Arc<Alarm>) -> Result<Self> {
        let target = |rank| {
            if let Some(heap) = crate::heap::mapping(pe, rank)? {
                return Ok(Target::Mapped(heap));
            }
            let heap = pe.remote_heap(rank)?;
            let (peer, region) = (heap.peer.clone(), heap.region.clone());
            Ok(Target::Remote(Remote { peer, region, offset: heap.offset }))
        };
        let targets = (0..pe.size()).map(target).collect::<Result<_>>()?;
        let (region, offset) = pe.heap_region();
        let (address, len) = (pe.heap().base() as usize, pe.heap().size());
        let heap = Heap { address, len, region: region.clone(), offset };
        Self::start(pe.job().engine(), heap, targets, memory, contexts, alarm)
    }

    fn start(
        engine: &Arc<Engine>,
        heap: Heap,
        targets: Vec<Target>,
        memory: Memory,
        contexts: usize,
        alarm: Arc<Alarm>,
    ) -> Result<Self> {
        let slots = (0..contexts).map(|index| if index == 0 { DEFAULT_SLOTS } else { SLOTS });
        let len = slots.clone().map(Ring::bytes).sum();
        let block = memory.pinned(len)?;
        let place = |next: &mut usize, slots| {
            let address = std::mem::replace(next, *next + Ring::bytes(slots));
            // SAFETY: the rings share out the block, which is dropped after the thread has ended.
            Some(unsafe { Ring::at(address, slots) })
        };
        let rings: Vec<_> = slots.scan(block.address(), place).collect();
        // SAFETY: the region is closed before the block is dropped.
        let region = unsafe {
            let memory = RawMemory::new(block.address() as *mut u8, len as u64);
            engine.register_raw("rocshmem rings", memory, Access::Local)
        }?;
        let job = Job {
            targets,
            heap: heap.address,
            heap_len: heap.len as u64,
            heap_offset: heap.offset,
            regions: Regions { heap: heap.region, rings: region.clone() },
        };
        let mut queues: Vec<_> = rings.iter().copied().map(Queue::new).collect();
        let mut proxy = Self { worker: None, rings, region, _memory: block };
        let engine = engine.clone();
        proxy.worker = Some(Worker::start("ferrywire-proxy", move |is_ending| {
            if let Err(failure) = serve(&engine, &job, &mut queues, is_ending) {
                alarm.raise(failure);
            }
        })?);
        Ok(proxy)
    }

    /// Context `index`, with only its ring filled in.
    pub fn context(&self, index: usize) -> Context {
        self.rings[index].context()
    }

    pub fn stop(&self) {
        self.worker.iter().for_each(Worker::stop);
    }

    /// Gives a test of whether all that kernels have posted so far is complete.
    pub fn mark(&self) -> impl Fn() -> bool {
        let ends: Vec<_> = self.rings.iter().map(Ring::end_of_posted).collect();
        move || self.rings.iter().zip(&ends).all(|(ring, &end)| ring.completed() >= end)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop();
        // No peer maps the region, so this cannot fail.
        let _ = self.region.close();
    }
}

fn serve(
    engine: &Engine,
    job: &Job,
    queues: &mut [Queue],
    is_ending: &AtomicBool,
) -> std::result::Result<(), Failure> {
    let mut turn = || queues.iter_mut().try_fold(false, |any, queue| Ok(queue.turn(job)? | any));
    let mut idle_since = None;
    while !is_ending.load(Acquire) {
        // Peers' requests count as work too: their answers are quickest from a thread that polls.
        if turn()? | engine.progress() {
            idle_since = None;
        } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            let mut outcome = Ok(false);
            let slept = engine.wait_until(Some(SLICE), || {
                if matches!(outcome, Ok(false)) {
                    outcome = turn();
                }
                !matches!(outcome, Ok(false)) || is_ending.load(Acquire)
            });
            if outcome? {
                idle_since = None;
            }
            if let Err(error) = slept
                && error.kind() != ErrorKind::Timeout
            {
                return Err(Failure { rank: None, error });
            }
            check_peers(job)?;
        }
    }
    Ok(())
}

/// A kernel may be waiting for a rank to which this one is sending nothing.
fn check_peers(job: &Job) -> std::result::Result<(), Failure> {
    for (rank, target) in job.targets.iter().enumerate() {
        if let Target::Remote(remote) = target
            && let Some(error) = remote.peer.error()
        {
            return Err(Failure::of_peer(rank, error));
        }
    }
    Ok(())
}
