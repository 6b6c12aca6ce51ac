//! The host's side of rocSHMEM, with CPU threads in the kernels' place and a process for each rank.

mod failures;
mod harness;
mod library;
mod nic;
mod placement;
mod proxy;
mod setup;
