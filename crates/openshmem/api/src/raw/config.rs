//! What the environment says about the heap and the algorithms.

use std::time::Duration;

use ferrywire::{Error, ErrorKind, Region, Result, Settings};
use ferrywire_gpu::Gpu;
use ferrywire_host::variables::Environment;
use ferrywire_job::{Job, UniqueId};

use super::invalid;

const DEFAULT_HEAP_BYTES: usize = 256 << 20;

pub struct Config {
    pub heap_bytes: usize,
    /// The variable that sets `heap_bytes`, for errors to name.
    pub heap_variable: &'static str,
    pub memory: HeapMemory,
    /// The GPU whose kernels use the heap, if that may be host memory.
    pub kernels: Option<Gpu>,
    /// Whether the executable's global and static variables are symmetric too.
    pub statics: bool,
    pub alltoallv: Alltoallv,
    pub settings: Settings,
    /// An id, the rank and the size. Without them, the launcher is asked.
    pub invitation: Option<(UniqueId, usize, usize)>,
    pub join_timeout: Option<Duration>,
}

/// Makes a zeroed region of GPU memory with a name and a length, which peers may write. Every
/// rank calls it, so it may use the job's collectives. `None` chooses host memory.
pub type MakeHeap = Box<dyn FnOnce(&Job, &str, u64) -> Result<Option<Region>>>;

pub enum HeapMemory {
    /// A shared mapping of whole pages, which a front end may pin for a GPU.
    Host,
    /// On the GPU with this number.
    Gpu(usize),
    Custom(MakeHeap),
}

impl HeapMemory {
    pub fn from_environment() -> Result<Self> {
        const NAME: &str = "FERRYWIRE_SHMEM_HEAP";
        if Environment::of_process().choice(NAME).map_err(bad_variable)? != Some("gpu") {
            return Ok(Self::Host);
        }
        // Asked first, as listing loads the drivers.
        let current = ferrywire_gpu::in_use();
        let mut gpus = ferrywire_gpu::list().map_err(|cause| Error::system(NAME, cause))?;
        let Some(vendor) = current.as_ref().or(gpus.first()).map(|gpu| gpu.vendor()) else {
            let message = format!("{NAME} is \"gpu\", but this process sees no GPU");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        gpus.retain(|gpu| gpu.vendor() == vendor);
        Ok(Self::Gpu(match gpus.iter().position(|&gpu| Some(gpu) == current) {
            Some(ordinal) => ordinal,
            None => local_rank()? % gpus.len().max(1),
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alltoallv {
    BySize,
    Get,
    Put,
}

impl Config {
    /// A heap in host memory, with the launcher's ranks.
    pub fn new(heap_bytes: usize, heap_variable: &'static str) -> Self {
        Self {
            heap_bytes,
            heap_variable,
            memory: HeapMemory::Host,
            kernels: None,
            statics: false,
            alltoallv: Alltoallv::BySize,
            settings: Settings::new(),
            invitation: None,
            join_timeout: None,
        }
    }

    /// By OpenSHMEM's variables. The heap is in host memory.
    pub fn from_environment() -> Result<Self> {
        const SIZE: &str = "SHMEM_SYMMETRIC_SIZE";
        let env = Environment::of_process();
        let heap_bytes = env
            .size(SIZE)
            .map_err(bad_variable)?
            .map_or(DEFAULT_HEAP_BYTES, |bytes| bytes as usize);
        let alltoallv = match env.choice("FERRYWIRE_ALLTOALLV").map_err(bad_variable)? {
            Some("get") => Alltoallv::Get,
            Some("put" | "copy") => Alltoallv::Put,
            _ => Alltoallv::BySize,
        };
        Ok(Self { alltoallv, ..Self::new(heap_bytes, SIZE) })
    }
}

fn bad_variable(error: ferrywire_host::Error) -> Error {
    invalid(error.to_string())
}

/// This rank's number on its host, or 0 if no launcher says.
fn local_rank() -> Result<usize> {
    // In the order in which launchers are recognised.
    const NAMES: [&str; 5] = [
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "FERRYWIRE_RANK",
        "SLURM_LOCALID",
    ];
    let env = Environment::of_process();
    let number = NAMES.iter().find_map(|name| env.number(name).transpose());
    Ok(number.transpose().map_err(bad_variable)?.unwrap_or(0) as usize)
}

/// Applies rocSHMEM's choice of NICs, which has a list for each rank of a host.
pub(super) fn with_rocshmem_devices(settings: Settings) -> Result<Settings> {
    const NAME: &str = "ROCSHMEM_HCA_LIST";
    let text = Environment::of_process().text(NAME);
    let Some(text) = text.filter(|_| settings.value("devices").is_none()) else {
        return Ok(settings);
    };
    let host = ferrywire_host::Host::read(&settings.options()?.sysfs);
    let list = ferrywire_host::lists::rocshmem(&text, Some(local_rank()?), &host)
        .map_err(|error| invalid(format!("{NAME}: {error}")))?;
    list.warnings.iter().for_each(|warning| tracing::warn!("{NAME}: {warning}"));
    Ok(settings.fallback_from("devices", list.devices, NAME))
}
