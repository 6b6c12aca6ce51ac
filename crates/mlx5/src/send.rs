//! The send queue: a ring of 64-byte blocks, in which a request takes one or more.

use crate::format::{
    self, AWAITS_READS, BLOCK, BLOCK_COUNT_MASK, FETCH_AND_ADD, FLAGS_AT, INDEX_SHIFT, IS_INLINE,
    MASKED_ADD, MASKED_SWAP, MODIFIER_SHIFT, ON_4_BYTES, ON_8_BYTES, OPCODE_SHIFT,
    QUEUE_PAIR_SHIFT, UNIT, UNITS_AT, WANTS_COMPLETION,
};
use crate::{Remote, Segment, Unit, barrier};

const UNITS_PER_BLOCK: u32 = BLOCK / UNIT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Write = format::WRITE,
    Send = format::SEND,
    Read = format::READ,
}

/// An atomic on 4 or 8 bytes. These two make every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masked {
    /// No carry leaves a bit of `boundaries`, so with all of them set it is an exclusive or.
    Add { value: u64, boundaries: u64 },
    /// If the `compared` bits equal those of `expected`, the `stored` bits become those of `value`.
    Swap { value: u64, stored: u64, expected: u64, compared: u64 },
}

/// Where the driver put a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendLayout {
    pub queue_pair: u32,
    /// Aligned to 64 bytes.
    pub ring: *mut u8,
    /// A power of two, at most 65,536.
    pub blocks: u32,
    pub doorbell_record: *mut u32,
    pub doorbell: *mut u8,
    /// The distance between the doorbell's two halves, which are used in turn; 0 if it has one.
    pub doorbell_stride: u32,
    /// Whether no other queue rings it. Only then may a whole request be written there.
    pub owns_doorbell: bool,
}

/// The one encoder of requests, whether they go alone or in a batch.
///
/// Each method that adds a request returns the index by which its completion names it. The caller
/// keeps the requests that are not complete within the ring's size.
pub struct SendRing {
    layout: SendLayout,
    /// The queue pair's number, as it stands in a request.
    tag: u64,
    /// The ring's size in bytes, less one.
    mask: u32,
    /// The block at which the newest request starts, and at which the next will. Both run freely.
    newest: u32,
    next: u32,
    /// Where the requests that await the doorbell start.
    rung: u32,
    doorbell_half: u32,
}

impl SendRing {
    /// # Safety
    /// The layout is that of an unused queue, which outlives the result and has no other user.
    pub unsafe fn new(layout: SendLayout) -> Self {
        let tag = u64::from(layout.queue_pair) << QUEUE_PAIR_SHIFT;
        let mask = layout.blocks * BLOCK - 1;
        Self { layout, tag, mask, newest: 0, next: 0, rung: 0, doorbell_half: 0 }
    }

    /// The most blocks that a request takes, with so many segments or so many inline bytes.
    pub const fn blocks_for(segments: u32, inline: u32) -> u32 {
        let payload = (inline + 4).div_ceil(UNIT);
        (2 + if segments > payload { segments } else { payload }).div_ceil(UNITS_PER_BLOCK)
    }

    /// A unit of the request that starts at `block`. A long request wraps round the ring's end.
    #[inline(always)]
    fn unit(&self, block: u32, unit: u32) -> *mut Unit {
        let offset = (block << 6).wrapping_add(unit << 4) & self.mask;
        self.layout.ring.wrapping_add(offset as usize).cast()
    }

    /// Writes the control unit and any remote address, for a request with `payload` more units.
    /// Returns the count of units that it wrote.
    #[inline(always)]
    fn begin(&mut self, opcode: u8, remote: Remote, payload: u32) -> u32 {
        let remote = (opcode != Opcode::Send as u8).then_some(remote);
        let start = self.next;
        let head = 1 + u32::from(remote.is_some());
        let first = self.unit(start, 0);
        let units = head.wrapping_add(payload);
        let control = u64::from(start as u16) << INDEX_SHIFT
            | u64::from(opcode) << OPCODE_SHIFT
            | self.tag
            | u64::from(units);
        // SAFETY: both units are in the request's first block, which is within the ring.
        unsafe {
            first.write(Unit(control.to_be(), 0));
            if let Some(Remote { address, key }) = remote {
                first.wrapping_add(1).write(Unit(address.to_be(), (u64::from(key) << 32).to_be()));
            }
        }
        self.newest = start;
        self.next = start.wrapping_add(units.div_ceil(UNITS_PER_BLOCK));
        head
    }

    /// Adds a request with one local segment. A send ignores `remote`.
    #[inline(always)]
    pub fn push(&mut self, opcode: Opcode, local: Segment, remote: Remote) -> u16 {
        let first = self.unit(self.next, 0);
        let head = self.begin(opcode as u8, remote, 1);
        // SAFETY: the third unit is still in the first block.
        unsafe { first.wrapping_add(head as usize).write(local.unit()) };
        self.newest as u16
    }

    /// Adds a segment to the request that [`Self::push`] has just made.
    #[inline(always)]
    pub fn gather(&mut self, local: Segment) {
        // SAFETY: `unit` stays within the ring.
        unsafe {
            let units = self.unit(self.newest, 0).cast::<u8>().add(UNITS_AT);
            self.unit(self.newest, (*units).into()).write(local.unit());
            *units += 1;
            self.next = self.newest.wrapping_add(u32::from(*units).div_ceil(UNITS_PER_BLOCK));
        }
    }

