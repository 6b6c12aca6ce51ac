//! The frames that are applied once and in order: notifications, atomics, messages and control.
//!
//! They are numbered, travel on one rail at a time and are kept until answered. After a failover
//! they are all sent again; the receiver skips what it has applied and repeats its verdict.

use std::collections::VecDeque;

use super::ids::{OperationIndex, RailIndex};
use super::queue::Queue;
use crate::atomic::{Atomic, AtomicOp};
use crate::wire::control::{self, Control, OperationId, RailId};
use crate::wire::frame::{Header, Kind, Verdict, Violation, Word};

/// The most frames that may be unanswered, and so the most verdicts to remember.
const MOST_UNANSWERED: usize = 256;
const MOST_UNANSWERED_BYTES: usize = 2 << 20;
/// What a reader holds at most of one peer's unread notifications, and of its unmatched messages.
pub const CREDIT: u64 = 16 << 20;
/// Freed room is reported in steps of this.
pub const CREDIT_STEP: u64 = CREDIT / 4;
/// Only small frames feel an allocation. A stream with delayed acknowledgements has this many answered at once.
const SPARE_BODY: usize = 512;
const SPARE_BODIES: usize = 80;
/// Only a peer that asks without reading the answers makes this much control wait.
const MOST_CONTROL_BYTES: usize = 64 << 20;

/// Frames wait by kind, so that one that lacks credit holds up no other. Control goes first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Control,
    Atomics,
    Notifications,
    Messages,
}

#[derive(Clone, Copy)]
pub enum OnAnswer {
    Nothing,
    Resolve(OperationIndex),
    /// The operation goes on until the peer sends something of its own.
    Await(OperationIndex),
    /// It says that this message was received. Until it is answered, a goodbye says so too.
    Received(OperationId),
    Claimed(u64),
    Settled(OperationIndex),
    Fenced(RailId),
    Established,
    Unreachable,
}

impl OnAnswer {
    #[inline]
    fn operation(self) -> Option<OperationIndex> {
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

impl Entry {
    pub fn control(message: &Control, charge: u64, on_answer: OnAnswer) -> Self {
        Self { kind: Kind::Control, code: 0, body: control::encode(message), charge, on_answer }
    }
}

pub struct Outgoing<'a> {
    pub rail: RailIndex,
    pub header: Header,
    pub body: &'a [u8],
    /// The operation that can no longer withdraw it.
    pub first_sending_of: Option<OperationIndex>,
}

pub struct Ordered {
    queues: [Queue<Entry>; 4],
    waiting: usize,
    control_bytes: usize,
    /// The credit that each class has left.
    credit: [u64; 4],
    /// Numbered from `oldest` on.
    unanswered: VecDeque<Entry>,
    unanswered_bytes: usize,
    oldest: u32,
    /// The rail that they travel on, and how many of them have been put on it.
    pub rail: Option<RailIndex>,
    on_rail: usize,
    /// A better rail waits for this one to drain.
    is_moving: bool,
    /// The connection has ended, so nothing more is queued.
    is_closed: bool,
    /// Emptied bodies of answered frames.
    spare_bodies: Vec<Vec<u8>>,
    /// The numbers of the unanswered frames that ride behind a write on this rail, and of those
    /// whose rail has gone. The latter are sent as `blank`.
    riders: VecDeque<u32>,
    blanked: VecDeque<u32>,
    blank: Vec<u8>,

