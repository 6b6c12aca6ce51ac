//! A stream of ferrywire's own, and the choice between copy calls and the kernel.

use std::ffi::{c_int, c_uint};

use super::kernel::{self, Kernel, PIECE_BYTES};
use super::moves::{merged, nonempty};
use crate::driver::{INVALID_VALUE, NOT_SUPPORTED, Status, Stream};
use crate::pinned::Pinned;
use crate::{Gpu, Move, Result};
use ferrywire_sys::sync::lock;

/// Both drivers give it the same value.
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// Both drivers take this for their highest. The kernel then gets the next processors to fall idle.
const URGENT: c_int = -100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// Or within one.
    BetweenGpus,
    WithHost,
}

impl Path {
    /// From this length, a move outlasts the microsecond or so that a copy engine needs to start.
    fn large_from(self) -> usize {
        match self {
            Self::BetweenGpus => 4 << 20,
            Self::WithHost => 512 << 10,
        }
    }
}

/// A stream that waits for no other. Its GPU stays entered while it lives.
pub struct Queue {
    pub gpu: Gpu,
    stream: Stream,
    is_busy: bool,
    /// What the running kernel reads.
    list: Option<Pinned>,
}

impl Queue {
    pub fn take(gpu: Gpu) -> Result<Self> {
        let mut stream = lock(&gpu.device.copies.idle_streams).pop().unwrap_or(0);
        if stream == 0 {
            let create = gpu.driver.calls.create_stream;
            // SAFETY: the call writes one handle.
            let status = unsafe { create(&mut stream, STREAM_NON_BLOCKING, URGENT) };
            gpu.check("creating a stream", status)?;
        }
        Ok(Self { gpu, stream, is_busy: false, list: None })
    }

    /// Starts moves between device or pinned memory.
    ///
    /// # Safety
    /// The sources stay readable and the destinations writable until the queue is finished.
    pub unsafe fn start(&mut self, moves: &[Move], path: Path) -> Result<()> {
        let (mut runs, mut pieces, mut bytes) = (0, 0, 0);
        for run in merged(moves) {
            runs += 1;
            pieces += run.len.div_ceil(PIECE_BYTES);
            bytes += run.len;
        }
        if runs == 0 {
            return Ok(());
        }
        let has_batch_call = self.gpu.driver.dialect.has_batch_call();
        let calls_suit = runs == 1 || has_batch_call && bytes / runs >= path.large_from();
        // SAFETY: the caller's promise.
        unsafe {
            if (calls_suit || Kernel::of(self.gpu).is_none())
                && self.try_calls(merged(moves), moves)?
            {
                return Ok(());
            }
            match Kernel::of(self.gpu) {
                Some(kernel) => self.launch(kernel, moves, pieces, bytes / pieces, path),
                None => {
                    let status = self.call(nonempty(moves));
                    self.gpu.check("copying", status)
                }
            }
        }
    }

    /// Starts `runs`, which are `moves` merged, by copy calls. False if merging may be why the
    /// driver refuses: a call, unlike the kernel, cannot run from one allocation into the next.
    ///
    /// # Safety
    /// As for [`Self::start`], but the memory may be pageable.
    pub unsafe fn try_calls(
        &mut self,
        runs: impl Iterator<Item = Move> + Clone,
        moves: &[Move],
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        let status = unsafe { self.call(runs.clone()) };
        if status == INVALID_VALUE && runs.count() < nonempty(moves).count() {
            self.gpu.driver.dialect.forget_error();
            return Ok(false);
        }
        self.gpu.check("copying", status).map(|()| true)
    }

    /// # Safety
    /// As for [`Self::try_calls`].
    unsafe fn call(&mut self, moves: impl Iterator<Item = Move> + Clone) -> Status {
        let dialect = &self.gpu.driver.dialect;
        let mut status = NOT_SUPPORTED;
        if dialect.has_batch_call() && moves.clone().nth(1).is_some() {
            // A batch that fails may have started in part.
            self.is_busy = true;
            // SAFETY: the caller's promise.
            status = unsafe { dialect.start_batch(&mut moves.clone(), self.stream) };
        }
        if status == NOT_SUPPORTED {
            for copy in moves {
                // SAFETY: the caller's promise.
                status = unsafe { dialect.start_copy(&copy, self.stream) };
                if status != 0 {
                    break;
                }
                self.is_busy = true;
            }
        }
        status
    }

    /// Launches once, or once for each full list.
    ///
    /// # Safety
    /// As for [`Self::start`].
    unsafe fn launch(
        &mut self,
        kernel: Kernel,
        moves: &[Move],
        mut pieces_left: usize,
        usual_len: usize,
        path: Path,
    ) -> Result<()> {
        let mut pieces = kernel::pieces(merged(moves));
        while pieces_left > 0 {
            if self.list.is_some() {
                self.finish()?;
            }
            let (list, count) = kernel::write_list(self.gpu, &mut pieces, pieces_left)?;
            pieces_left -= count;
            let list = self.list.insert(list);
            self.is_busy = true;
            // SAFETY: the caller's promise, and the list is kept until the queue is finished.
            unsafe { kernel.launch(list, count, usual_len, path, self.stream) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The range stays writable until the queue is finished.
    pub unsafe fn start_zeroing(&mut self, address: usize, len: usize) -> Result<()> {
        self.is_busy = true;
        // SAFETY: the caller's promise.
        let status = unsafe { (self.gpu.driver.calls.fill)(address, 0, len, self.stream) };
        self.gpu.check("zeroing new memory", status)
    }

    /// Waits for all that was started.
    pub fn finish(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_busy) {
            return Ok(());
        }
        // SAFETY: the stream is this queue's alone.
        let status = unsafe { (self.gpu.driver.calls.finish_stream)(self.stream) };
        self.list = None;
        self.gpu.check("finishing a copy", status)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // After an error too, nothing may touch the caller's memory once the call has returned.
        drop(self.finish());
        lock(&self.gpu.device.copies.idle_streams).push(self.stream);
    }
}
