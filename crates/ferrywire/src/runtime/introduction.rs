//! What this engine tells a peer of itself, and the connection that each end then starts.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use ferrywire_sys::sync::lock;
use ferrywire_transport::Link;
use ferrywire_transport::shm::SocketDir;

use super::addresses::further_sockets;
use super::connection::{Connection, Identity, Node};
use super::dial::Request;
use super::providers::Provider;
use crate::error::{Error, ErrorKind, Result};
use crate::random::random;
use crate::session::{Choice, DialPlan};
use crate::wire::control::Declined;
use crate::wire::hello::{Appendix, Features, Introduction};

/// What a handshake has settled, beside the introductions.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub version: u16,
    /// The peer's, unless it is of the first release.
    pub appendix: Option<Appendix>,
    /// The peer is in another network namespace, and was dialled at an address that is not its own.
    pub is_relayed: bool,
}

pub(crate) fn introduce(node: &Node) -> (Introduction, Appendix) {
    let providers = node.providers();
    let now = node.clock.now();
    let usable = providers.usable.iter().map(|it| (it.name.to_owned(), it.known_ports(now).1));
    let unusable = providers.unusable.iter().map(|(name, why)| ((*name).to_owned(), why.clone()));
    let introduction = Introduction {
        address: node.address.clone(),
        takes_notifications: node.config.options.notifications,
        transports: usable.collect(),
        unusable: unusable.collect(),
        sockets: node.addresses.sockets(),
    };
    (introduction, Appendix { timeout: node.config.timeout, features: Features::OURS })
}

fn identify(id: u128, theirs: &Introduction, terms: Terms, label: Vec<u8>) -> Identity {
    Identity {
        id,
        address: theirs.address.clone(),
        label,
        is_inbound: true,
        takes_notifications: theirs.takes_notifications,
        timeout: terms.appendix.map(|appendix| appendix.timeout),
        version: terms.version,
        features: Features::OURS
            .shared_with(terms.appendix.map(|it| it.features).unwrap_or_default()),
        token: None,
    }
}

/// The transports of both ends in this end's order, or an error that shows both lists.
fn common_transports(node: &Node, theirs: &Introduction) -> Result<Vec<Choice>> {
    let ours = node.providers();
    let shared = |provider: &Arc<Provider>| {
        let (_, remote_ports) = theirs.transports.iter().find(|(name, _)| name == provider.name)?;
        let (read_at, local_ports) = provider.known_ports(node.clock.now());
        let transport = &provider.transport;
        Some(Choice {
            name: provider.name,
            provider: provider.index,
            setup: transport.setup(),
            lanes: transport.lanes(),
            has_devices: transport.has_devices(),
            shares_memory: transport.shares_memory(),
            confirms_device_reads: transport.confirms_device_reads(),
            local_ports,
            read_at,
            remote_ports: remote_ports.clone(),
        })
    };
    let common: Vec<_> = ours.usable.iter().filter_map(shared).collect();
    if !common.is_empty() {
        return Ok(common);
    }
    let here = &node.address;
    let there = &theirs.address;
    let our_names: Vec<_> = ours.usable.iter().map(|provider| provider.name).collect();
    let their_names: Vec<_> = theirs.transports.iter().map(|(name, _)| name.as_str()).collect();
    let our_faults =
        ours.unusable.iter().map(|(name, why)| format!("; {name} does not work at {here}: {why}"));
    let their_faults = theirs
        .unusable
        .iter()
        .map(|(name, why)| format!("; {name} does not work at {there}: {why}"));
    let message = format!(
        "no transport in common: {here} has {}, and {there} has {}{}",
        our_names.join(", "),
        their_names.join(", "),
        our_faults.chain(their_faults).collect::<String>(),
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// A new connection that the listener has agreed to, to be started once its welcome is sent.
pub(crate) struct Admitted {
    identity: Identity,
    common: Vec<Choice>,
}

impl Admitted {
    pub fn new(node: &Node, theirs: &Introduction, terms: Terms, label: Vec<u8>) -> Result<Self> {
        check_unfenced(&lock(&node.fenced), &label)?;
        let identity = identify(u128::from_le_bytes(random()?), theirs, terms, label);
        Ok(Self { identity, common: common_transports(node, theirs)? })
    }

    pub fn id(&self) -> u128 {
        self.identity.id
    }

    pub fn start(self, node: &Arc<Node>, socket: Box<dyn Link>) -> Result<Arc<Connection>> {
        // A fence that came since the welcome either stops it here, or finds it among the peers.
        let fenced = lock(&node.fenced);
        check_unfenced(&fenced, &self.identity.label)?;
        Connection::start(node, self.identity, socket, self.common, None)
    }
}

fn check_unfenced(fenced: &HashSet<Vec<u8>>, label: &[u8]) -> Result<()> {
    if fenced.contains(label) { Err(Error::lost("it has fenced this peer")) } else { Ok(()) }
}

/// Starts the dialler's end. `sockets` are the addresses of its sockets, the one in use first.
pub(crate) fn start_dialled(
    node: &Arc<Node>,
    request: Request<Connection>,
    (id, theirs, terms): (u128, &Introduction, Terms),
    socket: Box<dyn Link>,
    mut sockets: Vec<SocketAddr>,
) -> Result<Arc<Connection>> {
    let mut common = common_transports(node, theirs)?;
    // Whoever dials a proxy or a tunnel has chosen the data's path. Only a setting goes around it.
    let keeps_to_relay = terms.is_relayed
        && node.config.options.socket_dir == SocketDir::Automatic
        && common.len() > 1;
    let left_out = common.extract_if(.., |it| keeps_to_relay && it.shares_memory).last();
    let providers = node.providers();
    let last = common.last().map_or(0, |choice| choice.provider);
    let preferred = providers.usable.iter().take(last).map(|provider| provider.name);
    let passed_over =
        preferred.filter(|&name| common.iter().all(|choice| choice.name != name)).map(|name| {
            let fault = theirs.unusable.iter().find(|(other, _)| other == name);
            let reason = match fault {
                Some((_, why)) => format!("at the peer, {why}"),
                None if left_out.as_ref().is_some_and(|it| it.name == name) => {
                    "the peer is behind a relay, and socket_dir is not set".to_owned()
                }
                None => "the peer does not offer it".to_owned(),
            };
            (name, Declined { is_expected: fault.is_none(), reason })
        });
    if let Some(&in_use) = sockets.first() {
        sockets.extend(further_sockets(in_use, &theirs.sockets, &node.addresses.interfaces()));
    }
    let Request { attempt, label, devices, token } = request;
    let plan = DialPlan {
        sockets,
        offered: theirs.sockets.clone(),
        devices,
        passed_over: passed_over.collect(),
    };
    let identity = Identity { is_inbound: false, token, ..identify(id, theirs, terms, label) };
    Connection::start(node, identity, socket, common, Some((plan, attempt)))
}
