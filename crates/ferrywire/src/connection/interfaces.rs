//! Giving a TCP connection a rail on each link that both hosts have, whenever that link comes up.
//!
//! The listener tells of its addresses in a list of ports, each named by one address.

use std::sync::Arc;

use ferrywire_transport::Port;

use super::Connection;
use super::control::Control;
use crate::addresses::further_sockets;
use crate::providers::TCP;

impl Connection {
    /// Call on each tick, and when the peer's addresses have changed.
    pub(super) fn watch_interfaces(&mut self) {
        let has_choice = match &self.dialler {
            Some(dialler) => {
                let is_remote = |to: &std::net::SocketAddr| !to.ip().to_canonical().is_loopback();
                dialler.plan.offered.len() > 1
                    && dialler.plan.sockets.first().is_some_and(is_remote)
            }
            None => self.node.addresses.has_wildcard(),
        };
        if !has_choice || self.selected != Some(TCP) {
            return;
        }
        let interfaces = self.node.addresses.interfaces(self.node.clock.now());
        let last = self.interfaces.replace(interfaces.clone());
        if last.is_some_and(|last| Arc::ptr_eq(&last, &interfaces)) {
            return;
        }
        if let Some(dialler) = &mut self.dialler {
            let plan = &dialler.plan;
            dialler.aim_sockets(&further_sockets(plan.sockets[0], &plan.offered, &interfaces));
        } else {
            let sockets = self.node.addresses.sockets_on(&interfaces);
            let names = sockets.iter().map(ToString::to_string);
            let ports = names.map(|name| Port { name, speed: 0, addresses: Vec::new() });
            self.tell(&Control::Ports(ports.collect()));
        }
    }

    pub(super) fn sockets_offered(&mut self, ports: &[Port]) {
        if let Some(dialler) = &mut self.dialler {
            dialler.plan.offered = ports.iter().filter_map(|port| port.name.parse().ok()).collect();
            self.interfaces = None;
            self.watch_interfaces();
        }
    }
}
