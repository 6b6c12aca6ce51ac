//! Lists of copies: the bytes that they leave, and the driver calls that they cost.

use std::thread;

use ferrywire_gpu::{self as gpu, Place, Staging};
use ferrywire_test_gpu::{Count, Driver, Spin};
use ferrywire_test_support::Random;
use ferrywire_test_support::process::eventually;
use ferrywire_transport::Move;
use ferrywire_verify::Pattern;

use crate::memory::{MIB, Memory, assert_no_error_is_left, in_reverse, reversed};
use crate::{alone, assert_says};

on_every_gpu!(
    random_lists_leave_what_a_bytewise_copy_does,
    every_alignment_and_short_length_is_copied_exactly,
    adjacent_moves_may_lie_in_different_allocations,
    a_list_longer_than_one_launch_takes_is_copied,
);

on_stand_ins!(
    small_blocks_take_one_launch_and_one_wait,
    adjacent_moves_take_one_plain_copy,
    a_gibibyte_of_blocks_takes_one_launch,
    a_full_list_is_waited_for_before_it_is_given_back,
    pageable_memory_goes_through_two_bounded_buffers,
    many_threads_pin_a_bounded_amount,
    nothing_but_a_list_of_copies_loads_the_kernel,
    many_large_moves_take_the_kernel_without_a_batch_call without "TEST_GPU_BATCH",
    copy_calls_serve_a_gpu_that_cannot_load_the_kernel without "TEST_GPU_KERNEL",
    a_failed_launch_is_an_error without "TEST_GPU_COPIES",
);

const PLACES: [Place; 3] = [Place::Device, Place::Pinned, Place::Pageable];

/// Memory of any kind.
enum Side {
    Device(Memory),
    Pinned(Box<dyn Staging>, usize),
    Pageable(Vec<u8>),
}

impl Side {
    fn new(place: Place, gpu: &Memory, bytes: &[u8]) -> Self {
        match place {
            Place::Device => {
                let memory = Memory::allocate(0, bytes.len());
                memory.write(bytes);
                Self::Device(memory)
            }
            Place::Pinned => {
                let pinned = gpu.device.staging(bytes.len()).unwrap();
                // SAFETY: it has that length.
                unsafe { pinned.address().copy_from(bytes.as_ptr(), bytes.len()) };
                Self::Pinned(pinned, bytes.len())
            }
            Place::Pageable => Self::Pageable(bytes.to_vec()),
        }
    }

    fn address(&mut self) -> usize {
        match self {
            Self::Device(memory) => memory.address,
            Self::Pinned(pinned, _) => pinned.address() as usize,
            Self::Pageable(bytes) => bytes.as_mut_ptr() as usize,
        }
    }

    fn read(&self) -> Vec<u8> {
        match self {
            Self::Device(memory) => memory.read(),
            // SAFETY: it has that length.
            Self::Pinned(pinned, len) => unsafe {
                std::slice::from_raw_parts(pinned.address(), *len).to_vec()
            },
            Self::Pageable(bytes) => bytes.clone(),
        }
    }
}

/// Makes moves, given by offsets into `len` bytes, and compares every byte with a model's.
fn check(gpu: &Memory, (from, to): (Place, Place), len: usize, offsets: &[Move], case: &str) {
    let (bytes, mut model) = (Pattern::new(7).bytes(0, len as u64), vec![0xee; len]);
    let (mut source, mut sink) = (Side::new(from, gpu, &bytes), Side::new(to, gpu, &model));
    let (a, b) = (source.address(), sink.address());
    let place = |it: &Move| Move { from: a + it.from, to: b + it.to, len: it.len };
    let moves: Vec<_> = offsets.iter().map(place).collect();
    for it in offsets {
        model[it.to..][..it.len].copy_from_slice(&bytes[it.from..][..it.len]);
    }
    // SAFETY: the model has shown that the moves fit.
    unsafe { gpu.device.copy(&moves, from, to) }.unwrap();
    assert!(sink.read() == model, "{case}, from {from:?} to {to:?}");
}

/// Moves of mixed lengths and alignments, some empty and some adjacent, to distinct bytes.
fn random_moves(random: &mut Random, len: usize) -> Vec<Move> {
    let (longest, unit) = (random.pick(&[40, 5000, 100_000, len]), random.pick(&[1, 2, 4, 16]));
    let most = random.pick(&[1, 3, 5000, 5000]);
    let (mut moves, mut from, mut to) = (Vec::new(), 0, 0);
    while moves.len() < most {
        let size = if random.percent(5) { 0 } else { random.size(longest).next_multiple_of(unit) };
        let size = size.min(len);
        if random.percent(70) || from + size > len {
            from = random.below(len - size + 1) / unit * unit;
            to += random.below(40) * unit;
        }
        if to + size > len {
            break;
        }
        moves.push(Move { from, to, len: size });
        (from, to) = (from + size, to + size);
    }
    moves
}

