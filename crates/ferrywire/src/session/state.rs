//! A session's parts, and its phase.

use std::sync::Arc;
use std::time::Duration;

use super::action::Actions;
use super::additions::Additions;
use super::buffers::{Buffers, Files};
use super::claims::Claims;
use super::dialler::{Context, DialPlan, Dialler};
use super::failover::Failover;
use super::flows::Flows;
use super::grants::Grants;
use super::health::Health;
use super::ids::RailIndex;
use super::messages::Messages;
use super::operations::{Ended, Operations};
use super::ordered::Ordered;
use super::pause::Pause;
use super::queries::Queries;
use super::rails::{RailInfo, Rails};
use super::regions::Regions;
use super::scheduler::Scheduler;
use super::timing::Timing;
use super::transports::{Choice, Transports};
use crate::budget::Budget;
use crate::error::Error;
use crate::wire::control::Goodbye;
use crate::wire::hello::Features;

pub(super) enum Phase {
    /// The ends have yet to agree on a transport.
    Connecting,
    Open,
    /// The peer has said goodbye, and its other rails are being read to their ends.
    Draining(Goodbye),
    Ended(Error),
}

pub struct Config<'a> {
    /// The other engine's address.
    pub peer: &'a str,
    pub timing: Timing,
    pub takes_notifications: bool,
    /// The engine's limits on running operations, and on messages that wait for a receive.
    pub queued: &'a Arc<Budget>,
    pub unmatched: &'a Arc<Budget>,
    pub transports: Vec<Choice>,
    /// Only the dialling end has one.
    pub plan: Option<DialPlan>,
}

pub struct Session {
    pub(super) peer: String,
    pub(super) timing: Timing,
    pub(super) takes_notifications: bool,
    /// What both ends understand.
    pub(super) features: Features,
    /// The peer is on another host.
    crosses_network: bool,
    pub(super) phase: Phase,
    pub(super) now: Duration,
    pub(super) actions: Actions,

    pub(super) operations: Operations,
    pub(super) scheduler: Scheduler,
    pub(super) additions: Additions,
    pub(super) ordered: Ordered,
    pub(super) messages: Messages,
    pub(super) regions: Regions,
    pub(super) claims: Claims,
    pub(super) grants: Grants,
    pub(super) buffers: Buffers,
    pub(super) files: Files,
    pub(super) queries: Queries,
    pub(super) transports: Transports,
    pub(super) rails: Rails,
    pub(super) flows: Flows,
    pub(super) failover: Failover,
    pub(super) health: Health,
    pub(super) pause: Pause,
    pub(super) dialler: Option<Box<Dialler>>,

    /// The generation of the rails for which the ordered frames' rail was chosen.
    pub(super) routed_for: u64,
    pub(super) has_late_acks: bool,
    /// The transport that was last logged as carrying the data.
    pub(super) logged_transport: Option<&'static str>,
    /// How many transfers had ended at the last tick, and for how long none has moved.
    pub(super) stall: (u64, Duration),
}

impl Session {
    /// A session over an authenticated socket, which becomes the rail at index 0.
    pub fn new(config: Config<'_>, socket: RailInfo, now: Duration) -> Self {
        let crosses_network = socket.crosses_network;
        let mut rails = Rails::default();
        let first = rails.add(socket, 0);
        rails.bring_up(first, 0, config.peer);
        Self {
            peer: config.peer.to_owned(),
            timing: config.timing,
            takes_notifications: config.takes_notifications,
            features: Features::default(),
            crosses_network,
            phase: Phase::Connecting,
            now,
            actions: Actions::new(),
            operations: Operations::new(config.queued, config.peer),
            scheduler: Scheduler::default(),
            additions: Additions::default(),
            ordered: Ordered::default(),
            messages: Messages::new(config.unmatched),
            regions: Regions::default(),
            claims: Claims::default(),
            grants: Grants::default(),
            buffers: Buffers::default(),
            files: Files::default(),
            queries: Queries::default(),
            transports: Transports { common: config.transports, ..Transports::default() },
            rails,
            flows: Flows::default(),
            failover: Failover::default(),
            health: Health::new(config.timing),
            pause: Pause::None,
            dialler: config.plan.map(|plan| Box::new(Dialler::new(plan))),
            routed_for: 0,
            has_late_acks: false,
            logged_transport: None,
            stall: (0, Duration::ZERO),
        }
    }

    pub fn with_features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Whether several rails may share a transfer.
    #[inline]
    pub fn may_stripe(&self) -> bool {
        self.rails.may_stripe()
    }

    /// The time may be as old as the last tick, unless the session [`needs_time`](Self::needs_time).
    #[inline]
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// Whether it is measuring its rails or a leased transfer, or making its first rail.
    #[inline]
    pub fn needs_time(&self) -> bool {
        self.rails.may_stripe()
            || self.crosses_network
            || self.claims.needs_time()
            || !matches!(self.phase, Phase::Open)
    }

    /// Why it ended.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        if let Phase::Ended(why) = &self.phase { Some(why) } else { None }
    }

    pub fn transport(&self, index: usize) -> Option<&Choice> {
        self.transports.common.get(index)
    }

    #[inline]
    pub fn selected_transport(&self) -> Option<&Choice> {
        self.transports.selected()
    }

    /// Rises whenever [`Self::wants_polling`] may have changed for a rail with nothing in flight.
    #[inline]
    pub fn rail_generation(&self) -> u64 {
        self.rails.generation
    }

    /// False for a spare rail that is idle, which only a sweep need look at.
    pub fn wants_polling(&self, index: RailIndex) -> bool {
        self.rails.get(index).is_some_and(|rail| {
            !rail.is_up
                || rail.carries_data
                || rail.awaits_answer()
                || self.ordered.rail == Some(index)
        })
    }

    pub fn has_rma(&self) -> bool {
        self.rails.iter().any(|rail| rail.info.can.rma)
    }

    /// Shows each outcome once. True if there was any.
    #[inline]
    pub fn drain_ended(&mut self, publish: impl FnMut(Ended<'_>)) -> bool {
        self.operations.drain_ended(publish)
    }

    /// Calls the dialler, if this end has one.
    pub(super) fn with_dialler<T>(
        &mut self,
        call: impl FnOnce(&mut Dialler, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let mut context = Context {
            now: self.now,
            timing: self.timing,
            peer: &self.peer,
            features: self.features,
            is_peer_silent: self.health.is_peer_silent(),
            rails: &mut self.rails,
            transports: &mut self.transports,
            ordered: &mut self.ordered,
            actions: &mut self.actions,
        };
        self.dialler.as_mut().map(|dialler| call(dialler, &mut context))
    }
}
