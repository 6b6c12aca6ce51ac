//! The heaps as kernels see them, and the route to each.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use ferrywire::Result;
use ferrywire_gpu::Gpu;
use ferrywire_shmem::raw::{Pe, invalid};
use ferrywire_sys::copy::copy;

use crate::layout::{Atomics, Peer, Route};
use crate::memory::from_driver;
use crate::placement::all_gather;
use crate::{Backend, HeapKind, Mapped, Memory, Options};

pub struct Heaps {
    pub peers: Vec<Peer>,
    pub atomics: Atomics,
    /// This rank's heap, as kernels find it.
    pub own: Range<usize>,
    /// Where the OpenSHMEM runtime finds it. That differs only for pinned memory.
    base: usize,
    /// Set if the heap is GPU memory.
    gpu: Option<Gpu>,
    _pins: Vec<Mapped>,
}

impl Heaps {
    /// Collective.
    pub(crate) fn map(pe: &Pe, options: &Options, memory: Memory) -> Result<Self> {
        let (base, len) = (pe.heap().base() as usize, pe.heap().size());
        let gpu = memory.gpu().filter(|_| pe.heap_region().0.is_on_device());
        let is_direct = options.backend == Backend::Nic;
        let far = if is_direct { Route::Nic } else { Route::Proxy };
        let mut peers = vec![Peer { heap: 0, route: far, unused: 0 }; pe.size()];
        let mut pins = Vec::new();
        for rank in (0..pe.size()).filter(|&rank| options.maps_neighbours || rank == pe.rank()) {
            let Some(heap) = mapping(pe, rank)? else { continue };
            let heap = match gpu {
                Some(_) => heap,
                // SAFETY: a heap is whole pages, and is mapped for as long as `pe` lives.
                None => pins.push_mut(unsafe { memory.map_host(heap, len) }?).address(),
            };
            peers[rank] = Peer { heap, route: Route::Mapped, unused: 0 };
        }

        let unmapped = peers.iter().position(|peer| peer.route != Route::Mapped);
        let mut gaps = all_gather(pe.job(), &unmapped)?.into_iter().enumerate();
        let gap = gaps.find_map(|(rank, unmapped)| Some((rank, unmapped?)));
        // GPUs' atomics on host memory need not be atomic against each other.
        let is_pinned =
            gpu.is_none() && (memory.gpu().is_some() || options.heap == Some(HeapKind::Pinned));
        let atomics = match gap {
            _ if is_direct => Atomics::Nic,
            Some((rank, other)) if gpu.is_some() || options.backend == Backend::Ipc => {
                let remedy = match options.backend {
                    Backend::Ipc => "ROCSHMEM_BACKEND=ipc needs that",
                    _ => "with FERRYWIRE_HEAP=pinned the proxy reaches it",
                };
                return Err(invalid(format!(
                    "rank {rank} cannot map the heap of rank {other}; {remedy}"
                )));
            }
            None if !is_pinned => Atomics::Gpu,
            _ => Atomics::Proxy,
        };
        let start = peers[pe.rank()].heap;
        Ok(Self { peers, atomics, own: start..start + len, base, gpu, _pins: pins })
    }

    pub fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The address that the OpenSHMEM runtime knows for one of the program's.
    pub fn for_host(&self, address: usize) -> usize {
        if self.own.contains(&address) { address - self.own.start + self.base } else { address }
    }

    /// The program's address for one in the OpenSHMEM runtime's heap.
    pub fn for_kernels(&self, address: usize) -> usize {
        address - self.base + self.own.start
    }

    /// Where this rank's kernels find `rank`'s copy of a symmetric object, if they do.
    pub fn pointer(&self, address: usize, rank: usize) -> Option<usize> {
        let peer = self.peers.get(rank).filter(|peer| peer.route == Route::Mapped)?;
        self.own.contains(&address).then(|| peer.heap + (address - self.own.start))
    }

    /// Where a range starts in the heap.
    pub(crate) fn offset(&self, address: usize, len: usize) -> Result<usize> {
        if self.own.contains(&address) && len <= self.own.end - address {
            return Ok(address - self.own.start);
        }
        Err(invalid(format!("address {address:#x} ({len} bytes) is not in the symmetric heap")))
    }

    /// Reads a word of this rank's heap that others may be writing.
    pub fn load(&self, address: usize, into: &mut [u8]) -> Result<()> {
        let from = self.base + self.offset(address, into.len())?;
        let Some(gpu) = self.gpu else {
            // SAFETY: the range is checked.
            unsafe { copy(from as *const u8, into.as_mut_ptr(), into.len()) };
            fence(Ordering::Acquire);
            return Ok(());
        };
        // SAFETY: the range is checked, and the heap is this GPU's memory.
        unsafe { gpu.read(from, into) }.map_err(from_driver)
    }
}

/// `rank`'s heap in this process, if it is a neighbour that can be mapped.
pub fn mapping(pe: &Pe, rank: usize) -> Result<Option<usize>> {
    if pe.neighbours().members().member_of(rank).is_none() {
        return Ok(None);
    }
    Ok(pe.mapped_heap(rank)?.map(|heap| heap as usize))
}
