//! The devices that the host is shown: RDMA ports, or network interfaces where none is in use.

use std::ffi::CString;
use std::fs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::{Path, PathBuf};

use ferrywire::Settings;
use ferrywire_host::{DeviceList, Host, Interface, Port, interfaces, lists};
use ferrywire_transport::gpu;

use crate::config::{Variable, Variables};
use crate::failure::{Failure, Result};

/// What NCCL assumes of an interface that does not tell its speed, in megabits a second.
const ASSUMED_SPEED: u64 = 10_000;

#[derive(Clone, PartialEq)]
pub enum Medium {
    Rdma {
        /// As the engine's device list spells it.
        port: String,
        is_ethernet: bool,
        partition_key: Option<String>,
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
    /// Where its engine listens.
    address: SocketAddr,
}

/// This host's physical devices. `settings` gains the list of ports that they were chosen by.
pub fn discover(variables: &Variables<'_>, settings: &mut Settings) -> Result<Vec<Device>> {
    let sockets = sockets(variables)?;
    let options = settings.options().map_err(Failure::usage)?;
    let named = settings.transport_names().map_err(Failure::usage)?;
    if named.is_none_or(|names| names.iter().any(|name| !["shm", "tcp"].contains(name))) {
        let host = Host::read(&options.sysfs);
        // FERRYWIRE_DEVICES outranks it.
        let hca = variables.get("IB_HCA").filter(|_| options.devices.is_none());
        let list = match &hca {
            Some(hca) => resolve(hca, &host)?,
            None => DeviceList::parse(options.devices.as_deref().unwrap_or_default())
                .map_err(Failure::usage)?,
        };
        *settings = settings.clone().fallback("devices", &list);
        let selection = host.select(&list, options.gid_index);
        selection.check(&options.sources).map_err(Failure::usage)?;
        let ports = selection.selected().map(|choice| &choice.port);
        let devices = ports.map(|port| of_port(port, &host, hca.as_ref(), variables, sockets[0].1));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        if !devices.is_empty() {
            return Ok(devices);
        } else if list.is_explicit() {
            let variable = hca.map_or("FERRYWIRE_DEVICES".into(), |hca| hca.name);
            let skipped = selection.skipped();
            return Err(Failure::usage(format_args!("{variable} lists no usable port: {skipped}")));
        }
    }
    Ok(sockets.iter().enumerate().map(|(index, it)| of_interface(index, &it.0, it.1)).collect())
}

fn resolve(hca: &Variable, host: &Host) -> Result<DeviceList> {
    let resolved = lists::nccl(&hca.text, host).map_err(|cause| hca.blame(cause))?;
    for warning in resolved.warnings {
        tracing::warn!("{}: {warning}", hca.name);
    }
    Ok(resolved.devices)
}

/// The interfaces that `NCCL_SOCKET_IFNAME` selects, each with its best address. Never empty.
fn sockets(variables: &Variables<'_>) -> Result<Vec<(Interface, SocketAddr)>> {
    let mut all = interfaces();
    if let Some(ipv6) = variables.wants_ipv6()? {
        all.iter_mut().for_each(|it| it.addresses.retain(|net| net.address.is_ipv6() == ipv6));
    }
    let list = variables.get("SOCKET_IFNAME");
    let list = list.unwrap_or(Variable { name: "NCCL_SOCKET_IFNAME".into(), text: String::new() });
    let chosen = lists::nccl_interfaces(&list.text, &all).map_err(|cause| list.blame(cause))?;
    Ok(chosen.into_iter().filter_map(|it| Some((it.clone(), best_address(&it)?))).collect())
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
        address,
    }
}

fn of_port(
    port: &Port,
    host: &Host,
    hca: Option<&Variable>,
    variables: &Variables<'_>,
    address: SocketAddr,
) -> Result<Device> {
    let directory = |port: &Port| host.root().join("class/infiniband").join(&port.device.name);
    let guid = read_guid(&directory(port));
    // NCCL takes an equal GUID and port for one cable, and each function of a card has a port 1.
    let earlier = host.ports.iter().take_while(|other| other.name() != port.name());
    let siblings = earlier.filter(|other| read_guid(&directory(other)) == guid).count();
    let partition_key = variables.number("IB_PKEY", 0..=0xffff)?.filter(|&index| index > 0);
    let partition_key = partition_key.map(|index| {
        let path = directory(port).join(format!("ports/{}/pkeys/{index}", port.number));
        fs::read_to_string(path).map(|text| text.trim().to_owned()).map_err(|cause| {
            let port = port.name();
            Failure::usage(format_args!(
                "NCCL_IB_PKEY: {port} has no partition key {index}: {cause}"
            ))
        })
    });
    let [rail, plane] = hca.and_then(|hca| rail_and_plane(hca, port, host)).unwrap_or_default();
    Ok(Device {
        name: port.device.name.clone(),
        pci_path: fs::canonicalize(directory(port).join("device")).ok(),
        guid,
        port: siblings + 1,
        speed: if port.speed == 0 { ASSUMED_SPEED } else { port.speed },
        rail,
        plane,
        medium: Medium::Rdma {
            port: format!("{}:{}", port.device.name, port.number),
            is_ethernet: port.is_ethernet(),
            partition_key: partition_key.transpose()?,
        },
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
fn rail_and_plane(hca: &Variable, port: &Port, host: &Host) -> Option<[Option<i16>; 2]> {
    let text = hca.text.trim().trim_matches(['"', '\'']);
    let (sign, items) = text.strip_prefix('=').map_or(("", text), |items| ("=", items));
    let item = items.split(',').find(|item| {
        lists::nccl(&format!("{sign}{item}"), host).is_ok_and(|it| {
            it.devices.is_explicit() && it.devices.allows(&port.device.name, port.number)
        })
    })?;
    Some([2, 3].map(|field| item.split(':').nth(field)?.trim().parse().ok()))
}

/// The settings of an engine that stripes over `members`, for a communicator's traffic class.
pub fn settings_for(members: &[&Device], mut settings: Settings, class: Option<u8>) -> Settings {
    let mut addresses: Vec<_> = members.iter().map(|device| device.address.to_string()).collect();
    addresses.dedup();
    settings = settings.fallback("listen", addresses.join(","));
    let mut ports = Vec::new();
    for device in members {
        let Medium::Rdma { port, is_ethernet, partition_key } = &device.medium else { continue };
        ports.push(port.as_str());
        if let Some(key) = partition_key {
            settings = settings.fallback("partition_key", key);
        }
        let setting = if *is_ethernet { "traffic_class" } else { "service_level" };
        if let Some(class) = class.filter(|_| settings.value(setting).is_none()) {
            settings = settings.fallback(setting, class);
        }
    }
    if ports.is_empty() { settings } else { settings.set("devices", ports.join(",")) }
}

/// Whether `device` can move GPU memory at all, and whether it can by dma-buf.
pub fn gpu_support(device: &Device, settings: &Settings) -> (bool, bool) {
    let gpus = if gpu::loaded() { gpu::list().unwrap_or_default() } else { Vec::new() };
    let Some(first) = gpus.first() else { return (false, false) };
    let by_dma_buf = gpus.iter().all(|gpu| gpu.supports_dmabuf());
    let sysfs = settings.options().unwrap_or_default().sysfs;
    let by_copy = device.medium == Medium::Interface;
    (by_copy || by_dma_buf || gpu::peer_memory_module(&sysfs, first.vendor()).is_some(), by_dma_buf)
}
