//! Memory as providers see it.

use std::sync::Arc;

use crate::DeviceMemory;
use crate::shm::Segment;

/// A region's memory. The engine keeps it valid while any registration of it lives.
#[derive(Clone)]
pub struct Memory {
    pub address: usize,
    pub len: u64,
    /// Whether peers may write it.
    pub writable: bool,
    /// Whether this process may: false for a read-only mapping.
    pub locally_writable: bool,
    /// Whether a NIC, and so no CPU, applies the atomics on its words.
    pub nic_atomics: bool,
    /// Set when it lies in memory that the engine allocated, so that a same-host peer can map it.
    pub segment: Option<Arc<Segment>>,
    /// Set when it is on a GPU, where the CPU must not touch it.
    pub device: Option<Arc<dyn DeviceMemory>>,
}
