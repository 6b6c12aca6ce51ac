//! Two-sided communicators. Sends and receives match by tag, in the order they were posted.
//!
//! Under [`Protocol::SendRecv`] each is the engine's own.
//!
//! Under [`Protocol::Rdma`] both ends number the messages of each tag. The receiver posts an engine
//! receive for the number, and advertises the buffer if it is large or on a GPU. The sender then
//! either sends eagerly to that receive, or writes to the buffer and signals the length into the
//! receiver's mailbox. The receiver watches for both, so the ends need not agree on which.
//!
//! [`Protocol::GpuRdma`] is the same, but every buffer is advertised and every message with any
//! bytes waits for that. An eager message would need the GPU's driver at one end or the other, and
//! a sender cannot know where the next receive will be.

mod advert;
mod detour;
mod recv;
mod request;
mod send;

use std::fmt;
use std::sync::Arc;

use ferrywire::Region;
use ferrywire_host::variables::Environment;
pub use recv::RecvComm;
pub use request::Request;
pub use send::SendComm;

use crate::domain::Domain;
use crate::failure::{Failure, Result};
use crate::registration::Registration;

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// `NCCL_NET_MAX_REQUESTS`: the most unfinished receives on a communicator.
const MAX_RECEIVES: usize = 32;
/// The most unfinished sends on a communicator: one for each buffer that can be waiting.
const MAX_SENDS: usize = MAX_RECEIVES * MAX_GROUP;
/// `test` reports lengths as `int`.
const MAX_MESSAGE: u64 = i32::MAX as u64;
/// The longest message that the engine sends without asking the receiver.
const EAGER_LIMIT: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    SendRecv = 1,
    Rdma = 2,
    /// Takes the place of `Rdma` if only a NIC may move either end's GPU memory.
    GpuRdma = 3,
}

impl Protocol {
    pub const VARIABLE: &str = "FERRYWIRE_NCCL_PROTOCOL";
    pub const ALL: [Self; 3] = [Self::SendRecv, Self::Rdma, Self::GpuRdma];

    /// The one that the user insists on.
    pub fn asked(environment: &Environment) -> Result<Option<Self>> {
        let name = environment.choice(Self::VARIABLE).map_err(Failure::usage)?;
        Ok(Self::ALL.into_iter().find(|protocol| name == Some(&protocol.to_string())))
    }

    pub fn from_number(number: u64) -> Option<Self> {
        Self::ALL.into_iter().find(|&protocol| protocol as u64 == number)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SendRecv => "sendrecv",
            Self::Rdma => "rdma",
            Self::GpuRdma => "rdma for GPUs",
        })
    }
}

/// One buffer of a send or a receive, as the host gives it.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub tag: i32,
    pub address: usize,
    pub len: u64,
    /// An empty message's is not looked at: NCCL passes anything there.
    pub registration: Option<&'a Registration>,
}

/// A message's place in a region.
#[derive(Clone, Copy)]
struct Located<'a> {
    tag: i32,
    region: &'a Region,
    number: u64,
    offset: u64,
    len: u64,
    is_on_gpu: bool,
}

impl<'a> Located<'a> {
    fn empty(domain: &'a Domain, tag: i32) -> Self {
        Self { tag, region: &domain.nothing, number: 0, offset: 0, len: 0, is_on_gpu: false }
    }

    #[inline]
    fn new(domain: &'a Arc<Domain>, message: Message<'a>) -> Result<Self> {
        let Message { tag, address, len, registration } = message;
        if len == 0 {
            return Ok(Self::empty(domain, tag));
        }
        let registration =
            registration.ok_or_else(|| Failure::misuse("the buffer has no memory handle"))?;
        let (published, offset) = registration.locate(domain, address, len)?;
        let region = &published.region;
        let number = published.number;
        let is_on_gpu = published.is_on_gpu;
        Ok(Self { tag, region, number, offset, len, is_on_gpu })
    }
}
