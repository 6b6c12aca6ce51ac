//! The structures of `rocshmem/mlx5/layout.hpp`, which says what each field means.

use std::sync::atomic::{AtomicU32, AtomicU64};

pub const LEAST_ROOM: u32 = 129;
pub const ROWS: usize = 128;
pub const ROW_BYTES: usize = 16384;
pub const MOST_BUFFERS: usize = 256;

#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
pub struct Queue {
    pub blocks: usize,
    pub block_record: usize,
    pub doorbell: usize,
    pub entries: usize,
    pub entry_record: usize,
    pub remote_heap: u64,
    pub remote_key: u32,
    pub number: u32,
    pub n_blocks: u32,
    pub n_entries: u32,
    pub entry_bytes: u32,
    pub room: u32,
    pub reserved: u32,
    pub reads_until: u32,
    pub rung: u64,
    pub completed: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Window {
    pub base: usize,
    pub len: u64,
    pub address: u64,
    pub key: u32,
}

/// A [`Window`] that kernels read while the host writes it.
#[repr(C)]
pub struct LiveWindow {
    pub base: AtomicU64,
    pub len: AtomicU64,
    pub address: AtomicU64,
    pub key: AtomicU32,
}

#[repr(C)]
pub struct Buffers {
    pub count: AtomicU64,
    pub windows: [LiveWindow; MOST_BUFFERS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shared {
    pub heap: Window,
    pub staging: Window,
    pub buffers: usize,
    pub next_row: u32,
    pub row_in_use: [u32; ROWS],
}

#[cfg(test)]
mod tests {
    use ferrywire_test_support::headers::check;
    use ferrywire_test_support::{constants, fields};

    use super::*;

    #[test]
    fn the_header_has_the_same_layout() {
        let constants = constants!(LEAST_ROOM ROWS ROW_BYTES MOST_BUFFERS);
        let fields = fields! { "";
            Queue [==] {
                blocks block_record doorbell entries entry_record remote_heap remote_key number
                n_blocks n_entries entry_bytes room reserved reads_until rung completed
            }
            Window [==] { base len address key }
            LiveWindow as "Window" [==] { base len address key }
            Buffers [==] { count windows }
            Shared [==] { heap staging buffers next_row row_in_use }
        };
        let header =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../device/include/rocshmem/mlx5/layout.hpp");
        let source = format!(
            "#include \"{header}\"\nusing namespace ferrywire::device::mlx5;\n{constants}{fields}"
        );
        check("g++", &[], &["-xc++", "-std=c++17", "-D_Static_assert=static_assert"], &source);
    }
}
