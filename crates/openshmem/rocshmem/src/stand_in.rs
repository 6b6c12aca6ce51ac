//! A CPU thread in a kernel's place at one context's ring, for tests and benchmarks. It follows
//! the rules in `rocshmem/layout.hpp`, and checks no argument.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferrywire::Result;
use ferrywire_shmem::raw::invalid;

use crate::Runtime;
use crate::layout::{AtomicOp, Command, Context, Op, Progress, STAGE_BYTES, State, Status};

/// The library has told kernels to stop waiting.
#[derive(Debug, PartialEq, Eq)]
pub struct Stopped;

type Outcome<T> = std::result::Result<T, Stopped>;

/// Threads may share one. A context can have only one in its life, as this holds its tickets.
pub struct Kernel<'a> {
    context: Context,
    status: &'a Status,
    reserved: AtomicU64,
    freed_seen: AtomicU64,
    /// What a wait does between its looks. It yields, unless this is changed.
    pub pause: fn(),
}

/// The state as kernels find it, from the default context.
pub fn state(runtime: &Runtime<'_>) -> Result<State> {
    let memory = runtime.memory();
    // SAFETY: the library has stored these structures at these addresses.
    unsafe { memory.read(memory.read::<Context>(runtime.symbols().default_context.context)?.state) }
}

impl<'a> Kernel<'a> {
    pub fn new(runtime: &'a Runtime<'_>, index: usize) -> Result<Self> {
        let state = state(runtime)?;
        assert!(index < state.n_contexts as usize, "there is no context {index}");
        // SAFETY: the state has that many contexts, and its status is pinned host memory.
        let (context, status) = unsafe {
            let context = state.contexts + index * size_of::<Context>();
            (runtime.memory().read::<Context>(context)?, &*(state.status as *const Status))
        };
        if context.slots == 0 {
            return Err(invalid("this job has no proxy"));
        }
        let (reserved, freed_seen) = Default::default();
        Ok(Self { context, status, reserved, freed_seen, pause: std::thread::yield_now })
    }

    pub fn status(&self) -> &Status {
        self.status
    }

    fn progress(&self) -> &Progress {
        // SAFETY: it is pinned host memory, which lasts as long as the runtime.
        unsafe { &*(self.context.progress as *const Progress) }
    }

    pub fn wait(&self, mut is_ready: impl FnMut() -> bool) -> Outcome<()> {
        while !is_ready() {
            if self.status.stop.load(Acquire) != 0 {
                return Err(Stopped);
            }
            (self.pause)();
        }
        Ok(())
    }

    fn slot(&self, ticket: u64) -> (*mut Command, *mut u8) {
        let slot = (ticket & (self.context.slots - 1)) as usize;
        let stage = self.context.stages + slot * STAGE_BYTES;
        ((self.context.commands as *mut Command).wrapping_add(slot), stage as *mut u8)
    }

    /// `words` are the command's `remote`, `len`, `local`, `value` and `compare`. Gives its ticket.
    #[inline]
    fn post(
        &self,
        op: Op,
        atomic: AtomicOp,
        pe: usize,
        words: [u64; 5],
        staged: &[u8],
    ) -> Outcome<u64> {
        let ticket = self.reserved.fetch_add(1, Relaxed);
        if ticket >= self.freed_seen.load(Acquire) + self.context.slots {
            let freed = &self.progress().freed;
            self.wait(|| ticket < freed.load(Acquire) + self.context.slots)?;
            self.freed_seen.store(freed.load(Acquire), Release);
        }
        let (command, stage) = self.slot(ticket);
        // SAFETY: the slot is this thread's until its turn is stored, and no piece outgrows a stage.
        unsafe {
            ((*command).op, (*command).atomic, (*command).pe) = (op as u8, atomic as u8, pe as u32);
            [
                (*command).remote,
                (*command).len,
                (*command).local,
                (*command).value,
                (*command).compare,
            ] = words;
            if !staged.is_empty() {
                stage.copy_from(staged.as_ptr(), staged.len());
            }
            (*command).turn.store(ticket + 1, Release);
        }
        Ok(ticket)
    }

    /// Copies the reply's stage into `staged`, and gives its value.
    fn take_reply(&self, ticket: u64, staged: &mut [u8]) -> Outcome<u64> {
        self.wait(|| self.progress().completed.load(Acquire) > ticket)?;
        let (command, stage) = self.slot(ticket);
        // SAFETY: the slot is not freed until `taken` is stored, and no piece outgrows a stage.
        unsafe {
            let value = (*command).value;
            stage.copy_to(staged.as_mut_ptr(), staged.len());
            (*command).taken.store(ticket + 1, Release);
            Ok(value)
        }
    }

    /// Here and below, `remote` and `local` are offsets in the heaps.
    #[inline]
    pub fn put(&self, pe: usize, remote: u64, local: u64, len: u64) -> Outcome<()> {
        self.post(Op::Put, AtomicOp::Load, pe, [remote, len, local, 0, 0], &[]).map(drop)
    }

    pub fn get(&self, pe: usize, remote: u64, local: u64, len: u64) -> Outcome<()> {
        self.post(Op::Get, AtomicOp::Load, pe, [remote, len, local, 0, 0], &[]).map(drop)
    }

    #[inline]
    pub fn put_value(&self, pe: usize, remote: u64, value: u64, len: u64) -> Outcome<()> {
        self.post(Op::PutValue, AtomicOp::Load, pe, [remote, len, 0, value, 0], &[]).map(drop)
    }

    pub fn put_staged(&self, pe: usize, remote: u64, bytes: &[u8]) -> Outcome<()> {
        for (piece, remote) in bytes.chunks(STAGE_BYTES).zip((remote..).step_by(STAGE_BYTES)) {
            self.post(
                Op::PutStaged,
                AtomicOp::Load,
                pe,
                [remote, piece.len() as u64, 0, 0, 0],
                piece,
            )?;
        }
        Ok(())
    }

    pub fn get_staged(&self, pe: usize, remote: u64, into: &mut [u8]) -> Outcome<()> {
        for (piece, remote) in into.chunks_mut(STAGE_BYTES).zip((remote..).step_by(STAGE_BYTES)) {
            let words = [remote, piece.len() as u64, 0, 0, 0];
            self.take_reply(self.post(Op::GetStaged, AtomicOp::Load, pe, words, &[])?, piece)?;
        }
        Ok(())
    }

    pub fn atomic(
        &self,
        pe: usize,
        remote: u64,
        width: u64,
        op: AtomicOp,
        value: u64,
    ) -> Outcome<()> {
        self.post(Op::Atomic, op, pe, [remote, width, 0, value, 0], &[]).map(drop)
    }

    /// `operands` are the value and what is compared.
    pub fn fetch_atomic(
        &self,
        pe: usize,
        remote: u64,
        width: u64,
        op: AtomicOp,
        [value, compare]: [u64; 2],
    ) -> Outcome<u64> {
        let ticket = self.post(Op::FetchAtomic, op, pe, [remote, width, 0, value, compare], &[])?;
        self.take_reply(ticket, &mut [])
    }

    pub fn quiet(&self) -> Outcome<()> {
        let end = self.reserved.load(Relaxed);
        self.wait(|| self.progress().completed.load(Acquire) >= end)
    }
}
