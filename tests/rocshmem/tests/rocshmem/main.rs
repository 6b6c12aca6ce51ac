//! rocSHMEM's device code: run on fibres against the real library, and compiled for real GPUs.

mod compiled;
mod endings;
mod families;
mod harness;
mod in_vm;
mod mlx5;
mod planted;
