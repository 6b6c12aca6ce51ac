//! One connection between two engines: a state machine over its rails.
//!
//! It does no I/O but through its links, and reads no clock but the engine's, so a simulation can
//! drive it. [`Connection::turn`] moves data and [`Connection::tick`] keeps time. What must happen
//! outside its lock is left in [`Effects`].

mod by_tag;
pub mod control;
mod dialling;
mod draining;
mod ending;
mod failover;
mod flushes;
mod health;
mod intake;
mod interfaces;
mod linking;
mod messages;
mod operation;
mod operations;
mod ordered;
mod outbox;
mod pace;
mod pairing;
mod pause;
mod queries;
mod queue;
mod rail;
mod receive;
mod regions;
mod schedule;
mod selection;
mod spans;
mod spares;
mod submit;
pub mod wire;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::Waker;

pub use draining::warn_of_dropped;
use ferrywire_transport::shm::Window;
use ferrywire_transport::{Link, Sleep};
pub use messages::{EAGER, Payload};
pub use operation::{Follow, OperationId, Ticket};
pub use ordered::{CREDIT_STEP, charge};
pub use selection::{Choice, PassedOver, Plan, common_transports};
pub use submit::Job;

use self::rail::Rail;
use crate::budget::Account;
use crate::driver::{Driver, Identity};
use crate::mapped::CopyJob;
use crate::node::Node;
use crate::providers::{Provider, TCP};
use crate::{Counters, Error, PeerStats};

/// After this many requests in a row that the caller answered at once, acknowledgements wait to
/// ride on its next frame.
const PROMPT_STREAK: u8 = 8;

/// What a connection asks of its driver, to be done once its lock is released.
#[derive(Default)]
pub struct Effects {
    pub wakers: Vec<Waker>,
    pub copies: Vec<Arc<CopyJob>>,
    /// Sockets to dial, each with its rail's id and, if it is urgent, the time to reach the host.
    pub dials: Vec<(u32, SocketAddr, Option<std::time::Duration>)>,
    /// Mappings of the peer's memory that it has taken back, or that have lost their peer.
    pub closed_windows: Vec<Arc<Window>>,
    pub errands: Vec<linking::Errand>,
    pub established: Option<&'static str>,
    pub ended: Option<Error>,
}

/// How much a turn looks at.
#[derive(Clone, Copy)]
pub struct Turn {
    /// Also polls the rails that carry no data, and makes the links' slow checks.
    pub sweep: bool,
    /// The caller may be about to send something itself.
    pub foreground: bool,
}

pub struct Connection {
    node: Arc<Node>,
    driver: Weak<Driver>,
    identity: Arc<Identity>,
    rails: Vec<Rail>,
    has_faults: bool,
    /// The transport that was agreed, and its provider unless it is `tcp`.
    selected: Option<&'static str>,
    provider: Option<Arc<Provider>>,
    /// The transport whose rails carry data now.
    active: &'static str,
    /// What both ends have, with the peer's ports, in the dialler's order of preference.
    common: Vec<selection::Choice>,
    dialler: Option<dialling::Dialler>,
    /// The peer's offers that are being answered.
    answering: usize,
    operations: operations::Operations,
    /// The memory that those take.
    queued: Account,
    queries: queries::Queries,
    stall: draining::Stall,
    schedule: schedule::Schedule,
    ordered: ordered::Ordered,
    messages: messages::Messages,
    regions: regions::Regions,
    failover: failover::Failover,
    health: health::Health,
    pause: pause::Pause,
    /// This host's interfaces, when TCP rails were last planned.
    interfaces: Option<crate::addresses::Interfaces>,
    prompt_streak: u8,
    /// The last turn took requests, and nothing has been submitted since.
    awaits_reply: bool,
    counters: Counters,
    /// Rises with anything that a link moved, heartbeats included.
    pub activity: u64,
    /// Rises with what a caller is waiting for, or is likely to follow up.
    pub work: u64,
    pub effects: Option<Box<Effects>>,
    /// The peer has said goodbye, and its other rails are being read to their ends.
    goodbye: Option<control::Goodbye>,
    ended: Option<Error>,
}

impl Connection {
    /// A connection over an authenticated socket. The dialling end has a `plan`.
    pub fn new(
        node: Arc<Node>,
        driver: Weak<Driver>,
        identity: Arc<Identity>,
        socket: Box<dyn Link>,
        common: Vec<selection::Choice>,
        plan: Option<Plan>,
    ) -> Self {
        let mut connection = Self {
            queued: Account::new(&node.queued),
            messages: messages::Messages::new(&node.unmatched),
            node,
            driver,
            identity,
            rails: vec![Rail::new(0, TCP, None, socket, 0)],
            has_faults: false,
            selected: None,
            provider: None,
            active: "",
            common,
            dialler: plan.map(dialling::Dialler::new),
            answering: 0,
            operations: Default::default(),
            queries: Default::default(),
            stall: Default::default(),
            schedule: Default::default(),
            ordered: Default::default(),
            regions: Default::default(),
            failover: Default::default(),
            health: Default::default(),
            pause: Default::default(),
            interfaces: None,
            prompt_streak: 0,
            awaits_reply: false,
            counters: Counters::default(),
            activity: 0,
            work: 0,
            effects: None,
            goodbye: None,
            ended: None,
        };
        connection.bring_up(0, 0);
        connection.expect_tick();
        connection
    }

