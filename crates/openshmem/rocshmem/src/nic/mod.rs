//! The route on which kernels post to an mlx5 NIC themselves. `rocshmem/mlx5.hpp` is their side.

mod atomics;
mod buffers;
mod layout;
mod port;
mod queues;
mod watch;

use std::ops::Range;
use std::time::Duration;

use ferrywire::Result;
use ferrywire_mlx5::Remote;
use ferrywire_shmem::raw::Pe;
use ferrywire_transport::verbs::mlx5::{self, lent::Registered};

use crate::layout::AtomicOp;
use crate::{Block, Memory};
use atomics::HostAtomics;
use buffers::BufferTable;
use layout::{ROW_BYTES, ROWS, Shared, Window};
use port::{Path, Port, Rights, agree};
use queues::Queues;

/// The rows, and the word for old values that nobody asked for.
const STAGING_BYTES: usize = ROWS * ROW_BYTES + 8;

pub struct Nic {
    // The queue pairs come first: once they are gone, the NIC touches nothing that follows.
    queues: Queues,
    host: HostAtomics,
    buffers: BufferTable,
    _staging: (Registered, Block),
    shared: Block,
    /// By rank.
    heaps: Vec<Remote>,
    port: Port,
}

impl Nic {
    /// Collective. `heap` is where kernels find this rank's heap.
    pub fn connect(pe: &Pe, memory: &Memory, heap: Range<usize>, contexts: usize) -> Result<Self> {
        let job = pe.job();
        let port = Port::open(job, pe.heap().base() as usize, heap.len());
        // One more queue pair to each rank is the host's.
        let (port, paths) = Port::connect(job, port, contexts + 1)?;
        let nic = Self::new(*memory, port, paths, heap, contexts);
        let tried = nic.and_then(|nic| nic.host.try_nic(pe.rank()).map(|()| (nic, ())));
        agree(job, tried).map(|(nic, _)| nic)
    }

    fn new(
        memory: Memory,
        port: Port,
        mut paths: Vec<Path>,
        heap: Range<usize>,
        contexts: usize,
    ) -> Result<Self> {
        let heaps = paths.iter().map(|path| path.heap).collect();
        let host_pairs = paths.iter_mut().filter_map(|path| path.pairs.pop()).collect();
        let host = HostAtomics::new(memory, &port, host_pairs)?;
        let queues = Queues::new(memory, paths, contexts)?;
        let buffers = BufferTable::new(memory)?;

        let staging = memory.pinned(STAGING_BYTES)?;
        let registered = port.register(staging.address(), STAGING_BYTES, Rights::ReadOnly)?;
        let window = |base, len: usize, registered: &Registered| Window {
            base,
            len: len as u64,
            address: registered.address,
            key: registered.local_key,
        };
        let contents = Shared {
            heap: window(heap.start, heap.len(), &port.heap),
            staging: window(staging.address(), STAGING_BYTES, &registered),
            buffers: buffers.address(),
            next_row: 0,
            row_in_use: [0; ROWS],
        };
        let shared = memory.device(size_of::<Shared>())?;
        shared.write(0, &[contents])?;
        Ok(Self { queues, host, buffers, _staging: (registered, staging), shared, heaps, port })
    }

    /// For `State::nic`.
    pub fn shared(&self) -> usize {
        self.shared.address()
    }

    /// For `Context::nic`.
    pub fn context(&self, index: usize) -> usize {
        self.queues.of_context(index)
    }

    /// Lets the NIC use a local buffer in place.
    pub fn register(&self, address: usize, len: usize) -> Result<()> {
        self.buffers.add(address, len, self.port.register(address, len, Rights::ReadOnly)?)
    }

    pub fn unregister(&self, address: usize) {
        self.buffers.remove(address);
    }

    /// Applies an atomic for the host, and gives the old value. `operands` are the value and what
    /// is compared.
    pub fn atomic(
        &self,
        rank: usize,
        offset: u64,
        width: u32,
        op: AtomicOp,
        operands: [u64; 2],
        timeout: Duration,
    ) -> Result<u64> {
        let heap = self.heaps[rank];
        let word = Remote { address: heap.address + offset, ..heap };
        self.host.apply(rank, (word, width), op, operands, timeout)
    }

    /// Gives a test of whether all that kernels have posted by now is complete.
    pub fn mark(&self) -> impl FnMut() -> bool {
        self.queues.mark()
    }

    /// The rank and the cause of a kernel's request that has failed. It makes no driver call.
    pub fn check(&self) -> Option<(usize, String)> {
        self.queues.find_error()
    }
}

/// Words for a kernel's report of an error completion.
pub fn explain([syndrome, vendor_syndrome]: [u64; 2]) -> String {
    mlx5::explain(syndrome as u8, vendor_syndrome as u8)
}
