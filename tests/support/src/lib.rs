//! What tests share. It depends on no crate of the product, so that each of those can use it.

pub mod headers;
pub mod process;
mod random;
mod skip;

pub use random::Random;
pub use skip::{has_programs, skip, skip_without_hardware};
