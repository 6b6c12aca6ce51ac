//! The frames that are applied once and in order: notifications, atomics, messages and control.
//!
//! They are numbered, travel on one rail at a time and are kept until answered. After a failover
//! they are all sent again; the receiver skips what it has applied and repeats its verdict.

use std::collections::VecDeque;

use super::control::{self, Control};
use super::operation::Role;
use super::queue::Queue;
use super::rail::Request;
use super::wire::{Header, Kind, Refusal, Verdict, Violation};
use super::{Connection, OperationId};

/// The most frames that may be unanswered, and so the most verdicts to remember.
const WINDOW: usize = 256;
const WINDOW_BYTES: usize = 2 << 20;
/// What a reader holds at most of one peer's unread notifications, and of its unmatched messages.
pub const CREDIT: u64 = 16 << 20;
/// Freed room is reported in steps of this.
pub const CREDIT_STEP: u64 = CREDIT / 4;
/// Only small frames feel an allocation. An unhurried stream has this many answered at once.
const SPARE_BODY: usize = 512;
const SPARE_BODIES: usize = 80;
/// Only a peer that asks without reading the answers makes this much control wait.
const MOST_CONTROL_BYTES: usize = 64 << 20;

/// The credit that a notification or message of `len` bytes takes.
#[inline]
pub fn charge(len: usize) -> u64 {
    len as u64 + 128
}

/// Frames wait by kind, so that one that lacks credit holds up no other. Control goes first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Control,
    Atomics,
    Notifications,
    Messages,
}

#[derive(Clone, Copy)]
pub enum OnAnswer {
    Nothing,
    Resolve(usize),
    /// The operation goes on until the peer sends something of its own.
    Await(usize),
    /// Nothing, but a goodbye repeats it while it is unanswered.
    Received(OperationId),
    Fenced(u32),
    Established,
    Unreachable,
}

impl OnAnswer {
    #[inline]
    fn operation(self) -> Option<usize> {
        if let Self::Resolve(index) | Self::Await(index) = self { Some(index) } else { None }
    }
}

pub struct Entry {
    pub kind: Kind,
    pub code: u8,
    pub body: Vec<u8>,
    pub charge: u64,
    pub on_answer: OnAnswer,
}

pub struct Ordered {
    lanes: [Queue<Entry>; 4],
    waiting: usize,
    control_bytes: usize,
    /// The credit that each lane has left.
    credit: [u64; 4],
    /// Numbered from `oldest` on.
    unanswered: VecDeque<Entry>,
    unanswered_bytes: usize,
    oldest: u32,
    /// The rail that they travel on, and how many of them have been put on it.
    pub rail: Option<u32>,
    on_rail: usize,
    /// The rails have changed, so a better one may be there.
    pub reconsider: bool,
    /// Emptied bodies of answered frames.
    spare_bodies: Vec<Vec<u8>>,

    pub expected: u32,
    /// Those of the last [`WINDOW`] verdicts that were not `Ok(0)`.
    pub verdicts: VecDeque<(u32, Verdict)>,
    /// The credit that the peer has used, by lane.
    held: [u64; 4],
}

impl Default for Ordered {
    fn default() -> Self {
        Self {
            lanes: Default::default(),
            waiting: 0,
            control_bytes: 0,
            credit: [CREDIT; 4],
            unanswered: VecDeque::new(),
            unanswered_bytes: 0,
            oldest: 0,
            rail: None,
            on_rail: 0,
            reconsider: true,
            spare_bodies: Vec::new(),
            expected: 0,
            verdicts: VecDeque::new(),
            held: [0; 4],
        }
    }
}

impl Ordered {
    /// An empty buffer for a frame of about `len` bytes.
    #[inline]
    pub fn new_body(&mut self, len: usize) -> Vec<u8> {
        let mut body = self.spare_bodies.pop().unwrap_or_default();
        body.reserve(len);
        body
    }

    #[inline]
    fn recycle(&mut self, mut body: Vec<u8>) {
        if body.capacity() <= SPARE_BODY && self.spare_bodies.len() < SPARE_BODIES {
            body.clear();
            self.spare_bodies.push(body);
        }
    }

    /// Takes back an operation's frame that has not been sent.
    pub fn withdraw(&mut self, lane: Lane, key: u64) {
        if let Some(entry) = self.lanes[lane as usize].remove(key) {
            self.waiting -= 1;
            self.control_bytes -= if lane == Lane::Control { entry.body.len() } else { 0 };
        }
    }

    /// Keeps a frame that [`Connection::send_ahead`] has sent.
    #[inline]
    pub fn sent_ahead(&mut self, entry: Entry) {
        self.unanswered_bytes += entry.body.len();
        self.unanswered.push_back(entry);
        self.on_rail += 1;
    }

    pub fn rail_lost(&mut self, id: u32) {
        if self.rail == Some(id) {
            (self.rail, self.on_rail) = (None, 0);
        }
        self.reconsider = true;
    }

