//! What two authenticated engines tell each other first.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ferrywire_host::text::{is_unprintable, printable};
use ferrywire_transport::Port;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::text::split_address;

/// What an engine understands beyond the first release. A connection uses what both ends have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Features(u64);

impl Features {
    /// It can map a region that is only part of an allocation.
    pub const PARTIAL_MAPPINGS: Self = Self(1);
    /// It dials the addresses that a listener tells of later.
    pub const ADDRESS_UPDATES: Self = Self(2);
    /// It is told which regions are on a GPU, maps those by descriptor, and packs and unpacks them.
    pub const DEVICE_REGIONS: Self = Self(4);
    /// It is told which regions take their atomics from a NIC, and posts those to its own.
    pub const NIC_ATOMICS: Self = Self(8);
    /// It makes the rails that the listener asks for: further flows, and pairs of ports. It is told
    /// of retired flows.
    pub const RAIL_REQUESTS: Self = Self(16);
    /// It knows that a region's key may cover only some ports, and asks for a wider one.
    pub const PARTIAL_KEYS: Self = Self(32);
    /// It claims and grants leases.
    pub const LEASES: Self = Self(64);
    /// It takes turns on sets of tensors, and reads strided tables.
    pub const TENSORS: Self = Self(128);
    /// It is told which regions are files, and reaches those through buffers.
    pub const FILES: Self = Self(256);
    pub const OURS: Self = Self(
        Self::PARTIAL_MAPPINGS.0
            | Self::ADDRESS_UPDATES.0
            | Self::DEVICE_REGIONS.0
            | Self::NIC_ATOMICS.0
            | Self::RAIL_REQUESTS.0
            | Self::PARTIAL_KEYS.0
            | Self::LEASES.0
            | Self::TENSORS.0
            | Self::FILES.0,
    );

    pub fn shared_with(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn has(self, feature: Self) -> bool {
        self.shared_with(feature) == feature
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub address: String,
    pub takes_notifications: bool,
    pub transports: Vec<(String, Vec<Port>)>,
    /// Transports that were wanted and do not work, with the reason.
    pub unusable: Vec<(String, String)>,
    pub sockets: Vec<SocketAddr>,
}

/// Follows a hello or a welcome in its message. The first release sends none, and reads no further
/// than it knows; so new fields go at the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Appendix {
    pub timeout: Duration,
    pub features: Features,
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
    /// Readies a peer's introduction for use, and for logs and errors.
    pub fn sanitise(&mut self, ends: Ends) -> Result<()> {
        if self.address.chars().any(is_unprintable) {
            let message = format!("the address {:?} holds control characters", self.address);
            return Err(Error::new(ErrorKind::Unsupported, message));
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

pub(crate) fn is_loopback(address: &str) -> bool {
    split_address(address).is_ok_and(|(host, _)| match host.parse::<IpAddr>() {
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

pub(crate) fn decode<T: serde::de::DeserializeOwned>(
    bytes: &[u8],
) -> Result<(T, Option<Appendix>)> {
    let malformed = |_| Error::lost("its introduction is malformed");
    let (message, rest) = postcard::take_from_bytes(bytes).map_err(malformed)?;
    Ok((message, postcard::from_bytes(rest).ok()))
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
            theirs.sanitise(from(came_from)).unwrap();
            assert_eq!(theirs.address, name);
        }
    }

    #[test]
    fn control_characters_are_refused_in_an_address_and_escaped_elsewhere() {
        for text in ["\x1b[2J", "a\nb", "\u{9b}", "\u{202e}"] {
            let refusal = introduction(text, "").sanitise(from("192.0.2.2:9")).unwrap_err();
            assert!(!refusal.to_string().contains(text), "{refusal}");

            let mut theirs = introduction("host:7", text);
            theirs.sanitise(from("192.0.2.2:9")).unwrap();
            let ((transport, ports), (name, reason)) = (&theirs.transports[0], &theirs.unusable[0]);
            for shown in [transport, &ports[0].name, &ports[0].addresses[0].class, name, reason] {
                assert_eq!(*shown, text.escape_default().to_string());
            }
        }
    }
}
