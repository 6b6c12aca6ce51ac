//! A symmetric heap and collectives for the ranks of a job: OpenSHMEM's model in safe Rust.
//!
//! Every rank allocates alike, then puts, gets and signals into the others. Start the ranks with
//! `ferrywire run -n N`, `mpirun`, `srun` or `torchrun`; without a launcher there is one.
//!
//! ```
//! use ferrywire_shmem::{Reduction, World};
//!
//! let world = World::join()?;
//! let (me, everyone) = (world.rank(), world.team());
//! let inbox = world.allocate::<u64>(1)?;
//! inbox.put((me + 1) % world.size(), 0, &[me as u64 + 1])?;
//! everyone.barrier()?;
//!
//! everyone.reduce(&inbox, &inbox, Reduction::Sum)?;
//! assert_eq!(inbox.to_vec(), [(1..=world.size() as u64).sum::<u64>()]);
//! world.leave()?;
//! # Ok::<(), ferrywire_shmem::Error>(())
//! ```
//!
//! A *collective* call is made by every rank of the world or team, in the same order and with the
//! same arguments unless it says otherwise. Once a rank has died, every call that waits fails with
//! [`ErrorKind::PeerLost`] and names it.

#![deny(missing_docs)]

mod element;
#[doc(hidden)]
#[allow(missing_docs, clippy::missing_safety_doc)]
pub mod raw;
mod symmetric;
mod team;
mod world;

pub use element::{Element, Reduction};
pub use ferrywire::{AtomicOp, Error, ErrorKind, Result};
pub use symmetric::Symmetric;
pub use team::Team;
pub use world::World;
