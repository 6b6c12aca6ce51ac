//! The sending half: which message goes next, which are lost, and how many may be on their way.

use std::time::Duration;

use super::WINDOW;
use super::header::{Header, ahead};
use super::round_trip::RoundTrip;

const FIRST_WINDOW: u32 = 16;
/// Enough that later arrivals, and not only the timer, can show a loss.
const LEAST_WINDOW: u32 = 4;
/// A message is lost once one sent this many later has arrived.
const REORDERING: i32 = 3;

#[derive(Clone, Copy, Debug, Default)]
struct Transmission {
    serial: u32,
    at: Duration,
}

/// In the masks, bit `n` stands for message `oldest + n`. One in neither has been selected.
#[derive(Debug)]
pub(super) struct Sender {
    /// The first that is not acknowledged, never sent, and not yet pushed.
    oldest: u32,
    unsent: u32,
    pub next: u32,
    /// To be sent, for the first time or again.
    waiting: u64,
    in_flight: u64,
    /// The peer has no room from here on.
    limit: u32,
    /// The newest transmission of each, by sequence number.
    sent: [Transmission; WINDOW as usize],
    pub window: u32,
    /// Below this the window doubles in a round trip; above, it grows by one.
    threshold: u32,
    growth: u32,
    /// Losses of transmissions up to this serial have shrunk the window already.
    recovery: Option<u32>,
    pub round_trip: RoundTrip,
    /// Timeouts since the last progress.
    timeouts: u32,
    pub deadline: Option<Duration>,
    /// The timer lets one message go, whatever the window and the limit.
    probing: bool,
    pub retransmissions: u64,
}

impl Sender {
    pub fn new(first: u32, peer_window: u32) -> Self {
        Self {
            oldest: first,
            unsent: first,
            next: first,
            waiting: 0,
            in_flight: 0,
            limit: first.wrapping_add(peer_window),
            sent: [Transmission::default(); WINDOW as usize],
            window: FIRST_WINDOW,
            threshold: WINDOW,
            growth: 0,
            recovery: None,
            round_trip: RoundTrip::default(),
            timeouts: 0,
            deadline: None,
            probing: false,
            retransmissions: 0,
        }
    }

    pub fn unacknowledged(&self) -> u32 {
        self.next.wrapping_sub(self.oldest)
    }

    pub fn push(&mut self, now: Duration) {
        self.waiting |= 1 << self.unacknowledged();
        self.next = self.next.wrapping_add(1);
        self.deadline.get_or_insert(now + self.round_trip.timeout(self.timeouts));
    }

    /// The message that may go now.
    pub fn due(&self) -> Option<u32> {
        let sequence = self.oldest.wrapping_add(self.waiting.trailing_zeros());
        let allowed = self.in_flight.count_ones() < self.window && ahead(sequence, self.limit) < 0;
        (self.waiting != 0 && (allowed || self.probing)).then_some(sequence)
    }

    /// Notes that what [`Self::due`] gave has gone.
    pub fn transmitted(&mut self, now: Duration, sequence: u32, serial: u32) {
        let bit = 1 << sequence.wrapping_sub(self.oldest);
        self.waiting &= !bit;
        self.in_flight |= bit;
        self.sent[(sequence % WINDOW) as usize] = Transmission { serial, at: now };
        self.probing = false;
        if sequence == self.unsent {
            self.unsent = sequence.wrapping_add(1);
        } else {
            self.retransmissions += 1;
        }
    }

    /// Takes the acknowledgement in a header; `serial` is this end's newest. False if it covers a
    /// message that was never sent.
    pub fn acknowledge(&mut self, now: Duration, header: &Header, serial: u32) -> bool {
        let advance = ahead(header.acknowledged, self.oldest);
        if advance < 0 {
            return true;
        }
        let advance = advance as u32;
        let sent = self.unsent.wrapping_sub(self.oldest);
        if advance > sent
            || header.selected.unbounded_shr(sent - advance) != 0
            || header.selected & 1 != 0
        {
            return false;
        }
        let covered = !u64::MAX.unbounded_shl(advance) | header.selected.unbounded_shl(advance);
        let arrived = covered & (self.in_flight | self.waiting);
        // The echo names one transmission, so a repeated message is timed without doubt.
        let timed = self.transmissions(arrived).find(|(_, sent)| sent.serial == header.echo);
        if let Some((_, sent)) = timed {
            self.round_trip.sample(now.saturating_sub(sent.at));
        }
        self.in_flight = (self.in_flight & !covered).unbounded_shr(advance);
        self.waiting = (self.waiting & !covered).unbounded_shr(advance);
        self.oldest = header.acknowledged;
        if ahead(header.limit, self.limit) > 0 {
            self.limit = header.limit;
        }
        self.grow(arrived.count_ones());
        self.find_losses(now, header.echo, serial);
        if arrived != 0 {
            self.timeouts = 0;
            self.probing = false;
            self.deadline = (self.unacknowledged() > 0).then(|| now + self.round_trip.timeout(0));
        }
        true
    }

    fn transmissions(&self, mut mask: u64) -> impl Iterator<Item = (u64, Transmission)> + '_ {
        std::iter::from_fn(move || {
            let index = (mask != 0).then(|| mask.trailing_zeros())?;
            mask &= mask - 1;
            Some((1 << index, self.sent[(self.oldest.wrapping_add(index) % WINDOW) as usize]))
        })
    }

    fn grow(&mut self, arrived: u32) {
        if self.window < self.threshold {
            self.window = (self.window + arrived).min(self.threshold);
            return;
        }
        self.growth += arrived;
        if self.growth >= self.window {
            self.growth = 0;
            self.window = (self.window + 1).min(WINDOW);
        }
    }

    /// Marks a message as lost once the peer has received enough later transmissions to rule out
    /// reordering.
    fn find_losses(&mut self, now: Duration, echo: u32, serial: u32) {
        let overdue = self.round_trip.smoothed() * 5 / 4;
        let (mut lost, mut is_news) = (0, false);
        for (bit, sent) in self.transmissions(self.in_flight) {
            let later = ahead(echo, sent.serial);
            if later >= REORDERING || (later >= 0 && now.saturating_sub(sent.at) > overdue) {
                lost |= bit;
                is_news |= self.recovery.is_none_or(|last| ahead(sent.serial, last) > 0);
            }
        }
        self.in_flight &= !lost;
        self.waiting |= lost;
        // Cleared once passed, so that it is never compared across a wrap.
        self.recovery = self.recovery.filter(|&last| ahead(echo, last) < 1 << 20);
        if is_news {
            self.shrink(serial);
        }
    }

    fn shrink(&mut self, serial: u32) {
        self.window = (self.window / 2).max(LEAST_WINDOW);
        self.threshold = self.window;
        self.growth = 0;
        self.recovery = Some(serial);
    }

    /// Lets the oldest message go again. The answer to it shows which others are lost or, if the
    /// peer had no room, whether it has now.
    pub fn time_out(&mut self, now: Duration, serial: u32) {
        if self.in_flight != 0 && ahead(self.oldest, self.limit) < 0 {
            self.shrink(serial);
        }
        self.in_flight &= !1;
        self.waiting |= 1;
        self.probing = true;
        self.timeouts = self.timeouts.saturating_add(1);
        self.deadline = Some(now + self.round_trip.timeout(self.timeouts));
    }
}
