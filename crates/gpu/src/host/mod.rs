//! Host memory that a kernel reads or writes in place, with no copy by the CPU.

mod pieces;
pub(crate) mod pin;
mod reachable;

pub use pieces::Pins;
pub use reachable::Reachable;
