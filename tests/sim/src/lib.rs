//! Two real engines on a seeded network with a virtual clock.
//!
//! The network delays, holds, partitions and resets reliable links, and also drops, repeats and
//! reorders the datagrams under `uc`'s protocol. Everything follows from the seed.

mod link;
mod lossy;
mod network;
mod oracle;
mod provider;
mod schedule;
mod world;

pub use network::{Condition, Limits, Path, PathId};
pub use provider::port;
pub use schedule::run_schedule;
pub use world::{Layout, World};
