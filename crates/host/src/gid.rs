//! GID tables, and the order in which their entries are worth trying.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use crate::{Fabric, Interface, Subnet, sysfs};

/// Where no interface gives an IPv4 prefix. It is narrow, so that rails are not taken for one subnet.
const ASSUMED_IPV4_PREFIX: u8 = 26;

/// A queue pair names its GID with one byte, though a table may be longer.
const ADDRESSABLE_SLOTS: u32 = 256;

/// A GID's protocol, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GidType {
    RoceV2,
    /// The kernel also gives this type to InfiniBand, iWARP and EFA entries.
    RoceV1,
}

/// How far a RoCE address reaches, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GidScope {
    Ipv4,
    Ipv6,
    Ipv4LinkLocal,
    Ipv6LinkLocal,
}

impl GidScope {
    pub fn is_link_local(self) -> bool {
        matches!(self, Self::Ipv4LinkLocal | Self::Ipv6LinkLocal)
    }
}

impl fmt::Display for GidScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ipv4 => "routable IPv4",
            Self::Ipv6 => "routable IPv6",
            Self::Ipv4LinkLocal => "link-local IPv4",
            Self::Ipv6LinkLocal => "link-local IPv6",
        })
    }
}

impl fmt::Display for GidType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::RoceV2 { "RoCE v2" } else { "RoCE v1" })
    }
}

/// A filled slot of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Indices move when interfaces come and go: see [`crate::Port::present_index`].
    pub index: u32,
    pub address: Ipv6Addr,
    pub kind: GidType,
    /// `None` on InfiniBand and iWARP, and for another network namespace's entry.
    pub netdev: Option<String>,
    /// The prefix that the live interface gives this address.
    pub known_prefix: Option<u8>,
}

impl Gid {
    pub fn scope(&self) -> GidScope {
        match self.address.to_canonical() {
            IpAddr::V4(address) if address.is_link_local() => GidScope::Ipv4LinkLocal,
            IpAddr::V4(_) => GidScope::Ipv4,
            IpAddr::V6(address) if address.is_unicast_link_local() => GidScope::Ipv6LinkLocal,
            IpAddr::V6(_) => GidScope::Ipv6,
        }
    }

    /// The subnet, with an assumed prefix where [`Gid::known_prefix`] has none.
    pub fn subnet(&self) -> Subnet {
        let prefix = self.known_prefix.unwrap_or(match self.scope() {
            GidScope::Ipv4 => ASSUMED_IPV4_PREFIX,
            GidScope::Ipv4LinkLocal => 16,
            GidScope::Ipv6 | GidScope::Ipv6LinkLocal => 64,
        });
        Subnet { address: self.address.to_canonical(), prefix }
    }

    /// Only GIDs of one class talk to each other, as in "RoCE v2, IPv4".
    pub fn class(&self, fabric: Fabric) -> String {
        match (fabric, self.scope()) {
            (Fabric::Roce, GidScope::Ipv4 | GidScope::Ipv4LinkLocal) => {
                format!("{}, IPv4", self.kind)
            }
            (Fabric::Roce, GidScope::Ipv6) => format!("{}, IPv6", self.kind),
            (Fabric::Roce, scope) => format!("{}, {scope}", self.kind),
            _ => fabric.to_string(),
        }
    }

    pub(crate) fn rank(&self) -> impl Ord + use<> {
        (self.netdev.is_none(), self.kind, self.scope(), self.index)
    }

    /// The first test of [`Gid::rank`] by which this entry beats the runner-up.
    pub(crate) fn advantage(&self, over: &Gid) -> String {
        let other = over.index;
        if self.netdev.is_some() != over.netdev.is_some() {
            format!("index {other} belongs to another network namespace")
        } else if self.kind != over.kind {
            format!("index {other} is only {}", over.kind)
        } else if self.scope() != over.scope() {
            format!("index {other} is {}", over.scope())
        } else {
            format!("index {other} is as good but comes later")
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.to_canonical().fmt(f)
    }
}

/// The floating LID in an InfiniBand GID, by which routers reach its port from other subnets. The
/// prefix has it in its third group, and the subnet's number in its fourth.
pub(crate) fn floating_lid(gid: Ipv6Addr) -> Option<u16> {
    let [_, _, lid, _, guid @ ..] = gid.segments();
    // An empty slot keeps the prefix.
    (lid != 0 && guid != [0; 4]).then_some(lid)
}

/// The LID to send to in place of the remote port's own, if an InfiniBand router lies between.
pub fn router_lid(local: Ipv6Addr, remote: Ipv6Addr) -> Option<u16> {
    floating_lid(remote).filter(|_| local.segments()[3] != remote.segments()[3])
}

pub(crate) fn read_table(port: &Path, interfaces: &[Interface]) -> Vec<Gid> {
    (0..ADDRESSABLE_SLOTS).filter_map(|index| read_slot(port, index, interfaces)).collect()
}

pub(crate) fn read_slot(port: &Path, index: u32, interfaces: &[Interface]) -> Option<Gid> {
    let address: Ipv6Addr = sysfs::number(port.join(format!("gids/{index}")))?;
    // An empty InfiniBand slot keeps the subnet prefix, with no GUID after it.
    if address.is_unspecified() || address == Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0) {
        return None;
    }
    let kind = match sysfs::text(port.join(format!("gid_attrs/types/{index}"))).as_deref() {
        Some("RoCE v2") => GidType::RoceV2,
        _ => GidType::RoceV1,
    };
    let netdev = sysfs::text(port.join(format!("gid_attrs/ndevs/{index}")));
    let known_prefix = interfaces
        .iter()
        .filter(|interface| Some(&interface.name) == netdev.as_ref())
        .flat_map(|interface| &interface.addresses)
        .find(|subnet| subnet.address == address.to_canonical())
        .map(|subnet| subnet.prefix);
    Some(Gid { index, address, kind, netdev, known_prefix })
}
