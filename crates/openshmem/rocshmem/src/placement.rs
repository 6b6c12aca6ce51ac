//! Choosing where a job's heaps are.
//!
//! The proxy may not call the GPU's driver, which a spinning kernel can block. So heaps are GPU
//! memory only if no rank needs the proxy, and otherwise pinned host memory.

use ferrywire::{Access, RawMemory, Region, Result};
use ferrywire_job::Job;
use ferrywire_shmem::raw::invalid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::memory::from_driver;
use crate::{Backend, HeapKind, Memory, Options};

/// What must be the same on every rank.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Wishes {
    backend: Backend,
    heap: Option<HeapKind>,
    maps_neighbours: bool,
    contexts: usize,
    has_gpu: bool,
}

/// Every rank's value, by rank.
pub fn all_gather<T: Serialize + DeserializeOwned>(job: &Job, value: &T) -> Result<Vec<T>> {
    let bytes = postcard::to_stdvec(value).map_err(|error| invalid(error.to_string()))?;
    let decode = |(rank, bytes): (usize, &Vec<u8>)| {
        postcard::from_bytes(bytes)
            .map_err(|_| invalid(format!("rank {rank} is not a rocSHMEM program of this version")))
    };
    job.all_gather(&bytes, None)?.iter().enumerate().map(decode).collect()
}

/// Collective. Makes this rank's heap on its GPU, or gives `None` if it is to be host memory.
pub fn allocate(
    job: &Job,
    options: &Options,
    memory: Memory,
    name: &str,
    len: u64,
) -> Result<Option<Region>> {
    let &Options { backend, heap, maps_neighbours, contexts, .. } = options;
    let wishes =
        Wishes { backend, heap, maps_neighbours, contexts, has_gpu: memory.gpu().is_some() };
    let own = (wishes, memory.gpu().and_then(|gpu| gpu.pci_address()));
    let (all_wishes, gpus): (Vec<_>, Vec<_>) = all_gather(job, &own)?.into_iter().unzip();
    for (rank, theirs) in all_wishes.iter().enumerate() {
        own.0.check_against(rank, theirs)?;
    }
    let Some(gpu) = memory.gpu() else {
        if heap == Some(HeapKind::Gpu) {
            return Err(invalid("FERRYWIRE_HEAP is gpu, but this process sees no GPU"));
        }
        return Ok(None);
    };
    if heap == Some(HeapKind::Pinned) {
        return Ok(None);
    }
    if backend != Backend::Nic {
        let mut obstacle = network_obstacle(job, options)?;
        // Whoever asks for a GPU heap vouches for the links that this process cannot ask about.
        for (rank, other) in gpus.iter().enumerate().filter(|_| heap.is_none()) {
            let has_atomics = |other| gpu.has_atomics_with(other).map_err(from_driver);
            if obstacle.is_none() && other.as_deref().map(has_atomics).transpose()? != Some(true) {
                let own = job.rank();
                obstacle = Some(format!(
                    "rank {own} does not see the GPU of rank {rank}, or has no atomics with it"
                ));
            }
        }
        if let Some(obstacle) = all_gather(job, &obstacle)?.into_iter().flatten().next() {
            if heap.is_some() {
                return Err(invalid(format!("FERRYWIRE_HEAP is gpu, but {obstacle}")));
            }
            if job.rank() == 0 && backend != Backend::Proxy {
                tracing::warn!("the heap is pinned host memory, which is slower, as {obstacle}");
            }
            return Ok(None);
        }
    }
    let (address, device) = gpu.allocate_coherent(len).map_err(from_driver)?;
    // SAFETY: the memory lasts as long as `device`, which the region keeps.
    unsafe {
        let memory = RawMemory::new(address as *mut u8, len).device(device);
        job.engine().register_raw(name, memory, Access::ReadWrite).map(Some)
    }
}

/// Why this rank will need the proxy whatever its GPU can do, if it will.
fn network_obstacle(job: &Job, options: &Options) -> Result<Option<String>> {
    let prefers_shm =
        job.settings().transport_names()?.is_none_or(|all| all.first() == Some(&"shm"));
    Ok(if job.size() == 1 {
        None
    } else if !options.maps_neighbours {
        Some("ROCSHMEM_BACKEND or ROCSHMEM_DISABLE_MIXED_IPC asks for the proxy".into())
    } else if let Some(rank) = (0..job.size()).find(|&rank| !job.shares_host(rank)) {
        Some(format!("rank {} needs the proxy to reach the host of rank {rank}", job.rank()))
    } else {
        (!prefers_shm).then(|| "the first transport is not shm".into())
    })
}

impl Wishes {
    fn check_against(&self, rank: usize, theirs: &Self) -> Result<()> {
        let differences = [
            (self.backend != theirs.backend, "ROCSHMEM_BACKEND"),
            (self.heap != theirs.heap, "FERRYWIRE_HEAP"),
            (self.maps_neighbours != theirs.maps_neighbours, "ROCSHMEM_DISABLE_MIXED_IPC"),
            (self.contexts != theirs.contexts, "ROCSHMEM_MAX_NUM_CONTEXTS"),
            (self.has_gpu != theirs.has_gpu, "whether there is a GPU"),
        ];
        match differences.into_iter().find(|&(differs, _)| differs) {
            Some((_, what)) => Err(invalid(format!("{what} is not the same on rank {rank}"))),
            None => Ok(()),
        }
    }
}
