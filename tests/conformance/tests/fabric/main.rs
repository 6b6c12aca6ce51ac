//! What is particular to the `libfabric` and `ucx` transports. The libraries read their variables
//! once, so each test runs in a child process.

mod efa;
mod engines;
mod frozen;
mod gpus;
mod links;
mod loading;
mod pair;
mod registering;
mod setup;
mod strangers;
mod suites;
