//! The devices that the host is shown: RDMA ports, or network interfaces where none is in use.

use std::ffi::CString;
use std::fs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::{Path, PathBuf};

use ferrywire_host::variables::{Environment, Reading, Typed, Value};
use ferrywire_host::{DeviceList, Host, Interface, Port, interfaces, lists, unquote};

use crate::numbering::{InNccl, Numbering, in_pci_order, pci_path};
use crate::{Result, Setup};

/// What NCCL assumes of an interface that does not tell its speed, in megabits a second.
const ASSUMED_SPEED: u64 = 10_000;

#[derive(Clone, PartialEq)]
pub enum Medium {
    Rdma {
        /// As the engine's device list spells it.
        port: String,
        is_ethernet: bool,
        /// With the variable that asked for it.
        partition_key: Option<(u16, String)>,
    },
    Interface,
}

#[derive(Clone, PartialEq)]
pub struct Device {
    pub name: String,
    pub pci_path: Option<PathBuf>,
    pub guid: u64,
    pub port: usize,
    /// Megabits a second.
    pub speed: u64,
    /// From `NCCL_IB_HCA`.
    pub rail: Option<i16>,
    pub plane: Option<i16>,
    pub medium: Medium,
    pub has_atomics: bool,
    /// `pci_path` is then that of the second device, by which it reaches a GPU.
    pub has_data_direct: bool,
    pub in_nccl: InNccl,
    /// Where its engine listens.
    pub(crate) address: SocketAddr,
}

impl Setup {
    /// Adds the RDMA ports to use, whose engines listen at `address`.
    pub(crate) fn add_ports(
        &mut self,
        environment: &Environment,
        address: SocketAddr,
    ) -> Result<()> {
        let options = self.settings.options()?;
        let host = Host::read(&options.sysfs);
        // FERRYWIRE_DEVICES outranks it.
        let hca = environment.typed("NCCL_IB_HCA").filter(|_| options.devices.is_none());
        if let Some(Typed { source, text }) = &hca {
            let resolved =
                lists::nccl(text, &host).map_err(|cause| format!("{source}: {cause}"))?;
            self.warnings.extend(resolved.warnings.iter().map(|it| format!("{source}: {it}")));
            self.settings =
                self.settings.clone().fallback_from("devices", resolved.devices, source);
        }

        let options = self.settings.options()?;
        let list = DeviceList::parse(options.devices.as_deref().unwrap_or_default())?;
        let selection = host.select(&list, options.gid_index);
        selection.check(&options.sources)?;
        let numbering = Numbering::read(&host, environment);
        for port in in_pci_order(&host, selection.selected().map(|choice| &choice.port)) {
            let in_nccl = numbering.compare(port, self.devices.len());
            let device = of_port(port, &host, hca.as_ref(), environment, address)?;
            self.devices.push(Device { in_nccl, ..device });
        }
        if self.devices.is_empty() && list.is_explicit() {
            let setting = options.sources.name("devices");
            let skipped = selection.skipped();
            return Err(format!("{setting} lists no usable port: {skipped}").into());
        }
        Ok(())
    }
}

/// The interfaces that `NCCL_SOCKET_IFNAME` selects, each with its best address. Never empty.
pub fn of_interfaces(environment: &Environment) -> Result<Vec<Device>> {
    let mut all = interfaces();
    let mut sources = Vec::new();
    let list = environment.typed("NCCL_SOCKET_IFNAME");
    sources.extend(list.as_ref().map(|list| list.source.clone()));
    if let Some(Reading { source, value }) = environment.get("NCCL_SOCKET_FAMILY")? {
        let ipv6 = value == Value::Choice("AF_INET6");
        all.iter_mut().for_each(|it| it.addresses.retain(|net| net.address.is_ipv6() == ipv6));
        sources.push(source);
    }
    let blamed = if sources.is_empty() { "the default".into() } else { sources.join(" with ") };
    let chosen = lists::nccl_interfaces(list.as_ref().map_or("", |list| &list.text), &all)
        .map_err(|cause| format!("{blamed}: {cause}"))?;
    let device = |(index, it)| Some(of_interface(index, it, best_address(it)?));
    Ok(chosen.iter().enumerate().filter_map(device).collect())
}

