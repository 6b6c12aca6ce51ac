//! What a session does as time passes, and after this process was stopped.

use std::time::Duration;

use ferrywire_transport::{self as transport, ErrorKind as LinkError};

use super::action::Action;
use super::health::Demand;
use super::ids::RailIndex;
use super::liveness::RailReport;
use super::operations::RegionId;
use super::pause::Standings;
use super::state::Session;

impl Session {
    /// Call for each rail before a tick.
    pub fn handle_rail_report(&mut self, index: RailIndex, report: RailReport) {
        if let Some(rail) = self.rails.get_mut(index) {
            rail.liveness.report = report;
        }
    }

    /// Call about once a millisecond while the connection is busy.
    pub fn handle_sweep(&mut self) {
        // No completion will tell that such a rail has room again.
        if self.rails.iter().any(|rail| rail.is_full && rail.posts.is_empty()) {
            self.additions.wake();
        }
        self.rails.iter_mut().for_each(|rail| rail.is_full = false);
    }

    /// Call ten times a second, or ten times in the shorter timeout if that is more.
    pub fn handle_tick(&mut self) {
        if self.error().is_some() {
            return;
        }
        let elapsed = self.health.elapsed(self.now);
        let demand = match self.transports.selected {
            None => Demand::Transport,
            Some(_) if self.scheduler.is_idle() => Demand::Nothing,
            Some(_) => Demand::DataRail,
        };
        if let Some((cause, why)) = self.health.judge_peer(elapsed, &mut self.rails, demand) {
            return self.lose(cause, &why);
        }
        self.health.judge_rails(elapsed, &mut self.rails, &mut self.actions);
        self.with_dialler(|dialler, context| dialler.tick(context));
        self.scheduler.tick(&mut self.rails);
        self.ask_for_flows();
        self.flows.tick(self.now);
        self.operations.watch.tick(self.now);
        self.rails.iter_mut().for_each(|rail| rail.watch.tick());
        self.additions.tick(elapsed);
        self.log_fallback();

        let is_cut = self.rails.iter().any(|rail| rail.is_up && self.health.is_in_doubt(rail));
        self.queries.advance(
            elapsed,
            self.ordered.oldest_unanswered(),
            is_cut || self.failover.has_copies(),
        );
        self.queries.expire(&mut self.operations, self.timing.timeout, &self.peer);

        let is_stalled = self.running() > 0 && !self.is_moving();
        let stalled_for = if is_stalled { self.stall.1 + elapsed } else { Duration::ZERO };
        self.stall = (self.operations.table.ended(), stalled_for);
    }

    /// A change of transport is logged a tick late, as it may be only the start of the peer's exit.
    fn log_fallback(&mut self) {
        let Some(selected) = self.transports.selected().filter(|_| !self.health.suspects_exit())
        else {
            return;
        };
        let Self { peer, rails, .. } = &self;
        let (selected, active) = (selected.name, rails.active);
        match self.logged_transport.unwrap_or(selected) {
            logged if logged == active => {}
            _ if active == selected => {
                tracing::info!("peer {peer}: {selected} works again, and carries the data")
            }
            _ => tracing::warn!(
                "peer {peer}: every {selected} rail is down; carrying on over {active}"
            ),
        }
        self.logged_transport = Some(active);
    }

    /// How many of this side's transfers are running.
    pub fn running(&self) -> u64 {
        self.operations.table.running()
    }

    /// False if they all wait for the other program, or for a copy.
    fn is_moving(&self) -> bool {
        self.operations.table.ended() != self.stall.0
            || !self.scheduler.is_idle()
            || !self.additions.is_idle()
            || self.ordered.awaits_answer()
            || self.rails.iter().any(|rail| rail.chunks().next().is_some())
    }

    /// Whether this side's transfers, or those that use one region, are worth waiting for. They
    /// are not once they have all waited `timeout` for a reader or a receive.
    pub fn is_draining(&mut self, region: Option<u64>, is_copying: bool) -> bool {
        let has_stalled = self.stall.1 >= self.timing.timeout && !self.is_moving() && !is_copying;
        if self.running() == 0 || has_stalled {
            return false;
        }
        let Some(region) = region else { return true };
        let users = self.operations.table.users_of(RegionId::Local(region));
        users.iter().any(|user| self.operations.whole_of(*user).role.is_flushable())
    }

    /// Whether nothing is to be read yet, after a pause.
    #[inline]
    pub fn is_holding(&self) -> bool {
        self.pause.is_holding()
    }

    /// Whether the peer has been lost or has given up, so that its writes are not to be applied.
    pub fn refuses_writes(&self) -> bool {
        self.error().is_some() || self.pause.is_abandoned()
    }

    /// This process was stopped for `length`, and runs again.
    pub fn handle_pause(&mut self, length: Duration, sockets: Standings) {
        if self.error().is_none() {
            self.pause.hold(self.now, length, self.timing, self.of_proven_rails(sockets));
            let sockets = self.rails.indices(|rail| rail.works() && rail.is_socket());
            self.actions.extend(sockets.into_iter().map(Action::Probe));
        }
    }

    /// Call often while it [`is_holding`](Self::is_holding).
    pub fn handle_standings(&mut self, sockets: Standings) {
        let needs_sockets = self.transports.fallback() == Some(self.rails.active);
        let was_abandoned = self.pause.is_abandoned();
        self.pause.review(self.now, self.timing, &self.of_proven_rails(sockets), needs_sockets);
        if self.pause.is_abandoned() && !was_abandoned {
            self.actions.push_back(Action::RefuseWrites);
            for index in self.rails.indices(|_| true) {
                let cause = "it hung up while this process was paused";
                self.rails.fail(index, transport::Error::new(LinkError::HungUp, cause).into());
            }
        }
    }

    fn of_proven_rails(&self, mut sockets: Standings) -> Standings {
        sockets.retain(|(id, _)| self.rails.find(*id).is_some_and(|index| self.rails[index].is_up));
        sockets
    }
}
