//! What the environment says about the heap and the algorithms.

use ferrywire::{Result, Settings};
use ferrywire_host::variables::Environment;

use super::invalid;

const DEFAULT_HEAP_BYTES: usize = 256 << 20;

pub struct Config {
    pub heap_bytes: usize,
    /// Whether the executable's global and static variables are symmetric too.
    pub statics: bool,
    pub alltoallv: Alltoallv,
    pub settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alltoallv {
    BySize,
    Get,
    Put,
}

impl Config {
    pub fn from_environment() -> Result<Self> {
        let env = Environment::of_process();
        let heap_bytes = env
            .size("SHMEM_SYMMETRIC_SIZE")
            .map_err(|error| invalid(error.to_string()))?
            .map_or(DEFAULT_HEAP_BYTES, |bytes| bytes as usize);
        let alltoallv =
            match env.choice("FERRYWIRE_ALLTOALLV").map_err(|error| invalid(error.to_string()))? {
                Some("get") => Alltoallv::Get,
                Some("put" | "copy") => Alltoallv::Put,
                _ => Alltoallv::BySize,
            };
        Ok(Self { heap_bytes, statics: false, alltoallv, settings: Settings::new() })
    }
}

/// Applies rocSHMEM's choice of NICs, which has a list for each rank of a host.
pub(super) fn with_rocshmem_devices(settings: Settings) -> Result<Settings> {
    const NAME: &str = "ROCSHMEM_HCA_LIST";
    // In the order in which launchers are recognised.
    const LOCAL_RANKS: [&str; 5] = [
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "FERRYWIRE_RANK",
        "SLURM_LOCALID",
    ];
    let env = Environment::of_process();
    let Some(text) = env.text(NAME).filter(|_| settings.value("devices").is_none()) else {
        return Ok(settings);
    };
    let local_rank = LOCAL_RANKS.iter().find_map(|name| env.number(name).transpose());
    let local_rank =
        local_rank.transpose().map_err(|error| invalid(error.to_string()))?.unwrap_or(0) as usize;
    let host = ferrywire_host::Host::read(&settings.options()?.sysfs);
    let list = ferrywire_host::lists::rocshmem(&text, Some(local_rank), &host)
        .map_err(|error| invalid(format!("{NAME}: {error}")))?;
    list.warnings.iter().for_each(|warning| tracing::warn!("{NAME}: {warning}"));
    Ok(settings.fallback_from("devices", list.devices, NAME))
}
