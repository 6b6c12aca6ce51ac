//! RDMA devices and their ports.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use crate::{DeviceList, Gid, GidType, Interface, Location, gid, interface, sysfs};

/// The kind of network behind a port. Ports of different kinds never reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fabric {
    InfiniBand,
    Roce,
    OmniPath,
    Iwarp,
    /// EFA, usNIC and the like.
    Other,
}

impl Fabric {
    /// Whether plain verbs can connect queue pairs on it. The others need libfabric.
    pub fn suits_verbs(self) -> bool {
        matches!(self, Self::InfiniBand | Self::Roce | Self::OmniPath)
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::OmniPath => "Omni-Path",
            Self::Iwarp => "iWARP",
            Self::Other => "EFA or other",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    /// The kernel driver, as in `mlx5_core`.
    pub driver: Option<String>,
    /// Its file in `/dev/infiniband`, as in `uverbs0`.
    pub node: Option<String>,
    pub location: Location,
}

#[derive(Clone, Debug)]
pub struct Port {
    root: PathBuf,
    pub device: Device,
    pub number: u8,
    /// As in `ACTIVE`, `DOWN` and `INIT`.
    pub state: String,
    /// As in `LinkUp`, `Polling` and `Disabled`.
    pub physical_state: String,
    /// `InfiniBand`, `Ethernet` or `Unknown`.
    pub link_layer: String,
    pub fabric: Fabric,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// The filled slots, by index.
    pub gids: Vec<Gid>,
}

impl Port {
    /// As in `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name, self.number)
    }

    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    /// Asks the kernel again, which is far quicker than [`Self::reread`].
    pub fn is_active_now(&self) -> bool {
        sysfs::label(directory(&self.root, &self.device.name, self.number).join("state"))
            == "ACTIVE"
    }

    pub fn is_ethernet(&self) -> bool {
        self.link_layer == "Ethernet"
    }

    pub fn gid(&self, index: u32) -> Option<&Gid> {
        self.gids.iter().find(|gid| gid.index == index)
    }

    /// The GIDs to try, best first; none if the port is unusable.
    ///
    /// A `forced` index is the only one tried. If its slot is empty an Ethernet port is unusable,
    /// while any other keeps index 0: job scripts written for RoCE also run on InfiniBand.
    pub fn ranked_gids(&self, forced: Option<u32>) -> Vec<Gid> {
        if !self.is_active() {
            return Vec::new();
        }
        match forced.map(|index| self.gid(index)) {
            Some(Some(gid)) => vec![gid.clone()],
            _ if !self.is_ethernet() => {
                self.routable_gid().into_iter().chain(self.gid(0)).cloned().collect()
            }
            Some(None) => Vec::new(),
            None => {
                let mut gids = self.gids.clone();
                gids.sort_by_key(Gid::rank);
                gids
            }
        }
    }

    /// Where routers join InfiniBand subnets, the subnet manager puts the GID for them in slot 1.
    fn routable_gid(&self) -> Option<&Gid> {
        let gid = self.gid(1).filter(|_| self.fabric == Fabric::InfiniBand)?;
        gid::floating_lid(gid.address).map(|_| gid)
    }

    /// The port as it is now, or `None` if its device has gone.
    pub fn reread(&self) -> Option<Port> {
        let port = read_port(&self.root, &self.device, self.number)?;
        Some(port.with_gids(&live_interfaces(&self.root)))
    }

    fn with_gids(self, interfaces: &[Interface]) -> Self {
        let directory = directory(&self.root, &self.device.name, self.number);
        Self { gids: gid::read_table(&directory, interfaces), ..self }
    }

    /// Where a GID is in the table now. This namespace's entry comes before another's.
    pub fn present_index(&self, address: Ipv6Addr, kind: GidType) -> Option<u32> {
        let directory = directory(&self.root, &self.device.name, self.number);
        let is_wanted = |gid: &Gid| gid.address == address && gid.kind == kind;
        // It has seldom moved, and a table has hundreds of slots.
        let known = self.gids.iter().filter(|gid| is_wanted(gid)).min_by_key(|gid| gid.rank());
        if let Some(gid) = known
            && gid::read_slot(&directory, gid.index, &[])
                .is_some_and(|now| is_wanted(&now) && now.netdev == gid.netdev)
        {
            return Some(gid.index);
        }
        let table = gid::read_table(&directory, &[]);
        table.into_iter().filter(is_wanted).min_by_key(Gid::rank).map(|gid| gid.index)
    }

