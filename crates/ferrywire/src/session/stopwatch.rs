//! Timing transfers, and each rail's requests.
//!
//! Reading the clock costs a tenth of a small transfer. So only a sample is timed, and each start
//! and end of those waits for a *stamp*: the time, which the driver reads once its work is done.

use std::time::Duration;

use crate::latency::Latency;
use crate::wire::control::OperationId;

/// So many are all timed between two ticks.
const ALL_UP_TO: u16 = 1024;
/// Then one in this many is. It is prime, so as not to fall in step with a program's batches.
const STRIDE: u8 = 61;

#[derive(Default)]
struct Sampler {
    since_tick: u16,
    skipped: u8,
}

impl Sampler {
    /// If the next one is to be timed, how many it stands for.
    #[inline]
    fn next(&mut self) -> Option<u8> {
        if self.since_tick < ALL_UP_TO {
            self.since_tick += 1;
            return Some(1);
        }
        self.skipped += 1;
        (self.skipped == STRIDE).then(|| std::mem::take(&mut self.skipped))
    }
}

/// When a transfer was submitted.
#[derive(Clone, Copy, Default)]
pub struct Start {
    nanoseconds: u64,
    /// 0 if it is not timed. Its time is then that of the last stamp or tick before it.
    weight: u8,
}

impl Start {
    pub fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_nanos(self.nanoseconds))
    }
}

/// Times one peer's transfers.
#[derive(Default)]
pub struct TransferWatch {
    pub latency: Latency,
    sampler: Sampler,
    last_known: u64,
    wants_stamp: bool,
    begun: Vec<(OperationId, u8)>,
    ended: Vec<Start>,
}

impl TransferWatch {
    #[inline]
    pub fn begin(&mut self, id: OperationId) -> Start {
        if let Some(weight) = self.sampler.next() {
            self.begun.push((id, weight));
            self.wants_stamp = true;
        }
        Start { nanoseconds: self.last_known, weight: 0 }
    }

    #[inline]
    pub fn end(&mut self, start: Start) {
        if start.weight > 0 {
            self.ended.push(start);
            self.wants_stamp = true;
        }
    }

    #[inline]
    pub fn wants_stamp(&self) -> bool {
        self.wants_stamp
    }

    /// Records those that have ended, and gives the true starts of those that have begun.
    pub fn stamp(&mut self, now: Duration) -> impl Iterator<Item = (OperationId, Start)> {
        let nanoseconds = now.as_nanos() as u64;
        self.wants_stamp = false;
        self.last_known = nanoseconds;
        self.ended.drain(..).for_each(|start| self.latency.record(start.age(now), start.weight));
        self.begun.drain(..).map(move |(id, weight)| (id, Start { nanoseconds, weight }))
    }

    pub fn tick(&mut self, now: Duration) {
        self.last_known = now.as_nanos() as u64;
        self.sampler.since_tick = 0;
        self.ended.shrink_to(ALL_UP_TO.into());
    }
}

/// Times one of a rail's requests at a time, as TCP does its round trips.
#[derive(Default)]
pub struct RailWatch {
    pub latency: Latency,
    sampler: Sampler,
    timed: Option<Timed>,
}

struct Timed {
    is_post: bool,
    /// How many answers its queue has yet to get, its own included.
    answers_left: usize,
    weight: u8,
    started: Option<Duration>,
}

impl RailWatch {
    /// A request has made its queue `len` long. True if a stamp is wanted.
    #[inline]
    pub fn sent(&mut self, is_post: bool, len: usize) -> bool {
        let None = self.timed else { return false };
        let Some(weight) = self.sampler.next() else { return false };
        self.timed = Some(Timed { is_post, answers_left: len, weight, started: None });
        true
    }

    /// The oldest request of a queue has its answer. True if a stamp is wanted.
    #[inline]
    pub fn answered(&mut self, is_post: bool) -> bool {
        let Some(timed) = self.timed.as_mut().filter(|timed| timed.is_post == is_post) else {
            return false;
        };
        timed.answers_left = timed.answers_left.saturating_sub(1);
        timed.answers_left == 0
    }

    pub fn stamp(&mut self, now: Duration) {
        let Some(timed) = &mut self.timed else { return };
        let started = *timed.started.get_or_insert(now);
        if timed.answers_left == 0 {
            self.latency.record(now.saturating_sub(started), timed.weight);
            self.timed = None;
        }
    }

    pub fn tick(&mut self) {
        self.sampler.since_tick = 0;
    }
}
