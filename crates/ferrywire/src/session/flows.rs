//! How many sockets a peer on another host should have.
//!
//! Networks cap single flows, kernels cap their buffers, and one flow keeps only one core busy.
//! None of that can be asked, so it is tried: under load the count doubles for as long as the
//! rate rises. After that, more and fewer are tried in turn, ever less often.

use std::time::Duration;

pub const MOST_FLOWS: u8 = 64;
/// With no more than this in flight, the flows are not what limits the rate.
const LIGHT_LOAD: u64 = 64 << 10;
const IDLE_AFTER: Duration = Duration::from_secs(3);
/// One measurement lasts this long under load, and this many round trips.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);
const SAMPLE_ROUND_TRIPS: u32 = 8;
/// More flows are kept if they raise the rate by this factor, and fewer if they keep this much of it.
const WORTH_MORE: f64 = 1.1;
const WORTH_FEWER: f64 = 0.97;
/// The time under load between trials.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(32);
/// A trial goes ahead without the flows that have not come up by then.
const LONGEST_DIAL: Duration = Duration::from_secs(1);

pub struct Flows {
    /// How many this end's transfers want now.
    wanted: u8,
    has_changed: bool,
    /// What the dialler was last asked for.
    pub asked_for: u8,
    /// The best count so far. It outlasts idleness.
    settled: u8,
    phase: Phase,
    tries_fewer: bool,
    next_rest: Duration,

    in_flight: u64,
    /// When the load was last seen to be heavy, and what it has moved in how long.
    loaded_at: Duration,
    sample: (u64, Duration),
    /// False until a sample has ended with all the flows up. New ones start slowly.
    is_warm: bool,
    dialling_for: Duration,
}

#[derive(Clone, Copy)]
enum Phase {
    Resting { left: Duration },
    Trying { rate_before: f64 },
}

impl Default for Flows {
    fn default() -> Self {
        let zero = Duration::ZERO;
        Self {
            wanted: 1,
            has_changed: false,
            asked_for: 1,
            settled: 1,
            phase: Phase::Resting { left: zero },
            tries_fewer: false,
            next_rest: FIRST_REST,
            in_flight: 0,
            loaded_at: zero,
            sample: (0, zero),
            is_warm: false,
            dialling_for: zero,
        }
    }
}

impl Flows {
    #[inline]
    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub fn wanted(&self) -> u8 {
        self.wanted
    }

    /// The count that is wanted, if it has changed.
    pub fn take_change(&mut self) -> Option<u8> {
        std::mem::take(&mut self.has_changed).then_some(self.wanted)
    }

    /// A flow has been given so many bytes.
    #[inline]
    pub fn started(&mut self, bytes: u64, now: Duration) {
        let was_light = self.in_flight <= LIGHT_LOAD;
        self.in_flight += bytes;
        if was_light && self.in_flight > LIGHT_LOAD {
            self.loaded_at = now;
            if let Phase::Resting { .. } = self.phase {
                self.want(self.settled);
            }
        }
    }

    /// They were on a flow that has been dropped.
    pub fn lost(&mut self, bytes: u64) {
        self.in_flight -= bytes;
    }

    /// They have arrived, on one of `live` flows.
    #[inline]
    pub fn arrived(&mut self, bytes: u64, now: Duration, round_trip: Duration, live: usize) {
        let was_light = self.in_flight <= LIGHT_LOAD;
        self.in_flight -= bytes;
        if was_light {
            return;
        }
        self.sample.0 += bytes;
        self.sample.1 += now.saturating_sub(std::mem::replace(&mut self.loaded_at, now));
        if self.sample.1 >= SHORTEST_SAMPLE.max(SAMPLE_ROUND_TRIPS * round_trip) {
            self.end_sample(live);
        }
    }

    pub fn tick(&mut self, now: Duration) {
        if self.in_flight <= LIGHT_LOAD && now >= self.loaded_at + IDLE_AFTER {
            if let Phase::Trying { .. } = self.phase {
                self.phase = Phase::Resting { left: Duration::ZERO };
            }
            self.want(1);
        }
    }

    #[cold]
    fn end_sample(&mut self, live: usize) {
        let (bytes, time) = std::mem::take(&mut self.sample);
        if live < usize::from(self.wanted) && self.dialling_for < LONGEST_DIAL {
            return self.dialling_for += time;
        }
        if !std::mem::replace(&mut self.is_warm, true) {
            return;
        }
        let rate = bytes as f64 / time.as_secs_f64();
        let needed = if self.tries_fewer { WORTH_FEWER } else { WORTH_MORE };
        match self.phase {
            Phase::Resting { left } if left > time => {
                self.phase = Phase::Resting { left: left - time }
            }
            Phase::Resting { .. } => self.try_another_count(rate),
            Phase::Trying { rate_before } if rate >= rate_before * needed => {
                self.settled = self.wanted;
                self.next_rest = FIRST_REST;
                self.try_another_count(rate);
            }
            Phase::Trying { .. } => self.rest(),
        }
    }

    fn try_another_count(&mut self, rate_before: f64) {
        self.tries_fewer &= self.settled > 1;
        let count = if self.tries_fewer { self.settled / 2 } else { self.settled * 2 };
        if count > MOST_FLOWS {
            return self.rest();
        }
        self.phase = Phase::Trying { rate_before };
        self.want(count);
    }

    fn rest(&mut self) {
        self.phase = Phase::Resting { left: self.next_rest };
        self.next_rest = (2 * self.next_rest).min(LONGEST_REST);
        self.tries_fewer = !self.tries_fewer;
        self.want(self.settled);
    }

    #[inline]
    fn want(&mut self, count: u8) {
        if std::mem::replace(&mut self.wanted, count) != count {
            self.has_changed = true;
            self.is_warm = false;
            self.dialling_for = Duration::ZERO;
            self.sample = Default::default();
        }
    }
}
