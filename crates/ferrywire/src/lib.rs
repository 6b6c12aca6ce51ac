//! Safe, fast remote reads and writes over shared memory, TCP and RDMA.
//!
//! An [`Engine`] owns named [`Region`]s and connects to other engines by address. A [`Peer`] moves
//! batches of [`Block`]s between its regions and this engine's, over the fastest transport that
//! both have. When a [`Transfer`] succeeds, every byte is in the destination's memory.
//!
//! ```
//! use ferrywire::{Access, Block, Engine, Settings, Then};
//!
//! let decode = Engine::new(Settings::new())?;
//! let cache = decode.allocate("kv", 1 << 20, Access::ReadWrite)?;
//!
//! let prefill = Engine::new(Settings::new())?;
//! let pages = prefill.register("pages", vec![7; 8192], Access::ReadOnly)?;
//! let peer = prefill.connect(decode.address())?;
//! let blocks = [Block::new(0, 65536, 4096), Block::new(4096, 0, 4096)];
//! peer.write_then(&pages, &peer.region("kv")?, &blocks, Then::notify(b"request 7"))?.wait()?;
//!
//! assert_eq!(decode.notification(None)?.data(), b"request 7");
//! let mut page = [0; 4096];
//! cache.read_at(65536, &mut page)?;
//! assert_eq!(page, [7; 4096]);
//! # Ok::<(), ferrywire::Error>(())
//! ```
//!
//! Items that these pages do not show serve ferrywire's own faces, and may change in any release.

#![warn(missing_docs)]

mod addresses;
mod allocations;
mod atomic;
mod batch;
mod budget;
mod connecting;
mod connection;
mod directory;
mod drain;
mod driver;
mod engine;
mod errands;
mod error;
mod handshake;
mod inbox;
mod introduction;
mod listen;
mod loans;
mod lookup;
mod mapped;
mod memory;
mod names;
mod node;
mod peer;
mod providers;
mod reactor;
mod region;
mod remote;
mod settings;
#[doc(hidden)]
pub mod simulation;
mod stats;
mod text;
mod transfer;
mod wait;

pub use atomic::{Atomic, AtomicOp};
pub use connecting::{ConnectOptions, Connecting};
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use ferrywire_transport::Block;
#[doc(hidden)]
pub use ferrywire_transport::Direction;
pub use inbox::Notification;
pub use lookup::{Listing, Lookup};
#[doc(hidden)]
pub use names::secret_name;
pub use peer::{Part, Peer, Then};
#[doc(hidden)]
pub use region::inspect_host_memory;
pub use region::{Access, RawMemory, Region};
pub use remote::RemoteRegion;
pub use settings::Settings;
#[doc(hidden)]
pub use settings::{log_level, random_token};
pub use stats::{Counters, PeerStats, RailStats};
#[doc(hidden)]
pub use text::{parse_size, split_address};
pub use transfer::Transfer;

/// The most bytes in a notification.
pub const MAX_NOTIFICATION: usize = 1 << 20;

/// The most bytes in a region's name.
pub const MAX_NAME: usize = 255;

fn random<const N: usize>() -> Result<[u8; N]> {
    ferrywire_sys::random().map_err(|cause| Error::new(ErrorKind::System, cause.to_string()))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
