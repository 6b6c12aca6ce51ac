//! Loading and launching the gather/scatter kernel, whose source is `kernel/copy.c`.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::queue::Path;
use crate::driver::Stream;
use crate::pinned::Pinned;
use crate::{Gpu, Move, Result};

/// Moves are cut to this length, so that threads get even shares of a list of mixed sizes.
pub const PIECE_BYTES: usize = 16 << 10;
const LONGEST_LIST: usize = 1 << 20;
/// `THREADS` in the kernel.
const THREADS: u32 = 512;
/// So many blocks, each on one processor, keep 768 KiB in flight, which is ample for PCIe. The
/// other processors are left to the application.
const MOST_BLOCKS_WITH_HOST: u32 = 12;
/// A few times what the largest GPU runs at once, so that its scheduler evens out the work.
const MOST_BLOCKS: u32 = 1024;

/// A piece as the kernel reads it: two addresses, with the length in their top bytes.
type Entry = [u64; 2];

fn entry(piece: Move) -> Entry {
    let len = piece.len as u64;
    [piece.from as u64 | len << 56, piece.to as u64 | (len >> 8) << 56]
}

/// Cuts moves into pieces of at most [`PIECE_BYTES`].
pub fn pieces(moves: impl Iterator<Item = Move>) -> impl Iterator<Item = Move> {
    moves.flat_map(|Move { from, to, len }| {
        (0..len.div_ceil(PIECE_BYTES)).map(move |index| {
            let at = index * PIECE_BYTES;
            Move { from: from + at, to: to + at, len: PIECE_BYTES.min(len - at) }
        })
    })
}

/// Writes as many of the next `count` pieces as a list holds, and returns how many that is. The
/// kernel reads the list in place, which saves a copy call.
pub fn write_list(
    gpu: Gpu,
    pieces: &mut impl Iterator<Item = Move>,
    count: usize,
) -> Result<(Pinned, usize)> {
    let count = count.min(LONGEST_LIST);
    let size = size_of::<Entry>();
    let list = Pinned::take_up_to(gpu, count * size, LONGEST_LIST * size)?;
    pieces.take(count).enumerate().for_each(|(index, piece)| {
        // SAFETY: the buffer is aligned, has room for `count` entries, and has no other user.
        unsafe { (list.address as *mut Entry).add(index).write(entry(piece)) }
    });
    Ok((list, count))
}

/// The kernel, loaded on one GPU for the life of the process.
#[derive(Clone, Copy)]
pub struct Kernel {
    gpu: Gpu,
    function: usize,
}

impl Kernel {
    /// The GPU must be entered. The first call loads a module, which can wait for running kernels.
    pub fn of(gpu: Gpu) -> Option<Self> {
        *gpu.device.copies.kernel.get_or_init(|| {
            let warn = |cause: &_| tracing::warn!("{cause}; copies of small blocks will be slow");
            Self::load(gpu).inspect_err(warn).ok()
        })
    }

    fn load(gpu: Gpu) -> Result<Self> {
        let (calls, image) = (&gpu.driver.calls, gpu.driver.dialect.kernel_image());
        let (mut module, mut function) = (0, 0);
        // SAFETY: each call writes one handle. The image is static, and the name a C string.
        unsafe {
            gpu.check("loading the copy kernel", (calls.load_module)(&mut module, image.as_ptr()))?;
            let status = (calls.find_kernel)(&mut function, module, c"ferrywire_copy".as_ptr());
            gpu.check("finding the copy kernel", status)?;
        }
        Ok(Self { gpu, function })
    }

    /// `usual_len` is the pieces' mean length.
    ///
    /// # Safety
    /// `list` has `count` entries. It and the memory that they name last until `stream` is finished.
    pub unsafe fn launch(
        self,
        list: &Pinned,
        count: usize,
        usual_len: usize,
        path: Path,
        stream: Stream,
    ) -> Result<()> {
        // Eight threads move a whole 128-byte line at once, and 32 are a warp.
        let lanes = (usual_len / 64).next_power_of_two().clamp(8, 32) as u32;
        let (mut list, mut count) = (list.address as u64, count as u32);
        let most = if path == Path::WithHost { MOST_BLOCKS_WITH_HOST } else { MOST_BLOCKS };
        let blocks = (count * lanes).div_ceil(THREADS).min(most);
        let (mut groups, mut lanes_log2) = (blocks * THREADS / lanes, lanes.ilog2());
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut list).cast(),
            (&raw mut count).cast(),
            (&raw mut groups).cast(),
            (&raw mut lanes_log2).cast(),
        ];
        let (launch, arguments) = (self.gpu.driver.calls.launch, arguments.as_mut_ptr());
        // SAFETY: the caller's promise. The arguments are the kernel's, and the call copies them.
        let status = unsafe {
            launch(self.function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, null_mut())
        };
        self.gpu.check("copying", status)
    }
}
