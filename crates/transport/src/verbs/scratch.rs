//! A spare byte on each AMD GPU, by which a peer proves that its writes have landed there.
//!
//! On those GPUs a read may pass earlier writes that have relaxed ordering. A strictly ordered
//! write cannot, and a read of the same byte cannot pass that. So a flush writes this byte, which
//! is registered without relaxed ordering, and then reads it. RCCL does the same.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferrywire_sys::sync::lock;

use super::keys::Locate;
use super::pinning::{Pinned, Pinning};
use super::ports::Adapter;
use super::queues::Target;
use crate::{DeviceMemory, Memory, Result};

/// One device's registrations, by GPU. They last as long as its links.
#[derive(Default)]
pub(super) struct Scratches(Mutex<BTreeMap<usize, Option<Pinned>>>);

impl Scratches {
    /// The byte on the GPU of `memory`, as `adapter` addresses it. `None` if there can be none.
    pub fn on(&self, memory: &dyn DeviceMemory, adapter: &Adapter) -> Option<Target> {
        let warn = |cause: &_| {
            let (nic, gpu) = (&adapter.device.name, memory.describe());
            tracing::warn!("{nic} writes to {gpu} in strict order, which may be slower: {cause}");
        };
        let mut known = lock(&self.0);
        let pinned = known.entry(memory.gpu_id());
        let pinned = pinned.or_insert_with(|| register(memory, adapter).inspect_err(warn).ok());
        let (address, key, _) = pinned.as_ref()?.remote.keys.locate(0);
        Some(Target { address, key })
    }
}

fn register(beside: &dyn DeviceMemory, adapter: &Adapter) -> Result<Pinned> {
    let (address, gpu) = beside.scratch_byte()?;
    let memory = Memory {
        address,
        len: 1,
        writable: true,
        locally_writable: true,
        nic_atomics: false,
        segment: None,
        device: Some(gpu.clone()),
    };
    Pinned::by_route_of(&*gpu, |route| Pinning::plain(adapter, &memory, route).pin(None))
}