    pub fn oldest_unanswered(&self) -> Option<u32> {
        (!self.unanswered.is_empty()).then_some(self.oldest)
    }

    pub fn received_messages(&self) -> Vec<OperationId> {
        let entries = self.unanswered.iter().chain(self.lanes[Lane::Control as usize].iter());
        let received = |entry: &Entry| match entry.on_answer {
            OnAnswer::Received(send) => Some(send),
            _ => None,
        };
        entries.filter_map(received).collect()
    }

    /// Whether a caller's frame has been sent, and not answered yet.
    pub fn awaits_answer(&self) -> bool {
        self.unanswered.iter().any(|entry| matches!(entry.on_answer, OnAnswer::Resolve(_)))
    }

    /// Whether every frame has been put on a rail.
    #[inline]
    pub fn is_all_on_rail(&self) -> bool {
        self.rail.is_some() && self.waiting == 0 && self.on_rail == self.unanswered.len()
    }

    pub fn is_flooded(&self) -> bool {
        self.control_bytes + self.lanes[Lane::Control as usize].len() * size_of::<Entry>()
            > MOST_CONTROL_BYTES
    }

    pub fn has_credit(&self, lane: Lane, charge: u64) -> bool {
        self.lanes[lane as usize].is_empty() && self.credit[lane as usize] >= charge
    }

    pub fn add_credit(&mut self, lane: Lane, amount: u64) {
        self.credit[lane as usize] = self.credit[lane as usize].saturating_add(amount);
    }

    /// Accounts for something that the peer has sent for a reader to take.
    #[inline]
    pub fn hold(&mut self, lane: Lane, charge: u64) -> Result<(), Violation> {
        self.held[lane as usize] += charge;
        if self.held[lane as usize] > CREDIT { Err("more than its credit") } else { Ok(()) }
    }

    /// The verdict already given on a frame, or `None` if it is the next one to apply.
    #[inline]
    pub fn recall(&self, sequence: u32) -> Result<Option<Verdict>, Violation> {
        match self.expected.wrapping_sub(sequence) as i32 {
            0 => Ok(None),
            1.. => Ok(Some(remembered(&self.verdicts, sequence))),
            _ => Err("an ordered frame ahead of its turn"),
        }
    }

    #[inline]
    pub fn applied(&mut self, verdict: Verdict) {
        if verdict != Ok(0) {
            self.verdicts.push_back((self.expected, verdict));
        }
        self.expected = self.expected.wrapping_add(1);
        let is_old =
            |(sequence, _): &mut (u32, _)| self.expected.wrapping_sub(*sequence) as usize > WINDOW;
        self.verdicts.pop_front_if(is_old);
    }

    #[inline]
    fn next_to_send(&mut self) -> Option<Entry> {
        if self.unanswered.len() >= WINDOW || self.unanswered_bytes >= WINDOW_BYTES {
            return None;
        }
        // The other lanes take turns, so that a flood of one kind starves no other.
        let turn = self.oldest as usize + self.unanswered.len();
        let lane = [0, 1 + turn % 3, 1 + (turn + 1) % 3, 1 + (turn + 2) % 3].into_iter().find(
            |&lane| self.lanes[lane].front().is_some_and(|entry| entry.charge <= self.credit[lane]),
        )?;
        let entry = self.lanes[lane].pop()?;
        self.waiting -= 1;
        self.credit[lane] -= entry.charge;
        self.control_bytes -= if lane == 0 { entry.body.len() } else { 0 };
        Some(entry)
    }
}

pub fn remembered<'a>(verdicts: impl IntoIterator<Item = &'a (u32, Verdict)>, of: u32) -> Verdict {
    verdicts.into_iter().find(|(sequence, _)| *sequence == of).map_or(Ok(0), |found| found.1)
}

impl Connection {
    #[inline]
    pub(super) fn enqueue(&mut self, lane: Lane, entry: Entry) {
        let operation = entry.on_answer.operation();
        self.ordered.control_bytes += if lane == Lane::Control { entry.body.len() } else { 0 };
        self.ordered.waiting += 1;
        let key = self.ordered.lanes[lane as usize].push(entry);
        if let Some(index) = operation {
            let operation = &mut self.operations[index];
            operation.outstanding += 1;
            operation.unsent = Some((lane, key));
        }
    }

