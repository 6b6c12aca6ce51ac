//! A byte stream over sends and receives, with credits so that no receive is ever missing.
//!
//! Each message with a payload spends a credit, and each message returns those of the payloads
//! that its sender has read. With nothing to send, a message goes for the credits alone once a
//! quarter of them are owed. So at most four of those are ever on their way, and four receives are
//! kept for them.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Result;
use crate::verbs::buffers::Buffers;
use crate::verbs::endpoint::Endpoint;
use crate::verbs::payload::{Incoming, Outgoing, Payload};
use crate::verbs::queues::Queues;
use crate::verbs::setup::{Hello, Unconnected};

const CREDIT_RECEIVES: u32 = 4;
pub(super) const RECEIVES: u32 = 32 + CREDIT_RECEIVES;
const SEND_SLOTS: usize = 32;
const SLOT_LEN: usize = 4096;
/// Two little-endian `u16`: the credits returned, and where the sender's body starts.
const HEADER_LEN: usize = 4;

pub(super) struct Stream {
    /// The receive slots, then the send slots.
    buffers: Buffers,
    receives: u32,
    max_payload: usize,
    /// Messages that the peer has room for, now and when it has read everything.
    credits: u32,
    all_credits: u32,
    /// Credits to return to the peer.
    owed: u32,
    /// The request that last used each send slot, and the slot to use next.
    last_use: [u64; SEND_SLOTS],
    next_slot: usize,
    /// Slots with unread payloads, and how much of the first has been read.
    arrivals: VecDeque<(u32, Payload)>,
    read: usize,
    /// Slots to post again.
    emptied: Vec<u32>,
}

impl Stream {
    /// `None` unless both ends post receives.
    pub fn new(half: &Unconnected, peer: &Hello) -> Result<Option<Self>> {
        let receives = half.hello.receives;
        if receives.min(peer.receives) <= CREDIT_RECEIVES {
            return Ok(None);
        }
        let credits = peer.receives - CREDIT_RECEIVES;
        Ok(Some(Self {
            buffers: Buffers::new(half.pair.device(), receives as usize + SEND_SLOTS, SLOT_LEN)?,
            receives,
            max_payload: SLOT_LEN.min(half.terms(peer).max_message as usize) - HEADER_LEN,
            credits,
            all_credits: credits,
            owed: 0,
            last_use: [0; SEND_SLOTS],
            next_slot: 0,
            arrivals: VecDeque::with_capacity(receives as usize),
            read: 0,
            emptied: Vec::with_capacity(receives as usize),
        }))
    }

    /// The slots to post before connecting.
    pub fn receives(&self) -> (&Buffers, Range<u32>) {
        (&self.buffers, 0..self.receives)
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub fn can_send(&self, endpoint: &Endpoint<impl Queues>) -> bool {
        self.credits > 0 && self.has_slot(endpoint)
    }

    fn has_slot(&self, endpoint: &Endpoint<impl Queues>) -> bool {
        endpoint.room() > 0 && self.last_use[self.next_slot] <= endpoint.completed
    }

    /// Harvests the endpoint's completions.
    #[inline]
    pub fn advance(&mut self, endpoint: &mut Endpoint<impl Queues>) {
        let mut well_formed = true;
        endpoint.harvest(|slot, len| well_formed = well_formed && self.accept(slot, len as usize));
        if !well_formed {
            endpoint.fail("the peer sent a malformed message");
        }
        self.recycle(endpoint);
    }

    fn accept(&mut self, slot: u32, len: usize) -> bool {
        if !(HEADER_LEN..=SLOT_LEN).contains(&len) {
            return false;
        }
        // SAFETY: the NIC has finished with the slot, which is aligned and holds a header.
        let header = unsafe { self.buffers.slot(slot as usize).cast::<[u16; 2]>().read() };
        let [returned, body_start] = header.map(u16::from_le);
        if u32::from(returned) > self.all_credits - self.credits {
            return false;
        }
        self.credits += u32::from(returned);
        match len - HEADER_LEN {
            0 => self.emptied.push(slot),
            len => self.arrivals.push_back((slot, Payload { len, body_start: body_start.into() })),
        }
        true
    }

    /// Posts emptied slots again, and only then tells the peer of them.
    #[inline]
    fn recycle(&mut self, endpoint: &mut Endpoint<impl Queues>) {
        if !self.emptied.is_empty() {
            // SAFETY: the slots have completed, and the link drops its endpoint first.
            unsafe { endpoint.post_receives(&self.buffers, self.emptied.drain(..)) };
        }
        let all = self.receives - CREDIT_RECEIVES;
        if self.owed >= all.div_ceil(CREDIT_RECEIVES) && self.has_slot(endpoint) {
            self.push(endpoint, Payload::default());
            endpoint.submit();
        }
    }

    /// Sends the next slot, which is free and holds `payload`.
    fn push(&mut self, endpoint: &mut Endpoint<impl Queues>, payload: Payload) {
        let slot = self.receives as usize + self.next_slot;
        let header = [std::mem::take(&mut self.owed) as u16, payload.body_start as u16];
        // SAFETY: the slot is aligned, and is left alone until `last_use` has completed.
        self.last_use[self.next_slot] = unsafe {
            self.buffers.slot(slot).cast::<[u16; 2]>().write(header.map(u16::to_le));
            endpoint.push_send(&self.buffers, slot, HEADER_LEN + payload.len)
        };
        self.next_slot = (self.next_slot + 1) % SEND_SLOTS;
    }

    /// If `fenced`, the bytes leave only once every earlier read has its answer.
    ///
    /// # Safety
    /// The body is readable.
    pub unsafe fn send(
        &mut self,
        endpoint: &mut Endpoint<impl Queues>,
        mut bytes: Outgoing,
        mut fenced: bool,
    ) -> usize {
        // The NIC starts on these while the next are copied.
        const BURST: usize = 8;
        let mut pushed = 0;
        while !bytes.is_empty() && self.can_send(endpoint) {
            let slot = self.buffers.slot(self.receives as usize + self.next_slot);
            // SAFETY: the slot is free and has room for a header and `max_payload`.
            let payload = unsafe { bytes.fill(slot.add(HEADER_LEN), self.max_payload) };
            self.credits -= 1;
            self.push(endpoint, payload);
            // The rest queue behind it.
            if std::mem::take(&mut fenced) {
                endpoint.queues.fence();
            }
            pushed = (pushed + 1) % BURST;
            if pushed == 0 {
                endpoint.submit();
            }
        }
        if pushed > 0 {
            endpoint.submit();
        }
        bytes.taken
    }

    /// # Safety
    /// The body is writable.
    pub unsafe fn receive(
        &mut self,
        endpoint: &mut Endpoint<impl Queues>,
        mut room: Incoming,
    ) -> usize {
        while let Some(&(slot, payload)) = self.arrivals.front() {
            // SAFETY: the slot holds that payload, and is not posted.
            if !unsafe {
                room.drain(
                    self.buffers.slot(slot as usize).add(HEADER_LEN),
                    payload,
                    &mut self.read,
                )
            } {
                break;
            }
            self.arrivals.pop_front();
            self.read = 0;
            self.emptied.push(slot);
            self.owed += 1;
        }
        self.recycle(endpoint);
        room.filled
    }
}
