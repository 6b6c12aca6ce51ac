//! A histogram of durations.

use std::fmt;
use std::time::Duration;

/// Their bounds double, from 1 µs to 16.8 s.
const BUCKETS: usize = 25;

/// How long things have taken, in buckets that double from a microsecond to 16.8 seconds.
///
/// Past about 10,000 a second, one in 61 is timed and counts for all of them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Latency {
    /// The last is for those above every bound.
    counts: [u64; BUCKETS + 1],
    sum: Duration,
}

impl Latency {
    /// How many it holds.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their time in all.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bound, and how many took no longer than that.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..BUCKETS).zip(self.counts).scan(0, |so_far, (bucket, count)| {
            *so_far += count;
            Some((bound(bucket), *so_far))
        })
    }

    /// The lowest bound that `share` of them kept to, such as 0.99. It is twice the last bound if
    /// there is none, and `None` if the histogram is empty.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let count = Some(self.count()).filter(|&count| count > 0)?;
        let wanted = ((count as f64 * share).ceil() as u64).clamp(1, count);
        let found = self.buckets().find(|&(_, so_far)| so_far >= wanted);
        Some(found.map_or(bound(BUCKETS), |(bound, _)| bound))
    }

    pub(crate) fn record(&mut self, taken: Duration, weight: u8) {
        let microseconds = (taken.as_nanos() as u64).div_ceil(1000);
        let bucket = microseconds.next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(BUCKETS)] += u64::from(weight);
        self.sum = self.sum.saturating_add(taken * u32::from(weight));
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum = self.sum.saturating_add(other.sum);
    }
}

fn bound(bucket: usize) -> Duration {
    Duration::from_micros(1 << bucket)
}

impl fmt::Debug for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latency")
            .field("count", &self.count())
            .field("p50", &self.quantile(0.5))
            .field("p99", &self.quantile(0.99))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_counts_under_the_first_bound_that_it_keeps_to() {
        let cases = [(0, 1), (1000, 1), (1001, 2), (4000, 4), (4001, 8), (u64::MAX, 1 << 25)];
        for (nanoseconds, microseconds) in cases {
            let mut latency = Latency::default();
            assert_eq!(latency.quantile(0.5), None);
            latency.record(Duration::from_nanos(nanoseconds), 1);
            assert_eq!(latency.quantile(0.5), Some(Duration::from_micros(microseconds)));
        }
    }

    #[test]
    fn a_sample_counts_as_often_as_its_weight() {
        let mut latency = Latency::default();
        latency.record(Duration::from_micros(3), 99);
        latency.record(Duration::from_secs(60), 1);
        assert_eq!((latency.count(), latency.sum()), (100, Duration::from_micros(60_000_297)));
        assert_eq!(latency.quantile(0.99), Some(Duration::from_micros(4)));
        assert_eq!(latency.buckets().last(), Some((Duration::from_micros(1 << 24), 99)));
    }
}
