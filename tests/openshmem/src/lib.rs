//! The C program that tests the OpenSHMEM library. Internal to ferrywire: no stable API.

/// Runs the case that its first argument names, with the library found on `LD_LIBRARY_PATH`.
pub const SUITE: &str = concat!(env!("OUT_DIR"), "/suite");
