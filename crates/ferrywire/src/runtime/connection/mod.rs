//! A session and its rails, behind their locks.
//!
//! The session has one lock, and each rail has another. Whoever holds the session's may wait for a
//! rail's; whoever holds only a rail's may only try the session's. Polling an idle rail, and the
//! system calls that move bulk, need just that rail's. What other threads finish comes in through
//! a queue of inputs, so that they take neither.
//!
//! A quiet connection is *cold*: its descriptors are armed, and the main worker wakes for them. A
//! busy one is *hot*: it is polled, by a waiting thread if there is one, else by a worker. If
//! its bulk is too much for one thread, it is *spread*: further workers help, each with some rails.

mod actions;
mod buffers;
mod copies;
mod drive;
mod dropping;
mod duty;
mod files;
mod handover;
mod helpers;
mod inbound;
mod inputs;
mod locked;
mod outbound;
mod packing;
mod slots;
mod spread;
mod standing_in;
mod state;
#[cfg(test)]
mod tests;

/// The models of the hand-over and of a rail's duty replace this.
use std::sync::atomic;

pub(crate) use drive::{DRIVEN, Effort};
pub(crate) use duty::Helper;
pub(crate) use state::{Connection, Cooling, Identity, Node};
