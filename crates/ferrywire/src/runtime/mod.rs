//! What drives sessions and rails: connections and their locks, worker threads, and handshakes.
//!
//! Types that are generic over `C` hold connections without depending on them.

mod acceptor;
mod addresses;
mod clock;
mod closing;
mod connection;
mod crowding;
mod dial;
mod events;
mod helping;
mod hot;
mod inbox;
mod introduction;
mod listen;
mod mailbox;
mod node;
mod placement;
mod poller;
mod providers;
mod storage;
#[cfg(test)]
mod tests;
pub(crate) mod wait;
mod wakers;
mod worker;

pub(crate) use addresses::Addresses;
pub(crate) use clock::Clock;
pub(crate) use closing::{close_engine, close_peer, close_region, stop_workers};
pub(crate) use connection::{Connection, Effort, Node};
pub(crate) use dial::{Attempt, Dial, Purpose, Request};
pub(crate) use events::{Change, Subscription};
pub(crate) use inbox::Sleeper;
pub(crate) use introduction::{Admitted, Terms, introduce, start_dialled};
pub(crate) use listen::listen;
pub(crate) use mailbox::Mail;
pub(crate) use node::{PeerList, Queue, engine_closed};
pub(crate) use providers::Providers;
pub(crate) use storage::FileTransfer;
pub(crate) use wakers::{Waiter, WakerList, wake_all};
pub(crate) use worker::start_main_worker;
