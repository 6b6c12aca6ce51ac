//! Runs of memory, given by address.

/// A run of host memory, laid out as an `iovec`. It is no slice, as a peer may be writing it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    pub address: *mut u8,
    pub len: usize,
}

// SAFETY: a span is only an address; whoever dereferences it vouches for the memory.
unsafe impl Send for Span {}

/// One copy between addresses of this process, host or device.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}
