//! The symmetric memory: the heap in host memory, any heap on a GPU, then the executable's writable
//! segments.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use ferrywire::{Access, Engine, RawMemory, Region, Result};

use super::alias::Alias;

/// The teams' words, and then the program's blocks unless those are on a GPU.
pub const HEAP: usize = 0;
pub const GPU_HEAP: usize = 1;
pub const GPU_HEAP_NAME: &str = "shmem gpu heap";

pub struct Segment {
    pub base: usize,
    pub len: usize,
    pub region: Region,
    /// What `base` lies in, if that is not the region's own mapping.
    alias: Option<Alias>,
}

/// A symmetric address in a form that means the same on every rank.
#[derive(Clone, Copy)]
pub struct SymmetricOffset {
    pub segment: usize,
    pub offset: usize,
}

impl SymmetricOffset {
    const OFFSET_BITS: u32 = 56;

    pub fn pack(self) -> u64 {
        (self.segment as u64) << Self::OFFSET_BITS | self.offset as u64
    }

    pub fn unpack(word: u64) -> Self {
        let segment = (word >> Self::OFFSET_BITS) as usize;
        Self { segment, offset: (word & ((1 << Self::OFFSET_BITS) - 1)) as usize }
    }
}

pub struct Segments(pub Vec<Segment>);

impl Segments {
    pub fn register(
        engine: &Engine,
        heap_len: usize,
        gpu_heap: Option<Region>,
        statics: bool,
    ) -> Result<Self> {
        let mut regions =
            vec![engine.allocate("shmem heap", heap_len as u64, Access::ReadWrite)?];
        regions.extend(gpu_heap);
        for range in if statics { writable_segments() } else { Vec::new() } {
            let memory = RawMemory::new(range.start as *mut u8, range.len() as u64);
            let name = format!("shmem data {}", regions.len());
            // SAFETY: the executable's segments stay mapped for the life of the process, and an
            // OpenSHMEM program expects other ranks to write them.
            let region = unsafe { engine.register_raw(&name, memory, Access::ReadWrite) };
            regions.push(region?);
        }
        let segment = |region: Region| Segment {
            base: region.as_ptr() as usize,
            len: region.len() as usize,
            region,
            alias: None,
        };
        Ok(Self(regions.into_iter().map(segment).collect()))
    }

    /// Moves the heap so that the byte at offset `start` has `alignment`, if the system allows.
    /// Nothing may point into it yet.
    pub fn align_heap(&mut self, start: usize, alignment: usize) {
        let heap = &mut self.0[HEAP];
        if (heap.base + start).is_multiple_of(alignment) {
            return;
        }
        let len = heap.len.next_multiple_of(rustix::param::page_size());
        // SAFETY: an allocated region is a shared mapping of whole pages.
        heap.alias = unsafe { Alias::of(heap.region.as_ptr(), len, start, alignment) };
        heap.base = heap.alias.as_ref().map_or(heap.base, |alias| alias.address);
    }

    pub fn locate(&self, address: *const u8, len: usize) -> Option<SymmetricOffset> {
        self.0.iter().enumerate().find_map(|(index, segment)| {
            let offset = (address as usize).checked_sub(segment.base)?;
            (len <= segment.len.checked_sub(offset)?)
                .then_some(SymmetricOffset { segment: index, offset })
        })
    }

    /// Null for a place in no segment.
    pub fn address(&self, location: SymmetricOffset) -> *mut u8 {
        self.0.get(location.segment).map_or(0, |segment| segment.base + location.offset) as *mut u8
    }
}

/// Without the part that the loader makes read-only after relocation.
fn writable_segments() -> Vec<Range<usize>> {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and `out` is the vector below.
        let (info, headers, out) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (&*info, headers, &mut *out.cast::<Vec<Range<usize>>>())
        };
        let ranges = |kind| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = (info.dlpi_addr + header.p_vaddr) as usize;
                (start..start + header.p_memsz as usize, header.p_flags)
            })
        };
        for (mut range, flags) in ranges(libc::PT_LOAD) {
            for (frozen, _) in ranges(libc::PT_GNU_RELRO) {
                if frozen.start < range.end {
                    range.start = range.start.max(frozen.end);
                }
            }
            if flags & libc::PF_W != 0 && !range.is_empty() {
                out.push(range);
            }
        }
        // The executable comes first; libraries' variables are not symmetric.
        1
    }
    let mut ranges: Vec<Range<usize>> = Vec::new();
    // SAFETY: the callback gets the pointer that it expects, and keeps nothing.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut ranges).cast()) };
    ranges
}