    /// Sends a frame if nothing waits before it, so that the bookkeeping is done while it travels.
    #[inline]
    pub(super) fn send_ahead(&mut self, lane: Lane, entry: &Entry) -> bool {
        let Self { ordered, rails, has_faults, .. } = self;
        let is_clear = !*has_faults
            && !ordered.reconsider
            && ordered.waiting == 0
            && ordered.on_rail == ordered.unanswered.len()
            && ordered.on_rail < WINDOW
            && ordered.unanswered_bytes < WINDOW_BYTES
            && ordered.credit[lane as usize] >= entry.charge;
        let Some(rail) = rails.iter_mut().find(|rail| is_clear && Some(rail.id) == ordered.rail)
        else {
            return false;
        };
        let sequence = ordered.oldest.wrapping_add(ordered.on_rail as u32);
        rail.outbox
            .push(Header { code: entry.code, sequence, ..Header::new(entry.kind) }, &entry.body);
        rail.requests.push_back(Request::Ordered);
        rail.bytes += entry.body.len() as u64;
        ordered.credit[lane as usize] -= entry.charge;
        self.flush_rails(false);
        true
    }

    pub(super) fn tell(&mut self, message: &Control) {
        self.tell_then(message, OnAnswer::Nothing);
    }

    pub(super) fn tell_then(&mut self, message: &Control, on_answer: OnAnswer) {
        if self.ended.is_none() {
            let body = control::encode(message);
            self.enqueue(
                Lane::Control,
                Entry { kind: Kind::Control, code: 0, body, charge: 0, on_answer },
            );
        }
    }

    /// Tells the peer that a reader has freed room.
    pub(super) fn return_credit(&mut self, lane: Lane, amount: u64) {
        self.ordered.held[lane as usize] -= amount;
        let of = |which| if lane == which { amount } else { 0 };
        self.tell(&Control::Credit {
            notifications: of(Lane::Notifications),
            messages: of(Lane::Messages),
        });
    }

    pub fn notifications_taken(&mut self, amount: u64) {
        if self.ended.is_none() {
            self.return_credit(Lane::Notifications, amount);
            self.activity += 1;
            self.transmit(false);
        }
    }

    #[inline]
    pub(super) fn send_ordered(&mut self) {
        if self.ordered.reconsider && !self.choose_ordered_rail() {
            return;
        }
        if self.ordered.waiting == 0 && self.ordered.on_rail == self.ordered.unanswered.len() {
            return;
        }
        let Self { ordered, rails, operations, .. } = self;
        let Some(rail) = rails.iter_mut().find(|rail| Some(rail.id) == ordered.rail) else {
            return;
        };
        loop {
            if ordered.on_rail == ordered.unanswered.len() {
                let Some(entry) = ordered.next_to_send() else { return };
                if let Some(index) = entry.on_answer.operation() {
                    operations[index].unsent = None;
                }
                ordered.unanswered_bytes += entry.body.len();
                ordered.unanswered.push_back(entry);
            }
            let Entry { kind, code, body, .. } = &ordered.unanswered[ordered.on_rail];
            let sequence = ordered.oldest.wrapping_add(ordered.on_rail as u32);
            rail.outbox.push(Header { code: *code, sequence, ..Header::new(*kind) }, body);
            rail.requests.push_back(Request::Ordered);
            rail.bytes += if *kind == Kind::Control { 0 } else { body.len() as u64 };
            ordered.on_rail += 1;
        }
    }

    /// Prefers a rail that carries data. False while the present one has to drain first.
    fn choose_ordered_rail(&mut self) -> bool {
        let streams = self.rails.iter().filter(|rail| rail.works() && rail.can.stream);
        let best = streams
            .min_by_key(|rail| (!self.carries_data(rail), Some(rail.id) != self.ordered.rail))
            .map(|rail| rail.id);
        if best != self.ordered.rail && self.ordered.on_rail > 0 {
            return false;
        }
        (self.ordered.rail, self.ordered.reconsider) = (best, false);
        true
    }

    /// The oldest ordered frame has its answer.
    #[inline]
    pub(super) fn ordered_answered(&mut self, verdict: Verdict) {
        let ordered = &mut self.ordered;
        let Some(entry) = ordered.unanswered.pop_front() else { return };
        ordered.oldest = ordered.oldest.wrapping_add(1);
        ordered.on_rail = ordered.on_rail.saturating_sub(1);
        ordered.unanswered_bytes -= entry.body.len();
        ordered.recycle(entry.body);
        match entry.on_answer {
            OnAnswer::Nothing | OnAnswer::Await(_) | OnAnswer::Received(_) => {}
            OnAnswer::Fenced(rail) => self.replay(rail),
            OnAnswer::Established => self.establish(),
            OnAnswer::Unreachable => self.give_up(),
            OnAnswer::Resolve(index) => {
                let operation = &mut self.operations[index];
                if let (Role::Atomic, Ok(old)) = (&operation.role, verdict) {
                    operation.value = old;
                }
                self.counters.notifications_sent +=
                    u64::from(entry.kind == Kind::Notify && verdict.is_ok());
                let failure = verdict.err().map(|refusal| match (entry.kind, refusal) {
                    (Kind::Notify, Refusal::INBOX_FULL) => self.inbox_full(),
                    _ => self.refused(index, refusal),
                });
                self.resolve(index, failure);
            }
        }
    }
}