    /// Adds a request that adds `value` to a remote word. `local` is 8 bytes, for the old value.
    #[inline]
    pub fn push_fetch_add(&mut self, local: Segment, remote: Remote, value: u64) -> u16 {
        let first = self.unit(self.next, 0);
        self.begin(FETCH_AND_ADD, remote, 2);
        // SAFETY: the four units are the request's one block.
        unsafe {
            first.wrapping_add(2).write(Unit(value.to_be(), 0));
            first.wrapping_add(3).write(local.unit());
        }
        self.newest as u16
    }

    /// Adds an atomic on a remote word as long as `local`, where its old value lands: big-endian
    /// if it has 4 bytes, and in this host's order if 8.
    pub fn push_masked(&mut self, local: Segment, remote: Remote, atomic: Masked) -> u16 {
        let is_short = local.len == 4;
        let whole = |first: u64, second: u64| Unit(first.to_be(), second.to_be());
        let halves = |high: u64, low: u64| high << 32 | low & 0xffff_ffff;
        let (opcode, operands, masks) = match atomic {
            Masked::Add { value, boundaries } if is_short => {
                (MASKED_ADD, whole(halves(value, boundaries), 0), None)
            }
            Masked::Add { value, boundaries } => (MASKED_ADD, whole(value, boundaries), None),
            Masked::Swap { value, stored, expected, compared } if is_short => {
                (MASKED_SWAP, whole(halves(value, expected), halves(stored, compared)), None)
            }
            Masked::Swap { value, stored, expected, compared } => {
                (MASKED_SWAP, whole(value, expected), Some(whole(stored, compared)))
            }
        };
        let modifier = if is_short { ON_4_BYTES } else { ON_8_BYTES };
        let payload = [Some(operands), masks, Some(local.unit())].into_iter().flatten();
        let head = self.begin(opcode, remote, payload.clone().count() as u32);
        // SAFETY: `unit` stays within the ring.
        unsafe {
            (*self.unit(self.newest, 0)).0 |= (u64::from(modifier) << MODIFIER_SHIFT).to_be();
            for (index, unit) in (head..).zip(payload) {
                self.unit(self.newest, index).write(unit);
            }
        }
        self.newest as u16
    }

    /// Holds the newest request back until the reads and atomics before it are complete.
    #[inline]
    pub fn fence(&mut self) {
        // SAFETY: `unit` stays within the ring.
        unsafe { *self.unit(self.newest, 0).cast::<u8>().add(FLAGS_AT) |= AWAITS_READS };
    }

    /// Adds a write or a send that carries its bytes, and so needs no local key.
    ///
    /// # Safety
    /// `len` bytes are readable, and are within the queue's inline limit.
    #[inline]
    pub unsafe fn push_inline(
        &mut self,
        opcode: Opcode,
        bytes: *const u8,
        len: u32,
        remote: Remote,
    ) -> u16 {
        let payload = if len == 0 { 0 } else { (len + 4).div_ceil(UNIT) };
        let head = self.begin(opcode as u8, remote, payload);
        if len > 0 {
            let ring = self.layout.ring;
            let count = self.unit(self.newest, head).cast::<u32>();
            // SAFETY: the count is in the first block; the bytes are cut at the ring's end.
            unsafe {
                count.write((len | IS_INLINE).to_be());
                let to = count.add(1).cast::<u8>();
                let room = self.mask as usize + 1 - to.offset_from_unsigned(ring);
                let first = room.min(len as usize);
                to.copy_from_nonoverlapping(bytes, first);
                ring.copy_from_nonoverlapping(bytes.add(first), len as usize - first);
            }
        }
        self.newest as u16
    }

    /// Starts every request added since the last call, with one doorbell. The last one asks for a
    /// completion, which then stands for them all.
    ///
    /// A lone request goes to the doorbell whole ("BlueFlame"), which spares the NIC a read across
    /// the bus. Otherwise the doorbell is the last request's first 8 bytes.
    #[inline]
    pub fn ring(&mut self) {
        let newest = self.unit(self.newest, 0);
        let SendLayout { doorbell_record, doorbell, doorbell_stride, owns_doorbell, .. } =
            self.layout;
        let blocks = self.next.wrapping_sub(self.newest);
        let goes_whole =
            owns_doorbell && self.newest == self.rung && blocks * BLOCK <= doorbell_stride;
        // SAFETY: the contract of `new`. The doorbell takes stores of 8 bytes in rising order, and
        // a half of it holds `doorbell_stride` bytes.
        unsafe {
            *newest.cast::<u8>().add(FLAGS_AT) |= WANTS_COMPLETION;
            barrier::to_device();
            doorbell_record.write_volatile((self.next & BLOCK_COUNT_MASK).to_be());
            barrier::flush();
            let doorbell = doorbell.add(self.doorbell_half as usize);
            if goes_whole {
                for block in 0..blocks {
                    let words = self.unit(self.newest.wrapping_add(block), 0).cast::<[u64; 8]>();
                    let to = doorbell.add((block * BLOCK) as usize).cast::<u64>();
                    for (index, word) in words.read().into_iter().enumerate() {
                        to.add(index).write_volatile(word);
                    }
                }
            } else {
                doorbell.cast::<u64>().write_volatile(newest.cast::<u64>().read());
            }
            barrier::flush();
        }
        self.rung = self.next;
        self.doorbell_half ^= doorbell_stride;
    }
}
