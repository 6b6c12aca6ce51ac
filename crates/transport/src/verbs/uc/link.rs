//! [`Protocol`] on a queue pair.

use std::time::{Duration, Instant};

use super::{Config, Header, Protocol, WINDOW};
use crate::verbs::buffers::Buffers;
use crate::verbs::driver::DriverQueues;
use crate::verbs::endpoint::Endpoint;
use crate::verbs::pair::{Poster, QueuePair, Service, Shape};
use crate::verbs::payload::{Incoming, Outgoing, Payload};
use crate::verbs::ports::Ports;
use crate::verbs::provider::VerbsLink;
use crate::verbs::queues::CHAIN;
use crate::verbs::setup::{Hello, Unconnected};
use crate::{Capabilities, Link, Options, Result, Sleep, Span};

/// One lost or overtaken packet loses its whole message, so a message is this many at most, and
/// fewer in proportion as loss has shrunk the window.
const PACKETS: u32 = 4;
const MOST_MESSAGE: u32 = 8192;
/// A window's worth, and half as many again for acknowledgements and repeats.
const RECEIVES: u32 = WINDOW * 3 / 2;
/// The protocol's header, then two little-endian `u16`: the payload's length and body start.
const PREFIX_LEN: usize = Header::LEN + 4;
/// The send slots: one for each message of the window, then some for bare acknowledgements.
const ACK_SLOTS: usize = 4;
const SEND_SLOTS: usize = WINDOW as usize + ACK_SLOTS;

#[derive(Clone, Copy, Default)]
struct SendSlot {
    payload: Payload,
    /// The request that last read it. It is not written until that completes.
    last_use: u64,
}

pub(in crate::verbs) struct UnreliableLink {
    /// First, so that the queue pair is gone before the buffers.
    endpoint: Endpoint<DriverQueues>,
    /// The send slots, then the receive slots.
    buffers: Buffers,
    protocol: Protocol<(u32, Payload)>,
    started: Instant,
    mtu: u32,
    sends: [SendSlot; SEND_SLOTS],
    /// How much of the protocol's front payload has been read.
    read: usize,
    /// Slots just filled, with their lengths, and slots to post again.
    filled: Vec<(u32, u32)>,
    emptied: Vec<u32>,
}

impl VerbsLink for UnreliableLink {
    const SERVICE: Service = Service::Unreliable;

    type Queues = DriverQueues;

    fn default_lanes(_ports: &Ports) -> u8 {
        1
    }

    fn pair(&self) -> &QueuePair {
        &self.endpoint.pair
    }

    fn shape(options: &Options, _lane: u8, _lanes: u8) -> Shape {
        let depth = options.queue_depth.unwrap_or(u32::MAX).min(SEND_SLOTS as u32);
        Shape {
            service: Self::SERVICE,
            poster: Poster::Driver,
            depth,
            receives: RECEIVES,
            inline: u32::MAX,
        }
    }

    fn connect(half: Unconnected, peer: &Hello) -> Result<Self> {
        let terms = half.terms(peer);
        let receives = half.hello.receives;
        let message_len = (terms.mtu * PACKETS).min(MOST_MESSAGE).min(terms.max_message);
        let slots = SEND_SLOTS + receives as usize;
        let buffers = Buffers::new(half.pair.device(), slots, message_len as usize)?;
        let protocol = Protocol::new(Config {
            local_nonce: half.hello.nonce,
            remote_nonce: peer.nonce,
            local_window: receives / 3 * 2,
            remote_window: peer.receives / 3 * 2,
        });
        let posted = SEND_SLOTS as u32..slots as u32;
        // SAFETY: the link drops its endpoint before its buffers.
        let endpoint = unsafe { Endpoint::connect(half, peer, Some((&buffers, posted))) }?;
        Ok(Self {
            endpoint,
            buffers,
            protocol,
            started: Instant::now(),
            mtu: terms.mtu,
            sends: [SendSlot::default(); SEND_SLOTS],
            read: 0,
            filled: Vec::with_capacity(receives as usize),
            emptied: Vec::with_capacity(receives as usize),
        })
    }
}

impl UnreliableLink {
    fn advance(&mut self) {
        let mut filled = std::mem::take(&mut self.filled);
        self.endpoint.harvest(|slot, len| filled.push((slot, len)));
        if !filled.is_empty() || self.protocol.deadline().is_some() {
            let now = self.started.elapsed();
            for (slot, len) in filled.drain(..) {
                self.accept(now, slot, len as usize);
            }
            if let Err(fault) = self.protocol.handle_timeout(now) {
                let history = self.endpoint.history();
                self.endpoint.fail(&format!(
                    "{fault} ({history}). Check that its process runs and that both links are up"
                ));
            }
            self.transmit(now);
        }
        self.filled = filled;
    }

    fn accept(&mut self, now: Duration, slot: u32, len: usize) {
        let Some((header, payload)) = self.parse(slot, len) else { return self.emptied.push(slot) };
        match self.protocol.handle_message(now, &header, (slot, payload)) {
            Ok(refused) => self.emptied.extend(refused.map(|_| slot)),
            Err(fault) => self.endpoint.fail(&fault.to_string()),
        }
    }