fn check_random_lists(seeds: u64) {
    let gpu = Memory::allocate(0, 8);
    for seed in 0..seeds {
        let mut random = Random(seed);
        let places = (PLACES[seed as usize % 3], PLACES[seed as usize / 3 % 3]);
        // Now and then, enough to use each buffer for pageable memory twice.
        let len = if seed % 20 == 2 { 26 * MIB } else { random.pick(&[5000, MIB]) };
        check(&gpu, places, len, &random_moves(&mut random, len), &format!("seed {seed}"));
    }
}

fn random_lists_leave_what_a_bytewise_copy_does() {
    check_random_lists(180);
}

fn every_alignment_and_short_length_is_copied_exactly() {
    let cases =
        (0..16).flat_map(|a| (0..16).flat_map(move |b| (0..50).map(move |len| (a, b, len))));
    let at = |(index, (a, b, len))| Move { from: index * 80 + a, to: index * 80 + b, len };
    let moves: Vec<_> = cases.enumerate().map(at).collect();
    check(&Memory::allocate(0, 8), (Place::Device, Place::Device), MIB, &moves, "alignments");
}

/// Drivers often put allocations side by side, and refuse one copy that spans two.
fn adjacent_moves_may_lie_in_different_allocations() {
    const LEN: usize = 2 * MIB;
    let [a, b, c, d] = [(); 4].map(|()| Memory::plain(0, LEN));
    let mut bytes = Pattern::new(1).bytes(0, 2 * LEN as u64);
    let host = bytes.as_mut_ptr() as usize;
    let halves = |from: [usize; 2], to: [usize; 2]| {
        [0, 1].map(|half| Move { from: from[half], to: to[half], len: LEN })
    };
    let (first, second) = ([a.address, b.address], [c.address, d.address]);
    // SAFETY: each half is as long as an allocation.
    unsafe {
        a.device.copy(&halves([host, host + LEN], first), Place::Pageable, Place::Device).unwrap();
        a.device.copy(&halves(first, second), Place::Device, Place::Device).unwrap();
    }
    assert!([c.read(), d.read()].concat() == bytes);
}

fn a_list_longer_than_one_launch_takes_is_copied() {
    let count = MIB + 1000;
    let places = (Place::Device, Place::Device);
    check(&Memory::allocate(0, 8), places, count * 3, &reversed(0, 0, count, 3), "a long list");
}

/// The copy calls, launches and waits of one list.
fn cost(driver: Driver, gpu: &Memory, moves: &[Move], from: Place, to: Place) -> [u64; 3] {
    let count = || [Count::Copies, Count::Launches, Count::Waits].map(|it| driver.count(it));
    let before = count();
    // SAFETY: each test gives moves within its own memory.
    unsafe { gpu.device.copy(moves, from, to) }.unwrap();
    let after = count();
    [0, 1, 2].map(|index| after[index] - before[index])
}

fn small_blocks_take_one_launch_and_one_wait(driver: Driver) {
    let layers = [(); 80].map(|()| [(); 2].map(|()| Memory::plain(0, 64 * 4096)));
    let pages = |[from, to]: &[Memory; 2]| reversed(from.address, to.address, 64, 4096);
    let moves: Vec<_> = layers.iter().flat_map(pages).collect();
    let gpu = Memory::allocate(0, 16 * MIB);
    assert_eq!(cost(driver, &gpu, &moves, Place::Device, Place::Device), [0, 1, 1]);
    assert_eq!(cost(driver, &gpu, &[], Place::Device, Place::Device), [0, 0, 0]);
    assert_eq!(driver.count(Count::LargestHostGrid), 0);

    let pinned = gpu.device.staging(gpu.len).unwrap();
    let out = reversed(gpu.address, pinned.address() as usize, 4096, 4096);
    let back = reversed(pinned.address() as usize, gpu.address, 4096, 4096);
    assert_eq!(cost(driver, &gpu, &out, Place::Device, Place::Pinned), [0, 1, 1]);
    assert_eq!(cost(driver, &gpu, &back, Place::Pinned, Place::Device), [0, 1, 1]);
    assert_eq!([Count::LargestHostGrid, Count::ModuleLoads].map(|it| driver.count(it)), [12, 1]);
}

fn adjacent_moves_take_one_plain_copy(driver: Driver) {
    let [from, to] = [(); 2].map(|()| Memory::allocate(0, MIB));
    let page = |at| Move { from: from.address + at, to: to.address + at, len: 4096 };
    let moves: Vec<_> = (0..MIB).step_by(4096).map(page).collect();
    assert_eq!(cost(driver, &to, &moves, Place::Device, Place::Device), [1, 0, 1]);
    assert_eq!(driver.count(Count::PinnedAllocations), 0);
}

fn a_gibibyte_of_blocks_takes_one_launch(driver: Driver) {
    // The same source again and again, as touching new memory is what takes the time.
    let (from, to) = (Memory::allocate(0, 32 * MIB), Memory::allocate(0, 32 * MIB));
    let bytes = Pattern::new(3).bytes(0, from.len as u64);
    from.write(&bytes);
    let moves = reversed(from.address, to.address, from.len / 4096, 4096).repeat(32);
    assert_eq!(cost(driver, &to, &moves, Place::Device, Place::Device), [0, 1, 1]);
    assert!(to.read() == in_reverse(&bytes, 4096));
}

