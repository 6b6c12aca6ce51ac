//! The requests that show earlier writes to be in memory, which an acknowledgement does not.

use crate::verbs::endpoint::Endpoint;
use crate::verbs::keys::{Locate, RemoteRegion};
use crate::verbs::ports::Adapter;
use crate::verbs::queues::{Operation, Queues, Target};
use crate::verbs::sys::Sge;

/// A one-byte read: on PCI, a read does not pass a write to the same device. Where it might, a
/// write to a [scratch byte](crate::verbs::scratch) goes first.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    /// Flushes with one scope can stand for each other. It is the base address of the region or of
    /// the scratch byte, which no other has.
    pub scope: u64,
    /// Whether the memory may be a GPU's, where only this shows the writes to a reader.
    pub is_on_device: bool,
    byte: Target,
    writes_first: bool,
}

/// The local side of every flush of one adapter.
#[derive(Clone, Copy)]
pub(super) struct FlushBytes {
    sink: Sge,
    zero: Sge,
}

impl FlushBytes {
    pub fn of(adapter: &Adapter) -> Self {
        Self { sink: adapter.sink(), zero: adapter.zero() }
    }
}

impl Flush {
    pub const MOST_REQUESTS: u32 = 2;

    /// For what has been written to `region`, at `offset` among other places.
    #[inline]
    pub fn new(region: &RemoteRegion, offset: u64) -> Self {
        let is_on_device = !region.is_on_host;
        if let Some(byte) = region.scratch {
            return Self { scope: byte.address, is_on_device, byte, writes_first: true };
        }
        let (address, key, _) = region.keys.locate(offset);
        Self {
            scope: region.keys.base,
            is_on_device,
            byte: Target { address, key },
            writes_first: false,
        }
    }

    #[inline]
    pub fn requests(self) -> u32 {
        1 + u32::from(self.writes_first)
    }

    /// Adds its requests, for which there is room, and gives the number of the last.
    #[inline]
    pub fn push(self, endpoint: &mut Endpoint<impl Queues>, local: &FlushBytes) -> u64 {
        // SAFETY: both local bytes live as long as the ports, which the endpoint holds.
        unsafe {
            if self.writes_first {
                let number = endpoint.next_number();
                endpoint.queues.push(number, Operation::Write, local.zero, self.byte);
            }
            let number = endpoint.next_number();
            endpoint.queues.push(number, Operation::Read, local.sink, self.byte);
            number
        }
    }
}
