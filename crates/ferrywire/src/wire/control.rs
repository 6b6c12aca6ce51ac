//! The messages that run a connection, in postcard's encoding. New variants go at the end.

use std::sync::OnceLock;

use ferrywire_transport::{Port, PortPair};
use serde::{Deserialize, Deserializer, Serialize};

use super::frame::{Piece, Refusal, Verdict, Violation};

/// Chosen by the dialler, and never used twice on one connection.
pub type RailId = u32;

/// Names an operation of the end that made it up. Once that has ended, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OperationId {
    pub index: usize,
    pub serial: u64,
}

/// How a goodbye's reason starts when the program closed the connection.
pub const CLOSED_BY_CHOICE: &str = "it closed the connection";

/// A lease's secret name.
pub type LeaseName = [u8; 16];

/// Regions' own ids stay below this, and their aliases start here.
pub const FIRST_ALIAS: u64 = 1 << 63;

/// How a leased transfer may write without the owner's engine seeing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bypass {
    pub by_nic: bool,
    pub by_mapping: bool,
}

impl Bypass {
    pub fn is_any(self) -> bool {
        self.by_nic || self.by_mapping
    }
}

/// A transfer's wish to read or write a set of tensors. It is a claim too, on a lease that the
/// owner makes if none is named.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TurnClaim {
    pub claim: u64,
    pub lease: Option<LeaseName>,
    /// The id of the region that describes the set.
    pub set: u64,
    /// A write names each region of the set by an alias, in order. A read needs none.
    pub aliases: u32,
    pub bypass: Bypass,
    /// `None` for a read.
    pub write: Option<Delivery>,
}

/// What a transfer leaves in a set of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    pub version: u64,
    /// It fills every tensor.
    pub is_whole: bool,
}

/// Why a transfer gets no turn on a set of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NoTurn {
    /// The set holds no whole version.
    Mixed,
    /// Writes into it have gone on for the owner's `timeout`.
    Busy,
    /// The connection has too many transfers that hold or await a turn.
    Crowded,
}

/// The distance of a port that a region's key does not cover.
pub const UNCOVERED: u8 = u8::MAX;

/// A region, as its owner tells a peer of it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Description {
    pub id: u64,
    pub name: String,
    pub len: u64,
    pub writable: bool,
    /// Its address modulo 8, by which the peer knows an aligned word.
    pub misalignment: u8,
    /// For the connection's transport, if that reaches it natively.
    pub key: Option<Vec<u8>>,
    /// From each of the owner's ports, or [`UNCOVERED`].
    pub distances: Vec<u8>,
    /// The rail by which it can be mapped, and the ticket for that.
    pub ticket: Option<(RailId, Vec<u8>)>,
    /// The owner's number for the GPU that it is on. Told by the message that carries it, unless
    /// the owner is too old to tell.
    #[serde(skip)]
    pub gpu: Option<u16>,
    /// Set if a NIC applies its atomics: that NIC's ports, of which the connection's transport may
    /// have none. Also told by the message.
    #[serde(skip)]
    pub atomic_ports: Option<Vec<usize>>,
    /// Set if it is a file. Also told by the message.
    #[serde(skip)]
    pub file: Option<FileShape>,
    /// The answer to [`Control::Widen`], which is asked only once.
    #[serde(skip)]
    pub wider: OnceLock<WiderKey>,
}

/// What those who use a file have to know of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileShape {
    /// The owner's number for its device.
    pub disk: u64,
    /// Of offsets and lengths.
    pub alignment: u32,
}

/// Why an owner has not read or written its file.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileFault {
    Refused(Refusal),
    Failed {
        errno: Option<i32>,
        #[serde(deserialize_with = "escaped")]
        reason: String,
    },
}

/// A region's key and distances, now that it is registered on every port that takes it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WiderKey {
    pub key: Vec<u8>,
    pub distances: Vec<u8>,
}

impl WiderKey {
    fn weight(&self) -> usize {
        self.key.len() + self.distances.len()
    }
}

impl Description {
    /// The key by which a rail reaches it.
    pub fn newest_key(&self) -> &[u8] {
        self.wider.get().map_or(self.key.as_deref().unwrap_or_default(), |wider| &wider.key)
    }

    pub fn newest_distances(&self) -> &[u8] {
        self.wider.get().map_or(&self.distances, |wider| &wider.distances)
    }

