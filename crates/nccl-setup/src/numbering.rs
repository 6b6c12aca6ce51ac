//! How NCCL's own back ends number the RDMA ports.
//!
//! NCCL keeps one topology node for each device name, and the network plugin writes its number
//! there last. NCCL's GPU-initiated and one-sided back ends then take that number for their own.

use std::fs;
use std::path::PathBuf;

use ferrywire_host::variables::Environment;
use ferrywire_host::{DeviceList, Host, Port, lists};

/// What NCCL's own back ends make of one of the plugin's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InNccl {
    Unlisted,
    SameNumber,
    OtherNumber,
}

/// The ports that NCCL lists, in its order.
pub struct Numbering<'a>(Vec<&'a Port>);

impl<'a> Numbering<'a> {
    pub fn read(host: &'a Host, environment: &Environment) -> Self {
        let is_disabled = environment.number("NCCL_IB_DISABLE").is_ok_and(|it| it > Some(0));
        let allowed = match environment.typed("NCCL_IB_HCA") {
            Some(hca) => lists::nccl(&hca.text, host).ok().map(|it| it.devices),
            None => Some(DeviceList::default()),
        };
        let Some(allowed) = allowed.filter(|_| !is_disabled) else { return Self(Vec::new()) };
        let is_listed = |port: &&Port| {
            port.is_active()
                && ["InfiniBand", "Ethernet"].contains(&port.link_layer.as_str())
                && allowed.allows(&port.device.name, port.number)
        };
        Self(in_pci_order(host, host.ports.iter().filter(is_listed)))
    }

    /// For the port that is the plugin's device `number`.
    pub fn compare(&self, port: &Port, number: usize) -> InNccl {
        let is_it = |other: &&Port| other.name() == port.name();
        let Some(among_all) = self.0.iter().position(is_it) else { return InNccl::Unlisted };
        // The GPU-initiated back end counts ConnectX ports alone.
        let is_connectx = |it: &&&Port| it.device.driver.as_deref() == Some("mlx5_core");
        let among_connectx = self.0.iter().filter(is_connectx).position(is_it);
        if among_all == number && among_connectx.is_none_or(|it| it == number) {
            InNccl::SameNumber
        } else {
            InNccl::OtherNumber
        }
    }
}

/// By PCI address, and those without one last.
pub fn in_pci_order<'a>(host: &Host, ports: impl Iterator<Item = &'a Port>) -> Vec<&'a Port> {
    let mut ports: Vec<_> = ports.collect();
    ports.sort_by_cached_key(|port| {
        let address = pci_path(host, port).and_then(|path| Some(path.file_name()?.to_owned()));
        // A domain may have more than four digits.
        (address.as_ref().map_or(usize::MAX, |it| it.len()), address)
    });
    ports
}

pub fn pci_path(host: &Host, port: &Port) -> Option<PathBuf> {
    let directory = host.root().join("class/infiniband").join(&port.device.name);
    fs::canonicalize(directory.join("device")).ok()
}
