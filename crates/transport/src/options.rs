//! The settings that reach providers. The engine reads and checks them.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use ferrywire_host::variables::Sources;

use crate::shm::SocketDir;

#[derive(Clone, Debug)]
pub struct Options {
    /// The user named this transport. If not, a provider takes only hardware that it suits best.
    pub named: bool,
    /// The engine's own interface, to which libraries that open ports are bound.
    pub interface: IpAddr,
    /// No token guards the engine, so its peers must be its own user's processes.
    pub own_user_only: bool,
    /// Where `shm` meets peers in other network namespaces.
    pub socket_dir: SocketDir,
    pub sysfs: PathBuf,
    /// Exact device names, with `^` and `:port`.
    pub devices: Option<String>,
    pub gid_index: Option<u32>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub partition_key: Option<u16>,
    /// The exponent of a queue pair's acknowledgement timeout. The default's tries take 2.1 s, as
    /// long as the engine gives a silent rail.
    pub ack_timeout: u8,
    pub retry_count: u8,
    /// Queue pairs for each pair of ports.
    pub queue_pairs: Option<u8>,
    /// When false, a link with native remote access posts no receives, and so has no stream.
    pub notifications: bool,
    /// Whether a NIC with a PCI path of its own to a GPU may use that.
    pub data_direct: bool,
    /// Whether a NIC may write with PCIe relaxed ordering.
    pub relaxed_ordering: bool,
    /// Caps below the device's own limits.
    pub max_message: Option<u64>,
    pub max_registration: Option<u64>,
    pub queue_depth: Option<u32>,
    /// Where each setting came from, for errors to name.
    pub sources: Sources,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            named: false,
            interface: Ipv4Addr::LOCALHOST.into(),
            own_user_only: false,
            socket_dir: SocketDir::Automatic,
            sysfs: "/sys".into(),
            devices: None,
            gid_index: None,
            service_level: 0,
            traffic_class: 0,
            partition_key: None,
            ack_timeout: 16,
            retry_count: 7,
            queue_pairs: None,
            notifications: true,
            data_direct: true,
            relaxed_ordering: true,
            max_message: None,
            max_registration: None,
            queue_depth: None,
            sources: Sources::default(),
        }
    }
}
