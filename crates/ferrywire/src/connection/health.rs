//! Keeping time: heartbeats, and telling a silent rail from a silent peer.

use std::time::Duration;

use ferrywire_transport as transport;

use super::Connection;
use super::rail::Rail;

/// How long other rails get to answer after a socket has hung up, before the peer counts as gone.
const EXIT_GRACE: Duration = Duration::from_millis(600);
/// A longer gap between ticks means that this process was stopped, which is not the peer's fault.
const LONGEST_TICK: Duration = Duration::from_millis(500);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(5);

/// A rail's signs of life. The flags are set as things arrive, and read at each tick.
#[derive(Default)]
pub struct Pulse {
    /// Anything came on the stream.
    pub heard: bool,
    /// The peer's engine answered a request.
    pub replied: bool,
    /// Payload moved, or a post completed.
    pub moved: bool,
    unheard: Duration,
    since_reply: Duration,
    /// For how long it has owed an answer without progress.
    stalled: Duration,
    /// For how much of that the peer was answering on another rail.
    outrun: Duration,
    was_waiting: bool,
}

impl Pulse {
    fn advance(&mut self, elapsed: Duration, is_waiting: bool) {
        let after =
            |since: Duration, sign: bool| if sign { Duration::ZERO } else { since + elapsed };
        let progressed = self.replied || self.moved;
        self.unheard = after(self.unheard, self.heard || progressed);
        self.since_reply = after(self.since_reply, self.replied);
        self.stalled = after(self.stalled, progressed || !is_waiting || !self.was_waiting);
        (self.heard, self.replied, self.moved, self.was_waiting) =
            (false, false, false, is_waiting);
    }
}

#[derive(Default)]
pub struct Health {
    last_tick: Option<Duration>,
    /// Since the peer's engine was last heard on any rail.
    silence: Duration,
    /// For how long transfers have had no rail to take.
    stranded: Duration,
    /// Since a socket hung up, with no answer on another rail.
    suspected: Option<Duration>,
    reported_active: Option<&'static str>,
}

impl Connection {
    /// How long one rail may be silent while others answer.
    pub(super) fn patience(&self) -> Duration {
        (self.node.config.timeout / 5).max(Duration::from_millis(200))
    }

    pub(super) fn suspect_exit(&mut self) {
        self.health.suspected.get_or_insert_default();
        for rail in self.rails.iter_mut().filter(|rail| rail.works() && rail.can.stream) {
            rail.pulse.replied = false;
            rail.probe();
        }
    }

    /// Call about ten times a second.
    pub fn tick(&mut self) {
        let now = self.node.clock.now();
        let elapsed = (now - self.health.last_tick.replace(now).unwrap_or(now)).min(LONGEST_TICK);
        if self.ended.is_some() {
            return;
        }
        if let Some(verdict) = self.judge_peer(elapsed) {
            return self.lose(&verdict);
        }
        self.judge_rails(elapsed);
        self.report();
        self.schedule.tick();
        self.expire_queries(elapsed);
        self.watch_for_stall(elapsed);
        if let Some(dialler) = &mut self.dialler {
            dialler.is_due = true;
        }
        self.transmit(false);
    }

    fn judge_peer(&mut self, elapsed: Duration) -> Option<String> {
        let timeout = self.node.config.timeout;
        let has_data_rail = self.rails.iter().any(|rail| rail.works() && self.carries_data(rail));
        let Self { health, rails, .. } = self;
        let is_heard = rails.iter().any(|rail| rail.pulse.heard);
        health.silence = if is_heard { Duration::ZERO } else { health.silence + elapsed };
        let is_stranded = self.selected.is_none() || (!has_data_rail && !self.schedule.is_idle());
        health.stranded = if is_stranded { health.stranded + elapsed } else { Duration::ZERO };
        let has_replied = rails.iter().any(|rail| rail.pulse.replied);
        health.suspected = health.suspected.filter(|_| !has_replied).map(|since| since + elapsed);
        for rail in rails.iter_mut() {
            rail.pulse.advance(elapsed, rail.awaits_answer());
        }

        let stuck = rails.iter().find(|rail| rail.is_up && rail.pulse.stalled >= timeout);
        if health.suspected.is_some_and(|since| since >= EXIT_GRACE) {
            Some("it hung up, and no other path answers".to_owned())
        } else if health.silence >= timeout || stuck.is_some() {
            let rail = stuck.or(rails.last()).map(|rail| rail.link.describe()).unwrap_or_default();
            Some(format!("it has not answered for {timeout:?} on {rail}; it is frozen or cut off"))
        } else if health.stranded >= timeout && self.selected.is_none() {
            Some(format!("no transport came up within {timeout:?}"))
        } else if health.stranded >= timeout {
            Some(format!("no {} rail has worked for {timeout:?}", self.active))
        } else {
            None
        }
    }

    fn judge_rails(&mut self, elapsed: Duration) {
        let patience = self.patience();
        let heartbeat = (self.node.config.timeout / 4).min(LONGEST_HEARTBEAT);
        // Native posts keep a rail from looking idle, yet say nothing of the peer's engine.
        let is_unheard = self.health.silence >= heartbeat * 3 / 2;
        let is_in_doubt = |rail: &Rail| rail.pulse.stalled >= patience / 4;
        let any_in_doubt = self.rails.iter().any(is_in_doubt);
        let peer_answers =
            self.rails.iter().any(|rail| rail.is_up && rail.pulse.since_reply < patience / 2);
        let timed = self.rails.iter().filter(|rail| rail.works() && self.carries_data(rail));
        let best_pace = timed.map(|rail| rail.pace.time_for(1)).fold(f64::INFINITY, f64::min);

        for rail in &mut self.rails {
            if best_pace.is_finite() {
                rail.pace.forgive(best_pace.min(rail.pace.time_for(1)));
            }
            let pulse = &mut rail.pulse;
            let is_outrun = peer_answers && pulse.stalled >= patience / 2;
            pulse.outrun = if is_outrun { pulse.outrun + elapsed } else { Duration::ZERO };
            let wants_sign =
                pulse.unheard >= heartbeat || ((any_in_doubt || is_unheard) && rail.can.stream);
            if pulse.outrun >= patience / 2 && pulse.stalled >= patience {
                let cause = format!("silent for {patience:?} while the peer answered on another");
                rail.fail(transport::Error::failed(cause));
            } else if !rail.is_up && pulse.unheard >= 2 * self.node.config.timeout {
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

    /// Logs faults a tick late, so that a peer's exit is one line and not one for each rail.
    fn report(&mut self) {
        if self.health.suspected.is_some() {
            return;
        }
        let peer = &self.identity.address;
        for account in self.failover.unreported.drain(..) {
            tracing::warn!("peer {peer}: {account}; its work moves to the other rails");
        }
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
