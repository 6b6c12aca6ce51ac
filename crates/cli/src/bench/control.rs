//! What the driver asks of the responder between rounds, as notifications.

use std::time::Duration;

use ferrywire::{Engine, ErrorKind, Notification, Peer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::report::Row;
use crate::Failure;
pub use crate::meeting::say;

/// How often a wait looks whether the peer is still there.
pub const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub enum Order {
    Prepare {
        case: Case,
        seed: u64,
    },
    /// Take part in a round. There is no reply.
    Respond,
    Verify {
        requests: u64,
    },
    /// There is no reply.
    Finish(Vec<Row>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    WrongBytes(String),
    Failed(String),
}

/// Gives an order and waits for its reply, which may be a report of wrong bytes.
pub fn ask(engine: &Engine, peer: &Peer, order: &Order) -> Result<Option<String>, Failure> {
    say(peer, order)?;
    match parse(&hear(engine, Some(peer))?)? {
        Reply::Done => Ok(None),
        Reply::WrongBytes(report) => Ok(Some(report)),
        Reply::Failed(cause) => Err(Failure::failed(format!("at the other end: {cause}"))),
    }
}

pub fn finish(peer: &Peer, rows: &[Row]) {
    // The responder may exit before it acknowledges this, and the results stand either way.
    let _ = say(peer, &Order::Finish(rows.to_vec()));
}

/// The next notification from `peer`, or from anyone.
pub fn hear(engine: &Engine, peer: Option<&Peer>) -> Result<Notification, Failure> {
    loop {
        // Checked first, so that what a peer sent before it went is still read.
        let lost = peer.and_then(Peer::error);
        match engine.notification(Some(LOOK_EVERY)) {
            Ok(note) if peer.is_none_or(|peer| peer == note.peer()) => return Ok(note),
            Ok(note) => {
                let _ = say(note.peer(), &Reply::Failed("another bench is running".into()));
            }
            Err(error) if error.kind() != ErrorKind::Timeout => return Err(error.into()),
            Err(_) => lost.map_or(Ok(()), Err)?,
        }
    }
}

pub fn parse<T: DeserializeOwned>(note: &Notification) -> Result<T, Failure> {
    serde_json::from_slice(note.data()).map_err(|cause| {
        let peer = note.peer().address();
        Failure::failed(format!("{peer} is not this version of `ferrywire bench`: {cause}"))
    })
}