    pub expected: u32,
    /// The expected frame is being applied, which takes a copy.
    pub is_applying: bool,
    /// Those of the last [`MOST_UNANSWERED`] verdicts that were not `Ok(0)`.
    pub verdicts: VecDeque<(u32, Verdict)>,
    /// The credit that the peer has used, by class.
    held: [u64; 4],
}

impl Default for Ordered {
    fn default() -> Self {
        Self {
            queues: Default::default(),
            waiting: 0,
            control_bytes: 0,
            credit: [CREDIT; 4],
            unanswered: VecDeque::new(),
            unanswered_bytes: 0,
            oldest: 0,
            rail: None,
            on_rail: 0,
            is_moving: false,
            is_closed: false,
            spare_bodies: Vec::new(),
            riders: VecDeque::new(),
            blanked: VecDeque::new(),
            blank: Vec::new(),
            expected: 0,
            is_applying: false,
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
    pub fn withdraw(&mut self, class: Class, key: u64) {
        if let Some(entry) = self.queues[class as usize].remove(key) {
            self.waiting -= 1;
            self.control_bytes -= if class == Class::Control { entry.body.len() } else { 0 };
        }
    }

    pub fn close(&mut self) {
        *self = Self { is_closed: true, ..Self::default() };
    }

    /// Gives the key by which the frame can be withdrawn.
    #[inline(always)]
    pub fn enqueue(&mut self, class: Class, entry: Entry) -> u64 {
        self.control_bytes += if class == Class::Control { entry.body.len() } else { 0 };
        self.waiting += 1;
        self.queues[class as usize].push(entry)
    }

    pub fn tell(&mut self, message: &Control) {
        self.tell_then(message, OnAnswer::Nothing);
    }

    pub fn tell_then(&mut self, message: &Control, on_answer: OnAnswer) {
        if !self.is_closed {
            self.enqueue(Class::Control, Entry::control(message, 0, on_answer));
        }
    }

    /// Tells the peer that a reader has freed room.
    pub fn return_credit(&mut self, class: Class, amount: u64) {
        if self.is_closed {
            return;
        }
        self.held[class as usize] -= amount;
        let of = |which| if class == which { amount } else { 0 };
        let notifications = of(Class::Notifications);
        self.tell(&Control::Credit { notifications, messages: of(Class::Messages) });
    }

    /// Moves to `best`, or stops sending until the present rail has drained. False if it stops.
    pub fn move_to(&mut self, best: Option<RailIndex>) -> bool {
        self.is_moving = best != self.rail && self.on_rail > 0;
        if !self.is_moving && best != self.rail {
            self.leave_rail();
            self.rail = best;
        }
        !self.is_moving
    }

    #[inline]
    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    pub fn rail_lost(&mut self, rail: RailIndex) {
        if self.rail == Some(rail) {
            self.leave_rail();
        }
    }

    fn leave_rail(&mut self) {
        self.rail = None;
        self.on_rail = 0;
        if !self.riders.is_empty() && self.blank.is_empty() {
            // Reading a region that cannot exist is refused, and does nothing.
            let atomic = Atomic::u64(AtomicOp::Load);
            Word { region: u64::MAX, offset: 0, atomic }.encode(&mut self.blank);
        }
        self.blanked.append(&mut self.riders);
    }

    /// Gives a frame its number at once, to go on this rail or on none. False if it would have to
    /// wait, or other frames are on their way on another rail.
    pub fn send_behind(&mut self, rail: RailIndex, class: Class, entry: Entry) -> bool {
        let may_take_rail = self.rail == Some(rail) || self.unanswered.is_empty();
        if !may_take_rail
            || self.is_moving
            || self.is_full()
            || !self.has_credit(class, entry.charge)
        {
            return false;
        }
        self.rail = Some(rail);
        self.riders.push_back(self.oldest.wrapping_add(self.unanswered.len() as u32));
        self.credit[class as usize] -= entry.charge;
        self.unanswered_bytes += entry.body.len();
        self.unanswered.push_back(entry);
        true
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.unanswered.len() >= MOST_UNANSWERED || self.unanswered_bytes >= MOST_UNANSWERED_BYTES
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.waiting > 0 || self.on_rail < self.unanswered.len()
    }

    /// The next frame for its rail.
    #[inline(always)]
    pub fn poll_send(&mut self) -> Option<Outgoing<'_>> {
        let rail = self.rail.filter(|_| !self.is_moving)?;
        let mut first_sending_of = None;
        if self.on_rail == self.unanswered.len() {
            let entry = self.next_to_send()?;
            first_sending_of = entry.on_answer.operation();
            self.unanswered_bytes += entry.body.len();
            self.unanswered.push_back(entry);
        }
        let Entry { kind, code, body, .. } = &self.unanswered[self.on_rail];
        let sequence = self.oldest.wrapping_add(self.on_rail as u32);
        let is_blank = !self.blanked.is_empty() && self.blanked.contains(&sequence);
        let (kind, body) = if is_blank { (Kind::Atomic, &self.blank) } else { (*kind, body) };
        let header = Header { code: *code, sequence, ..Header::new(kind) };
        self.on_rail += 1;
        Some(Outgoing { rail, header, body, first_sending_of })
    }

    /// The oldest frame has its answer.
    #[inline]
    pub fn answered(&mut self) -> Option<(Kind, OnAnswer)> {
        let entry = self.unanswered.pop_front()?;
        self.riders.pop_front_if(|sequence| *sequence == self.oldest);
        self.blanked.pop_front_if(|sequence| *sequence == self.oldest);
        self.oldest = self.oldest.wrapping_add(1);
        self.on_rail = self.on_rail.saturating_sub(1);
        self.unanswered_bytes -= entry.body.len();
        self.recycle(entry.body);
        Some((entry.kind, entry.on_answer))
    }

    #[inline]
    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    pub fn oldest_unanswered(&self) -> Option<u32> {
        (!self.unanswered.is_empty()).then_some(self.oldest)
    }

    /// The operations whose frames await an answer on a rail.
    pub fn operations_on(&self, rail: RailIndex) -> impl Iterator<Item = OperationIndex> {
        let count = if self.rail == Some(rail) { self.on_rail } else { 0 };
        self.unanswered.iter().take(count).filter_map(|entry| entry.on_answer.operation())
    }

    pub fn received_messages(&self) -> Vec<OperationId> {
        let entries = self.unanswered.iter().chain(self.queues[Class::Control as usize].iter());
        let received = |entry: &Entry| match entry.on_answer {
            OnAnswer::Received(send) => Some(send),
            _ => None,
        };
        entries.filter_map(received).collect()
    }

    /// Whether a caller's frame has been sent, and not answered yet.
    pub fn awaits_answer(&self) -> bool {
        self.unanswered
            .iter()
            .any(|entry| matches!(entry.on_answer, OnAnswer::Resolve(_) | OnAnswer::Settled(_)))
    }

    /// Whether every frame has been put on a rail.
    #[inline]
    pub fn is_all_on_rail(&self) -> bool {
        self.rail.is_some() && !self.has_unsent()
    }

    /// Whether one more control message would be the next frame on its rail.
    pub fn would_send_at_once(&self) -> bool {
        self.is_all_on_rail() && !self.is_moving && !self.is_full()
    }

    pub fn is_flooded(&self) -> bool {
        self.control_bytes + self.queues[Class::Control as usize].len() * size_of::<Entry>()
            > MOST_CONTROL_BYTES
    }

    pub fn has_credit(&self, class: Class, charge: u64) -> bool {
        self.queues[class as usize].is_empty() && self.credit[class as usize] >= charge
    }

    pub fn add_credit(&mut self, class: Class, amount: u64) {
        self.credit[class as usize] = self.credit[class as usize].saturating_add(amount);
    }

    /// Accounts for something that the peer has sent for a reader to take.
    #[inline]
    pub fn use_credit(&mut self, class: Class, charge: u64) -> Result<(), Violation> {
        self.held[class as usize] += charge;
        if self.held[class as usize] > CREDIT { Err("more than its credit") } else { Ok(()) }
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
        self.is_applying = false;
        if verdict != Ok(0) {
            self.verdicts.push_back((self.expected, verdict));
        }
        self.expected = self.expected.wrapping_add(1);
        let is_old = |(sequence, _): &mut (u32, _)| {
            self.expected.wrapping_sub(*sequence) as usize > MOST_UNANSWERED
        };
        self.verdicts.pop_front_if(is_old);
    }

    #[inline]
    fn next_to_send(&mut self) -> Option<Entry> {
        if self.waiting == 0 || self.is_full() {
            return None;
        }
        // The other queues take turns, so that a flood of one kind starves no other.
        let turn = self.oldest as usize + self.unanswered.len();
        let class = [0, 1 + turn % 3, 1 + (turn + 1) % 3, 1 + (turn + 2) % 3].into_iter().find(
            |&class| {
                self.queues[class].front().is_some_and(|entry| entry.charge <= self.credit[class])
            },
        )?;
        let entry = self.queues[class].pop()?;
        self.waiting -= 1;
        self.credit[class] -= entry.charge;
        self.control_bytes -= if class == 0 { entry.body.len() } else { 0 };
        Some(entry)
    }
}

pub fn remembered<'a>(verdicts: impl IntoIterator<Item = &'a (u32, Verdict)>, of: u32) -> Verdict {
    verdicts.into_iter().find(|(sequence, _)| *sequence == of).map_or(Ok(0), |found| found.1)
}
