//! Heartbeats, and telling a silent rail from a silent peer.

use std::time::Duration;

use super::action::{Action, Actions};
use super::rails::{Fault, RailState, Rails};
use super::timing::Timing;
use crate::error::Cause;

/// How long other rails get to answer after a socket has hung up, before the peer counts as gone.
const EXIT_GRACE: Duration = Duration::from_millis(600);
/// A longer gap between ticks means that this process was stopped, which is not the peer's fault.
const LONGEST_TICK: Duration = Duration::from_millis(500);
/// A socket that has made no progress for this long is not merely slow.
const STUCK_AFTER: Duration = Duration::from_millis(750);

/// What the connection needs of its rails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    /// It has no transport yet.
    Transport,
    Nothing,
    /// Transfers wait for a rail that carries data.
    DataRail,
}

pub struct Health {
    timing: Timing,
    last_tick: Option<Duration>,
    /// Since the peer's engine was last heard on any rail.
    silence: Duration,
    /// For how much of that it has owed an answer. A cut began no later than this.
    unanswered: Duration,
    /// For how long the demand has gone unmet.
    stranded: Duration,
    /// After a socket has hung up: for how long nothing has come on another rail.
    suspected: Option<Duration>,
}

impl Health {
    pub fn new(timing: Timing) -> Self {
        let zero = Duration::ZERO;
        Self {
            timing,
            last_tick: None,
            silence: zero,
            unanswered: zero,
            stranded: zero,
            suspected: None,
        }
    }

    pub fn is_peer_silent(&self) -> bool {
        self.unanswered > self.timing.patience() / 2
    }

    pub fn suspects_exit(&self) -> bool {
        self.suspected.is_some()
    }

    pub fn is_stuck(&self, rail: &RailState) -> bool {
        rail.liveness.stalled > (self.timing.patience() / 2).min(STUCK_AFTER)
    }

    pub fn is_in_doubt(&self, rail: &RailState) -> bool {
        rail.liveness.stalled >= self.timing.patience() / 4
    }

    /// A socket has hung up, so every other stream is asked whether the peer is still there.
    pub fn suspect_exit(&mut self, rails: &mut Rails, actions: &mut Actions) {
        self.suspected.get_or_insert_default();
        for index in rails.indices(|rail| rail.works() && rail.info.can.stream) {
            rails[index].liveness.has_replied = false;
            actions.push_back(Action::Probe(index));
        }
    }

    /// The time since the last tick, less any for which this process was stopped.
    pub fn elapsed(&mut self, now: Duration) -> Duration {
        let longest = (self.timing.shorter() / 4).clamp(LONGEST_TICK / 25, LONGEST_TICK);
        (now - self.last_tick.replace(now).unwrap_or(now)).min(longest)
    }

    /// Call once a tick. Says why the peer is lost, if it is.
    pub fn judge_peer(
        &mut self,
        elapsed: Duration,
        rails: &mut Rails,
        demand: Demand,
    ) -> Option<(Cause, String)> {
        let was_silent = self.is_peer_silent();
        if rails.iter().any(|rail| rail.liveness.is_heard()) {
            self.silence = Duration::ZERO;
            self.unanswered = Duration::ZERO;
            self.suspected = self.suspected.map(|_| Duration::ZERO);
        } else {
            self.silence += elapsed;
            let has_asked =
                |rail: &RailState| rail.liveness.was_waiting && !rail.requests.is_empty();
            if rails.iter().any(has_asked) || self.silence >= 2 * self.timing.heartbeat() {
                self.unanswered += elapsed;
            }
        }
        let has_replied = rails.iter().any(|rail| rail.liveness.has_replied);
        self.suspected = self.suspected.filter(|_| !has_replied).map(|since| since + elapsed);
        match demand {
            Demand::Transport => self.stranded += elapsed,
            // No rail can be made while the peer is silent, and that has its own limit.
            Demand::DataRail if rails.data_rails() == 0 && was_silent => {}
            Demand::DataRail if rails.data_rails() == 0 => self.stranded += elapsed,
            _ => self.stranded = Duration::ZERO,
        }
        for rail in rails.iter_mut() {
            rail.liveness.advance(elapsed, rail.awaits_answer());
        }
        self.verdict(rails, demand)
    }

    fn verdict(&self, rails: &Rails, demand: Demand) -> Option<(Cause, String)> {
        let timeout = self.timing.timeout;
        let limit = timeout + self.timing.grace();
        if self.suspected.is_some_and(|since| since >= EXIT_GRACE) {
            Some((Cause::HungUp, "it hung up, and no other path answers".to_owned()))
        } else if self.unanswered >= limit {
            let up = rails.iter().filter(|rail| rail.is_up);
            let rail =
                up.max_by_key(|rail| rail.liveness.stalled).map_or("", |rail| &rail.info.name);
            let why =
                format!("it has not answered for {timeout:?} on {rail}; it is frozen or cut off");
            Some((Cause::Silent, why))
        } else if self.stranded >= timeout && demand == Demand::Transport {
            Some((Cause::NoPath, format!("no transport came up within {timeout:?}")))
        } else if self.stranded >= limit {
            Some((Cause::NoPath, format!("no {} rail has worked for {timeout:?}", rails.active)))
        } else {
            None
        }
    }

    /// Call once a tick, after [`Self::judge_peer`]. Probes quiet rails, and fails silent ones.
    pub fn judge_rails(&self, elapsed: Duration, rails: &mut Rails, actions: &mut Actions) {
        let Timing { timeout, .. } = self.timing;
        let patience = self.timing.patience();
        let heartbeat = self.timing.heartbeat();
        let grace = self.timing.grace();
        // Native posts keep a rail from looking idle, yet say nothing of the peer's engine.
        let asks_every_stream =
            self.silence >= heartbeat * 3 / 2 || rails.iter().any(|rail| self.is_in_doubt(rail));
        let peer_is_heard = !self.is_peer_silent()
            && rails.iter().any(|rail| rail.works() && rail.liveness.unheard < patience);
        let peer_answers =
            rails.iter().any(|rail| rail.is_up && rail.liveness.since_reply < patience / 2);

        for index in rails.indices(|_| true) {
            let rail = &mut rails[index];
            let is_working_stream = rail.works() && rail.info.can.stream;
            let liveness = &mut rail.liveness;
            if is_working_stream && liveness.take_receipt(elapsed, patience / 4) {
                actions.push_back(Action::SendReceipt(index));
            }
            let is_outrun = peer_answers && liveness.stalled >= patience / 2;
            liveness.outrun = if is_outrun { liveness.outrun + elapsed } else { Duration::ZERO };
            let wants_sign =
                liveness.unheard >= heartbeat || (asks_every_stream && is_working_stream);
            if liveness.outrun >= patience / 2 && liveness.stalled >= patience {
                let cause = format!("silent for {patience:?} while the peer answered on another");
                rails.fail(index, Fault::new(cause));
            } else if peer_is_heard && liveness.stalled >= timeout + grace + 2 * patience {
                // The other rails are too slow for their answers to come promptly.
                rails.fail(index, Fault::new(format!("silent for {timeout:?}")));
            } else if !rail.is_up && liveness.unheard >= 2 * timeout + grace {
                rails.fail(index, Fault::new("it was never used"));
            } else if rail.works()
                && wants_sign
                && rail.requests.is_empty()
                && (is_working_stream || rail.posts.is_empty())
            {
                actions.push_back(Action::Probe(index));
            }
        }
    }
}
