//! The data path of a queue pair: the one part that a provider with direct queue access replaces.

use serde::{Deserialize, Serialize};

use super::pair::{Poster, QueuePair};
use super::sys::{self, Sge};
use crate::Result;

/// The most requests between two calls of [`Queues::submit`], and the most receives between two
/// of [`Queues::submit_receives`].
pub const CHAIN: usize = 64;

/// The most local segments in one request.
pub const SEGMENTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Operation {
    Write = sys::WR_RDMA_WRITE,
    Send = sys::WR_SEND,
    Read = sys::WR_RDMA_READ,
}

/// The remote side of a request. A send ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// This request is done, and so are all before it.
    Sent {
        number: u64,
    },
    Received {
        slot: u32,
        len: u32,
    },
    /// `status` is an `ibv_wc_status`. `number` is `None` for a receive.
    Failed {
        number: Option<u64>,
        status: u32,
        vendor_error: u32,
    },
}

/// Builds work requests and reads completions.
///
/// The caller numbers requests consecutively from 1, and keeps within [`QueuePair::capacity`],
/// [`CHAIN`] and [`SEGMENTS`]. The queue pair outlives this, and nothing else uses its queues.
pub trait Queues: Send + Sized + 'static {
    const POSTER: Poster = Poster::Driver;

    /// # Safety
    /// `pair` is new, and is dropped after the result.
    unsafe fn attach(pair: &QueuePair) -> Result<Self>;

    /// Adds a request with one local segment, which is not empty.
    ///
    /// # Safety
    /// The NIC may use the segment until the request completes or the queue pair is destroyed.
    unsafe fn push(&mut self, number: u64, operation: Operation, local: Sge, remote: Target);

    /// Adds a segment to the request that [`Self::push`] has just made.
    ///
    /// # Safety
    /// As for `push`.
    unsafe fn gather(&mut self, local: Sge);

    /// Adds a write or send that carries its bytes, which may be none, and uses no local key.
    ///
    /// # Safety
    /// The bytes are readable until the next `submit` returns.
    unsafe fn push_inline(
        &mut self,
        number: u64,
        operation: Operation,
        bytes: *const u8,
        len: u32,
        remote: Target,
    );

    /// Adds a request that adds `value` to a remote word, whose old value lands in the 8 bytes of
    /// `local`.
    ///
    /// # Safety
    /// As for `push`.
    unsafe fn push_fetch_add(&mut self, number: u64, local: Sge, remote: Target, value: u64);

    /// Makes the request that has just been added wait until every earlier read has its answer.
    fn fence(&mut self);

    /// Starts the requests added since the last call, of which there is at least one. Only the
    /// last asks for a completion.
    fn submit(&mut self) -> Result<()>;

    /// Adds a receive. Its completion gives `slot` back.
    ///
    /// # Safety
    /// As for `push`.
    unsafe fn push_receive(&mut self, slot: u32, local: Sge);

    /// Hands the NIC the receives added since the last call, if any.
    fn submit_receives(&mut self) -> Result<()>;

    /// Reports every waiting completion, in order.
    fn poll(&mut self, each: impl FnMut(Completion)) -> Result<()>;

    /// Asks for one event on the completion channel at the next completion.
    fn arm(&mut self) -> Result<()>;

    /// That event has been read from the channel.
    fn woken(&mut self) {}
}
