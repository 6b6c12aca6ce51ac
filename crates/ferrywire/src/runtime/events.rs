//! Telling those who ask of peers that come and go.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use ferrywire_sys::sync::lock;

use super::wakers::WakerList;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::EVENT_LIMIT;

#[derive(Clone)]
pub(crate) enum Change {
    Connected,
    Ended(Error),
}

struct Backlog<C> {
    changes: VecDeque<(Arc<C>, Change)>,
    /// How many were dropped, for want of room, before those.
    missed: u64,
}

pub(crate) struct Subscription<C> {
    backlog: Mutex<Backlog<C>>,
    pub wakers: WakerList,
}

impl<C> Subscription<C> {
    pub fn pop(&self) -> Option<Result<(Arc<C>, Change)>> {
        let mut backlog = lock(&self.backlog);
        match std::mem::take(&mut backlog.missed) {
            0 => backlog.changes.pop_front().map(Ok),
            missed => {
                let message = format!(
                    "{missed} peer events were dropped, as {EVENT_LIMIT} were unread; list the \
                     peers to catch up"
                );
                Some(Err(Error::new(ErrorKind::QueueFull, message)))
            }
        }
    }
}

pub(crate) struct Subscribers<C>(Mutex<Vec<Weak<Subscription<C>>>>);

impl<C> Subscribers<C> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn subscribe(&self) -> Arc<Subscription<C>> {
        let backlog = Mutex::new(Backlog { changes: VecDeque::new(), missed: 0 });
        let subscription = Arc::new(Subscription { backlog, wakers: WakerList::default() });
        let mut all = lock(&self.0);
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&subscription));
        subscription
    }

    /// Gives the wakers to call once the caller holds no lock.
    pub fn publish(&self, connection: &Arc<C>, change: &Change) -> Vec<Waker> {
        for subscription in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let mut backlog = lock(&subscription.backlog);
            if backlog.changes.len() == EVENT_LIMIT {
                backlog.changes.pop_front();
                backlog.missed += 1;
            }
            backlog.changes.push_back((connection.clone(), change.clone()));
        }
        self.take_wakers()
    }

    pub fn take_wakers(&self) -> Vec<Waker> {
        lock(&self.0).iter().filter_map(Weak::upgrade).flat_map(|it| it.wakers.take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_falls_behind_is_told_once_and_keeps_the_newest() {
        let subscribers = Subscribers::new();
        let subscription = subscribers.subscribe();
        for number in 0..EVENT_LIMIT + 3 {
            subscribers.publish(&Arc::new(number), &Change::Connected);
        }
        let overflow = subscription.pop().unwrap().err().unwrap();
        assert!(overflow.to_string().starts_with("3 peer events"), "{overflow}");
        let rest = std::iter::from_fn(|| subscription.pop()).map(|event| *event.unwrap().0);
        assert!(rest.eq(3..EVENT_LIMIT + 3));
    }
}
