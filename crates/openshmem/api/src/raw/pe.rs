//! One rank (a "processing element"): its start and its parts.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};

use ferrywire::{Access, Error, Region, Result};
use ferrywire_gpu::Gpu;
use ferrywire_job::{Job, JobOptions, UniqueId};
use serde::{Deserialize, Serialize};

use super::config::with_rocshmem_devices;
use super::gpu_heap::GpuHeap;
use super::presence::Waiters;
use super::route::RankLink;
use super::segments::{GPU_HEAP_NAME, HEAP, Segments};
use super::teams::Slots;
use super::{Alltoallv, Config, Group, Heap, HeapMemory, Members, invalid, lock, threads};

/// The engine aligns a region of at least this length to it.
const HEAP_ALIGNMENT: usize = 2 << 20;
/// How often a wait polls memory before it drives the engine, if every rank has a core on this host.
const SPINS: u32 = 128;

/// An id, the rank and the size.
type Invitation = (UniqueId, usize, usize);

/// How the launcher's ranks meet again, from when they leave until they do.
static REUNION: Mutex<Option<Invitation>> = Mutex::new(None);

pub struct Pe {
    /// The heap in host memory, with the teams' words.
    pub(super) heap_base: usize,
    pub(super) heap_len: usize,
    /// Each rank's heap in this address space; null until first use, and if it cannot be mapped.
    pub(super) heaps: Box<[AtomicPtr<u8>]>,
    pub(super) links: Box<[RankLink]>,
    pub(super) segments: Segments,
    pub(super) gpu: Option<GpuHeap>,
    /// The GPU whose kernels may write heaps.
    pub(super) kernels: Option<Gpu>,
    pub(super) slots: Slots,
    pub(super) alltoallv: Alltoallv,
    /// There are more ranks on this host than processors.
    pub(super) crowded: bool,
    pub(super) spins: u32,
    pub(super) waiters: Mutex<Waiters>,
    /// The threads that joining started: the engine's, and the launcher's library's.
    pub(super) library_threads: BTreeSet<i32>,
    /// The first rank whose leaving failed a wait here.
    pub(super) missed: OnceLock<usize>,
    /// Goes to [`REUNION`] once this rank has left.
    reunion: Option<Invitation>,
    world: Group,
    neighbours: Group,
    heap: Heap,
    job: Job,
}

/// What each rank tells the others as it starts.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    heap_bytes: usize,
    heap_alignment: usize,
    heap_is_on_gpu: bool,
    prefers_shm: bool,
    processors: Vec<u16>,
}

impl Pe {
    pub fn join(config: Config) -> Result<Self> {
        let transports = config.settings.transport_names()?;
        let earlier_threads = threads::all().unwrap_or_default();
        let mut options = JobOptions::new().settings(with_rocshmem_devices(config.settings)?);
        if let Some(limit) = config.join_timeout {
            options = options.join_timeout(limit);
        }
        let reunion = config.invitation.is_none().then(|| lock(&REUNION).take()).flatten();
        if let Some((id, rank, size)) = config.invitation {
            options = options.unique_id(id, rank, size);
        } else if let Some((id, rank, size)) = reunion {
            options = options.reunion(id, rank, size);
        }
        let job = Job::join(options)?;
        let (rank, size) = (job.rank(), job.size());

        let about_memory = |error: Error| {
            let message = format!("the symmetric memory ({}): {error}", config.heap_variable);
            Error::new(error.kind(), message)
        };
        let user_len = config.heap_bytes.min(1 << 55).next_multiple_of(4096);
        let on_gpu = make_gpu_heap(&job, config.memory, user_len).map_err(about_memory)?;
        let gpu = on_gpu.clone().map(GpuHeap::new).transpose()?;
        // The teams' words come first, so that an overrun of the program's part is out of range.
        let user_start = Slots::bytes(size).next_multiple_of(HEAP_ALIGNMENT);
        let heap_len = user_start + if gpu.is_some() { 0 } else { user_len };
        let mut segments = Segments::register(job.engine(), heap_len, on_gpu, config.statics)
            .map_err(about_memory)?;
        let alignment = user_len.next_power_of_two().max(HEAP_ALIGNMENT);
        if gpu.is_none() {
            segments.align_heap(user_start, alignment);
        }
        let heap_base = segments.0[HEAP].base;
        let user_base = gpu.as_ref().map_or(heap_base + user_start, GpuHeap::base);
        let info = RankInfo {
            heap_bytes: config.heap_bytes,
            heap_is_on_gpu: gpu.is_some(),
            heap_alignment: alignment.min(1 << user_base.trailing_zeros()),
            prefers_shm: transports.is_none_or(|names| names.first() == Some(&"shm")),
            processors: allowed_processors(),
        };
        let infos = exchange(&job, &info, config.heap_variable)?;
        let alignment = infos.iter().map(|info| info.heap_alignment).fold(alignment, usize::min);
        let reunion = match config.invitation.or(reunion) {
            Some(_) => reunion,
            None => job.next_id()?.map(|id| (id, rank, size)),
        };

        let on_host = || (0..size).filter(|&other| job.shares_host(other));
        let processors: HashSet<_> = on_host().flat_map(|other| &infos[other].processors).collect();
        let crowded = on_host().count() > processors.len();
        let maps = |&other: &usize| other == rank || info.prefers_shm && infos[other].prefers_shm;
        let neighbours = Members::listed(on_host().filter(maps).collect());

        let slots = Slots::new(heap_base, size);
        let heaps: Box<[AtomicPtr<u8>]> = (0..size).map(|_| AtomicPtr::default()).collect();
        heaps[rank].store(heap_base as *mut u8, Ordering::Relaxed);
        Ok(Self {
            heap_base,
            heap_len,
            heaps,
            links: (0..size).map(|_| RankLink::default()).collect(),
            segments,
            kernels: config.kernels.or(gpu.as_ref().map(GpuHeap::gpu).transpose()?),
            gpu,
            reunion,
            alltoallv: config.alltoallv,
            crowded,
            spins: if !crowded && neighbours.size() == size { SPINS } else { 0 },
            world: slots.group(0, Members::all(size), rank)?,
            neighbours: slots.group(1, neighbours, rank)?,
            slots,
            waiters: Mutex::default(),
            library_threads: &threads::all().unwrap_or_default() - &earlier_threads,
            missed: OnceLock::new(),
            heap: Heap::new(user_base, user_len, alignment, config.heap_variable),
            job,
        })
    }

