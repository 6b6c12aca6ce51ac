//! What two authenticated engines tell each other, and the connection that each then starts.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrywire_host::DeviceList;
use ferrywire_host::text::{is_unprintable, printable};
use ferrywire_transport::{Link, Port};
use serde::{Deserialize, Serialize};

use crate::connecting::Attempt;
use crate::connection::{Choice, PassedOver, Plan, common_transports};
use crate::driver::{Driver, Identity};
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

pub(crate) const MAX_LABEL: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub address: String,
    pub takes_notifications: bool,
    pub transports: Vec<(String, Vec<Port>)>,
    /// Transports that were wanted and do not work, with the reason.
    pub unusable: Vec<(String, String)>,
    pub sockets: Vec<SocketAddr>,
    /// It travels in [`Appendix`].
    #[serde(skip)]
    pub timeout: Option<Duration>,
}

/// Follows a hello or a welcome in its message. An engine that does not know of it reads no further.
#[derive(Serialize, Deserialize)]
pub(crate) struct Appendix {
    pub timeout: Duration,
}

/// The two ends of a handshake socket.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub here: IpAddr,
    pub there: SocketAddr,
}

/// The dialler's message.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    New {
        introduction: Introduction,
        label: Vec<u8>,
    },
    /// This socket is one more rail of a connection.
    Join {
        connection: u128,
        rail: u32,
    },
}

/// The listener's answer.
#[derive(Serialize, Deserialize)]
pub(crate) enum Welcome {
    New { introduction: Introduction, connection: u128 },
    Joined,
    Refused(String),
}

impl Introduction {
    pub fn of(node: &Node) -> Self {
        let providers = node.providers();
        let ports = |name| providers.get(name).map(|provider| provider.ports(node.clock.now()));
        let transports =
            providers.usable.iter().map(|&name| (name.to_owned(), ports(name).unwrap_or_default()));
        Self {
            address: node.address.clone(),
            takes_notifications: node.config.options.notifications,
            transports: transports.collect(),
            unusable: providers
                .unusable
                .iter()
                .map(|(name, why)| ((*name).to_owned(), why.clone()))
                .collect(),
            sockets: node.addresses.sockets(),
            timeout: Some(node.config.timeout),
        }
    }

    /// Readies a peer's introduction for use, and for logs and errors.
    pub fn take_in(&mut self, appendix: Option<Appendix>, ends: Ends) -> Result<()> {
        self.timeout = appendix.map(|appendix| appendix.timeout);
        if self.address.chars().any(is_unprintable) {
            let message = format!("the address {:?} holds control characters", self.address);
            return Err(unsupported(message));
        }
        let there = ends.there.ip().to_canonical();
        let is_elsewhere = !there.is_loopback() && there != ends.here.to_canonical();
        if is_elsewhere && is_loopback(&self.address) {
            self.address = SocketAddr::new(there, ends.there.port()).to_string();
        }
        for (name, ports) in &mut self.transports {
            *name = printable(name);
            escape_ports(ports);
        }
        for (name, reason) in &mut self.unusable {
            *name = printable(name);
            *reason = printable(reason);
        }
        Ok(())
    }
}

