//! The GPUs of a host, and how a NIC can reach their memory.

use ferrywire_gpu::{self as gpu, Vendor};
use ferrywire_host::{Host, Location, PciGpu, pci_gpus};

pub struct Gpu {
    pub name: String,
    pub vendor: Vendor,
    pub pci_address: Option<String>,
    pub location: Location,
    /// Whether its driver exports dma-bufs. A copied tree does not tell.
    pub exports_dmabuf: Option<bool>,
    pub peer_memory_module: Option<String>,
}

pub struct Gpus {
    pub all: Vec<Gpu>,
    /// Why an installed driver does not start.
    pub broken_driver: Option<String>,
}

/// Asks the drivers, which allocates nothing on a GPU; in a copied tree, reads the PCI bus.
pub fn survey(host: &Host) -> Gpus {
    let describe = |name, vendor, pci_address: Option<String>, exports_dmabuf| Gpu {
        name,
        vendor,
        location: (pci_address.as_ref())
            .map_or_else(Location::default, |at| Location::of_pci_device(host.root(), at)),
        pci_address,
        exports_dmabuf,
        peer_memory_module: gpu::peer_memory_module(host.root(), vendor),
    };
    let listed = if host.is_live() {
        let live = |it: &gpu::Gpu| {
            describe(it.describe(), it.vendor(), it.pci_address(), Some(it.supports_dmabuf()))
        };
        gpu::list().map(|gpus| gpus.iter().map(live).collect())
    } else {
        let copied = |PciGpu { address, is_nvidia }| {
            let (name, vendor) =
                if is_nvidia { ("NVIDIA GPU", Vendor::Nvidia) } else { ("AMD GPU", Vendor::Amd) };
            describe(name.into(), vendor, Some(address), None)
        };
        Ok(pci_gpus(host.root()).into_iter().map(copied).collect())
    };
    let broken_driver = listed.as_ref().err().map(ToString::to_string);
    Gpus { all: listed.unwrap_or_default(), broken_driver }
}
