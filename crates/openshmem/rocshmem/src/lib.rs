//! The host's side of rocSHMEM, whose calls are made from GPU kernels. Internal to ferrywire: its
//! interface is `<rocshmem/rocshmem.hpp>`.
//!
//! A rank is an OpenSHMEM [`Pe`](ferrywire_shmem::raw::Pe). A [`Runtime`] beside it gives kernels
//! the structures of [`layout`], and runs the threads that serve them.

mod failure;
mod heap;
pub mod layout;
mod memory;
mod nic;
mod options;
mod placement;
mod proxy;
mod runtime;
pub mod stand_in;
mod state;
mod teams;
mod transfers;

pub use failure::{Alarm, Failure};
pub use heap::Heaps;
pub use memory::{Block, Mapped, Memory};
pub use options::{Backend, HeapKind, Options};
pub use runtime::{Plan, Runtime};
pub use transfers::{Direction, Transfer};