fn is_loopback(address: &str) -> bool {
    crate::split_address(address).is_ok_and(|(host, _)| match host.parse::<IpAddr>() {
        Ok(ip) => ip.to_canonical().is_loopback(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    })
}

pub(crate) fn escape_ports(ports: &mut [Port]) {
    for port in ports {
        port.name = printable(&port.name);
        for address in &mut port.addresses {
            address.class = printable(&address.class);
        }
    }
}

/// A new connection that the listener has agreed to, to be started once its welcome is sent.
pub(crate) struct Admitted {
    identity: Identity,
    common: Vec<Choice>,
}

impl Admitted {
    pub fn new(node: &Node, theirs: &Introduction, label: Vec<u8>) -> Result<Self> {
        let common =
            common_transports(&node.providers(), &node.address, theirs).map_err(unsupported)?;
        let identity = Identity {
            id: u128::from_le_bytes(crate::random()?),
            address: theirs.address.clone(),
            label,
            is_inbound: true,
            takes_notifications: theirs.takes_notifications,
            timeout: theirs.timeout,
            token: None,
        };
        Ok(Self { identity, common })
    }

    pub fn id(&self) -> u128 {
        self.identity.id
    }

    pub fn start(self, node: &Arc<Node>, socket: Box<dyn Link>) -> Result<Arc<Driver>> {
        Driver::start(node, self.identity, socket, self.common, None)
    }
}

/// What a caller asked of `connect`.
pub(crate) struct Request {
    pub attempt: Arc<Attempt>,
    pub label: Vec<u8>,
    pub devices: Option<DeviceList>,
    pub token: Option<String>,
}

impl Request {
    /// Starts the dialler's end. `sockets` are the addresses of its TCP rails, the one in use first.
    pub fn start(
        self,
        node: &Arc<Node>,
        (id, theirs): (u128, &Introduction),
        socket: Box<dyn Link>,
        sockets: Vec<SocketAddr>,
    ) -> Result<Arc<Driver>> {
        let ours = node.providers();
        let common = common_transports(&ours, &node.address, theirs).map_err(unsupported)?;
        let preferred =
            ours.usable.iter().take_while(|&&name| name != common[common.len() - 1].name);
        let lacking = preferred
            .filter(|&&name| common.iter().all(|choice| choice.name != name))
            .map(|&name| {
                let why = theirs.unusable.iter().find(|(other, _)| other == name);
                let reason = why.map_or("the peer does not offer it".to_owned(), |(_, why)| {
                    format!("at the peer, {why}")
                });
                PassedOver { name, reason, by_nature: why.is_none() }
            });
        let offered = theirs.sockets.clone();
        let plan = Plan { sockets, offered, devices: self.devices, lacking: lacking.collect() };
        let identity = Identity {
            id,
            address: theirs.address.clone(),
            label: self.label,
            is_inbound: false,
            takes_notifications: theirs.takes_notifications,
            timeout: theirs.timeout,
            token: self.token,
        };
        Driver::start(node, identity, socket, common, Some((plan, self.attempt)))
    }
}

fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn introduction(address: &str, text: &str) -> Introduction {
        let class = ferrywire_transport::Address { bytes: [0; 16], prefix: 0, class: text.into() };
        let port = Port { name: text.into(), speed: 0, addresses: vec![class] };
        Introduction {
            address: address.into(),
            takes_notifications: true,
            transports: vec![(text.into(), vec![port])],
            unusable: vec![(text.into(), text.into())],
            sockets: Vec::new(),
            timeout: None,
        }
    }

    fn from(there: &str) -> Ends {
        Ends { here: [192, 0, 2, 1].into(), there: there.parse().unwrap() }
    }

    #[test]
    fn only_a_loopback_address_from_another_host_is_replaced() {
        for (claimed, came_from, name) in [
            ("127.0.0.1:7", "192.0.2.2:9", "192.0.2.2:9"),
            ("[::1]:7", "[::ffff:192.0.2.2]:9", "192.0.2.2:9"),
            ("localhost:7", "[2001:db8::2]:9", "[2001:db8::2]:9"),
            ("127.0.0.1:7", "192.0.2.1:9", "127.0.0.1:7"),
            ("127.0.0.1:7", "127.0.0.1:9", "127.0.0.1:7"),
            ("decode-3:7", "192.0.2.2:9", "decode-3:7"),
        ] {
            let mut theirs = introduction(claimed, "");
            theirs.take_in(None, from(came_from)).unwrap();
            assert_eq!(theirs.address, name);
        }
    }

    #[test]
    fn control_characters_are_refused_in_an_address_and_escaped_elsewhere() {
        for text in ["\x1b[2J", "a\nb", "\u{9b}", "\u{202e}"] {
            let refusal = introduction(text, "").take_in(None, from("192.0.2.2:9")).unwrap_err();
            assert!(!refusal.to_string().contains(text), "{refusal}");

            let mut theirs = introduction("host:7", text);
            theirs.take_in(None, from("192.0.2.2:9")).unwrap();
            let ((transport, ports), (name, reason)) = (&theirs.transports[0], &theirs.unusable[0]);
            for shown in [transport, &ports[0].name, &ports[0].addresses[0].class, name, reason] {
                assert_eq!(*shown, text.escape_default().to_string());
            }
        }
    }
}
