//! What is particular to the `libfabric` and `ucx` transports. The libraries read their variables
//! once, so each test runs in a child process.

mod engines;
mod frozen;
mod links;
mod loading;
mod pair;
mod setup;
mod suites;
