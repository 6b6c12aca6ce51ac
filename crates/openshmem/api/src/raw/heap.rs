//! The program's part of the heap. Calls are local bookkeeping: the caller adds the barriers.

use std::sync::Mutex;

use ferrywire::{Error, ErrorKind, Result};

use super::allocator::Allocator;
use super::{invalid, lock};

pub struct Heap {
    base: usize,
    len: usize,
    /// What `base` is aligned to on every rank.
    alignment: usize,
    /// The variable that sets `len`.
    variable: &'static str,
    allocator: Mutex<Allocator>,
}

impl Heap {
    pub(super) fn new(base: usize, len: usize, alignment: usize, variable: &'static str) -> Self {
        Self { base, len, alignment, variable, allocator: Mutex::new(Allocator::new(len)) }
    }

    pub fn base(&self) -> *mut u8 {
        self.base as *mut u8
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// `len` is above 0.
    pub fn allocate(&self, len: usize, alignment: usize) -> Result<*mut u8> {
        if !alignment.is_power_of_two() {
            return Err(invalid(format!(
                "the alignment {alignment} is not a power of two (the heap has {} bytes)",
                self.len
            )));
        }
        if alignment > self.alignment {
            let most = self.alignment;
            return Err(
                self.no_room(len, &format!("its largest alignment is {most}, not {alignment}"))
            );
        }
        let mut allocator = lock(&self.allocator);
        match allocator.allocate(len, alignment) {
            Some(offset) => Ok((self.base + offset) as *mut u8),
            None => Err(self.shortage(&allocator, len, alignment)),
        }
    }

    /// The block's new address, and how many bytes the caller must copy there from the old one
    /// before it allocates again. A [`System`](ErrorKind::System) error says that there is no room,
    /// and leaves the block as it was.
    pub fn resize(&self, block: *mut u8, len: usize) -> Result<(*mut u8, usize)> {
        let start = (block as usize).wrapping_sub(self.base);
        let mut allocator = lock(&self.allocator);
        let old_len = allocator.len_of(start).ok_or_else(|| not_a_block(block))?;
        if allocator.resize(start, len) {
            return Ok((block, 0));
        }
        let offset = allocator.allocate(len, 1).ok_or_else(|| self.shortage(&allocator, len, 1))?;
        allocator.free(start);
        Ok(((self.base + offset) as *mut u8, old_len))
    }

    pub fn free(&self, block: *mut u8) -> Result<()> {
        let start = (block as usize).wrapping_sub(self.base);
        lock(&self.allocator).free(start).map(drop).ok_or_else(|| not_a_block(block))
    }

    /// The bytes of `count` elements.
    pub fn array_len(&self, count: usize, size: usize) -> Result<usize> {
        count.checked_mul(size).ok_or_else(|| {
            let heap = self.len;
            let message =
                format!("{count} times {size} bytes overflow (the heap has {heap} bytes)");
            Error::new(ErrorKind::System, message)
        })
    }

    fn shortage(&self, allocator: &Allocator, len: usize, alignment: usize) -> Error {
        let free: usize = allocator.holes().sum();
        let largest = allocator.holes().max().unwrap_or(0);
        let cause = if len > free {
            format!("{free} of them are free")
        } else if len > largest || alignment == 1 {
            format!("{free} of them are free, but in pieces of at most {largest}")
        } else {
            format!("{free} of them are free, but not enough at an alignment of {alignment}")
        };
        self.no_room(len, &cause)
    }

    fn no_room(&self, len: usize, cause: &str) -> Error {
        let message = format!(
            "no room for {len} bytes: the heap has {} bytes ({}), and {cause}",
            self.len, self.variable
        );
        Error::new(ErrorKind::System, message)
    }
}

fn not_a_block(address: *mut u8) -> Error {
    invalid(format!("{address:p} is not an allocated block of the symmetric heap"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_own_cause_and_the_heap_s_size() {
        let heap = Heap::new(4096, 4096, 4096, "SIZE");
        let blocks = [(); 4].map(|()| heap.allocate(1024, 1).unwrap());
        heap.free(blocks[1]).unwrap();
        heap.free(blocks[3]).unwrap();
        for (refused, cause) in [
            (heap.allocate(8, 24), "24 is not a power of two"),
            (heap.allocate(8, 8192), "its largest alignment is 4096, not 8192"),
            (heap.allocate(3000, 1), "2048 of them are free"),
            (heap.allocate(2000, 1), "in pieces of at most 1024"),
            (heap.allocate(8, 2048), "not enough at an alignment of 2048"),
            (heap.resize(blocks[0], 4096).map(|moved| moved.0), "2048 of them are free"),
        ] {
            let message = refused.unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("has 4096 bytes"), "{message}");
        }
    }
}
