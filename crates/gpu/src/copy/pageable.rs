//! Copies to and from pageable memory, which a kernel cannot touch.
//!
//! They go in chunks through two pinned buffers. The CPU fills or empties one while the GPU works
//! on the other.

use super::moves::{copy_on_host, nonempty};
use super::queue::{Path, Queue};
use crate::pinned::Pinned;
use crate::{Move, Result};

const CHUNK_BYTES: usize = 8 << 20;
/// The kernel's widest access.
const WORD: usize = 16;

/// The two legs of the moves that fit one buffer.
#[derive(Default)]
struct Chunk {
    by_gpu: Vec<Move>,
    by_cpu: Vec<Move>,
}

/// The moves that are in no chunk yet.
struct Rest<I> {
    next: Option<Move>,
    later: I,
    is_upload: bool,
}

impl<I: Iterator<Item = Move>> Rest<I> {
    fn cut(&mut self, buffer: &Pinned) -> Chunk {
        let mut chunk = Chunk::default();
        let (mut at, end) = (buffer.address, buffer.address + buffer.len);
        while let Some(Move { from, to, len: left }) = self.next {
            // Aligned like the GPU's side, a move goes in whole words.
            at += if self.is_upload { to } else { from }.wrapping_sub(at) % WORD;
            if at >= end {
                break;
            }
            let len = left.min(end - at);
            let (inward, outward) = (Move { from, to: at, len }, Move { from: at, to, len });
            chunk.by_cpu.push(if self.is_upload { inward } else { outward });
            chunk.by_gpu.push(if self.is_upload { outward } else { inward });
            at += len;
            self.next = match left - len {
                0 => self.later.next(),
                left => Some(Move { from: from + len, to: to + len, len: left }),
            };
        }
        chunk
    }
}

/// Makes the moves, and leaves the queue finished.
///
/// # Safety
/// Every source is readable and every destination writable. The sources are the host's if
/// `is_upload`, and otherwise the destinations are.
pub unsafe fn copy(queue: &mut Queue, moves: &[Move], is_upload: bool) -> Result<()> {
    let padded_len = nonempty(moves).map(|copy| copy.len + WORD).sum();
    let take = || Pinned::take_up_to(queue.gpu, padded_len, CHUNK_BYTES);
    let mut buffers = vec![take()?];
    if padded_len > CHUNK_BYTES {
        buffers.push(take()?);
    }
    let mut later = nonempty(moves);
    let mut rest = Rest { next: later.next(), later, is_upload };
    let mut running = Chunk::default();
    for buffer in buffers.iter().cycle() {
        let next = rest.cut(buffer);
        // SAFETY: the caller's promise. The CPU touches only a buffer whose chunk is not running,
        // and every way out of the loop has finished the queue.
        unsafe {
            if is_upload {
                copy_on_host(&next.by_cpu);
            }
            queue.finish()?;
            queue.start(&next.by_gpu, Path::WithHost).inspect_err(|_| drop(queue.finish()))?;
            if !is_upload {
                copy_on_host(&running.by_cpu);
            }
        }
        if next.by_gpu.is_empty() {
            break;
        }
        running = next;
    }
    Ok(())
}
