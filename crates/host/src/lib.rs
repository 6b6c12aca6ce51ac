//! What a machine has, and which of it to use. Internal to ferrywire: no stable API.
//!
//! [`Host::read`] reads a sysfs tree, live or copied, and [`Host::select`] chooses among its ports.
//! [`variables`] is the table of every variable that ferrywire reads.

mod gid;
mod interface;
pub mod lists;
mod port;
mod select;
mod sysfs;
pub mod text;
mod topology;
pub mod variables;

use std::fmt;
use std::path::{Path, PathBuf};

pub use gid::{Gid, GidScope, GidType, router_lid};
pub use interface::{Interface, Subnet, addressed, interfaces};
pub use lists::DeviceList;
pub use port::{Device, Fabric, Port};
pub use select::{Choice, Selection, Verdict};
pub use text::unquote;
pub use topology::{Distance, Location, PciGpu, numa_node_of, numa_nodes, pci_gpus};

pub type Result<T> = std::result::Result<T, Error>;

/// A setting that is malformed or contradicts this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// A machine's RDMA ports at one moment.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
    /// In the order that people count them: `mlx5_2` before `mlx5_10`.
    pub ports: Vec<Port>,
}

impl Host {
    /// Reads the tree at `root`, which stands for `/sys`. What cannot be read is left out.
    pub fn read(root: impl AsRef<Path>) -> Self {
        Self::read_listed(root, &DeviceList::default())
    }

    /// The same, but quicker: the ports that `devices` leaves out are given no GIDs.
    pub fn read_listed(root: impl AsRef<Path>, devices: &DeviceList) -> Self {
        let root = root.as_ref();
        Self { root: root.to_owned(), ports: port::read_all(root, devices) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether the tree is this machine's own, and no copy.
    pub fn is_live(&self) -> bool {
        sysfs::is_live(&self.root)
    }

    pub fn device_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.ports.iter().map(|port| port.device.name.as_str()).collect();
        names.dedup();
        names
    }

    /// The end of an error about a device list.
    pub fn inventory(&self) -> String {
        match self.device_names().join(", ") {
            names if names.is_empty() => "this host has no RDMA device".into(),
            names => format!("this host has {names}"),
        }
    }
}
