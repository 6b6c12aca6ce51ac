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
//! | To | Use |
//! | --- | --- |
//! | Register GPU memory, a mapping or borrowed bytes | [`Engine::register_raw`], [`Engine::register_owned`], [`Engine::with_borrowed`] |
//! | Read and write files, here or at a peer | [`Engine::open_file`], [`Engine::store`], [`Engine::load`] |
//! | Start transfers after a GPU stream's work | [`Peer::behind`] |
//! | Move blocks of several regions at once | [`Plan`] |
//! | Wait without blocking | `.await` a [`Transfer`], [`Engine::start_connect`] or [`Peer::start_lookup`] |
//! | Wait for any of many, or in an event loop | [`CompletionQueue`] |
//! | Learn of peers that come and go | [`Engine::events`], [`Peer::closed`] |
//! | Slow down when queues are full | [`Peer::ready`] |
//!
//! Every handle may be used from any thread. A thread that waits drives progress itself, and the
//! engine's own threads do so otherwise. In a forked child the handles give
//! [`Closed`](ErrorKind::Closed).
//!
//! Items that these pages do not show may change in any release.

#![warn(missing_docs)]

// Each module uses only the groups below it and, with no circle, its own. `rail` and `session` do
// not use each other. `tests/layers.rs` checks this.
mod api;

mod runtime;

mod rail;
mod session;

mod copier;

mod completion;
mod memory;

mod wire;

mod atomic;
mod budget;
mod error;
mod latency;
mod limits;
mod poll;
mod pool;
mod random;
mod settings;
mod stats;
mod text;

pub use api::*;
pub use atomic::{Atomic, AtomicOp};
pub use error::{Cause, Error, ErrorKind, Result};
pub use ferrywire_gpu::Vendor;
pub use ferrywire_transport::Block;
pub use latency::Latency;
pub use limits::{MAX_NAME, MAX_NOTIFICATION};
pub use memory::secret_name;
pub use random::random_token;
pub use settings::{Settings, log_level};
pub use stats::{Counters, PeerStats, RailStats};
pub use text::{parse_size, split_address};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
