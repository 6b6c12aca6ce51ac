//! The send queue: a ring of 64-byte blocks, in which a request takes one or more.

use crate::{Remote, Segment, Unit, barrier};

const UNIT: usize = 16;
const UNITS_PER_BLOCK: u32 = 4;
const FETCH_AND_ADD: u8 = 0x12;
const WANTS_COMPLETION: u8 = 0x08;
const IS_INLINE: u32 = 1 << 31;
/// Offsets in a request's first unit.
const UNITS_AT: usize = 7;
const FLAGS_AT: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Write = 0x08,
    Send = 0x0a,
    Read = 0x10,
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
    doorbell_half: u32,
}

impl SendRing {
    /// # Safety
    /// The layout is that of an unused queue, which outlives the result and has no other user.
    pub unsafe fn new(layout: SendLayout) -> Self {
        let tag = u64::from(layout.queue_pair) << 8;
        let mask = layout.blocks * 64 - 1;
        Self { layout, tag, mask, newest: 0, next: 0, doorbell_half: 0 }
    }

    /// The most blocks that a request takes, with so many segments or so many inline bytes.
    pub const fn blocks_for(segments: u32, inline: u32) -> u32 {
        let payload = (inline + 4).div_ceil(UNIT as u32);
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
        let control =
            u64::from(start as u16) << 40 | u64::from(opcode) << 32 | self.tag | u64::from(units);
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
        let payload = if len == 0 { 0 } else { (len + 4).div_ceil(UNIT as u32) };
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
    #[inline]
    pub fn ring(&mut self) {
        let newest = self.unit(self.newest, 0);
        let SendLayout { doorbell_record, doorbell, doorbell_stride, .. } = self.layout;
        // SAFETY: the contract of `new`. The doorbell takes its 8 bytes in one store.
        unsafe {
            *newest.cast::<u8>().add(FLAGS_AT) |= WANTS_COMPLETION;
            barrier::to_device();
            doorbell_record.write_volatile((self.next & 0xffff).to_be());
            barrier::flush();
            doorbell
                .add(self.doorbell_half as usize)
                .cast::<u64>()
                .write_volatile(newest.cast::<u64>().read());
            barrier::flush();
        }
        self.doorbell_half ^= doorbell_stride;
    }
}
