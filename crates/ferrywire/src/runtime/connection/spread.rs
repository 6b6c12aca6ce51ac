//! How many threads a connection's bulk needs, and which of them polls each rail.
//!
//! The measure is the time that threads spend inside links, moving bulk. Pauses between transfers
//! hardly count, so a burst starts with as many threads as the last one needed.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::duty::Helper;

/// The count of threads is reviewed after this much time with bulk.
const PERIOD: Duration = Duration::from_millis(4);
/// A longer gap in the bulk is a pause between transfers.
pub const PAUSE: Duration = Duration::from_millis(2);
/// So much idleness, whatever its length. A trickle of short transfers then loses its helpers.
const PAUSE_COUNTS_AS: Duration = Duration::from_micros(250);
/// A rail that has moved no bulk for this long gets no thread.
const IDLE: Duration = Duration::from_millis(20);
/// Threads double when links take this share of their time, as the session needs some too.
const OVERLOADED: f64 = 2.0 / 3.0;
/// Below this share, only as many stay as would then be half busy.
const UNDERUSED: f64 = 1.0 / 4.0;

#[derive(Default)]
#[repr(align(64))]
pub struct Spread {
    /// The connection has several rails and the engine several workers, so bulk is timed.
    pub is_possible: AtomicBool,
    /// Some rails may have helpers.
    pub is_on: AtomicBool,
    /// A rail's time has risen since the last review.
    pub has_news: AtomicBool,
    /// Only the worker that holds the connection takes this lock.
    pub plan: Mutex<Plan>,
}

#[derive(Default)]
pub struct Plan {
    /// The workers that have been recruited, in the order of their threads.
    pub helpers: Vec<Helper>,
    /// How many threads are wanted beside the one that drives the connection.
    further: usize,
    /// When each rail last moved bulk, and when any did.
    rails: Vec<Option<Instant>>,
    pub last_bulk: Option<Instant>,
    /// Since the count was last reviewed: the time inside links, and the time in all.
    busy: Duration,
    period: Duration,
}

impl Plan {
    /// Takes in the time that each rail's bulk has taken since the last call.
    pub fn record(&mut self, now: Instant, times: impl Iterator<Item = Duration>, workers: usize) {
        let mut busy = Duration::ZERO;
        for (index, time) in times.enumerate().filter(|(_, time)| !time.is_zero()) {
            self.rails.resize(self.rails.len().max(index + 1), None);
            self.rails[index] = Some(now);
            busy += time;
        }
        let gap = self.last_bulk.replace(now).map_or(Duration::MAX, |last| now - last);
        self.rails.iter_mut().for_each(|last| _ = last.take_if(|last| now - *last > IDLE));
        let is_after_pause = gap > busy + PAUSE;
        self.busy += if is_after_pause { Duration::ZERO } else { busy };
        self.period += if is_after_pause { PAUSE_COUNTS_AS } else { gap };
        if self.period < PERIOD {
            return;
        }
        let load =
            std::mem::take(&mut self.busy).div_duration_f64(std::mem::take(&mut self.period));
        let threads = self.further + 1;
        let wanted = match load / threads as f64 {
            OVERLOADED.. => (2 * threads).min(self.rails.iter().flatten().count()),
            UNDERUSED.. => threads,
            _ => (2.0 * load).ceil() as usize,
        };
        self.further = wanted.clamp(1, workers) - 1;
    }

    /// How many helpers have work.
    pub fn helpers_wanted(&self) -> usize {
        self.further.min(self.rails.iter().flatten().count().saturating_sub(1))
    }

    /// Deals the rails that move bulk to the threads in turn. The first, which is likely to carry
    /// the notifications, stays with the thread that drives the connection.
    pub fn deal(&self) -> impl Iterator<Item = Option<Helper>> {
        let helpers = self.helpers.iter().take(self.further).copied().map(Some);
        let mut threads = [None].into_iter().chain(helpers).cycle();
        self.rails.iter().map(move |last| last.and_then(|_| threads.next()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(500);

    struct Bench {
        plan: Plan,
        now: Instant,
        workers: usize,
    }

    impl Bench {
        fn new(workers: usize) -> Self {
            let helpers = (1..workers).filter_map(Helper::new).collect();
            Self { plan: Plan { helpers, ..Plan::default() }, now: Instant::now(), workers }
        }

        /// Each rail would keep this share of a thread busy. Gives the threads at the end.
        fn run(&mut self, milliseconds: u32, demand: &[f64]) -> usize {
            for _ in 0..2 * milliseconds {
                self.now += STEP;
                let threads = (self.plan.helpers_wanted() + 1) as f64;
                let served = (threads / demand.iter().sum::<f64>()).min(1.0);
                let times = demand.iter().map(|share| STEP.mul_f64(share * served));
                self.plan.record(self.now, times, self.workers);
            }
            self.plan.helpers_wanted() + 1
        }

        fn deal(&self) -> Vec<usize> {
            self.plan.deal().map(|helper| helper.map_or(0, Helper::number)).collect()
        }
    }

    #[test]
    fn threads_follow_the_load_up_and_down() {
        let mut bench = Bench::new(8);
        assert_eq!(bench.run(100, &[0.03; 16]), 1);
        assert_eq!(bench.run(20, &[0.07; 16]), 2);
        assert_eq!(bench.run(100, &[0.07; 16]), 2);
        assert_eq!(bench.run(20, &[1.0; 16]), 8);
        assert_eq!(bench.run(20, &[0.07; 16]), 3);
        assert_eq!(bench.run(20, &[0.01; 16]), 1);
    }

    #[test]
    fn there_are_no_more_threads_than_busy_rails_or_workers() {
        assert_eq!(Bench::new(8).run(100, &[0.0, 9.0]), 1);
        assert_eq!(Bench::new(8).run(100, &[9.0, 0.0, 9.0, 9.0]), 3);
        assert_eq!(Bench::new(1).run(100, &[9.0; 4]), 1);
    }

    #[test]
    fn a_burst_starts_with_the_threads_of_the_last() {
        let mut bench = Bench::new(4);
        bench.run(30, &[1.0; 8]);
        for _ in 0..5 {
            bench.now += Duration::from_secs(1);
            assert_eq!(bench.run(1, &[1.0; 8]), 4);
            assert_eq!(bench.run(4, &[1.0; 8]), 4);
        }
    }

    #[test]
    fn a_trickle_loses_them() {
        let mut bench = Bench::new(4);
        assert_eq!(bench.run(30, &[1.0; 8]), 4);
        for _ in 0..40 {
            bench.now += Duration::from_millis(10);
            bench.plan.record(bench.now, [Duration::from_micros(20); 8].into_iter(), 4);
        }
        assert_eq!(bench.plan.helpers_wanted(), 0);
    }

    #[test]
    fn only_busy_rails_are_dealt() {
        let mut bench = Bench::new(2);
        bench.run(30, &[0.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
        assert_eq!(bench.deal(), [0, 0, 0, 1, 0, 1]);
        bench.run(30, &[1.0, 0.0, 1.0]);
        assert_eq!(bench.deal(), [0, 0, 1, 0, 0, 0]);
    }
}
