//! The implementation, on addresses: what the safe API and the C library share. No stable API.
//!
//! A symmetric object is named by its address in this process. That address is always checked. An
//! unsafe function's other pointers must be valid for their lengths, until it returns or, with
//! [`Return::AtOnce`], until the context's next `quiet`.

mod alias;
mod allocator;
mod atomics;
mod collectives;
mod config;
mod context;
mod group;
mod heap;
mod locks;
mod pe;
mod presence;
mod rma;
mod route;
mod segments;
mod teams;
mod threads;
mod waiting;

pub use collectives::{Combine, Share};
pub use config::{Alltoallv, Config};
pub use context::Context;
use ferrywire::{Error, ErrorKind};
pub use ferrywire_sys::sync::lock;
pub use group::{Group, Members, SYNC_WORDS};
pub use heap::Heap;
pub use pe::Pe;
pub use rma::{Return, Signal, Strides};

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