    /// Takes in what has arrived, then sends what there is room for.
    #[inline]
    pub fn turn(&mut self, turn: Turn) {
        if std::mem::take(&mut self.awaits_reply) {
            self.prompt_streak = 0;
        }
        if self.pause.is_holding() {
            self.review_hold();
        }
        let mut index = 0;
        while let Some(rail) = self.rails.get(index) {
            let is_idle_spare = rail.is_up && !self.carries_data(rail) && !self.is_needed(rail);
            if turn.sweep || !is_idle_spare {
                self.receive(index, turn.sweep);
            }
            index += 1;
        }
        self.awaits_reply =
            turn.foreground && self.rails.iter().any(|rail| rail.outbox.owes_urgent_acks());
        // Unhurried acknowledgements go with a sweep, or when the background thread takes over.
        let with_acks = if self.awaits_reply {
            self.prompt_streak < PROMPT_STREAK
        } else {
            turn.sweep || !turn.foreground
        };
        self.transmit(with_acks);
    }

    /// Sends what a caller has just submitted.
    #[inline]
    fn transmit_submitted(&mut self) {
        if std::mem::take(&mut self.awaits_reply) {
            self.prompt_streak = self.prompt_streak.saturating_add(1);
        }
        self.work += 1;
        self.activity += 1;
        self.transmit(false);
    }

    /// Faulty rails are dropped first, as a fence must hold before it is acknowledged.
    #[inline]
    fn transmit(&mut self, with_acks: bool) {
        loop {
            if self.has_faults {
                self.drop_faulty_rails();
            }
            if self.dialler.as_ref().is_some_and(|dialler| dialler.is_due) {
                self.dial();
            }
            self.send_ordered();
            self.send_data();
            self.flush_rails(with_acks);
            if !self.has_faults {
                return;
            }
        }
    }

    #[inline]
    fn flush_rails(&mut self, with_acks: bool) {
        for rail in &mut self.rails {
            if rail.fault.is_none() {
                if with_acks {
                    rail.outbox.push_acks();
                }
                if rail.outbox.bytes() > 0 {
                    match rail.outbox.flush(&mut *rail.link) {
                        Ok(0) => {}
                        Ok(sent) => {
                            self.activity += 1;
                            if sent > 1024 || rail.outbox.bytes() > 0 {
                                self.work += 1;
                                // A socket takes bytes whether or not they can be delivered.
                                rail.pulse.moved |= !rail.is_socket();
                            }
                        }
                        Err(cause) => rail.fail(cause),
                    }
                }
            }
            self.has_faults |= rail.fault.is_some();
        }
    }

    /// Asks every link for a wake-up. The sleep's limit is zero if there is work already.
    pub fn prepare_sleep(&mut self, sleep: &mut Sleep) {
        if self.pause.is_holding() {
            return sleep.at_most(pause::REVIEW_EVERY);
        }
        for rail in &mut self.rails {
            let is_sending = rail.outbox.bytes() > 0;
            if let Err(cause) = rail.link.prepare_sleep(is_sending, sleep) {
                rail.fail(cause);
                self.has_faults = true;
            }
            if rail.outbox.owes_acks() || rail.late_acks > 0 {
                sleep.at_most(std::time::Duration::ZERO);
            }
        }
        if self.has_faults || self.could_send_more() {
            sleep.at_most(std::time::Duration::ZERO);
        }
    }

    #[inline]
    fn carries_data(&self, rail: &Rail) -> bool {
        // On every turn for every rail, so the usual cases avoid a call to `memcmp`.
        std::ptr::eq(rail.transport, self.active)
            || (rail.transport.bytes().next() == self.active.bytes().next()
                && rail.transport == self.active)
    }

    /// Whether a rail that carries no data is in use all the same.
    #[inline]
    fn is_needed(&self, rail: &Rail) -> bool {
        rail.awaits_answer() || rail.intake.is_in_bulk() || self.ordered.rail == Some(rail.id)
    }

    fn rail_index(&self, id: u32) -> Option<usize> {
        self.rails.iter().position(|rail| rail.id == id)
    }

    fn effects(&mut self) -> &mut Effects {
        self.effects.get_or_insert_default()
    }

    fn peer(&self) -> &str {
        &self.identity.address
    }

    /// Whether a payload is partly sent or received.
    pub fn is_mid_frame(&self) -> bool {
        self.rails.iter().any(|rail| rail.outbox.bytes() > 0 || rail.intake.is_in_bulk())
    }

    pub fn has_rma(&self) -> bool {
        self.rails.iter().any(|rail| rail.can.rma)
    }

    pub fn stats(&self) -> PeerStats {
        let mut records = self.failover.records.clone();
        for rail in self.rails.iter().filter(|rail| rail.is_up) {
            records.entry(rail.slot).and_modify(|record| record.bytes += rail.bytes);
        }
        PeerStats {
            address: self.identity.address.clone(),
            transport: self.active,
            counters: self.counters,
            rails: records.into_values().collect(),
        }
    }
}
