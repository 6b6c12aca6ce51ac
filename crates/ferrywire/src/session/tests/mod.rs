//! A file for each part of a session, and `phases` for the whole. None needs a link or a clock.

mod driver;
mod files;
mod fixtures;

mod dialler;
mod failover;
mod health;
mod liveness;
mod messages;
mod metrics;
mod operations;
mod ordered;
mod packing;
mod pause;
mod phases;
mod queries;
mod rails;
mod regions;
mod scheduler;
