//! What is particular to AWS's EFA: its options, and the size of its queues.

use std::ffi::c_int;

use super::api::Object;
use super::sys::*;

/// `EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS`. Its public code says only "invalid argument".
pub const REFUSED_KEY: c_int = 7;

/// Room for the stream beside native transfers: a window of messages, of two packets each, and a few.
const STREAM_PACKETS: usize = 72;
/// Holds all that a peer may send unanswered, so that it never has to wait for a frozen process.
pub const RECEIVE_QUEUE: usize = 128;
/// At 4 KiB each, enough for 400 Gb/s at a round trip of 35 µs.
const SHORTEST_SEND_QUEUE: usize = 512;

/// The entries of a link's send queue, and how many of them native transfers may take.
///
/// The library pins 9 KB for each entry, and links cannot share an endpoint: closing that is all
/// that stops a read that is under way. So a NIC's first link gets its whole depth, and each of the
/// next few half as much. They share its rate too.
pub fn send_queue(nics: usize, other_links: usize, wanted: Option<usize>) -> (usize, usize) {
    let share = (nics >> other_links.min(16)).max(SHORTEST_SEND_QUEUE);
    let entries = wanted.map_or(share, |depth| (depth + STREAM_PACKETS).next_power_of_two());
    let entries = entries.min(nics);
    let depth = entries.saturating_sub(STREAM_PACKETS).max(1);
    (entries, depth.min(wanted.unwrap_or(depth)))
}

/// What a NIC and the library can do together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Abilities {
    /// The NIC itself writes and reads. Older ones leave that to the library, which goes on with a
    /// write whose key has been closed.
    pub rdma: bool,
    /// It does so in NVIDIA's memory too, and the library never calls the GPU's driver meanwhile.
    pub gpu_direct: bool,
}

/// Sets the options of an endpoint that is yet to be enabled.
pub fn configure(endpoint: &Object<fid_ep>, api_version: u32, takes_gpu_memory: bool) -> Abilities {
    // It would reach same-host peers through `shm`, which revokes no key.
    endpoint.set_flag(FI_OPT_SHARED_MEMORY_PERMITTED, false);
    let rdma = api_version >= version(1, 19)
        && endpoint.flag(FI_OPT_EFA_EMULATED_READ) == Some(false)
        && endpoint.flag(FI_OPT_EFA_EMULATED_WRITE) == Some(false);
    // A driver call can wait for a running kernel. The library agrees only if the NIC needs none.
    let gpu_direct = takes_gpu_memory && endpoint.set_flag(FI_OPT_CUDA_API_PERMITTED, false);
    Abilities { rdma, gpu_direct: rdma && gpu_direct }
}

/// Whether each aligned 128 bytes of a write land in order. The endpoint is yet to be enabled.
pub fn keeps_lines_in_order(endpoint: &Object<fid_ep>) -> bool {
    endpoint.set_flag(FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true)
}
