//! Runs the C suite, and Rust ranks, as real jobs. Needs `cargo build --workspace` first.

mod endings;
mod families;
mod gpu;
mod harness;
mod hosts;
mod in_vm;
mod mlx5;
mod run;
mod rust_api;
mod slurm;
mod strangers;
mod toolchain;
mod unique_id;
