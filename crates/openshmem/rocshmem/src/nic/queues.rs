//! The kernels' queues: mapping their rings for the GPU, and watching them for errors.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_mlx5::Remote;
use ferrywire_mlx5::format::BLOCK;
use ferrywire_shmem::raw::lock;
use ferrywire_transport::verbs::mlx5::Layouts;
use ferrywire_transport::verbs::mlx5::lent::LentPair;

use super::layout::{LEAST_ROOM, Queue};
use super::port::Path;
use super::watch::Watched;
use crate::{Block, Mapped, Memory};

pub struct Queues {
    /// Every context's queue for every rank, context by context.
    table: Block,
    ranks: usize,
    /// In the table's order.
    watched: Mutex<Vec<Watched>>,
    // The GPU lets go of the rings before the NIC's driver frees them.
    _mappings: Mappings,
    _paths: Vec<Path>,
}

impl Queues {
    /// Each path has a queue pair for each context.
    pub fn new(memory: Memory, paths: Vec<Path>, contexts: usize) -> Result<Self> {
        let pairs = || {
            (0..contexts)
                .flat_map(|index| paths.iter().map(move |path| (&path.pairs[index], path.heap)))
        };
        let mut mappings = Mappings { memory, by_first_page: BTreeMap::new() };
        let queues = pairs().map(|(pair, heap)| mappings.queue(pair, heap));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let table = memory.device(size_of_val(&queues[..]))?;
        table.write(0, &queues)?;
        // SAFETY: no kernel has the table yet, and this keeps the queue pairs.
        let watched = pairs().map(|(pair, _)| unsafe { Watched::new(pair.layouts) });
        let watched = Mutex::new(watched.collect());
        Ok(Self { table, ranks: paths.len(), watched, _mappings: mappings, _paths: paths })
    }

    /// Where kernels find a context's queues.
    pub fn of_context(&self, index: usize) -> usize {
        self.table.address() + index * self.ranks * size_of::<Queue>()
    }

    /// The rank and the cause of a failed request.
    pub fn find_error(&self) -> Option<(usize, String)> {
        (lock(&self.watched).iter_mut().enumerate())
            .find_map(|(index, queue)| Some((index % self.ranks, queue.failure()?)))
    }

    /// Gives a test of whether all that kernels have posted by now is complete.
    pub fn mark(&self) -> impl FnMut() -> bool {
        let mut awaited: Vec<_> =
            lock(&self.watched).iter().map(Watched::posted).enumerate().collect();
        move || {
            let mut watched = lock(&self.watched);
            awaited.retain(|&(index, posted)| !watched[index].has_completed(posted));
            awaited.is_empty()
        }
    }
}

/// The driver's pages that kernels reach. A ring has its own, but queues share those that hold
/// their records and doorbells, and a GPU's driver refuses to map a page twice.
struct Mappings {
    memory: Memory,
    by_first_page: BTreeMap<usize, Mapped>,
}

type Map = unsafe fn(&Memory, usize, usize) -> Result<Mapped>;

impl Mappings {
    /// Where kernels find a range.
    fn find(&mut self, address: usize, len: usize, map: Map) -> Result<usize> {
        let page = rustix::param::page_size();
        let (start, end) = (address / page * page, (address + len).next_multiple_of(page));
        let mapped = match self.by_first_page.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            // SAFETY: these are whole pages of a queue pair, which outlives its mappings.
            Entry::Vacant(new) => new.insert(unsafe { map(&self.memory, start, end - start) }?),
        };
        Ok(mapped.address() + (address - start))
    }

    fn queue(&mut self, pair: &LentPair, heap: Remote) -> Result<Queue> {
        let Layouts { sends, completions, .. } = pair.layouts;
        // When a queue fails, every request gets an entry. Blocks are counted in 16 bits. The
        // newest complete request stays in its ring, for `Watched` to read.
        let room = sends.blocks.min(completions.entries).min(1 << 15) - 1;
        if room < LEAST_ROOM {
            let message = format!("the NIC's queues hold {room} requests, but need {LEAST_ROOM}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let doorbell = self.find(sends.doorbell.addr(), 8, Memory::map_io).map_err(|error| {
            error.context(
                "the GPU cannot reach the NIC's doorbell (NVIDIA's driver needs the option \
                 NVreg_RegistryDwords=\"PeerMappingOverride=1;\")",
            )
        })?;
        let mut in_memory = |address, len: u32| self.find(address, len as usize, Memory::map_host);
        let entries =
            in_memory(completions.ring.addr(), completions.entries * completions.entry_size)?;
        Ok(Queue {
            blocks: in_memory(sends.ring.addr(), sends.blocks * BLOCK)?,
            block_record: in_memory(sends.doorbell_record.addr(), 4)?,
            doorbell,
            entries: entries + completions.entry_size as usize - 64,
            entry_record: in_memory(completions.doorbell_record.addr(), 4)?,
            remote_heap: heap.address,
            remote_key: heap.key,
            number: sends.queue_pair,
            n_blocks: sends.blocks,
            n_entries: completions.entries,
            entry_bytes: completions.entry_size,
            room,
            ..Queue::default()
        })
    }
}
