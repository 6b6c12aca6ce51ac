//! Payload patterns, and the matrix that `ferrywire verify` runs. Internal to ferrywire: no stable API.

mod landing;
pub mod matrix;
mod mismatch;
mod pattern;
mod regions;
pub mod report;
pub mod runner;

pub use landing::{GUARD, Landing, Readable};
pub use mismatch::{Damage, Mismatch};
pub use pattern::{FILL, Pattern};
pub use regions::blank;
