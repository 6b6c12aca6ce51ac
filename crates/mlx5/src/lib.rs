//! The queues of a ConnectX NIC, written and read directly. Internal to ferrywire: no stable API.
//!
//! It uses neither `std` nor an allocator. Every field that the NIC sees is big-endian.

#![no_std]

mod barrier;
mod completion;
pub mod format;
mod receive;
mod send;

pub use completion::{CompletionLayout, CompletionRing, Entry, Outcome};
pub use receive::{ReceiveLayout, ReceiveRing};
pub use send::{Masked, Opcode, SendLayout, SendRing};

/// Registered local memory. It is never empty: the NIC reads a length of 0 as 2 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// Where a request goes in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// Requests are made of units of 16 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct Unit(u64, u64);

impl Segment {
    #[inline(always)]
    fn unit(self) -> Unit {
        Unit((u64::from(self.len) << 32 | u64::from(self.key)).to_be(), self.address.to_be())
    }
}
