//! Keeping time: heartbeats, and telling a silent rail from a silent peer.

use std::time::Duration;

use ferrywire_transport as transport;

use super::Connection;
use super::rail::{Chunk, Rail};
use super::wire::{HEADER, Header, Kind};

/// How long other rails get to answer after a socket has hung up, before the peer counts as gone.
const EXIT_GRACE: Duration = Duration::from_millis(600);
/// A longer gap between ticks means that this process was stopped, which is not the peer's fault.
const LONGEST_TICK: Duration = Duration::from_millis(500);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(5);
const LEAST_PATIENCE: Duration = Duration::from_millis(200);
const LEAST_GRACE: Duration = Duration::from_millis(200);
const LONGEST_GRACE: Duration = Duration::from_secs(2);
/// A socket that has made no progress for this long is not merely slow.
const STUCK_AFTER: Duration = Duration::from_millis(750);

/// A rail's signs of life. The flags are set as things arrive, and read at each tick.
#[derive(Default)]
pub struct Pulse {
    /// Anything came on the stream.
    heard: bool,
    /// The peer's engine answered a request, or sent a receipt.
    pub replied: bool,
    /// Payload moved, or a post completed.
    pub moved: bool,
    unheard: Duration,
    since_reply: Duration,
    /// For how long it has owed an answer without progress.
    pub stalled: Duration,
    /// For how much of that the peer was answering on another rail.
    outrun: Duration,
    was_waiting: bool,
    /// The bytes that have come since this end last said anything, and for how long.
    unreceipted: usize,
    unreceipted_for: Duration,
    /// Where the outgoing stream ended at the last tick.
    said: u64,
}

impl Pulse {
    #[inline]
    pub fn hear(&mut self, bytes: usize) {
        self.heard = true;
        self.unreceipted += bytes;
    }

    fn advance(&mut self, elapsed: Duration, is_waiting: bool) {
        let after =
            |since: Duration, sign: bool| if sign { Duration::ZERO } else { since + elapsed };
        let progressed = self.heard || self.replied || self.moved;
        self.unheard = after(self.unheard, progressed);
        self.since_reply = after(self.since_reply, self.replied);
        self.stalled = after(self.stalled, progressed || !is_waiting || !self.was_waiting);
        (self.heard, self.replied, self.moved, self.was_waiting) =
            (false, false, false, is_waiting);
    }
}

impl Rail {
    /// A sender whose bytes drain slowly hears no answer for a long time. An acknowledgement of
    /// nothing tells it that they arrive. True if one was queued.
    fn send_receipt(&mut self, elapsed: Duration, every: Duration) -> bool {
        let pulse = &mut self.pulse;
        if std::mem::replace(&mut pulse.said, self.outbox.end()) != self.outbox.end() {
            pulse.unreceipted = 0;
        }
        // A lone header gets none, or receipts would answer each other for ever.
        let is_owed = ![0, HEADER].contains(&pulse.unreceipted) && self.outbox.bytes() == 0;
        pulse.unreceipted_for =
            if is_owed { pulse.unreceipted_for + elapsed } else { Duration::ZERO };
        if !is_owed || pulse.unreceipted_for < every {
            return false;
        }
        self.outbox.push(Header::new(Kind::Ack), &[]);
        pulse.said = self.outbox.end();
        pulse.unreceipted = 0;
        pulse.unreceipted_for = Duration::ZERO;
        true
    }
}

#[derive(Default)]
pub struct Health {
    last_tick: Option<Duration>,
    /// Since the peer's engine was last heard on any rail.
    silence: Duration,
    /// For how much of that it has owed an answer. A cut began no later than this.
    unanswered: Duration,
    /// For how long transfers have had no rail to take.
    stranded: Duration,
    /// After a socket has hung up: for how long nothing has come on another rail.
    suspected: Option<Duration>,
    /// The oldest ordered frame that had no answer at the last tick.
    oldest_unanswered: Option<u32>,
    reported_active: Option<&'static str>,
}

impl Connection {
    /// Both ends keep the pace of the less patient one.
    pub(super) fn shorter_timeout(&self) -> Duration {
        self.node.config.timeout.min(self.identity.timeout.unwrap_or(Duration::MAX))
    }

