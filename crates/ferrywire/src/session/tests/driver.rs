//! Drives a whole session by hand. The test plays the peer, and decides what is answered and when.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::{Block, Direction, Slices};

use super::fixtures::*;
use crate::budget::Budget;
use crate::memory::{Batch, RegionCore};
use crate::session::{
    Action, Choice, Config, DialPlan, FollowUp, Part, RailIndex, RailReport, Session, Started,
    Step, Ticket,
};
use crate::wire::control::{self, Control, RailId};
use crate::wire::frame::{HEADER, Header, Kind};

/// The rail of the handshake's socket.
pub const FIRST: RailIndex = RailIndex(0);

pub struct Driver {
    pub session: Session,
    pub now: Duration,
    /// How often the session has asked for the time.
    pub stamps: u64,
    /// The source of every write.
    pub source: Arc<RegionCore>,
    /// What the session has asked for and sent so far.
    pub actions: Vec<Action>,
    pub told: Vec<Control>,
    pub notifications: Vec<Vec<u8>>,
    /// The blocks of the chunks that the peer has acknowledged.
    pub landed: Vec<Block>,
    /// Each rail's unanswered requests, as their blocks. Only chunks have any.
    in_flight: BTreeMap<usize, VecDeque<Vec<Block>>>,
    /// The rails on which the peer has answered since the last tick.
    heard: BTreeSet<usize>,
    next_sequence: u32,
}

impl Driver {
    /// The dialling end if it has a plan, and else the listening end.
    pub fn new(transports: Vec<Choice>, plan: Option<DialPlan>) -> Self {
        let budget = Budget::new(1 << 20);
        let config = Config {
            peer: PEER,
            timing: TIMING,
            takes_notifications: true,
            queued: &budget,
            unmatched: &budget,
            transports,
            plan,
        };
        let mut driver = Self {
            session: Session::new(config, socket(0), Duration::ZERO),
            now: Duration::ZERO,
            stamps: 0,
            source: local(1, true),
            actions: Vec::new(),
            told: Vec::new(),
            notifications: Vec::new(),
            landed: Vec::new(),
            in_flight: BTreeMap::new(),
            heard: BTreeSet::new(),
            next_sequence: 0,
        };
        driver.run();
        driver
    }

    /// A listening end that is open over so many sockets.
    pub fn open(sockets: RailId) -> Self {
        let mut driver = Self::new(vec![tcp()], None);
        driver.hear(&Control::Selected { transport: "tcp".into() });
        for rail in 1..sockets {
            driver.session.handle_rail_added(socket(rail)).unwrap();
            driver.hear(&Control::Joined { rail, path: rail as u16 });
        }
        driver.actions.clear();
        driver
    }

    /// Does all that the session has to be done, in the order that it asks for.
    pub fn run(&mut self) {
        while self.take_action() || self.drop_faulty() || self.send_ordered() || self.send_chunk() {
        }
        if self.session.wants_stamp() {
            self.stamps += 1;
            self.session.handle_stamp(self.now);
        }
        self.session.drain_ended(publish);
    }

    fn take_action(&mut self) -> bool {
        let Some(action) = self.session.poll_action() else { return false };
        match action {
            Action::Probe(rail) => {
                self.session.handle_probe_sent(rail);
                self.sent(rail, Vec::new());
            }
            Action::DropRail(rail, _) => drop(self.in_flight.remove(&rail.0)),
            _ => {}
        }
        self.actions.push(action);
        true
    }

    fn drop_faulty(&mut self) -> bool {
        self.session.has_faults().then(|| self.session.drop_faulty_rails()).is_some()
    }

    fn send_ordered(&mut self) -> bool {
        let Some((rail, header, body)) = self.session.poll_ordered() else { return false };
        match header.kind {
            Kind::Control => self.told.push(control::decode(body).unwrap()),
            Kind::Notify => self.notifications.push(body.to_vec()),
            _ => {}
        }
        self.sent(rail, Vec::new());
        true
    }

    fn send_chunk(&mut self) -> bool {
        let Some(assignment) = self.session.poll_chunk() else { return false };
        let (_, data) = self.session.source(&assignment).unwrap();
        let mut slices = Slices::new(&data.blocks, assignment.at, assignment.budget);
        let blocks: Vec<_> = slices.by_ref().collect();
        let bytes = blocks.iter().map(|block| block.len).sum();
        let started =
            Started { bytes, next: slices.position(), pieces: blocks.len(), frame_end: 0 };
        self.session.handle_chunk_sent(&assignment, &started);
        self.sent(assignment.rail, blocks);
        true
    }

    fn sent(&mut self, rail: RailIndex, blocks: Vec<Block>) {
        self.in_flight.entry(rail.0).or_default().push_back(blocks);
    }

    pub fn write(&mut self, blocks: &[Block], follow_up: Option<FollowUp>) -> Ticket {
        let part = Part {
            direction: Direction::Write,
            local: Some(self.source.clone()),
            bytes: Vec::new(),
            remote: remote(description(2)),
            blocks: Batch::merged(blocks).unwrap(),
            total: blocks.iter().map(|block| block.len).sum(),
        };
        let ticket = self.session.transfer(part, follow_up).unwrap();
        self.run();
        ticket
    }

    /// The peer sends a control message on the first rail.
    pub fn hear(&mut self, message: &Control) {
        let header = Header { sequence: self.next_sequence, ..Header::new(Kind::Control) };
        self.next_sequence += 1;
        let body = control::encode(message);
        assert!(matches!(self.session.handle_frame(FIRST, header, &body), Ok(Step::Reply(Ok(0)))));
        self.run();
    }

    /// The peer acknowledges a rail's oldest request. False if it has none.
    pub fn answer(&mut self, rail: RailIndex) -> bool {
        let Some(blocks) = self.in_flight.entry(rail.0).or_default().pop_front() else {
            return false;
        };
        self.landed.extend(blocks);
        self.heard.insert(rail.0);
        let header = Header { acks: 1, ..Header::new(Kind::Ack) };
        assert!(matches!(self.session.handle_frame(rail, header, &[]), Ok(Step::Done)));
        self.run();
        true
    }

    pub fn answer_all(&mut self) {
        while (0..self.session.rails.span()).any(|rail| self.answer(RailIndex(rail))) {}
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        self.session.set_time(self.now);
        for rail in 0..self.session.rails.span() {
            let received = if self.heard.remove(&rail) { HEADER } else { 0 };
            let report = RailReport { received, ..RailReport::default() };
            self.session.handle_rail_report(RailIndex(rail), report);
        }
        self.session.handle_tick();
        self.run();
    }

    /// Ticks until `is_done` holds, and gives how long that took.
    pub fn tick_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.now;
        while !is_done(self) {
            assert!(self.now < start + 3 * TIMEOUT, "it never happened");
            self.tick();
        }
        self.now - start
    }
}
