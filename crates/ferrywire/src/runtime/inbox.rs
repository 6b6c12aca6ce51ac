//! Notifications that have arrived and wait to be taken.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use ferrywire_sys::sync::lock;
use slab::Slab;

use super::wakers::wake_all;
use crate::budget::{Account, Budget, Shortage};
use crate::limits::UNREAD_LIMIT;
use crate::wire::frame::charge;

/// A notification keeps its peer's record alive, so each peer's first one counts this much more.
const PEER_RECORD: usize = 8 << 10;

pub(crate) trait Sender {
    /// How many of its notifications are in the inbox. Changed under the inbox's lock.
    fn unread(&self) -> &AtomicUsize;
}

pub(crate) struct Inbox<C> {
    /// Lets a spinning reader stay off the lock.
    has_any: AtomicBool,
    state: Mutex<State<C>>,
}

struct State<C> {
    queue: VecDeque<(Arc<C>, Vec<u8>)>,
    account: Account,
    sleepers: Slab<Option<Waker>>,
    is_closed: bool,
}

/// What a notification of `len` bytes takes, when its peer has `others` unread.
#[inline]
fn footprint(len: usize, others: usize) -> usize {
    charge(len) as usize + if others == 0 { PEER_RECORD } else { 0 }
}

impl<C> State<C> {
    fn take_wakers(&mut self) -> Vec<Waker> {
        self.sleepers.iter_mut().filter_map(|(_, waker)| waker.take()).collect()
    }
}

impl<C: Sender> Inbox<C> {
    pub fn new() -> Self {
        // An account gets seven eighths of a budget, and this one is alone in it.
        let account = Account::new(&Budget::new(UNREAD_LIMIT / 7 * 8));
        let state =
            State { queue: VecDeque::new(), account, sleepers: Slab::new(), is_closed: false };
        Self { has_any: AtomicBool::new(false), state: Mutex::new(state) }
    }

    /// Returns the wakers to call once the caller holds no lock.
    pub fn push(&self, sender: &Arc<C>, data: Vec<u8>) -> Result<Vec<Waker>, Shortage> {
        let mut state = lock(&self.state);
        let unread = sender.unread();
        let others = unread.load(Relaxed);
        state.account.charge(footprint(data.len(), others))?;
        unread.store(others + 1, Relaxed);
        state.queue.push_back((sender.clone(), data));
        self.has_any.store(true, Release);
        Ok(state.take_wakers())
    }

    #[inline]
    pub fn pop(&self) -> Option<(Arc<C>, Vec<u8>)> {
        if !self.has_any.load(Acquire) {
            return None;
        }
        let mut state = lock(&self.state);
        let (sender, data) = state.queue.pop_front()?;
        let unread = sender.unread();
        let others = unread.load(Relaxed) - 1;
        unread.store(others, Relaxed);
        state.account.release(footprint(data.len(), others));
        self.has_any.store(!state.queue.is_empty(), Release);
        Some((sender, data))
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let unread = std::mem::take(&mut state.queue);
        let wakers = state.take_wakers();
        drop((state, unread));
        wake_all(wakers);
    }
}

/// One reader's place among those to wake, given up when it is dropped.
pub(crate) struct Sleeper<'a, C> {
    inbox: &'a Inbox<C>,
    key: Option<usize>,
}

impl<'a, C> Sleeper<'a, C> {
    pub fn new(inbox: &'a Inbox<C>) -> Self {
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

impl<C> Drop for Sleeper<'_, C> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let waker = lock(&self.inbox.state).sleepers.remove(key);
            drop(waker);
        }
    }
}
