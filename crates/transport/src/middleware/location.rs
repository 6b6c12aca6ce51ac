//! Where a library's port is on this host: its RDMA port or its interface.

use std::net::IpAddr;
use std::path::PathBuf;

use ferrywire_host::{DeviceList, Host, Interface, Location, Subnet};

use crate::coverage::{HUGE_PAGES, Reach};
use crate::{Address, Error, ErrorKind, Memory, Options, Port, Result};

pub struct PortLocation {
    port: Port,
    rdma: Option<ferrywire_host::Port>,
    /// Where its NIC is on the PCI bus.
    pub place: Option<Location>,
    sysfs: PathBuf,
}

impl PortLocation {
    /// Without a subnet, the port pairs with any other of its class.
    pub fn new(
        name: String,
        class: String,
        subnet: Option<Subnet>,
        rdma: Option<ferrywire_host::Port>,
        options: &Options,
    ) -> Self {
        let address = match subnet {
            Some(subnet) => {
                let (address, prefix) = subnet.mapped();
                let family = if address.to_ipv4_mapped().is_some() { "IPv4" } else { "IPv6" };
                Address { bytes: address.octets(), prefix, class: format!("{class}, {family}") }
            }
            None => Address { bytes: [0; 16], prefix: 0, class },
        };
        let speed = rdma.as_ref().map_or(0, |port| port.speed);
        Self {
            port: Port { name, speed, addresses: vec![address] },
            place: rdma.as_ref().map(|port| port.device.location.clone()),
            rdma,
            sysfs: options.sysfs.clone(),
        }
    }

    pub fn name(&self) -> &str {
        &self.port.name
    }

    pub fn has_class(&self, class: &str) -> bool {
        self.port.addresses.iter().any(|address| address.class == class)
    }

    /// The port in its present state.
    pub fn port(&self) -> Port {
        let mut port = self.port.clone();
        if !self.is_up() {
            port.addresses.clear();
        }
        port
    }

    fn is_up(&self) -> bool {
        self.rdma.as_ref().is_none_or(ferrywire_host::Port::is_active_now)
    }

    pub fn reach(&self, memory: &Memory) -> Reach {
        let location = match &memory.device {
            Some(device) => (device.pci_address())
                .map_or_else(Location::default, |pci| Location::of_pci_device(&self.sysfs, &pci)),
            None => Location::of_memory(memory.address),
        };
        let distance = self.place.as_ref().map_or(0, |place| location.distance(place) as u8);
        Reach { distance, is_up: self.is_up() }
    }
}

/// The entries of one class in sysfs.
pub fn devices(options: &Options, class: &str) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
    options.sysfs.join("class").join(class).read_dir().into_iter().flatten().flatten()
}

pub fn has_soft_roce(options: &Options) -> bool {
    devices(options, "infiniband").any(|device| device.path().join("parent").exists())
}

pub fn device_list(options: &Options) -> Result<DeviceList> {
    DeviceList::parse(options.devices.as_deref().unwrap_or_default()).map_err(|cause| {
        Error::new(ErrorKind::Setting, format!("{}: {cause}", options.sources.name("devices")))
    })
}

/// The RDMA ports that the settings select.
pub fn selected_ports(options: &Options) -> Result<Vec<ferrywire_host::Port>> {
    let selection = Host::read(&options.sysfs).select(&device_list(options)?, options.gid_index);
    selection
        .check(&options.sources)
        .map_err(|cause| Error::new(ErrorKind::Setting, cause.to_string()))?;
    Ok(selection.selected().map(|choice| choice.port.clone()).collect())
}

/// The interface that has `address`, and its subnet there.
pub fn interface_of(address: IpAddr) -> Option<(Interface, Subnet)> {
    let address = address.to_canonical();
    ferrywire_host::interfaces().into_iter().find_map(|interface| {
        let has = |subnet: &&Subnet| {
            subnet.address == address || interface.loopback && subnet.contains(address)
        };
        let prefix = interface.addresses.iter().find(has)?.prefix;
        Some((interface, Subnet { address, prefix }))
    })
}

/// The error for a failed registration, with the limits that may be the cause.
pub fn registration_failed(nic: &str, len: usize, is_on_host: bool, cause: &str) -> Error {
    let mut message = format!("{nic}: registering {len} bytes: {cause}");
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Memlock).current {
        message += &format!(
            "; this process may lock {limit} bytes (raise that with `ulimit -l unlimited`)"
        );
    }
    Error::failed(if is_on_host { format!("{message}. {HUGE_PAGES}") } else { message })
}

/// The error for memory that a library cannot register safely, and that the stream carries instead.
pub fn left_to_the_stream(nic: &str, why: &str) -> Error {
    Error::new(ErrorKind::Absent, format!("{nic}: {why}"))
}