fn best_address(interface: &Interface) -> Option<SocketAddr> {
    let is_scoped = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let addresses = interface.addresses.iter().map(|subnet| subnet.address);
    match addresses.min_by_key(|ip| (is_scoped(ip), ip.is_ipv6()))? {
        ip @ IpAddr::V6(scoped) if is_scoped(&ip) => {
            let name = CString::new(interface.name.as_str()).ok()?;
            // SAFETY: `name` is a C string.
            let scope = unsafe { libc::if_nametoindex(name.as_ptr()) };
            Some(SocketAddrV6::new(scoped, 0, 0, scope).into())
        }
        ip => Some(SocketAddr::new(ip, 0)),
    }
}

fn of_interface(index: usize, interface: &Interface, address: SocketAddr) -> Device {
    Device {
        name: interface.name.clone(),
        pci_path: fs::canonicalize(format!("/sys/class/net/{}/device", interface.name)).ok(),
        // An interface has no GUID. NCCL only needs them to differ.
        guid: index as u64,
        port: 0,
        speed: if interface.speed == 0 { ASSUMED_SPEED } else { interface.speed },
        rail: None,
        plane: None,
        medium: Medium::Interface,
        has_atomics: false,
        has_data_direct: false,
        in_nccl: InNccl::Unlisted,
        address,
    }
}

fn of_port(
    port: &Port,
    host: &Host,
    hca: Option<&Typed>,
    environment: &Environment,
    address: SocketAddr,
) -> Result<Device> {
    let directory = |port: &Port| host.root().join("class/infiniband").join(&port.device.name);
    let guid = read_guid(&directory(port));
    // NCCL takes an equal GUID and port for one cable, and each function of a card has a port 1.
    let earlier = host.ports.iter().take_while(|other| other.name() != port.name());
    let siblings = earlier.filter(|other| read_guid(&directory(other)) == guid).count();
    let partition_key = match environment.get("NCCL_IB_PKEY")? {
        Some(Reading { source, value: Value::Number(index @ 1..) }) => {
            let lacks = || format!("{source}: {} has no partition key {index}", port.name());
            Some((port.partition_key(index as u32).ok_or_else(lacks)?, source))
        }
        _ => None,
    };
    let [rail, plane] = hca.and_then(|hca| rail_and_plane(hca, port, host)).unwrap_or_default();
    Ok(Device {
        name: port.device.name.clone(),
        pci_path: pci_path(host, port),
        guid,
        port: siblings + 1,
        speed: if port.speed == 0 { ASSUMED_SPEED } else { port.speed },
        rail,
        plane,
        medium: Medium::Rdma {
            port: format!("{}:{}", port.device.name, port.number),
            is_ethernet: port.is_ethernet(),
            partition_key,
        },
        has_atomics: false,
        has_data_direct: false,
        in_nccl: InNccl::Unlisted,
        address,
    })
}

/// The card's GUID, as NCCL reports it: the bytes in network order.
fn read_guid(directory: &Path) -> u64 {
    let read = |file| {
        let text = fs::read_to_string(directory.join(file)).ok()?;
        u64::from_str_radix(&text.trim().replace(':', ""), 16).ok().filter(|&guid| guid != 0)
    };
    read("sys_image_guid").or_else(|| read("node_guid")).unwrap_or(0).to_be()
}

/// The third and fourth fields of the first item that names `port`.
fn rail_and_plane(hca: &Typed, port: &Port, host: &Host) -> Option<[Option<i16>; 2]> {
    let text = unquote(&hca.text);
    let (sign, items) = text.strip_prefix('=').map_or(("", text), |items| ("=", items));
    let item = items.split(',').find(|item| {
        lists::nccl(&format!("{sign}{item}"), host).is_ok_and(|it| {
            it.devices.is_explicit() && it.devices.allows(&port.device.name, port.number)
        })
    })?;
    Some([2, 3].map(|field| item.split(':').nth(field)?.trim().parse().ok()))
}
