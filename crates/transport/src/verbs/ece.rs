//! Enhanced connection establishment: two NICs of one vendor agree on features beyond the standard,
//! such as selective repeat and congestion control.
//!
//! The offer has what its NIC can do. The answering NIC cuts that down as it connects, and the
//! offering NIC takes what is left.

use std::io;

use serde::{Deserialize, Serialize};

use super::library::status;
use super::pair::{QueuePair, Service};
use super::sys;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Features {
    vendor: u32,
    options: u32,
}

impl Features {
    /// What a new queue pair can do, or what a connected one does. `None` if nothing.
    pub fn of(pair: &QueuePair) -> Option<Self> {
        let query =
            pair.device().library.query_ece.filter(|_| pair.service() == Service::Reliable)?;
        let mut ece = sys::Ece::default();
        // SAFETY: the queue pair lives, and `ece` has the header's layout.
        status(unsafe { query(pair.qp(), &mut ece) }).ok()?;
        (ece.options != 0).then_some(Self { vendor: ece.vendor_id, options: ece.options })
    }

    /// Asks for them on a queue pair that is not connected yet.
    pub fn request(self, pair: &QueuePair) -> io::Result<()> {
        let set = pair.device().library.set_ece.ok_or(io::ErrorKind::Unsupported)?;
        let mut ece = sys::Ece { vendor_id: self.vendor, options: self.options, comp_mask: 0 };
        // SAFETY: as in `of`.
        status(unsafe { set(pair.qp(), &mut ece) })
    }
}
