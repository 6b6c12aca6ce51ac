//! A broadcast's messages, and the tags on which they travel.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ferrywire_host::text::printable;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::api::{Peer, Region, Transfer};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::memory::RegionCore;
use crate::runtime::wait::thread_waker;
use crate::wire::control::LeaseName;

const LONGEST_MESSAGE: usize = 2048;
const LONGEST_REASON: usize = 1024;
const LONGEST_GOODBYE: Duration = Duration::from_secs(1);

/// The number of no round.
pub(super) const BETWEEN_ROUNDS: u64 = 0;

/// Each travels behind the number of its round. New kinds go at the end.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    /// On the [`door`]. All else between the two uses `tag`.
    Join {
        tag: u64,
        bytes: u64,
        relay: Option<Relay>,
    },
    /// The subscription or the broadcast is closed.
    Bye,
    Offer,
    Ready,
    Start {
        version: u64,
        piece_bytes: u64,
        feeder: Option<Relay>,
    },
    /// The pieces before `from` have landed.
    Want {
        from: u64,
    },
    /// One lease for each of the next pieces. With none, it shows that a relay is alive.
    Have {
        leases: Vec<LeaseName>,
    },
    Alive {
        bytes: u64,
    },
    Landed,
    Commit,
    Done,
    /// The round is over for this receiver.
    Fail {
        reason: String,
    },
}

impl Message {
    pub fn fail(error: &Error) -> Self {
        let mut reason = error.to_string();
        reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
        Self::Fail { reason }
    }
}

/// Where to find a receiver that passes pieces on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Relay {
    pub address: String,
    pub tensors: String,
    /// The label of a connection to it, and the tag there.
    pub tag: u64,
}

/// The tag on which the broadcast of the tensors called `name` takes subscriptions.
pub(super) fn door(name: &str) -> u64 {
    let hash = Sha256::new().chain_update("ferrywire broadcast ").chain_update(name).finalize();
    u64::from_le_bytes(std::array::from_fn(|at| hash[at]))
}

/// Polls a future, which will then wake this thread.
pub(super) fn poll<F: Future + Unpin>(mut future: F) -> Option<F::Output> {
    match Pin::new(&mut future).poll(&mut Context::from_waker(&thread_waker())) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

/// Waits a little for last words to arrive, as the program may close its engine next. One that
/// fails needs no report: its connection has ended, which tells the peer as much.
pub(super) fn see_off(sends: impl IntoIterator<Item = Result<Transfer>>) {
    let deadline = Instant::now() + LONGEST_GOODBYE;
    for send in Vec::from_iter(sends).iter().flatten() {
        let _ = send.wait_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

/// The messages of one tag on one connection.
pub(super) struct Channel {
    pub peer: Peer,
    tag: u64,
    inbox: Region,
    posted: Option<Transfer>,
}

impl Channel {
    pub fn new(peer: Peer, tag: u64) -> Result<Self> {
        let node = peer.connection.node.clone();
        let core = RegionCore::copy_of(node.next_id(), &[0; LONGEST_MESSAGE])?;
        Ok(Self { peer, tag, inbox: Region { core, node }, posted: None })
    }

    pub fn send(&self, round: u64, message: Message) -> Result<Transfer> {
        let bytes = postcard::to_stdvec(&(round, message))
            .map_err(|cause| Error::system("cannot encode a broadcast's message", cause))?;
        self.peer.send_bytes(self.tag, &bytes)
    }

    /// The next message and its round. If none has come, the next wakes this thread.
    pub fn next(&mut self) -> Result<Option<(u64, Message)>> {
        loop {
            let receive = match self.posted.take() {
                Some(receive) => receive,
                None => self.peer.receive(self.tag, &self.inbox, 0, self.inbox.len())?,
            };
            let Some(outcome) = poll(&receive) else {
                self.posted = Some(receive);
                return Ok(None);
            };
            // `rest` leaves an empty one.
            let mut bytes = vec![0; outcome? as usize];
            if !bytes.is_empty() {
                self.inbox.read_at(0, &mut bytes)?;
                return postcard::from_bytes(&bytes).map(Some).map_err(|_| self.violation());
            }
        }
    }

    /// Takes the waiting receive back, so that closing the peer cuts nothing short.
    pub fn rest(&self) {
        self.posted.iter().for_each(Transfer::unpost);
    }

    pub fn violation(&self) -> Error {
        let peer = self.peer.address();
        Error::lost(format!("peer {peer} broke the rules of a broadcast"))
            .because(Cause::Protocol)
            .about(peer)
    }

    /// What a `Fail` from this peer means here.
    pub fn failure(&self, reason: &str) -> Error {
        let (peer, reason) = (self.peer.address(), printable(reason));
        let message = format!("peer {peer} gave up its part in the broadcast: {reason}");
        Error::new(ErrorKind::Cancelled, message).about(peer)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.rest();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_every_message_stay_as_they_are() {
        let relay = || Some(Relay { address: "a".into(), tensors: "t".into(), tag: 9 });
        let lease = [&[6, 1][..], &[7; 16]].concat();
        let pinned: [(Message, &[u8]); 12] = [
            (Message::Join { tag: 9, bytes: 8, relay: relay() }, b"\x00\x09\x08\x01\x01a\x01t\x09"),
            (Message::Bye, &[1]),
            (Message::Offer, &[2]),
            (Message::Ready, &[3]),
            (Message::Start { version: 7, piece_bytes: 8, feeder: None }, &[4, 7, 8, 0]),
            (Message::Want { from: 7 }, &[5, 7]),
            (Message::Have { leases: vec![[7; 16]] }, &lease),
            (Message::Alive { bytes: 7 }, &[7, 7]),
            (Message::Landed, &[8]),
            (Message::Commit, &[9]),
            (Message::Done, &[10]),
            (Message::Fail { reason: "r".into() }, b"\x0b\x01r"),
        ];
        for (message, bytes) in pinned {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes, "{message:?}");
        }
        assert_eq!(door("weights"), 0x12b7566104afe3e7);
    }
}