    /// A message that is not as long as it says is treated as lost.
    fn parse(&self, slot: u32, len: usize) -> Option<(Header, Payload)> {
        let len = len.checked_sub(PREFIX_LEN).filter(|_| len <= self.buffers.slot_len())?;
        let start = self.buffers.slot(slot as usize);
        // SAFETY: the NIC has finished with the slot, which holds a prefix.
        let (header, lengths) = unsafe {
            (
                Header::decode(&*start.cast()),
                start.add(Header::LEN).cast::<[u16; 2]>().read_unaligned(),
            )
        };
        let [stated, body_start] = lengths.map(|value| usize::from(u16::from_le(value)));
        (stated == len).then_some((header, Payload { len, body_start }))
    }

    fn is_idle(&self, slot: usize) -> bool {
        self.sends[slot].last_use <= self.endpoint.completed
    }

    fn free_slot(&self) -> Option<usize> {
        let slot = (self.protocol.next_sequence()? % WINDOW) as usize;
        self.is_idle(slot).then_some(slot)
    }

    /// Posts the emptied slots, and then whatever the protocol has to send.
    fn transmit(&mut self, now: Duration) {
        // SAFETY: the slots have completed, and the link drops its endpoint first.
        unsafe { self.endpoint.post_receives(&self.buffers, self.emptied.drain(..)) };
        let mut pushed = 0;
        while self.endpoint.room() > 0
            && let Some(ack_slot) = (WINDOW as usize..SEND_SLOTS).find(|&slot| self.is_idle(slot))
            && let Some(header) = self.protocol.poll_transmit(now)
        {
            let slot = header.sequence.map_or(ack_slot, |sequence| (sequence % WINDOW) as usize);
            // If its last copy has yet to leave this NIC, only the acknowledgement is worth sending.
            let (slot, header) = match self.is_idle(slot) {
                true => (slot, header),
                false => (ack_slot, Header { sequence: None, ..header }),
            };
            let Payload { len, body_start } = self.sends[slot].payload;
            // SAFETY: the slot is idle, has room for a prefix, and is left alone until `last_use`.
            self.sends[slot].last_use = unsafe {
                let start = self.buffers.slot(slot);
                start.cast::<[u8; Header::LEN]>().write(header.encode());
                let lengths = [len, body_start].map(|value| (value as u16).to_le());
                start.add(Header::LEN).cast::<[u16; 2]>().write_unaligned(lengths);
                self.endpoint.push_send(&self.buffers, slot, PREFIX_LEN + len)
            };
            pushed = (pushed + 1) % CHAIN;
            if pushed == 0 {
                self.endpoint.submit();
            }
        }
        if pushed > 0 {
            self.endpoint.submit();
        }
    }

    /// Whether only a completion can let anything more be sent.
    fn is_blocked(&self) -> bool {
        self.endpoint.room() == 0 || !(WINDOW as usize..SEND_SLOTS).any(|slot| self.is_idle(slot))
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl Link for UnreliableLink {
    fn capabilities(&self) -> Capabilities {
        let window = u64::from(WINDOW) * self.buffers.slot_len() as u64;
        let chunk = (window / 4).max(4096);
        let window = (window * 2).max(16384);
        Capabilities {
            stream: true,
            rma: false,
            atomics: false,
            inline: 0,
            chunk,
            window,
            copy_below: 512,
        }
    }

    fn describe(&self) -> String {
        self.endpoint.describe()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        let mut bytes = Outgoing::new(head, body);
        let now = self.started.elapsed();
        let packets = (self.protocol.congestion_window() * PACKETS / WINDOW).max(1);
        let room = self.buffers.slot_len().min((packets * self.mtu) as usize) - PREFIX_LEN;
        while !bytes.is_empty()
            && let Some(slot) = self.free_slot()
        {
            // SAFETY: the caller vouches for the body; the slot is idle and acknowledged.
            self.sends[slot].payload =
                unsafe { bytes.fill(self.buffers.slot(slot).add(PREFIX_LEN), room) };
            self.protocol.push(now);
        }
        self.transmit(now);
        Ok(bytes.taken)
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        let mut room = Incoming::new(body, spill);
        while let Some(&(slot, payload)) = self.protocol.front() {
            // SAFETY: the caller vouches for the body; the slot holds the payload and is not posted.
            if !unsafe {
                room.drain(
                    self.buffers.slot(slot as usize).add(PREFIX_LEN),
                    payload,
                    &mut self.read,
                )
            } {
                break;
            }
            self.protocol.pop();
            self.read = 0;
            self.emptied.push(slot);
        }
        if !self.emptied.is_empty() {
            self.transmit(self.started.elapsed());
        }
        Ok(room.filled)
    }

    fn poll(&mut self) -> Result<usize> {
        self.advance();
        self.endpoint.health().map(|()| 0)
    }

    fn check(&mut self) -> Result<()> {
        self.endpoint.check();
        Ok(())
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        self.endpoint.arm();
        self.protocol.hurry();
        self.advance();
        self.endpoint.describe_sleep(sleep);
        if self.protocol.front().is_some() || (sending && self.free_slot().is_some()) {
            sleep.at_most(Duration::ZERO);
        } else if let Some(deadline) = self.protocol.deadline().filter(|_| !self.is_blocked()) {
            sleep.at_most(deadline.saturating_sub(self.started.elapsed()));
        }
        Ok(())
    }
}

impl Drop for UnreliableLink {
    fn drop(&mut self) {
        tracing::debug!(
            link = self.endpoint.describe(),
            retransmissions = self.protocol.retransmissions(),
            round_trip = ?self.protocol.round_trip(),
            "closing a UC link"
        );
    }
}
