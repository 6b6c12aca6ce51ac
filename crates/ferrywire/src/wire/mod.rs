//! What engines send each other. Nothing here does I/O.
//!
//! A socket starts with the [`handshake`], which ends with a [`hello`]. Every stream then carries
//! [`frame`]s, some of which hold [`control`] messages. The protocol grows by [`hello::Features`].

pub mod control;
pub mod frame;
pub mod handshake;
pub mod hello;
#[cfg(test)]
mod pinned;
