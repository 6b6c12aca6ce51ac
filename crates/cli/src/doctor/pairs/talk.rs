//! What two doctors say to each other, as notifications.

use std::time::Duration;

use ferrywire::{Engine, ErrorKind, Peer};
use serde::{Deserialize, Serialize};

use super::{Offered, Pair};
use crate::Failure;
pub use crate::meeting::say;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The connector's ports.
    Hello(Vec<Offered>),
    /// The listener's, each with the TCP port of its engine or why that did not start.
    Listeners(Vec<(Offered, Result<u16, String>)>),
    /// The results, as the connector sees them.
    Pairs(Vec<Pair>),
}

impl Message {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}

/// Waits for as long as the peer lives: the engine's heartbeats notice if it stops.
pub fn hear(engine: &Engine, peer: &Peer) -> Result<Message, Failure> {
    loop {
        let has_gone = peer.is_closed();
        match engine.notification(Some(Duration::from_millis(50))) {
            Ok(note) if note.peer() == peer => {
                return Message::decode(note.data()).ok_or_else(confused);
            }
            // Another host's doctor, which would wait for ever.
            Ok(note) => note.peer().close()?,
            Err(error) if error.kind() != ErrorKind::Timeout => return Err(error.into()),
            Err(_) if has_gone => {
                let cause = peer.error().map(|cause| format!(": {cause}")).unwrap_or_default();
                return Err(Failure::failed(format!(
                    "the other doctor left before the end{cause}"
                )));
            }
            Err(_) => {}
        }
    }
}

pub fn confused() -> Failure {
    Failure::failed("the other end is not this version's `ferrywire doctor`")
}
