//! Notifications that have arrived and wait to be taken.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use ferrywire_sys::sync::lock;
use slab::Slab;

use crate::Peer;
use crate::budget::{Account, Budget, Shortage};
use crate::connection::charge;

/// The most memory that unread notifications take, from all peers, departed ones too.
pub(crate) const UNREAD_LIMIT: usize = 256 << 20;
/// A notification keeps its peer's record alive, so each peer's first one counts this much more.
const PEER_RECORD: usize = 8 << 10;

/// A few bytes from a peer, sent alone or behind a transfer's data.
#[derive(Debug)]
pub struct Notification {
    pub(crate) peer: Peer,
    pub(crate) data: Vec<u8>,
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
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// Lets a spinning reader stay off the lock.
    has_any: AtomicBool,
    state: Mutex<State>,
}

struct State {
    queue: VecDeque<Notification>,
    account: Account,
    sleepers: Slab<Option<Waker>>,
    is_closed: bool,
}

impl Default for State {
    fn default() -> Self {
        Self {
            queue: VecDeque::new(),
            // An account gets seven eighths of a budget, and this one is alone in it.
            account: Account::new(&Budget::new(UNREAD_LIMIT / 7 * 8)),
            sleepers: Slab::new(),
            is_closed: false,
        }
    }
}

/// What a notification of `len` bytes takes, when its peer has `others` unread.
#[inline]
fn footprint(len: usize, others: usize) -> usize {
    charge(len) as usize + if others == 0 { PEER_RECORD } else { 0 }
}

impl State {
    fn take_wakers(&mut self) -> Vec<Waker> {
        self.sleepers.iter_mut().filter_map(|(_, waker)| waker.take()).collect()
    }
}

impl Inbox {
    /// Returns the wakers to call once the caller holds no lock.
    pub fn push(&self, notification: Notification) -> Result<Vec<Waker>, Shortage> {
        let mut state = lock(&self.state);
        let unread = &notification.peer.driver.unread;
        let others = unread.load(Relaxed);
        state.account.charge(footprint(notification.data.len(), others))?;
        unread.store(others + 1, Relaxed);
        state.queue.push_back(notification);
        self.has_any.store(true, Release);
        Ok(state.take_wakers())
    }

    #[inline]
    pub fn pop(&self) -> Option<Notification> {
        if !self.has_any.load(Acquire) {
            return None;
        }
        let mut state = lock(&self.state);
        let notification = state.queue.pop_front()?;
        let unread = &notification.peer.driver.unread;
        let others = unread.load(Relaxed) - 1;
        unread.store(others, Relaxed);
        state.account.release(footprint(notification.data.len(), others));
        self.has_any.store(!state.queue.is_empty(), Release);
        drop(state);
        notification.peer.driver.notification_taken(notification.data.len());
        Some(notification)
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let (unread, wakers) = (std::mem::take(&mut state.queue), state.take_wakers());
        drop((state, unread));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// One reader's place among those to wake, given up when it is dropped.
pub(crate) struct Sleeper<'a> {
    inbox: &'a Inbox,
    key: Option<usize>,
}

impl<'a> Sleeper<'a> {
    pub fn new(inbox: &'a Inbox) -> Self {
        Self { inbox, key: None }
    }

    /// Asks for a wake-up. False if there is something to see already.
    pub fn register(&mut self, waker: &Waker) -> bool {
        let mut state = lock(&self.inbox.state);
        let key = *self.key.get_or_insert_with(|| state.sleepers.insert(None));
        state.sleepers[key] = Some(waker.clone());
        state.queue.is_empty() && !state.is_closed
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let waker = lock(&self.inbox.state).sleepers.remove(key);
            drop(waker);
        }
    }
}
