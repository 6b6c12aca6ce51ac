//! What two ends tell each other to connect a queue pair, and what they agree from it.

use std::net::Ipv6Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ece::Features;
use super::pair::{QueuePair, Shape};
use super::ports::Ports;
use super::sys;
use crate::{Error, PortPair, Result};

/// Queue pair and packet numbers have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;
/// No port may have a lower message limit, which leaves room for a header.
const LEAST_MESSAGE: u32 = 64;

/// How many lanes the first release makes.
const FIRST_LANES: u8 = 2;

/// One end's offer or answer. A later release may append fields, which this one ignores. Those that
/// are skipped here are appended so, and the first release sends none of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub port_name: String,
    /// Which of a region's sets of keys this end's device uses.
    pub device: u16,
    pub queue_pair: u32,
    /// Random. Its low bits number the first packet.
    pub nonce: u32,
    pub lid: u16,
    pub needs_global_route: bool,
    /// An `ibv_mtu`.
    pub mtu: u32,
    /// Megabits a second.
    pub speed: u64,
    pub max_message: u32,
    pub inline: u32,
    /// How many reads it serves at once.
    pub reads: u8,
    /// How many receives it will post, if the other end posts any.
    pub receives: u32,
    #[serde(skip)]
    pub atomics: bool,
    /// How many links the offering end makes between the two ports.
    #[serde(skip)]
    pub lanes: u8,
    #[serde(skip)]
    pub features: Option<Features>,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let appended = (self.atomics, self.lanes, self.features);
        postcard::to_stdvec(&(self, appended)).expect("plain data always serialises")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let complete = |(hello, rest): (Self, &[u8])| {
            let (atomics, lanes, features) = match rest {
                [] => (false, FIRST_LANES, None),
                _ => postcard::from_bytes(rest).ok()?,
            };
            Some(Self { atomics, lanes, features, ..hello })
        };
        (postcard::take_from_bytes(bytes).ok().and_then(complete))
            .filter(|hello| {
                (sys::MTU_256..=sys::MTU_4096).contains(&hello.mtu)
                    && hello.queue_pair <= NUMBER_MASK
                    && hello.max_message >= LEAST_MESSAGE
                    && hello.port_name.len() <= 128
            })
            .ok_or_else(|| Error::failed("the peer sent a malformed description of its queue pair"))
    }
}

/// A port and one of its GIDs, as they are when a link is made.
#[derive(Clone)]
pub(super) struct Origin {
    pub ports: Arc<Ports>,
    pub route: PortPair,
    pub port: u8,
    pub gid_index: u8,
    pub lid: u16,
    /// The device's count of changes when these were read.
    pub changes: u64,
}

/// A queue pair that is not connected yet.
pub(super) struct Unconnected {
    pub pair: QueuePair,
    pub origin: Origin,
    pub hello: Hello,
}

impl Unconnected {
    pub fn new(ports: &Arc<Ports>, route: &PortPair, shape: Shape) -> Result<Self> {
        let options = &ports.options;
        let source_port = ports.locate(route)?;
        let adapter = &ports.adapters[source_port.adapter];
        let device = &adapter.device;
        let port = source_port.port;
        let port_name = format!("{}:{port}", device.name);
        let changes = device.changes();
        let state = device.port(port)?;
        if state.state != sys::PORT_ACTIVE {
            return Err(Error::failed(format!("{port_name} is down")));
        }
        let partition_index = device.partition_index(port, options)?;
        let pair = QueuePair::create(device, Shape { inline: adapter.inline, ..shape })?;
        pair.initialise(port, partition_index)
            .map_err(|cause| Error::os(&format!("binding a queue pair to {port_name}"), cause))?;
        let max_message = options.max_message.unwrap_or(u64::MAX).min(state.max_msg_sz.into());
        let hello = Hello {
            port_name,
            device: source_port.adapter as u16,
            queue_pair: pair.number(),
            nonce: u32::from_ne_bytes(ferrywire_sys::random()?),
            lid: state.lid,
            needs_global_route: state.link_layer == sys::LINK_LAYER_ETHERNET
                || state.flags & sys::QPF_GRH_REQUIRED != 0,
            mtu: state.active_mtu,
            speed: source_port.speed,
            max_message: (max_message as u32).max(LEAST_MESSAGE),
            inline: pair.capacity().max_inline_data,
            reads: device.reads_served(),
            receives: shape.receives.min(pair.capacity().max_recv_wr),
            atomics: device.has_atomics(),
            lanes: 1,
            features: None,
        };
        let ports = ports.clone();
        let route = route.clone();
        let gid_index = source_port.gid_index;
        let origin = Origin { ports, route, port, gid_index, lid: state.lid, changes };
        Ok(Self { pair, origin, hello })
    }