    /// About how much memory it takes to keep.
    pub fn weight(&self) -> usize {
        let (key, ticket) = (
            self.key.as_ref().map_or(0, Vec::len),
            self.ticket.as_ref().map_or(0, |ticket| ticket.1.len()),
        );
        let ports = self.atomic_ports.as_deref().map_or(0, size_of_val);
        let keys = key + self.distances.len() + self.wider.get().map_or(0, WiderKey::weight);
        2 * size_of::<Self>() + self.name.len() + keys + ticket + ports
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// Comes once, before anything that names the region's id.
    Region(Description),
    Revoke {
        region: u64,
    },
    /// The sender uses neither the revoked region's key nor its GPU mapping any more.
    Released {
        region: u64,
    },
    Lookup {
        query: OperationId,
        name: String,
    },
    Found {
        query: OperationId,
        region: Option<u64>,
    },
    List {
        query: OperationId,
        after: String,
    },
    Names {
        query: OperationId,
        names: Vec<String>,
    },

    /// A large message, for the receiver to read.
    Announce {
        send: OperationId,
        tag: u64,
        region: u64,
        offset: u64,
        len: u64,
    },
    Retract {
        send: OperationId,
    },
    /// The receiver reads no more of an announced message.
    Finish {
        send: OperationId,
        received: bool,
    },
    /// Room that the reader has freed, by taking notifications and messages.
    Credit {
        notifications: u64,
        messages: u64,
    },

    /// `route` is as the receiver sees it.
    Offer {
        rail: RailId,
        transport: String,
        route: PortPair,
        offer: Vec<u8>,
    },
    Answer {
        rail: RailId,
        answer: Result<Vec<u8>, Declined>,
    },
    /// The rail has answered a probe, and may carry data.
    Joined {
        rail: RailId,
        path: u16,
    },
    /// The sender has dropped its end of the rail. Its acknowledgement says the same of the other.
    Fence {
        rail: RailId,
        blameless: bool,
    },
    Selected {
        transport: String,
    },
    AskPorts,
    Ports(Vec<Port>),

    /// As `Region`, for GPU memory.
    DeviceRegion {
        description: Description,
        gpu: u16,
    },
    /// As `Region`, where a NIC applies the atomics.
    NicAtomicRegion {
        description: Description,
        gpu: Option<u16>,
        ports: Vec<usize>,
    },
    /// Asks for a buffer on the GPU of a region, or in host memory for a file. It is answered like a `Lookup`.
    AskBuffer {
        query: OperationId,
        beside: u64,
        len: u64,
    },
    ReturnBuffer {
        region: u64,
    },

    /// From the listener: it wants this many sockets to each address.
    AskFlows {
        count: u8,
    },
    /// From the listener: it wants rails between these ports, the dialler's first.
    AskPair {
        ports: (usize, usize),
    },
    /// No rail that works is covered by the region's key.
    Widen {
        region: u64,
    },
    /// It has no key if the region has been closed.
    Widened {
        region: u64,
        key: Option<WiderKey>,
    },

    /// Takes a lease for one transfer, whose frames name these regions as `claim`, `claim + 1` and
    /// so on. Each claim's aliases lie above the last one's.
    Claim {
        claim: u64,
        lease: LeaseName,
        regions: Vec<u64>,
        bypass: Bypass,
    },
    /// A transfer that bypasses the owner may start.
    Grant {
        claim: u64,
    },
    /// The lease is closed, or was never open.
    Recall {
        claim: u64,
    },
    /// The transfer moves nothing more, and gives its length if all of it arrived. The verdict is
    /// a refusal unless that ends the lease in success.
    Settle {
        claim: u64,
        moved: Option<u64>,
    },

    ClaimTurn(TurnClaim),
    /// The transfer may start, and this is the version that it moves.
    Turn {
        claim: u64,
        version: Result<u64, NoTurn>,
    },

    /// Follows an `Answer`, if that has asked for it.
    Confirm {
        rail: RailId,
        confirmation: Vec<u8>,
    },
    /// From the dialler: these flows are no longer wanted, so none is missed if it is down.
    Retired {
        paths: Vec<u16>,
    },

    /// As `Region`, for a file. No frame reaches it: see `AskDisk`.
    FileRegion {
        description: Description,
        file: FileShape,
    },
    /// Has a lent buffer written to pieces of a file, or filled from them, end to end.
    AskDisk {
        query: OperationId,
        writes: bool,
        buffer: u64,
        region: u64,
        pieces: Vec<Piece>,
    },
    DiskAnswer {
        query: OperationId,
        fault: Option<FileFault>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Declined {
    /// Such as shared memory between two hosts.
    pub is_expected: bool,
    #[serde(deserialize_with = "escaped")]
    pub reason: String,
}

/// What a closing end still owes, since its last frames on other rails may be lost.
#[derive(Debug, Serialize, Deserialize)]
pub struct Goodbye {
    #[serde(deserialize_with = "escaped")]
    pub reason: String,
    /// Every ordered frame before this number was applied.
    pub expected: u32,
    /// The recent verdicts that were not a plain success.
    pub verdicts: Vec<(u32, Verdict)>,
    /// Announced messages that were received whole.
    pub received: Vec<OperationId>,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("plain data always encodes into a vector")
}

pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, Violation> {
    postcard::from_bytes(bytes).map_err(|_| "a malformed control message")
}

/// A peer's words end up in logs and errors, where they must not forge lines.
fn escaped<'de, D: Deserializer<'de>>(source: D) -> Result<String, D::Error> {
    String::deserialize(source).map(|text| ferrywire_host::text::printable(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_reason_arrives_with_its_control_characters_escaped() {
        let reason = "gone\n\x1b[2J".to_owned();
        let declined = encode(&Declined { is_expected: false, reason: reason.clone() });
        let goodbye = encode(&Goodbye { reason, expected: 0, verdicts: vec![], received: vec![] });
        let shown = r"gone\n\u{1b}[2J";
        assert_eq!(postcard::from_bytes::<Declined>(&declined).unwrap().reason, shown);
        assert_eq!(postcard::from_bytes::<Goodbye>(&goodbye).unwrap().reason, shown);
    }
}