    /// How long one rail may be silent while others answer.
    pub(super) fn patience(&self) -> Duration {
        let timeout = self.shorter_timeout();
        (timeout / 5).max(LEAST_PATIENCE.min(timeout / 2))
    }

    fn heartbeat(&self) -> Duration {
        (self.shorter_timeout() / 8).min(LONGEST_HEARTBEAT)
    }

    /// The time past `timeout` in which a new socket can show that a cut has just ended.
    fn grace(&self) -> Duration {
        (self.shorter_timeout() / 8).clamp(LEAST_GRACE, LONGEST_GRACE)
    }

    /// How often a silent peer is dialled afresh.
    pub(super) fn urgent_retry(&self) -> Duration {
        self.grace() / 4
    }

    pub(super) fn is_peer_silent(&self) -> bool {
        self.health.unanswered > self.patience() / 2
    }

    /// Before the connection ends: a write that is about to fail must not go on leaving a socket,
    /// and nothing that is stuck in one may land once a cut is over.
    pub(super) fn discard_stalled_bytes(&mut self) {
        let limit = (self.patience() / 2).min(STUCK_AFTER);
        let is_write = |chunk: Chunk| {
            let data = self.operations[chunk.operation].data.as_ref();
            data.is_some_and(|data| data.direction == transport::Direction::Write)
        };
        for rail in &mut self.rails {
            if rail.pulse.stalled > limit || rail.chunks().any(is_write) {
                rail.link.discard_on_drop();
            }
        }
    }

    pub(super) fn suspect_exit(&mut self) {
        self.health.suspected.get_or_insert_default();
        for rail in self.rails.iter_mut().filter(|rail| rail.works() && rail.can.stream) {
            rail.pulse.replied = false;
            rail.probe();
        }
    }

    /// Call ten times a second, or ten times in the shorter timeout if that is more.
    pub fn tick(&mut self) {
        let now = self.node.clock.now();
        let longest = (self.shorter_timeout() / 4).clamp(LONGEST_TICK / 25, LONGEST_TICK);
        let elapsed = (now - self.health.last_tick.replace(now).unwrap_or(now)).min(longest);
        self.review_hold();
        self.expect_tick();
        if self.ended.is_some() {
            return;
        }
        if let Some(verdict) = self.judge_peer(elapsed) {
            return self.lose(&verdict);
        }
        self.judge_rails(elapsed);
        self.tend_spares(now);
        self.watch_interfaces();
        self.report();
        self.schedule.tick();
        if !self.is_held_up() {
            self.expire_queries(elapsed);
        }
        self.watch_for_stall(elapsed);
        if let Some(dialler) = &mut self.dialler {
            dialler.is_due = true;
        }
        self.transmit(false);
    }

    /// Whether a slow link or a cut keeps questions and answers on their way. Call once a tick.
    fn is_held_up(&mut self) -> bool {
        let oldest = self.ordered.oldest_unanswered();
        let before = std::mem::replace(&mut self.health.oldest_unanswered, oldest);
        let doubt = self.patience() / 4;
        (oldest.is_some() && oldest == before)
            || self.rails.iter().any(|rail| rail.is_up && rail.pulse.stalled >= doubt)
    }

