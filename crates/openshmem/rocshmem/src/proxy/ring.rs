//! The memory of one context's command ring, from the host's side.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{Command, Context, Progress, STAGE_BYTES};

/// A view of memory that holds a `Progress`, then the commands, then their stages.
#[derive(Clone, Copy)]
pub struct Ring {
    address: usize,
    slots: u64,
}

/// What a kernel wrote in a command, still unchecked.
#[derive(Clone, Copy)]
pub struct Posted {
    pub op: u8,
    pub atomic: u8,
    pub pe: u32,
    pub remote: u64,
    pub len: u64,
    pub local: u64,
    pub value: u64,
    pub compare: u64,
}

impl Ring {
    /// The `Progress` has a page to itself, so that stages are aligned.
    const HEADER: usize = 4096;

    pub const fn bytes(slots: usize) -> usize {
        Self::HEADER + slots * (size_of::<Command>() + STAGE_BYTES)
    }

    /// # Safety
    /// `address` is [`bytes`](Self::bytes) of zeroed, page-aligned host memory that outlasts every
    /// copy of the result, and `slots` is a power of two.
    pub unsafe fn at(address: usize, slots: usize) -> Self {
        Self { address, slots: slots as u64 }
    }

    /// A context with only its ring filled in.
    pub fn context(&self) -> Context {
        let (commands, stages) = (self.command(0) as usize, self.stage(0));
        Context {
            commands,
            stages,
            progress: self.address,
            slots: self.slots,
            ..Context::default()
        }
    }

    #[inline]
    fn slot(&self, ticket: u64) -> usize {
        (ticket & (self.slots - 1)) as usize
    }

    #[inline]
    fn command(&self, ticket: u64) -> *mut Command {
        ((self.address + Self::HEADER) as *mut Command).wrapping_add(self.slot(ticket))
    }

    #[inline]
    pub fn stage(&self, ticket: u64) -> usize {
        self.command(0).wrapping_add(self.slots as usize) as usize + self.slot(ticket) * STAGE_BYTES
    }

    /// The address of a command's `value`.
    #[inline]
    pub fn value(&self, ticket: u64) -> usize {
        self.command(ticket) as usize + offset_of!(Command, value)
    }

    #[inline]
    fn turn(&self, ticket: u64) -> &AtomicU64 {
        // SAFETY: the command lies in the ring.
        unsafe { &(*self.command(ticket)).turn }
    }

    fn progress(&self) -> &Progress {
        // SAFETY: the ring begins with one.
        unsafe { &*(self.address as *const Progress) }
    }

    /// Also true once a later command has had its slot.
    #[inline]
    pub fn is_posted(&self, ticket: u64) -> bool {
        self.turn(ticket).load(Acquire) > ticket
    }

    /// For a ticket that has not been freed.
    #[inline]
    pub fn take(&self, ticket: u64) -> Option<Posted> {
        // SAFETY: the kernel has let go of the command until it is freed.
        self.is_posted(ticket).then(|| unsafe {
            let Command { op, atomic, pe, remote, len, local, value, compare, .. } =
                *self.command(ticket);
            Posted { op, atomic, pe, remote, len, local, value, compare }
        })
    }

    /// For a fetching atomic that is not yet shown as complete.
    pub fn reply(&self, ticket: u64, value: u64) {
        // SAFETY: the kernel reads the command only after its completion.
        unsafe { (*self.command(ticket)).value = value };
    }

    pub fn is_reply_taken(&self, ticket: u64) -> bool {
        // SAFETY: the command lies in the ring.
        unsafe { &(*self.command(ticket)).taken }.load(Acquire) == ticket + 1
    }

    pub fn completed(&self) -> u64 {
        self.progress().completed.load(Acquire)
    }

    /// Stores only what has changed, as kernels poll these words.
    pub fn show(&self, completed: u64, freed: u64) -> bool {
        let progress = self.progress();
        let mut has_changed = false;
        for (word, value) in [(&progress.completed, completed), (&progress.freed, freed)] {
            if word.load(Relaxed) != value {
                word.store(value, Release);
                has_changed = true;
            }
        }
        has_changed
    }

    /// A ticket beyond every command that was posted before this call, and that follows no gap.
    pub fn end_of_posted(&self) -> u64 {
        let first = self.completed();
        (first..first + self.slots).find(|&it| !self.is_posted(it)).unwrap_or(first + self.slots)
    }
}
