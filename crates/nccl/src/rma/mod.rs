//! One-sided communication within a group of ranks: puts, gets and signals on symmetric windows.
//!
//! The target's NIC adds each signal. A GPU's driver could not be asked to: the kernel or stream that
//! waits for the signal may be what blocks the driver's copy.

mod context;
mod group;
mod lane;
mod window;

pub use context::{Context, Extent, Request, Signal};
pub use group::Group;
pub use window::Window;

use crate::failure::Failure;

/// Names the rank that an engine error is about.
fn from_rank(rank: usize) -> impl Fn(ferrywire::Error) -> Failure {
    move |error| Failure::from(error).during(format_args!("rank {rank}"))
}