    fn judge_peer(&mut self, elapsed: Duration) -> Option<String> {
        let timeout = self.node.config.timeout;
        let (limit, heartbeat) = (timeout + self.grace(), self.heartbeat());
        let has_data_rail = self.rails.iter().any(|rail| rail.works() && self.carries_data(rail));
        let is_silent = self.is_peer_silent();
        let Self { health, rails, .. } = self;

        if rails.iter().any(|rail| rail.pulse.heard) {
            health.silence = Duration::ZERO;
            health.unanswered = Duration::ZERO;
            health.suspected = health.suspected.map(|_| Duration::ZERO);
        } else {
            health.silence += elapsed;
            let has_asked = |rail: &Rail| rail.pulse.was_waiting && !rail.requests.is_empty();
            if rails.iter().any(has_asked) || health.silence >= 2 * heartbeat {
                health.unanswered += elapsed;
            }
        }
        let has_replied = rails.iter().any(|rail| rail.pulse.replied);
        health.suspected = health.suspected.filter(|_| !has_replied).map(|since| since + elapsed);
        if self.selected.is_some() && (has_data_rail || self.schedule.is_idle()) {
            health.stranded = Duration::ZERO;
        } else if self.selected.is_none() || !is_silent {
            // No rail can be made while the peer is silent, and that has its own limit.
            health.stranded += elapsed;
        }
        for rail in rails.iter_mut() {
            rail.pulse.advance(elapsed, rail.awaits_answer());
        }

        if health.suspected.is_some_and(|since| since >= EXIT_GRACE) {
            Some("it hung up, and no other path answers".to_owned())
        } else if health.unanswered >= limit {
            let up = rails.iter().filter(|rail| rail.is_up);
            let rail = up.max_by_key(|rail| rail.pulse.stalled).map(|rail| rail.link.describe());
            let rail = rail.unwrap_or_default();
            Some(format!("it has not answered for {timeout:?} on {rail}; it is frozen or cut off"))
        } else if health.stranded >= timeout && self.selected.is_none() {
            Some(format!("no transport came up within {timeout:?}"))
        } else if health.stranded >= limit {
            Some(format!("no {} rail has worked for {timeout:?}", self.active))
        } else {
            None
        }
    }

    fn judge_rails(&mut self, elapsed: Duration) {
        let (timeout, patience) = (self.node.config.timeout, self.patience());
        let (heartbeat, grace) = (self.heartbeat(), self.grace());
        // Native posts keep a rail from looking idle, yet say nothing of the peer's engine.
        let is_unheard = self.health.silence >= heartbeat * 3 / 2;
        let is_in_doubt = |rail: &Rail| rail.pulse.stalled >= patience / 4;
        let any_in_doubt = self.rails.iter().any(is_in_doubt);
        let peer_is_heard = !self.is_peer_silent()
            && self.rails.iter().any(|rail| rail.works() && rail.pulse.unheard < patience);
        let peer_answers =
            self.rails.iter().any(|rail| rail.is_up && rail.pulse.since_reply < patience / 2);
        let timed = self.rails.iter().filter(|rail| rail.works() && self.carries_data(rail));
        let best_pace = timed.map(|rail| rail.pace.time_for(1)).fold(f64::INFINITY, f64::min);

        for rail in &mut self.rails {
            if best_pace.is_finite() {
                rail.pace.forgive(best_pace.min(rail.pace.time_for(1)));
            }
            if rail.works() && rail.can.stream && rail.send_receipt(elapsed, patience / 4) {
                self.activity += 1;
            }
            let pulse = &mut rail.pulse;
            let is_outrun = peer_answers && pulse.stalled >= patience / 2;
            pulse.outrun = if is_outrun { pulse.outrun + elapsed } else { Duration::ZERO };
            let wants_sign =
                pulse.unheard >= heartbeat || ((any_in_doubt || is_unheard) && rail.can.stream);
            if pulse.outrun >= patience / 2 && pulse.stalled >= patience {
                let cause = format!("silent for {patience:?} while the peer answered on another");
                rail.fail(transport::Error::failed(cause));
            } else if peer_is_heard && pulse.stalled >= timeout + grace + 2 * patience {
                // The other rails are too slow for their answers to come promptly.
                rail.fail(transport::Error::failed(format!("silent for {timeout:?}")));
            } else if !rail.is_up && pulse.unheard >= 2 * timeout + grace {
                rail.fail(transport::Error::failed("it was never used"));
            } else if rail.works()
                && wants_sign
                && rail.requests.is_empty()
                && (rail.can.stream || rail.posts.is_empty())
            {
                rail.probe();
                self.activity += 1;
            }
            self.has_faults |= rail.fault.is_some();
        }
    }

    /// Logs a change of transport a tick late, as it may be only the start of the peer's exit.
    fn report(&mut self) {
        if self.health.suspected.is_some() {
            return;
        }
        let peer = &self.identity.address;
        let Some(selected) = self.selected else { return };
        if self.health.reported_active.replace(self.active).unwrap_or(selected) != self.active {
            if self.active == selected {
                tracing::info!("peer {peer}: {selected} works again, and carries the data");
            } else {
                tracing::warn!("peer {peer}: every {selected} rail is down; carrying on over tcp");
            }
        }
    }
}
