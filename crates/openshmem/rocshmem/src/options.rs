//! What the environment asks of the library.

use std::net::SocketAddr;
use std::time::Duration;

use ferrywire::{Result, Settings};
use ferrywire_host::variables::{Environment, ROCSHMEM};
use ferrywire_host::{interfaces, lists};
use ferrywire_shmem::raw::invalid;

/// How kernels reach other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Backend {
    /// Through mapped heaps where possible, and else through the proxy.
    Auto,
    /// Through mapped heaps alone.
    Ipc,
    /// Through the proxy alone, which rocSHMEM calls reverse offload.
    Proxy,
    /// Through mapped heaps where possible, and else by posting to an mlx5 NIC.
    Nic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum HeapKind {
    Gpu,
    /// Host memory that the GPU reaches.
    Pinned,
    /// Host memory, and no GPU is used.
    Host,
}

#[derive(Clone)]
pub struct Options {
    pub heap_bytes: usize,
    /// `None` leaves the choice to the library.
    pub heap: Option<HeapKind>,
    pub backend: Backend,
    /// Whether kernels may map the heaps of other ranks on this host.
    pub maps_neighbours: bool,
    /// Besides the default one.
    pub contexts: usize,
    pub timeout: Duration,
    pub settings: Settings,
}

impl Options {
    pub fn from_environment() -> Result<Self> {
        Self::read(&Environment::of_process()).map_err(|error| invalid(error.to_string()))
    }

    fn read(env: &Environment) -> ferrywire_host::Result<Self> {
        let backend = match env.choice("ROCSHMEM_BACKEND")? {
            Some("ipc") => Backend::Ipc,
            Some("ro") => Backend::Proxy,
            Some("gda") => Backend::Nic,
            _ => Backend::Auto,
        };
        let heap = match env.choice("FERRYWIRE_HEAP")? {
            Some("gpu") => Some(HeapKind::Gpu),
            Some("pinned") => Some(HeapKind::Pinned),
            Some("host") => Some(HeapKind::Host),
            _ => None,
        };
        let is_mixed = env.flag("ROCSHMEM_DISABLE_MIXED_IPC")? != Some(true);
        Ok(Self {
            heap_bytes: env.size("ROCSHMEM_HEAP_SIZE")?.unwrap_or(1 << 30) as usize,
            heap,
            backend,
            maps_neighbours: backend == Backend::Ipc || backend != Backend::Proxy && is_mixed,
            contexts: env.number("ROCSHMEM_MAX_NUM_CONTEXTS")?.unwrap_or(32) as usize,
            timeout: env.duration("FERRYWIRE_KERNEL_TIMEOUT")?.unwrap_or(Duration::from_secs(600)),
            settings: Settings::new().fallbacks(env.settings(&ROCSHMEM)?),
        })
    }

    /// The settings, with the interface that the environment names.
    pub fn listening_settings(&self) -> Result<Settings> {
        const NAME: &str = "ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME";
        let settings = self.settings.clone();
        let Some(list) = Environment::of_process().text(NAME) else { return Ok(settings) };
        let chosen = lists::nccl_interfaces(&list, &interfaces())
            .map_err(|error| invalid(format!("{NAME}: {error}")))?;
        let addresses = chosen.iter().take(1).flat_map(|interface| &interface.addresses);
        let best = addresses.map(|subnet| subnet.address).min_by_key(|address| address.is_ipv6());
        Ok(best.into_iter().fold(settings, |settings, address| {
            settings.fallback_from("listen", SocketAddr::new(address, 0), NAME)
        }))
    }
}
