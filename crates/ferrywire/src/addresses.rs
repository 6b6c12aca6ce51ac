//! This host's addresses as they are now: links come up long after an engine has started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_host::Interface;
use ferrywire_sys::sync::lock;

/// How often open connections look for new interfaces.
const STAYS_FRESH: Duration = Duration::from_secs(1);

/// The same allocation for as long as nothing changes.
pub(crate) type Interfaces = Arc<[Interface]>;

#[derive(Default)]
pub(crate) struct Addresses {
    /// What the listeners are bound to, wildcards included.
    bound: Vec<SocketAddr>,
    known: Mutex<Option<(Duration, Interfaces)>>,
}

impl Addresses {
    pub fn new(bound: Vec<SocketAddr>) -> Self {
        Self { bound, known: Mutex::default() }
    }

    pub fn has_wildcard(&self) -> bool {
        self.bound.iter().any(|bound| bound.ip().is_unspecified())
    }

    /// Every address that reaches the listeners now, with no wildcard.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        let interfaces = if self.has_wildcard() { ferrywire_host::addressed() } else { Vec::new() };
        self.sockets_on(&interfaces)
    }

    pub fn sockets_on(&self, interfaces: &[Interface]) -> Vec<SocketAddr> {
        let one = |&bound: &SocketAddr| {
            if bound.ip().is_unspecified() { expand(bound, interfaces) } else { vec![bound] }
        };
        self.bound.iter().flat_map(one).collect()
    }

    /// The interfaces as they were at most a second ago.
    pub fn interfaces(&self, now: Duration) -> Interfaces {
        let mut known = lock(&self.known);
        let (read_at, interfaces) =
            known.get_or_insert_with(|| (now, ferrywire_host::addressed().into()));
        if now >= *read_at + STAYS_FRESH {
            *read_at = now;
            let fresh = ferrywire_host::addressed();
            // There is always loopback, so an empty list is a failure to read it.
            if !fresh.is_empty() && fresh[..] != interfaces[..] {
                *interfaces = fresh.into();
            }
        }
        interfaces.clone()
    }
}

/// The addresses that a wildcard stands for, real NICs first. Loopback only if there is no other.
fn expand(wildcard: SocketAddr, interfaces: &[Interface]) -> Vec<SocketAddr> {
    let mut interfaces: Vec<_> =
        interfaces.iter().filter(|interface| interface.running && !interface.loopback).collect();
    interfaces.sort_by_key(|interface| {
        ["docker", "virbr", "br-", "cni"].iter().any(|kind| interface.name.starts_with(kind))
    });
    let is_usable = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => true,
        IpAddr::V6(ip) => wildcard.is_ipv6() && !ip.is_unicast_link_local(),
    };
    let addresses = interfaces.iter().flat_map(|interface| &interface.addresses);
    let mut ips: Vec<_> = addresses.map(|subnet| subnet.address).filter(is_usable).collect();
    ips.sort_by_key(|ip| ip.is_ipv4() != wildcard.is_ipv4());
    if ips.is_empty() {
        ips.push(if wildcard.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    ips.into_iter().map(|ip| SocketAddr::new(ip, wildcard.port())).collect()
}

/// The addresses for TCP rails beside the one in use: one on each further subnet that both share.
pub(crate) fn further_sockets(
    in_use: SocketAddr,
    offered: &[SocketAddr],
    interfaces: &[Interface],
) -> Vec<SocketAddr> {
    let mut rails = vec![in_use];
    let subnets = || interfaces.iter().flat_map(|interface| &interface.addresses);
    let is_own = |ip: IpAddr| subnets().any(|subnet| subnet.address == ip);
    for interface in interfaces.iter().filter(|interface| !interface.loopback) {
        let reaches =
            |to: &SocketAddr| interface.addresses.iter().any(|subnet| subnet.contains(to.ip()));
        if !rails.iter().any(reaches) {
            rails.extend(offered.iter().find(|to| reaches(to) && !is_own(to.ip())));
        }
    }
    rails.split_off(1)
}
