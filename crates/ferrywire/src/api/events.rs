//! Peers coming and going.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Peer};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::block_on;
use crate::runtime::{Change, Connection, Node, Subscription, Waiter};

/// Something that has happened to a connection, whichever end made it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// It is open.
    Connected(Peer),
    /// It has ended, and why. See [`Error::cause`].
    Disconnected(Peer, Error),
}

/// An engine's events, from [`Engine::events`].
///
/// Up to 4096 wait to be read. If more come, the oldest are dropped, and one call gives
/// [`QueueFull`](ErrorKind::QueueFull). After the last event of a closed engine, calls give
/// [`Closed`](ErrorKind::Closed).
pub struct Events {
    node: Arc<Node>,
    subscription: Arc<Subscription<Connection>>,
}

impl Engine {
    /// Every event from now on. Each call gives a reader of its own.
    ///
    /// ```
    /// # use ferrywire::{Cause, Engine, Event, Settings};
    /// let (server, client) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
    /// let events = server.events();
    /// client.connect(server.address())?.close()?;
    /// assert!(matches!(events.wait(None)?, Event::Connected(_)));
    /// let Event::Disconnected(_, why) = events.wait(None)? else { panic!() };
    /// assert_eq!(why.cause(), Some(Cause::PeerClosed));
    /// # Ok::<(), ferrywire::Error>(())
    /// ```
    pub fn events(&self) -> Events {
        Events { node: self.node.clone(), subscription: self.node.subscribers.subscribe() }
    }
}

impl Events {
    /// The next event, if one has come.
    pub fn try_next(&self) -> Result<Option<Event>> {
        self.node.check_process()?;
        // Closing ends each peer before it takes it off the list.
        let is_over = self.node.is_closed() && self.node.peers().is_empty();
        match self.subscription.pop().transpose()? {
            Some((connection, Change::Connected)) => {
                Ok(Some(Event::Connected(Peer::new(connection))))
            }
            Some((connection, Change::Ended(why))) => {
                Ok(Some(Event::Disconnected(Peer::new(connection), why)))
            }
            None if is_over => self.node.check_open().map(|()| None),
            None => Ok(None),
        }
    }

    /// Waits for the next event. `None` waits for ever.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Event> {
        let mut waiter = Waiter::new(&self.subscription.wakers);
        block_on(timeout, |waker| waiter.poll(waker, || self.try_next().transpose()))
            .unwrap_or_else(|| {
                let message = format!("no event came within {:?}", timeout.unwrap_or_default());
                Err(Error::new(ErrorKind::Timeout, message))
            })
    }

    /// The next event, on any executor. Dropping the future loses none.
    pub fn next_event(&self) -> impl Future<Output = Result<Event>> + Send + Unpin + '_ {
        let mut waiter = Waiter::new(&self.subscription.wakers);
        std::future::poll_fn(move |context| {
            waiter.poll(context.waker(), || self.try_next().transpose())
        })
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

impl Peer {
    /// Waits, on any executor, until the connection has ended, and gives the reason.
    pub fn closed(&self) -> impl Future<Output = Error> + Send + Unpin + 'static {
        let peer = self.clone();
        let mut waiter = Waiter::new(&self.connection.end_wakers);
        std::future::poll_fn(move |context| waiter.poll(context.waker(), || peer.error()))
    }
}
