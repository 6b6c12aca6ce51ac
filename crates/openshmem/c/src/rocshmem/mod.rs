//! The C symbols behind `rocshmem/host.hpp`, which says what each does.
//!
//! They share the process's one rank with the OpenSHMEM routines, and end the job on an error as
//! those do. The program's addresses are those that its kernels use.

mod collectives;
mod life;
mod memory;
mod modules;
mod rma;
