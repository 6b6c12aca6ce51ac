//! The [`Transport`] trait and its providers. Internal to ferrywire: no stable API.
//!
//! A provider makes [`Link`]s. A link offers an ordered byte stream, native remote memory access,
//! or both. Framing, acknowledgement, the CPU's atomics, striping and failover are the engine's,
//! once for all.

mod blocks;
mod coverage;
pub mod libfabric;
mod link;
mod memory;
mod middleware;
mod options;
mod provider;
pub mod shm;
pub mod tcp;
pub mod ucx;
pub mod verbs;

use std::sync::Arc;

pub use blocks::{Block, Position, Repeat, Slices, whole_lines};
pub use ferrywire_gpu::{DeviceMemory, DeviceRoute, Place, Staging, Vendor};
pub use ferrywire_sys::{Error, ErrorKind, Move, Result, Span};
pub use link::{Capabilities, Direction, Link, Local, Post, RemoteKey, Sleep, Standing};
pub use memory::Memory;
pub use options::Options;
pub use provider::{Address, Offer, Port, PortPair, Registration, Setup, Transport};
pub use shm::{Grant, Segment, Window};

/// Every transport's name.
pub const NAMES: [&str; 7] = ["shm", "tcp", "rc", "uc", "mlx5", "libfabric", "ucx"];

/// What a connection tries, in order, when no transport is named.
pub const AUTOMATIC: [&str; 4] = ["shm", "rc", "libfabric", "tcp"];

/// Opens a provider.
pub fn open(name: &str, options: &Options) -> Result<Arc<dyn Transport>> {
    match name {
        "shm" => shm::open(options),
        "tcp" => Ok(Arc::new(tcp::Tcp)),
        "rc" | "uc" | "mlx5" => verbs::open(name, options),
        "libfabric" => libfabric::open(options),
        "ucx" => ucx::open(options),
        _ => Err(Error::new(ErrorKind::Absent, format!("no provider is called {name:?}"))),
    }
}
