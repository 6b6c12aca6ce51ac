//! How far memory is from a NIC.

use std::fmt;
use std::fs;
use std::path::Path;

use crate::sysfs;

/// Nearest first; `as u8` keeps the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    Switch,
    Switches,
    HostBridge,
    NumaNode,
    Unknown,
    OtherNumaNode,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch => "same PCIe switch",
            Self::Switches => "same tree of PCIe switches",
            Self::HostBridge => "same PCIe host bridge",
            Self::NumaNode => "same NUMA node",
            Self::Unknown => "distance unknown",
            Self::OtherNumaNode => "another NUMA node",
        })
    }
}

/// Where a device or some host memory is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub numa_node: Option<u32>,
    /// The host bridge, each bridge below it, then the device. Empty for host memory.
    pci_path: Vec<String>,
}

impl Location {
    /// Of the PCI device at an address such as `0000:1b:00.0`.
    pub fn of_pci_device(root: &Path, address: &str) -> Self {
        Self::of_directory(&root.join("bus/pci/devices").join(address.to_ascii_lowercase()))
    }

    /// Of the page at `address` in this process.
    pub fn of_memory(address: usize) -> Self {
        Self::of_numa_node(numa_node_of(address))
    }

    pub fn of_numa_node(numa_node: Option<u32>) -> Self {
        Self { numa_node, pci_path: Vec::new() }
    }

    /// Of the PCI device that has this directory in sysfs.
    pub fn of_directory(device: &Path) -> Self {
        let real = fs::canonicalize(device).unwrap_or_default();
        let parts = real.iter().map(|part| part.to_string_lossy().into_owned());
        let is_host_bridge = |part: &str| part.starts_with("pci") && part.contains(':');
        Self {
            // An unknown node is -1, which does not parse.
            numa_node: sysfs::number(device.join("numa_node")),
            pci_path: parts.skip_while(|part| !is_host_bridge(part)).collect(),
        }
    }

    pub fn distance(&self, other: &Location) -> Distance {
        let shared = self.pci_path.iter().zip(&other.pci_path).take_while(|(a, b)| a == b).count();
        // Below a switch's upstream port come its downstream port and the device.
        let below = self.pci_path.len().max(other.pci_path.len()) - shared;
        match (shared, self.numa_node.zip(other.numa_node)) {
            (2.., _) if below <= 2 => Distance::Switch,
            (2.., _) => Distance::Switches,
            // Virtual machines hang the devices of every node from one host bridge.
            (_, Some((a, b))) if a != b => Distance::OtherNumaNode,
            (1, _) => Distance::HostBridge,
            (_, Some(_)) => Distance::NumaNode,
            (_, None) => Distance::Unknown,
        }
    }
}

/// The NUMA node of the page at `address`; `None` if it is not in memory or the kernel will not say.
pub fn numa_node_of(address: usize) -> Option<u32> {
    const NODE_OF_ADDRESS: usize = 1 | 2; // MPOL_F_NODE | MPOL_F_ADDR
    let mut node: libc::c_int = -1;
    // SAFETY: with no target nodes `move_pages` moves nothing. Both calls write only `node`.
    unsafe {
        let me = 0usize;
        let one = 1usize;
        let none = 0usize;
        let pages = &raw const address;
        // Some container profiles allow only the second call, which faults the page in.
        if libc::syscall(libc::SYS_move_pages, me, one, pages, none, &raw mut node, none) != 0 {
            let call = libc::SYS_get_mempolicy;
            libc::syscall(call, &raw mut node, none, none, address, NODE_OF_ADDRESS);
        }
    }
    node.try_into().ok()
}

/// The NUMA nodes' numbers, in order.
pub fn numa_nodes(root: &Path) -> Vec<u32> {
    let names = sysfs::entries(root.join("devices/system/node"));
    let mut nodes: Vec<_> =
        names.iter().filter_map(|name| name.strip_prefix("node")?.parse().ok()).collect();
    nodes.sort_unstable();
    nodes
}

/// A GPU as the PCI bus lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciGpu {
    pub address: String,
    /// If not, it is AMD's.
    pub is_nvidia: bool,
}

/// NVIDIA's and AMD's GPUs, whether or not a driver is installed.
pub fn pci_gpus(root: &Path) -> Vec<PciGpu> {
    let devices = root.join("bus/pci/devices");
    let gpu = |address: String| {
        let read = |attribute| sysfs::text(devices.join(&address).join(attribute));
        // Display controllers, and the processing accelerators that AMD's Instinct cards are.
        read("class").filter(|class| class.starts_with("0x03") || class.starts_with("0x12"))?;
        let vendor = read("vendor").filter(|vendor| vendor == "0x10de" || vendor == "0x1002")?;
        Some(PciGpu { address, is_nvidia: vendor == "0x10de" })
    };
    let mut addresses = sysfs::entries(&devices);
    addresses.sort();
    addresses.into_iter().filter_map(gpu).collect()
}