    /// The partition key in a slot of the port's table, if that is filled.
    pub fn partition_key(&self, index: u32) -> Option<u16> {
        let directory = directory(&self.root, &self.device.name, self.number);
        let text = sysfs::text(directory.join(format!("pkeys/{index}")))?;
        // The top bit only tells full from limited membership.
        u16::from_str_radix(text.trim_start_matches("0x"), 16).ok().filter(|key| key & 0x7fff != 0)
    }

    /// The MTU of the interface that `gid` belongs to.
    pub fn interface_mtu(&self, gid: &Gid) -> Option<u32> {
        sysfs::number(self.interface_directory(gid)?.join("mtu"))
    }

    /// The bond that `gid`'s interface is, or is a member of.
    pub fn bond(&self, gid: &Gid) -> Option<String> {
        let interface = self.interface_directory(gid)?;
        if interface.join("bonding").is_dir() {
            return gid.netdev.clone();
        }
        let master = interface.join("master");
        sysfs::link_name(&master).filter(|_| master.join("bonding").is_dir())
    }

    /// How many physical links carry `gid`'s traffic. A bond needs a queue pair for each.
    pub fn links(&self, gid: &Gid) -> usize {
        let members =
            |bond| sysfs::text(self.root.join(format!("class/net/{bond}/bonding/slaves")));
        self.bond(gid).and_then(members).map_or(1, |members| members.split_whitespace().count())
    }

    fn interface_directory(&self, gid: &Gid) -> Option<PathBuf> {
        Some(self.root.join("class/net").join(gid.netdev.as_ref()?))
    }
}

pub(crate) fn read_all(root: &Path, devices: &DeviceList) -> Vec<Port> {
    let names = sysfs::entries(root.join("class/infiniband"));
    if names.is_empty() {
        return Vec::new();
    }
    let interfaces = live_interfaces(root);
    let verbs = root.join("class/infiniband_verbs");
    let nodes: Vec<_> = sysfs::entries(&verbs)
        .into_iter()
        .filter_map(|node| Some((sysfs::text(verbs.join(&node).join("ibdev"))?, node)))
        .collect();
    let mut ports = Vec::new();
    for name in names {
        let directory = root.join("class/infiniband").join(&name);
        let device = Device {
            driver: sysfs::link_name(directory.join("device/driver")),
            node: nodes.iter().find(|(owner, _)| *owner == name).map(|(_, node)| node.clone()),
            location: Location::of_directory(&directory.join("device")),
            name,
        };
        for number in sysfs::entries(directory.join("ports")) {
            let port = number.parse().ok().and_then(|number| read_port(root, &device, number));
            ports.extend(port.map(|port| match devices.allows(&device.name, port.number) {
                true => port.with_gids(&interfaces),
                false => port,
            }));
        }
    }
    ports
}

fn live_interfaces(root: &Path) -> Vec<Interface> {
    if sysfs::is_live(root) { interface::addressed() } else { Vec::new() }
}

fn directory(root: &Path, device: &str, number: u8) -> PathBuf {
    root.join(format!("class/infiniband/{device}/ports/{number}"))
}

fn read_port(root: &Path, device: &Device, number: u8) -> Option<Port> {
    let directory = directory(root, &device.name, number);
    if !directory.is_dir() {
        return None;
    }
    let link_layer = sysfs::text(directory.join("link_layer")).unwrap_or_else(|| "Unknown".into());
    let node_type = sysfs::label(root.join(format!("class/infiniband/{}/node_type", device.name)));
    let fabric = match (link_layer.as_str(), node_type.as_str()) {
        (_, "RNIC") => Fabric::Iwarp,
        (_, "usNIC" | "usNIC UDP") => Fabric::Other,
        ("InfiniBand", _) if device.driver.as_deref() == Some("hfi1") => Fabric::OmniPath,
        ("InfiniBand", _) => Fabric::InfiniBand,
        ("Ethernet", _) => Fabric::Roce,
        _ => Fabric::Other,
    };
    // As in "2.5 Gb/sec (1X SDR)".
    let rate = sysfs::text(directory.join("rate")).unwrap_or_default();
    let gigabits = rate.split(' ').next().and_then(|word| word.parse::<f64>().ok());
    Some(Port {
        root: root.to_owned(),
        device: device.clone(),
        number,
        state: sysfs::label(directory.join("state")),
        physical_state: sysfs::label(directory.join("phys_state")),
        link_layer,
        fabric,
        speed: (gigabits.unwrap_or(0.0) * 1000.0) as u64,
        gids: Vec::new(),
    })
}