    #[inline]
    pub fn job(&self) -> &Job {
        &self.job
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.world.me()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.heaps.len()
    }

    #[inline]
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The ranks whose heaps this one maps.
    pub fn neighbours(&self) -> &Group {
        &self.neighbours
    }

    pub fn heap(&self) -> &Heap {
        &self.heap
    }

    /// Collective. Every context must be quiet. The process may then join again.
    pub fn leave(&self) -> Result<()> {
        self.announce_leaving()?;
        self.job.leave(None)?;
        if self.reunion.is_some() {
            *lock(&REUNION) = self.reunion;
        }
        Ok(())
    }
}

impl Drop for Pe {
    /// Otherwise the ranks that wait for this one would name it, and not the one that left first.
    fn drop(&mut self) {
        if let Some(&rank) = self.missed.get() {
            self.job.report_leaver(rank);
        }
    }
}

fn make_gpu_heap(job: &Job, memory: HeapMemory, len: usize) -> Result<Option<Region>> {
    // A driver has no empty allocations.
    let len = len.max(1) as u64;
    match memory {
        HeapMemory::Host => Ok(None),
        HeapMemory::Gpu(gpu) => {
            job.engine().allocate_on_gpu(GPU_HEAP_NAME, len, Access::ReadWrite, gpu).map(Some)
        }
        HeapMemory::Custom(make) => make(job, GPU_HEAP_NAME, len),
    }
}

fn exchange(job: &Job, info: &RankInfo, heap_variable: &str) -> Result<Vec<RankInfo>> {
    let bytes = postcard::to_stdvec(info).map_err(|error| invalid(error.to_string()))?;
    let check = |(rank, bytes): (usize, &Vec<u8>)| match postcard::from_bytes::<RankInfo>(bytes) {
        Ok(other) if other.heap_is_on_gpu != info.heap_is_on_gpu => Err(invalid(format!(
            "only one of ranks {} and {rank} has its heap on a GPU",
            job.rank()
        ))),
        Ok(other) if other.heap_bytes == info.heap_bytes => Ok(other),
        Ok(other) => Err(invalid(format!(
            "{heap_variable} is {} bytes here but {} on rank {rank}",
            info.heap_bytes, other.heap_bytes
        ))),
        Err(_) => Err(invalid(format!("rank {rank} is not an OpenSHMEM program"))),
    };
    job.all_gather(&bytes, None)?.iter().enumerate().map(check).collect()
}

fn allowed_processors() -> Vec<u16> {
    // SAFETY: all zeroes is an empty set, the call is given its true size, and every index
    // tested is below CPU_SETSIZE.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        let known = libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0;
        let all = 0..libc::CPU_SETSIZE as u16;
        all.filter(|&cpu| !known || libc::CPU_ISSET(cpu.into(), &set)).collect()
    }
}
