//! A receiver's handle.

use std::fmt;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::channel::{BETWEEN_ROUNDS, Channel, Message, Relay, door, see_off};
use super::pieces::Pieces;
use super::plans::Plans;
use super::reception::Receiver;
use super::relay::Downstream;
use super::share::Share;
use super::watch::Progress;
use crate::api::{Peer, Tensors};
use crate::error::{Error, ErrorKind, Result};
use crate::random::random;
use crate::runtime::wait::block_on;

/// Whether a receiver deals with the others of its broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Relaying {
    /// It reads only from the source, and passes nothing on.
    Off,
    /// Its engine may connect, with its own token, to a receiver that the source names, and passes
    /// pieces on to those that connect to it. Peers must be able to find its tensors.
    On,
}

/// A place in a peer's [`Broadcast`](crate::Broadcast), from [`Peer::subscribe`].
///
/// Its tensors change only inside [`receive`](Self::receive). Dropping it leaves the broadcast.
pub struct Subscription {
    receiver: Receiver,
    /// The round that the source waits for an answer to.
    offer: Option<u64>,
}

impl Peer {
    /// Asks for every later version that the peer broadcasts of its tensors called `name`.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it has no such tensors, and
    /// [`Invalid`](ErrorKind::Invalid) unless they hold all of `local`, with the same dtypes.
    pub fn subscribe(
        &self,
        name: &str,
        local: &Tensors,
        relaying: Relaying,
    ) -> Result<Subscription> {
        local
            .regions()
            .iter()
            .try_for_each(|region| self.check_local(region)?.check((0, 0), true))?;
        let relays = relaying == Relaying::On;
        if relays && !local.is_shared() {
            return Err(Error::invalid("tensors that are not shared with peers cannot be relayed"));
        }
        let remote = self.tensors(name)?;
        let share = Share::of(local.layout(), remote.layout())?;
        let tag = u64::from_le_bytes(random()?);
        let address = self.connection.node.address.clone();
        let relay = relays.then(|| Relay { address, tensors: local.name().to_owned(), tag });
        let join = Message::Join { tag, bytes: share.bytes, relay };
        let receiver = Receiver {
            source: Channel::new(self.clone(), tag)?,
            local: local.clone(),
            share,
            pieces: Pieces::of(remote.layout())?,
            plans: Plans::new(remote),
            upstream: None,
            downstream: relays.then(|| Downstream::new(tag)),
            is_closed: false,
        };
        Channel::new(self.clone(), door(name))?.send(BETWEEN_ROUNDS, join)?.wait()?;
        Ok(Subscription { receiver, offer: None })
    }
}

impl Subscription {
    /// Waits until the source is sending a version, and changes nothing. `None` waits for ever.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        let offered = block_on(timeout, |_| match self.read_offers() {
            Ok(()) if self.offer.is_none() => Poll::Pending,
            outcome => Poll::Ready(outcome),
        });
        let source = &self.receiver.source;
        source.rest();
        offered.unwrap_or_else(|| {
            let (peer, limit) = (source.peer.address(), timeout.unwrap_or_default());
            let message = format!("peer {peer} sent no version within {limit:?}");
            Err(Error::new(ErrorKind::Timeout, message).about(peer))
        })
    }

    fn read_offers(&mut self) -> Result<()> {
        while let Some((round, message)) = self.receiver.next_message()? {
            match message {
                Message::Offer => self.offer = Some(round),
                Message::Fail { .. } if self.offer == Some(round) => {
                    self.offer = None;
                    // So that the source waits for this receiver again.
                    self.receiver.source.send(round, Message::Alive { bytes: 0 })?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes the next version that the source sends, and gives its number.
    ///
    /// # Errors
    /// [`Timeout`](ErrorKind::Timeout) if none has begun within `timeout`; nothing has changed then.
    /// After an error in the middle of a version, the tensors have none until the next arrives.
    pub fn receive(&mut self, timeout: Option<Duration>) -> Result<u64> {
        self.receive_watching(timeout, |_| Ok(()))
    }

    /// As [`receive`](Self::receive). While a version arrives, `watch` is called ten times a second,
    /// and when all has landed. Its error ends the call.
    pub fn receive_watching(
        &mut self,
        timeout: Option<Duration>,
        mut watch: impl FnMut(Progress) -> Result<()>,
    ) -> Result<u64> {
        let started = Instant::now();
        let mut left = timeout;
        loop {
            self.wait(left)?;
            if let Some(round) = self.offer.take()
                && let Some(version) = self.receiver.take_part(round, &mut watch)?
            {
                return Ok(version);
            }
            left = timeout.map(|limit| limit.saturating_sub(started.elapsed()));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        see_off([self.receiver.source.send(BETWEEN_ROUNDS, Message::Bye)]);
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("source", &self.receiver.source.peer).finish()
    }
}
