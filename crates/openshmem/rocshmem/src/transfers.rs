//! The host's puts and gets, on the program's addresses.
//!
//! Beside a pinned heap the OpenSHMEM runtime takes every local buffer for host memory. A program
//! cannot tell where its heap will be, so its GPU buffers go through a copy here.

use ferrywire::Result;
use ferrywire_gpu::{Gpu, locate_unchecked};
use ferrywire_shmem::raw::{Context, Return};

use crate::Runtime;
use crate::memory::from_driver;

const PIECE: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub direction: Direction,
    pub local: usize,
    /// The symmetric address of the other end, on `rank`.
    pub remote: usize,
    pub len: usize,
    pub rank: usize,
}

impl Runtime<'_> {
    /// # Safety
    /// The local range is valid until the call returns or, with [`Return::AtOnce`], until a quiet.
    pub unsafe fn transfer(&self, context: &Context, it: Transfer, when: Return) -> Result<()> {
        let Some(gpu) = self.gpu_of_buffer(it)? else {
            // SAFETY: as the caller vouches.
            return unsafe { self.start(context, it, when) };
        };
        self.heaps().offset(it.remote, it.len)?;
        let mut copy = vec![0; it.len.min(PIECE)];
        for at in (0..it.len).step_by(PIECE) {
            let copy = &mut copy[..PIECE.min(it.len - at)];
            let (remote, len) = (it.remote + at, copy.len());
            // SAFETY: the caller vouches for the GPU's range, and each transfer ends with `copy` free.
            unsafe {
                if it.direction == Direction::Put {
                    gpu.read(it.local + at, copy).map_err(from_driver)?;
                }
                let piece = Transfer { local: copy.as_mut_ptr() as usize, remote, len, ..it };
                self.start(context, piece, Return::WhenReusable)?;
                if it.direction == Direction::Get {
                    gpu.write(copy.as_ptr(), it.local + at, len).map_err(from_driver)?;
                }
            }
        }
        Ok(())
    }

    /// The GPU that has the local buffer, if the OpenSHMEM runtime cannot use it there.
    fn gpu_of_buffer(&self, Transfer { local, len, .. }: Transfer) -> Result<Option<Gpu>> {
        let is_pinned = self.memory().gpu().is_some() && !self.heaps().is_on_gpu();
        if !is_pinned || len == 0 || self.heaps().own.contains(&local) {
            return Ok(None);
        }
        let memory = locate_unchecked(local, len as u64).map_err(from_driver)?;
        memory.map(|memory| Gpu::of(&*memory)).transpose().map_err(from_driver)
    }

    unsafe fn start(&self, context: &Context, it: Transfer, when: Return) -> Result<()> {
        let [local, remote] = [it.local, it.remote].map(|at| self.heaps().for_host(at) as *mut u8);
        // SAFETY: as the caller vouches.
        unsafe {
            match it.direction {
                Direction::Put => self.pe().put(context, remote, local, it.len, it.rank, when),
                Direction::Get => self.pe().get(context, local, remote, it.len, it.rank, when),
            }
        }
    }
}
