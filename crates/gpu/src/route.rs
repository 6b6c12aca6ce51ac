//! The two ways for a NIC to reach GPU memory, and the choice between them.

use std::fmt;
use std::path::Path;

use super::{Gpu, Vendor};
use crate::{Error, Result};
use ferrywire_sys::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    DmaBuf,
    PeerMemory,
}

impl fmt::Display for RouteKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::DmaBuf { "dma-buf" } else { "peer memory" })
    }
}

impl Vendor {
    /// What gives this vendor's GPUs a route.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Nvidia => {
                "use NVIDIA's open kernel modules on Linux 5.12 or later, or run \
                 `sudo modprobe nvidia-peermem`"
            }
            Self::Amd => {
                "use a kernel built with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY, or \
                 install the NIC vendor's ib_peer_mem module"
            }
        }
    }
}

/// The loaded module that serves [`RouteKind::PeerMemory`], from the tree that stands for `/sys`.
pub fn peer_memory_module(sysfs: &Path, vendor: Vendor) -> Option<String> {
    let modules: &[_] = match vendor {
        Vendor::Nvidia => &["nvidia_peermem", "nv_mem", "nv_mem_nc"],
        Vendor::Amd => &["amdkfd"],
    };
    let places = ["module", "kernel/mm/memory_peers", "kernel/memory_peers", "memory_peers"];
    let is_loaded = |name: &&&str| {
        places.iter().any(|place| sysfs.join(place).join(name).join("version").exists())
    };
    modules.iter().find(is_loaded).map(|name| (*name).to_owned())
}

/// Registers by the first route that works, or by the one that an AMD GPU has settled on.
///
/// On AMD, memory once registered by dma-buf receives nothing through peer memory. The driver
/// reuses freed memory, so the rule has to cover the GPU and the whole life of the process.
pub(super) fn choose(gpu: Gpu, mut attempt: impl FnMut(RouteKind) -> Result<()>) -> Result<()> {
    if gpu.vendor() == Vendor::Nvidia {
        let route = first_that_works(gpu, attempt)?;
        settle(gpu, &mut lock(&gpu.device.route), route);
        return Ok(());
    }
    // Held through the first attempts, so that two threads cannot settle on different routes.
    let mut kept = lock(&gpu.device.route);
    if let Some(route) = *kept {
        drop(kept);
        return attempt(route).map_err(|cause| {
            let gpu = gpu.describe();
            let message = format!("{gpu} keeps to {route} for the life of the process: {cause}");
            Error::new(cause.kind(), message)
        });
    }
    settle(gpu, &mut kept, first_that_works(gpu, attempt)?);
    Ok(())
}

fn settle(gpu: Gpu, first: &mut Option<RouteKind>, route: RouteKind) {
    if first.is_none() {
        tracing::info!("{} registers its memory by {route}", gpu.describe());
        *first = Some(route);
    }
}

fn first_that_works(
    gpu: Gpu,
    mut attempt: impl FnMut(RouteKind) -> Result<()>,
) -> Result<RouteKind> {
    let mut causes = String::new();
    for route in [RouteKind::DmaBuf, RouteKind::PeerMemory] {
        match attempt(route) {
            Ok(()) => return Ok(route),
            Err(cause) => causes += &format!("By {route}: {cause}. "),
        }
    }
    let name = gpu.describe();
    let remedy = gpu.vendor().remedy();
    Err(Error::failed(format!(
        "the NIC cannot register the memory of {name}. {causes}To get a route, {remedy}"
    )))
}