fn a_full_list_is_waited_for_before_it_is_given_back(driver: Driver) {
    let [from, to] = [(); 2].map(|()| Memory::allocate(0, 2 * MIB));
    let moves = reversed(from.address, to.address, MIB + 2, 1);
    assert_eq!(cost(driver, &to, &moves, Place::Device, Place::Device), [0, 2, 2]);
}

/// Six large moves, which must land.
fn cost_of_large_moves(driver: Driver) -> [u64; 3] {
    let [from, to] = [(); 2].map(|()| Memory::allocate(0, 24 * MIB));
    let bytes = Pattern::new(4).bytes(0, from.len as u64);
    from.write(&bytes);
    let moves = reversed(from.address, to.address, 6, 4 * MIB);
    let cost = cost(driver, &to, &moves, Place::Device, Place::Device);
    assert!(to.read() == in_reverse(&bytes, 4 * MIB));
    cost
}

#[test]
fn large_moves_take_one_batch_call_on_cuda_13() {
    alone(Some(Driver::Cuda), &[], || assert_eq!(cost_of_large_moves(Driver::Cuda), [1, 0, 1]));
}

#[test]
fn large_moves_take_one_batch_call_on_cuda_12_8() {
    alone(Some(Driver::Cuda), &[("TEST_GPU_CUDA_13", "0")], || {
        assert_eq!(cost_of_large_moves(Driver::Cuda), [1, 0, 1]);
    });
}

fn many_large_moves_take_the_kernel_without_a_batch_call(driver: Driver) {
    assert_eq!(cost_of_large_moves(driver), [0, 1, 1]);
}

fn pageable_memory_goes_through_two_bounded_buffers(driver: Driver) {
    let gpu = Memory::allocate(0, 40 * MIB);
    let bytes = Pattern::new(5).bytes(0, gpu.len as u64);
    let mut back = vec![0u8; gpu.len];
    let up = reversed(bytes.as_ptr() as usize, gpu.address, gpu.len / 4096, 4096);
    let down = reversed(back.as_mut_ptr() as usize, gpu.address, gpu.len / 4096, 4096);
    let down: Vec<_> = down.iter().map(|it| Move { from: it.to, to: it.from, ..*it }).collect();
    assert_eq!(cost(driver, &gpu, &up, Place::Pageable, Place::Device), [0, 5, 5]);
    assert_eq!(cost(driver, &gpu, &down, Place::Device, Place::Pageable), [0, 5, 5]);
    assert!(back == bytes && gpu.read() == in_reverse(&bytes, 4096));
    assert!(driver.count(Count::PinnedBytes) <= 17 * MIB as u64);
    assert_eq!(driver.count(Count::LargestHostGrid), 12);
}

fn many_threads_pin_a_bounded_amount(driver: Driver) {
    let gpu = Memory::allocate(0, 40 * 32);
    let copy = |index: usize| {
        let moves = reversed(gpu.address + index * 32, gpu.address + index * 32 + 16, 2, 8);
        // SAFETY: each thread has its own 32 bytes.
        unsafe { gpu.device.copy(&moves, Place::Device, Place::Device) }.unwrap();
    };
    copy(0);
    thread::scope(|scope| {
        let _spin = Spin::new(driver);
        (0..40).for_each(|index| drop(scope.spawn(move || copy(index))));
        eventually("the lists are taken", || driver.count(Count::PinnedAllocations) >= 16);
    });
    assert_eq!([Count::PinnedAllocations, Count::Launches].map(|it| driver.count(it)), [16, 41]);
}

/// NCCL registers memory while its kernels spin.
fn nothing_but_a_list_of_copies_loads_the_kernel(driver: Driver) {
    let own = Memory::allocate(0, MIB);
    own.write(b"one move");
    let _spin = Spin::new(driver);
    for locate in [gpu::locate, gpu::locate_unchecked] {
        locate(own.address, 8).unwrap().unwrap().register(&mut |_| Ok(())).unwrap();
    }
    assert_eq!(driver.count(Count::ModuleLoads), 0);
}

fn copy_calls_serve_a_gpu_that_cannot_load_the_kernel(driver: Driver) {
    check_random_lists(27);
    adjacent_moves_may_lie_in_different_allocations();
    assert_eq!([Count::ModuleLoads, Count::Launches].map(|it| driver.count(it)), [1, 0]);
    assert_no_error_is_left(driver);
}

fn a_failed_launch_is_an_error(driver: Driver) {
    let (gpu, host) = (Memory::allocate(0, 64), [0u8; 16]);
    for (from, place) in
        [(gpu.address + 32, Place::Device), (host.as_ptr() as usize, Place::Pageable)]
    {
        // SAFETY: the moves fit both sides.
        let copied =
            unsafe { gpu.device.copy(&reversed(from, gpu.address, 2, 8), place, Place::Device) };
        assert_says(copied.unwrap_err(), &["Test GPU A", "copying", "illegal memory access"]);
    }
    assert_no_error_is_left(driver);
}
