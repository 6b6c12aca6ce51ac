//! PMI-1, the line protocol by which `ferrywire run` lets its ranks meet.

mod line;
mod server;

pub use line::Line;
pub(crate) use line::{decode, encode};
pub use server::Server;
