//! A provider: its ports, its registrations, and how two engines make a link with it.

use std::any::Any;

use ferrywire_sys::Fd;
use serde::{Deserialize, Serialize};

use crate::{Error, Link, Memory, Result};

/// One way to address a port: a GID or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// As an IPv6 address; IPv4 is mapped.
    pub bytes: [u8; 16],
    /// How many leading bits of the 128 name its subnet.
    pub prefix: u8,
    /// Only addresses of one class talk to each other, as in "RoCE v2, IPv4".
    pub class: String,
}

/// A NIC port as the peer learns of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// Best first. Empty while the port is down.
    pub addresses: Vec<Address>,
}

/// The two ends of a link, as seen from the end that is handed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortPair {
    /// An index into this transport's [`Transport::ports`].
    pub local_port: usize,
    pub local: Address,
    /// An index into the peer's.
    pub remote_port: usize,
    pub remote: Address,
    /// Which of the [`Transport::lanes`] links between these ports it is.
    pub lane: u8,
}

/// How a provider's links are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// Between two ports, by an offer and an answer.
    Offered,
    /// From sockets that the engine dials and authenticates: see [`Transport::adopt`].
    Dialled,
}

/// A provider, opened once for an engine. No call waits for the peer.
///
/// To make a link, one engine calls `offer`, the other `answer`, and the first [`Offer::complete`].
/// The engines carry the bytes, at most 16 KiB each way, and prove the link before they use it.
pub trait Transport: Send + Sync {
    /// The same ports in the same order on every call, each in its present state.
    fn ports(&self) -> Vec<Port>;

    fn setup(&self) -> Setup {
        Setup::Offered
    }

    /// Whether its ports belong to devices that a list of devices may leave out.
    fn has_devices(&self) -> bool {
        true
    }

    /// Whether its links can let the peer map memory.
    fn shares_memory(&self) -> bool {
        false
    }

    /// How many links to make between a pair of ports. Of three or more, the first is kept for
    /// messages and small transfers, so that they do not queue behind bulk data.
    fn lanes(&self) -> u8 {
        1
    }

    /// Whether reading its ports or making a link may take more than a moment. The engine then does
    /// those on another thread.
    fn may_block(&self) -> bool {
        true
    }

    /// Whether a native read into GPU memory completes only once the GPU can see it. If not, the
    /// engine carries such reads on the stream.
    fn confirms_device_reads(&self) -> bool {
        false
    }

    /// Registers memory on at least one port: GPU memory on the nearest, and host memory on all
    /// that will take it. `None` means that links reach it by stream only.
    fn register(&self, _memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        Ok(None)
    }

    fn offer(&self, route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)>;

    /// `route` and `offer` come from the peer: neither is trusted.
    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)>;

    /// Makes a link of a connected socket.
    fn adopt(&self, _socket: Fd) -> Result<Box<dyn Link>> {
        Err(Error::failed("this transport takes no sockets"))
    }
}

/// Half a link, waiting for the peer's answer.
pub trait Offer: Send {
    fn complete(self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>>;
}

/// Memory that a transport's links can reach. Once it is dropped its key opens nothing, for ever.
pub trait Registration: Any + Send + Sync {
    /// What a peer needs to reach the memory through the ports that it [covers](Self::covers) now.
    /// Earlier keys stay good for the ports that they covered.
    fn key(&self) -> Vec<u8>;

    /// Whether links of this port can reach the memory. It does not block, and once true stays so.
    fn covers(&self, _port: usize) -> bool {
        true
    }

    /// Registers the memory on one more port. It may block, while links go on using the others.
    fn extend(&self, _port: usize) -> Result<()> {
        Ok(())
    }

    /// How far each port is from the memory; transfers prefer the nearest that work. Empty if all
    /// are alike, and it covers them all.
    fn distances(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The ports through which a peer may use [`Link::fetch_add`] on it. They all belong to one
    /// NIC, as two NICs' atomics are not atomic against each other.
    fn atomic_ports(&self) -> Vec<usize> {
        Vec::new()
    }
}
