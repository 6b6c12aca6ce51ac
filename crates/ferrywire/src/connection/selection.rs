//! Agreeing on a transport: the dialler tries each that both ends have until one's rail works.

use std::net::SocketAddr;
use std::sync::Arc;

use ferrywire_host::DeviceList;
use ferrywire_transport::Port;

use super::Connection;
use super::control::Control;
use super::ordered::OnAnswer;
use super::wire::Violation;
use crate::introduction::Introduction;
use crate::providers::{Provider, Providers, TCP};
use crate::{Error, ErrorKind};

/// A transport that both ends have.
pub struct Choice {
    pub name: &'static str,
    /// `None` for `tcp`.
    pub provider: Option<Arc<Provider>>,
    pub remote_ports: Vec<Port>,
}

/// What only the dialling end knows.
pub struct Plan {
    /// The address of the handshake socket, then any others that are known to be TCP rails.
    pub sockets: Vec<SocketAddr>,
    /// Every address on which the peer listens.
    pub offered: Vec<SocketAddr>,
    /// Limits the local ports.
    pub devices: Option<DeviceList>,
    /// Transports that this end would have preferred, and why the peer cannot use them.
    pub lacking: Vec<PassedOver>,
}

pub struct PassedOver {
    pub name: &'static str,
    pub reason: String,
    /// Expected, and so no cause for a warning.
    pub by_nature: bool,
}

/// The transports of both ends in this end's order, or an error that shows both lists.
pub fn common_transports(
    ours: &Providers,
    address: &str,
    theirs: &Introduction,
) -> Result<Vec<Choice>, String> {
    let shared = |&name: &&'static str| {
        let (_, ports) = theirs.transports.iter().find(|(other, _)| other == name)?;
        Some(Choice { name, provider: ours.get(name).cloned(), remote_ports: ports.clone() })
    };
    let common: Vec<_> = ours.usable.iter().filter_map(shared).collect();
    if !common.is_empty() {
        return Ok(common);
    }
    let their_names: Vec<_> = theirs.transports.iter().map(|(name, _)| name.as_str()).collect();
    let here = ours
        .unusable
        .iter()
        .map(|(name, why)| format!("; {name} does not work at {address}: {why}"));
    let there = theirs
        .unusable
        .iter()
        .map(|(name, why)| format!("; {name} does not work at {}: {why}", theirs.address));
    Err(format!(
        "no transport in common: {address} has {}, and {} has {}{}",
        ours.usable.join(", "),
        theirs.address,
        their_names.join(", "),
        here.chain(there).collect::<String>(),
    ))
}

impl Connection {
    /// Starts on the next transport, or gives up if there is none.
    pub(super) fn try_next_transport(&mut self) {
        let Some(dialler) = &mut self.dialler else { return };
        let next = dialler.trying.map_or(0, |last| last + 1);
        let Some(choice) = self.common.get(next) else {
            // A peer that has just exited fails every rail too, so it is first asked for an answer.
            dialler.drop_port_slots();
            return self.tell_then(&Control::AskPorts, OnAnswer::Unreachable);
        };
        dialler.trying = Some(next);
        if choice.name == TCP { self.select() } else { self.plan_rails() }
    }

    /// The peer is alive, and no transport reaches it.
    pub(super) fn give_up(&mut self) {
        let passed_over = self.dialler.iter().flat_map(|dialler| &dialler.plan.lacking);
        let reasons = passed_over.map(|over| format!("{}: {}", over.name, over.reason));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        self.say_goodbye(&format!("no transport works ({reasons})"));
        let message = format!("no transport reaches peer {} ({reasons})", self.peer());
        self.end(Error::new(ErrorKind::Unsupported, message));
    }

    pub(super) fn pass_over(&mut self, reason: String, by_nature: bool) {
        let Some(dialler) = &mut self.dialler else { return };
        let Some(choice) = dialler.trying.map(|index| &self.common[index]) else { return };
        dialler.plan.lacking.push(PassedOver { name: choice.name, reason, by_nature });
        self.try_next_transport();
    }

    /// Settles on the transport being tried.
    pub(super) fn select(&mut self) {
        let Some(dialler) = &self.dialler else { return };
        let Some(index) = dialler.trying else { return };
        let (peer, name) = (self.peer(), self.common[index].name);
        for PassedOver { name: other, reason, by_nature } in &dialler.plan.lacking {
            if *by_nature {
                tracing::debug!("peer {peer}: using {name}, not {other}: {reason}");
            } else {
                tracing::warn!("peer {peer}: using {name}, not {other}: {reason}");
            }
        }
        self.adopt(index);
        if name == TCP {
            self.plan_rails();
            self.watch_interfaces();
        }
        self.tell_then(&Control::Selected { transport: name.to_owned() }, OnAnswer::Established);
    }

    pub(super) fn selection_arrived(&mut self, name: &str) -> Result<(), Violation> {
        let index = self.common.iter().position(|choice| choice.name == name);
        let is_expected = self.dialler.is_none() && self.selected.is_none();
        self.adopt(index.filter(|_| is_expected).ok_or("a transport that was not agreed")?);
        self.establish();
        Ok(())
    }

    fn adopt(&mut self, index: usize) {
        let choice = &self.common[index];
        (self.selected, self.provider) = (Some(choice.name), choice.provider.clone());
        self.choose_active();
    }

    pub(super) fn establish(&mut self) {
        tracing::debug!("peer {}: connected over {}", self.peer(), self.active);
        self.effects().established = self.selected;
    }
}
