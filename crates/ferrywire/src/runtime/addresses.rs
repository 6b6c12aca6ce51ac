//! This host's addresses as they are now: links come up long after an engine has started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_host::Interface;
use ferrywire_sys::sync::lock;

#[derive(Default)]
pub(crate) struct Addresses {
    /// What the listeners are bound to, wildcards included.
    bound: Vec<SocketAddr>,
    interfaces: Mutex<Arc<[Interface]>>,
    read_at: Mutex<Option<Duration>>,
}

impl Addresses {
    pub fn new(bound: Vec<SocketAddr>) -> Self {
        let addresses = Self { bound, ..Self::default() };
        if addresses.has_wildcard() {
            addresses.read_interfaces(Duration::ZERO);
        }
        addresses
    }

    pub fn has_wildcard(&self) -> bool {
        self.bound.iter().any(|bound| bound.ip().is_unspecified())
    }

    /// Every address that reaches the listeners, with no wildcard.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        let interfaces = self.interfaces();
        let one = |&bound: &SocketAddr| {
            if bound.ip().is_unspecified() { expand(bound, &interfaces) } else { vec![bound] }
        };
        self.bound.iter().flat_map(one).collect()
    }

    /// As they were last read.
    pub fn interfaces(&self) -> Arc<[Interface]> {
        lock(&self.interfaces).clone()
    }

    pub fn is_older(&self, age: Duration, now: Duration) -> bool {
        lock(&self.read_at).is_none_or(|read_at| now >= read_at + age)
    }

    /// The kernel may make this wait while another process changes the network.
    pub fn read_interfaces(&self, now: Duration) {
        let fresh = ferrywire_host::addressed();
        // There is always loopback, so an empty list is a failure to read it.
        if !fresh.is_empty() {
            *lock(&self.interfaces) = fresh.into();
        }
        *lock(&self.read_at) = Some(now);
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
    if in_use.ip().to_canonical().is_loopback() {
        return Vec::new();
    }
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
