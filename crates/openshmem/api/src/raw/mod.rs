//! The implementation, on addresses: what the safe API and the C library share. No stable API.
//!
//! A symmetric object is named by its address in this process. That address is always checked. An
//! unsafe function's other pointers must be valid for their lengths, until it returns or, with
//! [`Return::AtOnce`], until the context's next `quiet`. They point to host memory or, if
//! the heap is on a GPU, to that GPU's.

mod alias;
mod allocator;
mod atomics;
mod collectives;
mod config;
mod context;
mod gpu_heap;
mod group;
mod heap;
mod local;
mod locks;
mod pe;
mod presence;
mod rma;
mod route;
mod segments;
mod strided;
mod teams;
mod threads;
mod waiting;

pub use collectives::{Combine, Scan, Share};
pub use config::{Alltoallv, Config, HeapMemory};
pub use context::Context;
use ferrywire::{Error, ErrorKind};
pub use ferrywire_sys::sync::lock;
pub use group::{Group, Members, SYNC_WORDS};
pub use heap::Heap;
pub use pe::Pe;
pub use rma::{Return, Signal};
pub use route::Remote;
pub use strided::Strides;
pub use teams::TEAM_SLOTS;

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
