//! Whether a device takes GPU memory, and how.
//!
//! NCCL's and RCCL's kernels spin until their messages arrive, and any driver call can end up
//! waiting for such a kernel. So for them a NIC moves GPU memory, or the device takes none.

mod nic_only;
mod trial;

use std::path::Path;

use ferrywire_gpu::{self as gpu, RouteKind};
use ferrywire_nccl_setup::{Device, Medium};
pub use nic_only::NicOnly;
pub use trial::try_devices;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPath {
    /// The process uses no GPU.
    Unneeded,
    /// No NIC could register it, so NCCL is to go through host buffers of its own.
    Refused,
    /// The device's engine has this transport alone: `shm` and a fall-back to `tcp` would stage.
    Nic { transport: &'static str, route: RouteKind },
    /// For FlagCX, whose proxy makes driver copies itself.
    NicOrStaged { allows_dma_buf: bool },
}

impl GpuPath {
    pub fn is_nic_only(self) -> bool {
        matches!(self, Self::Nic { .. })
    }

    pub fn forbids_dma_buf(self) -> bool {
        matches!(
            self,
            Self::Nic { route: RouteKind::PeerMemory, .. }
                | Self::NicOrStaged { allows_dma_buf: false }
        )
    }

    /// Whether the host is told that `device` takes GPU memory at all, and whether by dma-buf.
    pub fn offer(self, device: &Device, sysfs: &Path) -> (bool, bool) {
        match self {
            Self::Unneeded | Self::Refused => (false, false),
            Self::Nic { route, .. } => (true, route == RouteKind::DmaBuf),
            Self::NicOrStaged { allows_dma_buf } => {
                let gpus = if gpu::loaded() { gpu::list().unwrap_or_default() } else { Vec::new() };
                let Some(first) = gpus.first() else { return (false, false) };
                let by_dma_buf = allows_dma_buf && gpus.iter().all(|gpu| gpu.supports_dmabuf());
                let by_address = gpu::peer_memory_module(sysfs, first.vendor()).is_some();
                (by_dma_buf || by_address || device.medium == Medium::Interface, by_dma_buf)
            }
        }
    }
}
