//! Notifications, and the ways to wait for them.

use std::task::Poll;
use std::time::Duration;

use super::engine::{drive_peers, hand_back};
use super::{Engine, Peer};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::{IDLE_SPIN, drive, park, thread_waker};
use crate::runtime::{Effort, Sleeper};

/// A few bytes from a peer, sent alone or behind a transfer's data.
#[derive(Debug)]
pub struct Notification {
    peer: Peer,
    data: Vec<u8>,
}

impl Notification {
    /// Who sent it.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What it says.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// What it says, without a copy.
    pub fn into_data(self) -> Vec<u8> {
        self.data
    }
}

impl Engine {
    /// Waits for the next notification from any peer. `None` waits for ever.
    pub fn notification(&self, timeout: Option<Duration>) -> Result<Notification> {
        let mut sleeper = Sleeper::new(&self.node.inbox);
        let sleep = |left| {
            if sleeper.register(&thread_waker()) {
                hand_back(&self.node);
                park(left);
            }
        };
        let effort =
            if timeout == Some(Duration::ZERO) { Effort::Polling } else { Effort::Waiting };
        let mut peers = self.node.peer_list();
        let ready = || self.take_notification().transpose();
        let turn = || drive_peers(&self.node, &mut peers, effort);
        drive(timeout, IDLE_SPIN, ready, turn, sleep).unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("no notification came within {:?}", timeout.unwrap_or_default()),
            ))
        })
    }

    /// The next notification, if one has come.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        if let Some(notification) = self.take_notification()? {
            return Ok(Some(notification));
        }
        self.progress();
        self.take_notification()
    }

    /// The next notification, on any executor. Dropping the future loses none.
    pub fn next_notification(
        &self,
    ) -> impl Future<Output = Result<Notification>> + Send + Unpin + '_ {
        let mut sleeper = Sleeper::new(&self.node.inbox);
        std::future::poll_fn(move |context| {
            loop {
                if let Some(outcome) = self.take_notification().transpose() {
                    return Poll::Ready(outcome);
                }
                if sleeper.register(context.waker()) {
                    hand_back(&self.node);
                    return Poll::Pending;
                }
            }
        })
    }

    #[inline]
    fn take_notification(&self) -> Result<Option<Notification>> {
        self.node.check_open()?;
        if !self.node.config.options.notifications {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this engine has notifications switched off",
            ));
        }
        let Some((connection, data)) = self.node.inbox.pop() else { return Ok(None) };
        connection.notification_taken(data.len());
        Ok(Some(Notification { peer: Peer::new(connection), data }))
    }
}
