//! What posting costs outside the driver, in counts that do not depend on the machine's load.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;

use ferrywire_transport::{Block, Direction, Link, Options, Position, Post, Slices};

use crate::harness::{Buffer, Site};
use crate::model::{self, Lab, Traits};

const BLOCKS: u64 = 8192;
const MOST_INSTRUCTIONS: u64 = 100;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + usize::from(!model::is_in_driver()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Posts as the engine does, a chunk at a time, and polls until all is reported.
#[unsafe(no_mangle)]
#[inline(never)]
fn measured_posting(link: &mut dyn Link, post: Post<'_>, blocks: &[Block]) {
    let chunk = link.capabilities().chunk;
    let mut position = Position::default();
    let mut outstanding = 0;
    while position.block < blocks.len() || outstanding > 0 {
        let mut slices = Slices::new(blocks, position, chunk);
        // SAFETY: the memory outlives this function.
        unsafe { link.post(post, &mut slices) }.unwrap();
        outstanding += usize::from(slices.position() != position);
        position = slices.position();
        outstanding -= link.poll().unwrap();
    }
}

#[test]
fn posting_allocates_nothing() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let [local, remote] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 1 << 20]));
    let blocks: Vec<_> = (0..BLOCKS / 2)
        .map(|at| Block::new(at * 7 % 256 * 4096, at * 5 % 256 * 4096, 4096))
        .collect();
    let key = ends.key(&remote);
    lab.fabric().dry = true;
    let before = ALLOCATIONS.get();
    for direction in [Direction::Write, Direction::Read] {
        measured_posting(&mut *ends.near, local.post(direction, &key), &blocks);
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(lab.fabric().counts.requests as u64 >= BLOCKS);
}

#[test]
fn posting_takes_at_most_a_hundred_instructions_a_block() {
    let output = tempfile::NamedTempFile::new().unwrap();
    let run = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--toggle-collect=measured_posting",
            "--toggle-collect=in_model_driver",
        ])
        .arg(format!("--callgrind-out-file={}", output.path().display()))
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", "cost::posting_allocates_nothing"])
        .output()
        .expect("this test needs valgrind");
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    let profile = std::fs::read_to_string(output.path()).unwrap();
    let total: u64 =
        profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap();
    println!("{:.1} instructions a block", total as f64 / BLOCKS as f64);
    assert!(
        (10 * BLOCKS..=MOST_INSTRUCTIONS * BLOCKS).contains(&total),
        "{} a block",
        total / BLOCKS
    );
}