    pub fn describe(&self, peer: &Hello) -> String {
        let Origin { route, gid_index, .. } = &self.origin;
        let text = |gid| Ipv6Addr::from(gid).to_canonical();
        format!(
            "{} (GID {gid_index}, {}) to {} (GID {})",
            self.hello.port_name,
            text(route.local.bytes),
            peer.port_name.escape_debug(),
            text(route.remote.bytes),
        )
    }

    /// What both ends can do.
    pub fn terms(&self, peer: &Hello) -> Terms {
        let own = &self.hello;
        Terms {
            mtu: 128 << own.mtu.min(peer.mtu),
            speed: own.speed.min(peer.speed),
            max_message: own.max_message.min(peer.max_message),
            inline: own.inline.min(peer.inline),
            atomics: own.atomics && peer.atomics,
        }
    }

    /// The attributes that aim this queue pair at the peer's.
    pub fn path(&self, peer: &Hello) -> sys::QpAttr {
        let (own, Origin { route, port, gid_index, .. }) = (&self.hello, &self.origin);
        let options = &self.origin.ports.options;
        let is_software = self.origin.ports.adapters[usize::from(own.device)].is_software();
        let other_subnet = route.local.bytes[..8] != route.remote.bytes[..8];
        let router =
            ferrywire_host::router_lid(route.local.bytes.into(), route.remote.bytes.into())
                // A RoCE port has no LID, and its GID is an IP address.
                .filter(|_| own.lid != 0);
        sys::QpAttr {
            path_mtu: own.mtu.min(peer.mtu),
            dest_qp_num: peer.queue_pair,
            rq_psn: peer.nonce & NUMBER_MASK,
            sq_psn: own.nonce & NUMBER_MASK,
            ah_attr: sys::AhAttr {
                grh: sys::GlobalRoute {
                    dgid: sys::Gid { raw: route.remote.bytes },
                    sgid_index: *gid_index,
                    hop_limit: 255,
                    traffic_class: options.traffic_class,
                    // The kernel then derives one from both queue pairs, so lanes take different paths.
                    flow_label: 0,
                },
                is_global: (own.needs_global_route || peer.needs_global_route || other_subnet)
                    .into(),
                dlid: router.unwrap_or(peer.lid),
                sl: options.service_level,
                port_num: *port,
                ..Default::default()
            },
            max_dest_rd_atomic: own.reads,
            max_rd_atomic: self.pair.device().reads_started().min(peer.reads),
            timeout: options.ack_timeout,
            // Soft-RoCE, unlike a NIC, takes 7 to mean for ever.
            retry_cnt: options.retry_count.min(if is_software { 6 } else { 7 }),
            // Credits keep a receive ready, so a missing one is a fault: 7 would retry for ever.
            rnr_retry: 6,
            min_rnr_timer: 12,
            ..Default::default()
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Bytes.
    pub mtu: u32,
    pub speed: u64,
    pub max_message: u32,
    pub inline: u32,
    pub atomics: bool,
}
