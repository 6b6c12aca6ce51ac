//! A byte stream from one process to another through shared memory.
//!
//! The stream is a sequence of slots, each one cache line that the reader polls. A slot holds a few
//! bytes itself, or announces the next step of a larger, bulk ring. Each end keeps its own index,
//! and checks whatever it reads of the other's.

mod cursor;
mod reader;
mod stores;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use reader::Reader;
pub use writer::Writer;

use super::atomic::{AtomicU32, AtomicU64, fence};
use crate::Error;

const LINE: usize = 64;
const SLOTS: u32 = 256;
const INLINE: usize = LINE - size_of::<u64>();
const BULK: usize = 512 << 10;

/// The most that one slot announces, so that the reader copies out while the writer copies in.
const STEP: usize = 64 << 10;

/// One direction's shared memory. All zeroes is an empty ring, and any bits are safe to read.
#[repr(C, align(4096))]
pub struct Ring {
    bulk: UnsafeCell<[u8; BULK]>,
    slots: [Slot; SLOTS as usize],
    /// The reader's [`RingIndex`], which it publishes now and then.
    freed: CachePadded<AtomicU64>,
    reader: CachePadded<Sleeper>,
    writer: CachePadded<Sleeper>,
}

impl Ring {
    #[inline]
    fn slot(&self, index: RingIndex) -> &Slot {
        &self.slots[(index.slots % SLOTS) as usize]
    }

    #[inline]
    fn bulk(&self, index: RingIndex) -> *mut u8 {
        self.bulk.get().cast::<u8>().wrapping_add(index.bulk_offset())
    }
}

/// On a pair of lines of its own, as processors fetch lines in pairs.
#[repr(C, align(128))]
struct CachePadded<T>(T);

#[repr(C, align(64))]
struct Slot {
    header: AtomicU64,
    bytes: UnsafeCell<[u8; INLINE]>,
}

/// How many slots and bulk bytes have gone by. Both wrap.
#[derive(Clone, Copy, Default)]
struct RingIndex {
    slots: u32,
    bulk: u32,
}

impl RingIndex {
    #[inline]
    fn bulk_offset(self) -> usize {
        self.bulk as usize % BULK
    }

    /// Steps over one slot. Bulk steps start on a line, so the two ends never share one.
    #[inline]
    fn pass(&mut self, entry: Entry) {
        self.slots = self.slots.wrapping_add(1);
        if entry.kind != Kind::Inline {
            self.bulk = self.bulk.wrapping_add(entry.len.next_multiple_of(LINE) as u32);
        }
    }

    #[inline]
    fn since(self, earlier: Self) -> Self {
        Self {
            slots: self.slots.wrapping_sub(earlier.slots),
            bulk: self.bulk.wrapping_sub(earlier.bulk),
        }
    }

    fn pack(self) -> u64 {
        u64::from(self.slots) << 32 | u64::from(self.bulk)
    }

    fn unpack(word: u64) -> Self {
        Self { slots: (word >> 32) as u32, bulk: word as u32 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// In the slot itself.
    Inline = 1,
    /// In the bulk ring.
    Head = 2,
    /// In the bulk ring, and worth receiving straight into its destination.
    Body = 3,
}

/// What a slot's header says.
#[derive(Clone, Copy)]
struct Entry {
    kind: Kind,
    len: usize,
}

impl Entry {
    /// The top half numbers the slot, which tells it from the one of a lap ago.
    #[inline]
    fn header(self, index: RingIndex) -> u64 {
        u64::from(index.slots.wrapping_add(1)) << 32 | (self.kind as u64) << 24 | self.len as u64
    }

    #[inline]
    fn is_written(header: u64, index: RingIndex) -> bool {
        (header >> 32) as u32 == index.slots.wrapping_add(1)
    }

    /// `None` unless the bytes lie within the ring.
    #[inline]
    fn parse(header: u64, index: RingIndex) -> Option<Self> {
        let len = (header & 0xff_ffff) as usize;
        let (kind, most) = match (header >> 24) as u8 {
            1 => (Kind::Inline, INLINE),
            2 => (Kind::Head, BULK - index.bulk_offset()),
            3 => (Kind::Body, BULK - index.bulk_offset()),
            _ => return None,
        };
        (1..=most).contains(&len).then_some(Self { kind, len })
    }
}

/// An end's request to be woken.
///
/// One end announces and then looks for work; the other makes work and then looks here. With a full
/// fence between the two steps on both sides, at least one of them sees the other.
#[repr(transparent)]
struct Sleeper(AtomicU32);

impl Sleeper {
    fn announce(&self) {
        self.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the caller must wake this end.
    #[inline]
    fn claim(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}

#[cold]
fn corrupt() -> Error {
    Error::failed("the peer corrupted the shared-memory ring")
}
