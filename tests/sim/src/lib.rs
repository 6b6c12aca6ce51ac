//! Two real engines on a seeded network with a virtual clock.
//!
//! The network delays, holds, partitions and resets reliable links, and also drops, repeats and
//! reorders the datagrams under `uc`'s protocol. The copier's jobs and the steps of mapped copies are
//! events too. Everything follows from the seed.

mod link;
mod lossy;
mod memory;
mod network;
mod oracle;
mod provider;
mod schedule;
mod world;

pub use memory::Backing;
pub use network::{Call, Condition, Limits, Path, PathId};
pub use provider::port;
pub use schedule::{Tally, run_schedule};
pub use world::{Layout, World, beside};
