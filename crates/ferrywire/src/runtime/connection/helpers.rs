//! Giving a connection's rails to helpers, and taking them back.
//!
//! Only the worker that holds the connection gives, and it takes all back before it lets go. A
//! helper never sleeps while it has a rail. So no rail is left unwatched, and none needs a wake-up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrywire_sys::sync::lock;

use super::duty::Helper;
use super::handover::pending;
use super::spread::{PAUSE, Plan};
use super::state::Connection;
use crate::runtime::mailbox::Mail;
use crate::session::RailIndex;

const REVIEW_EVERY: Duration = Duration::from_micros(200);

impl Connection {
    #[inline]
    pub fn is_spread(&self) -> bool {
        self.spread.is_on.load(Relaxed)
    }

    pub(super) fn note_polled_rails(&self, count: usize) {
        let is_possible = count > 1 && self.node.mailboxes.len() > 1;
        if self.spread.is_possible.load(Relaxed) != is_possible {
            self.spread.is_possible.store(is_possible, Relaxed);
        }
    }

    /// Call before a link moves bytes.
    #[inline(always)]
    pub(super) fn start_timing(&self, is_bulk: bool) -> Option<Duration> {
        (is_bulk && self.spread.is_possible.load(Relaxed)).then(|| self.node.clock.now())
    }

    /// Call with the count of bytes that it has moved.
    #[inline(always)]
    pub(super) fn end_timing(&self, index: RailIndex, started: Option<Duration>, count: usize) {
        if let Some(started) = started.filter(|_| count > 0) {
            self.add_busy_time(index, started);
        }
    }

    fn add_busy_time(&self, index: RailIndex, started: Duration) {
        let time = self.node.clock.now() - started;
        self.slots.get(index).busy.fetch_add(time.as_nanos() as u64, Relaxed);
        if !self.spread.has_news.load(Relaxed) {
            self.spread.has_news.store(true, Relaxed);
        }
    }

    /// Has the thread that polls a rail give the session another go at it.
    #[inline]
    pub(super) fn ask_for_chunks(self: &Arc<Self>, index: RailIndex) {
        if !self.slots.get(index).duty.request() {
            self.request(pending::SESSION);
        }
    }

    /// For the worker that holds it, on each turn. `recruit` gives a running worker that is none of
    /// those shown.
    #[inline]
    pub fn review_spread(
        self: &Arc<Self>,
        now: Instant,
        mut recruit: impl FnMut(&[Helper]) -> Option<Helper>,
    ) {
        let has_news = self.spread.has_news.load(Relaxed);
        if !has_news && !self.is_spread() {
            return;
        }
        let mut plan = lock(&self.spread.plan);
        let gap = plan.last_bulk.map_or(Duration::MAX, |last| now - last);
        if has_news && gap >= REVIEW_EVERY {
            self.spread.has_news.store(false, Relaxed);
            let time = |index| Duration::from_nanos(self.slots.get(index).busy.swap(0, Relaxed));
            plan.record(now, self.slots.indices().map(time), self.node.mailboxes.len());
            while plan.helpers.len() < plan.helpers_wanted()
                && let Some(helper) = recruit(&plan.helpers)
            {
                plan.helpers.push(helper);
            }
            self.follow(&plan);
        } else if gap > PAUSE {
            drop(plan);
            self.recall_rails();
        }
    }

    fn follow(self: &Arc<Self>, plan: &Plan) {
        let mut untold = Vec::new();
        for (index, helper) in self.slots.indices().zip(plan.deal()) {
            if self.assign(index, helper) {
                untold.extend(helper.filter(|helper| !untold.contains(helper)));
            }
        }
        let is_on = plan.deal().any(|helper| helper.is_some());
        if self.is_spread() != is_on {
            self.spread.is_on.store(is_on, Relaxed);
        }
        for helper in untold {
            self.node.mailboxes[helper.number()].send(Mail::Help(self.clone()));
        }
    }

    /// True if that is a change.
    fn assign(self: &Arc<Self>, index: RailIndex, helper: Option<Helper>) -> bool {
        let duty = &self.slots.get(index).duty;
        let is_change = duty.helper() != helper;
        if is_change && duty.assign(helper) {
            self.request(pending::SESSION);
        }
        is_change
    }

    /// For the worker that holds it: leaves every rail to whoever drives the connection.
    pub fn recall_rails(self: &Arc<Self>) {
        lock(&self.spread.plan).helpers.clear();
        if self.is_spread() {
            self.spread.is_on.store(false, Relaxed);
            self.slots.indices().for_each(|index| _ = self.assign(index, None));
        }
    }

    /// For a helper that is going to sleep.
    pub fn resign(self: &Arc<Self>, helper: Helper) {
        for index in self.slots.indices() {
            if self.slots.get(index).duty.resign(helper) {
                self.request(pending::SESSION);
            }
        }
    }
}
