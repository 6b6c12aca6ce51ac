//! The completion queue: a ring of entries whose owner bit flips with each lap.

use crate::barrier;
use crate::format::{
    BYTE_COUNT_AT, ENTRY_COUNT_MASK, INDEX_AT, NEVER_WRITTEN, OPCODE_AT, RECEIVE_FAILED, RECEIVED,
    SEND_FAILED, SENT, SYNDROME_AT, VENDOR_SYNDROME_AT,
};

/// Beside the opcode: a short message is in the entry's last, or first, 64 bytes.
const CARRIES_32: u8 = 0x4;
const CARRIES_64: u8 = 0x8;
const ARM_DOORBELL_AT: usize = 0x20;

#[derive(Clone, Copy, Debug)]
pub struct CompletionLayout {
    pub number: u32,
    pub ring: *const u8,
    /// A power of two.
    pub entries: u32,
    /// 64 or 128 bytes.
    pub entry_size: u32,
    /// Two words: what has been consumed, and the last request for an event.
    pub doorbell_record: *mut u32,
    pub doorbell_page: *mut u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request is done, and so are all before it.
    Sent,
    /// If `carried` is set, the message is there and not in its buffer. It stays there until
    /// [`CompletionRing::release`].
    Received {
        len: u32,
        carried: Option<*const u8>,
    },
    Failed {
        is_send: bool,
        syndrome: u8,
        vendor_syndrome: u8,
    },
    /// An opcode that these queues never cause.
    Unexpected(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What the ring returned when the request was added.
    pub index: u16,
    pub outcome: Outcome,
}

pub struct CompletionRing {
    layout: CompletionLayout,
    consumed: u32,
    events: u32,
}

impl CompletionRing {
    /// # Safety
    /// The layout is that of an unused queue, which outlives the result and has no other user.
    /// Or it has another, and this one only calls [`Self::catch_up`] and [`Self::pop`].
    pub unsafe fn new(layout: CompletionLayout) -> Self {
        Self { layout, consumed: 0, events: 0 }
    }

    /// The next entry, if the NIC has written it.
    #[inline]
    pub fn pop(&mut self) -> Option<Entry> {
        let CompletionLayout { ring, entries, entry_size, .. } = self.layout;
        let start =
            ring.wrapping_add((self.consumed & (entries - 1)) as usize * entry_size as usize);
        let fields = start.wrapping_add(entry_size as usize - 64);
        // SAFETY: the entry is within the ring. The NIC writes this byte last.
        let last = unsafe { fields.add(OPCODE_AT).read_volatile() };
        if last >> 4 == NEVER_WRITTEN || (last & 1 != 0) != (self.consumed & entries != 0) {
            return None;
        }
        barrier::from_device();
        self.consumed = self.consumed.wrapping_add(1);
        // SAFETY: the entry is this side's until it is released.
        let (index, len, syndrome, vendor_syndrome) = unsafe {
            let index = u16::from_be(fields.add(INDEX_AT).cast::<u16>().read());
            let len = u32::from_be(fields.add(BYTE_COUNT_AT).cast::<u32>().read());
            (index, len, *fields.add(SYNDROME_AT), *fields.add(VENDOR_SYNDROME_AT))
        };
        let outcome = match last >> 4 {
            SENT => Outcome::Sent,
            RECEIVED if last & CARRIES_32 != 0 => Outcome::Received { len, carried: Some(fields) },
            RECEIVED => {
                Outcome::Received { len, carried: (last & CARRIES_64 != 0).then_some(start) }
            }
            opcode @ (SEND_FAILED | RECEIVE_FAILED) => {
                Outcome::Failed { is_send: opcode == SEND_FAILED, syndrome, vendor_syndrome }
            }
            opcode => Outcome::Unexpected(opcode),
        };
        Some(Entry { index, outcome })
    }

    /// For a queue that someone else consumes: passes over the entries that they have released,
    /// which the NIC may have written again. False if there are none.
    pub fn catch_up(&mut self) -> bool {
        // SAFETY: the contract of `new`.
        let released = u32::from_be(unsafe { self.layout.doorbell_record.read_volatile() });
        let ahead = released.wrapping_sub(self.consumed) & ENTRY_COUNT_MASK;
        // Having popped more than they have released looks like being nearly a whole count behind.
        let is_behind = (1..=ENTRY_COUNT_MASK - self.layout.entries).contains(&ahead);
        if is_behind {
            self.consumed = self.consumed.wrapping_add(ahead);
        }
        is_behind
    }

    /// Gives the entries that have been popped back to the NIC.
    #[inline]
    pub fn release(&mut self) {
        barrier::from_device();
        // SAFETY: the contract of `new`.
        unsafe {
            self.layout.doorbell_record.write_volatile((self.consumed & ENTRY_COUNT_MASK).to_be())
        };
    }

    /// Asks for one event as soon as there is an entry that has not been popped.
    pub fn arm(&mut self) {
        let CompletionLayout { number, doorbell_record, doorbell_page, .. } = self.layout;
        let request = (self.events & 3) << 28 | self.consumed & ENTRY_COUNT_MASK;
        // SAFETY: the contract of `new`. The doorbell takes its 8 bytes in one store.
        unsafe {
            doorbell_record.add(1).write_volatile(request.to_be());
            barrier::flush();
            let doorbell = doorbell_page.add(ARM_DOORBELL_AT).cast::<u64>();
            doorbell.write_volatile((u64::from(request) << 32 | u64::from(number)).to_be());
            barrier::flush();
        }
    }

    /// That event has come. The NIC ignores a request that does not count it.
    pub fn event_taken(&mut self) {
        self.events = self.events.wrapping_add(1);
    }
}
