//! Runs the Rust guide's examples as doctests.

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Guide;
