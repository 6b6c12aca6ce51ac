//! What the proxy does with commands, and in which order.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;

use ferrywire::Peer;
use ferrywire_rocshmem::layout::AtomicOp;
use ferrywire_rocshmem::stand_in::Kernel;
use ferrywire_test_gpu::{Driver, Spin};
use ferrywire_test_support::process::eventually;
use ferrywire_verify::Pattern;

use crate::harness::{BLOCK, Job, RAILS, Rank, SHM, TCP};

// The block's parts: two counters, a source that stays, one that is lent, and where each lands.
const PART: u64 = BLOCK as u64 / 5;
const SENT: u64 = 0;
const FETCHED: u64 = 8;
const SOURCE: u64 = PART;
const LENT: u64 = 2 * PART;
const PUT_HERE: u64 = 3 * PART;
const GOT_HERE: u64 = 4 * PART;

/// Rounds of pieces, which cover most of a part: each an offset, a length and a random number.
fn rounds(seed: u64) -> Vec<Vec<(u64, u64, u64)>> {
    let mut random = (0..).map(|index| Pattern::new(seed).word(index) >> 8);
    let mut below = move |limit: u64| random.next().unwrap() % limit;
    let (mut rounds, mut end) = (Vec::new(), 0);
    while end < PART - (1 << 20) {
        let pieces = (0..below(6)).map(|_| {
            let longest =
                if below(40) == 0 { 200_000 } else { [8, 8, 600, 7168][below(4) as usize] };
            let len = 1 + below(longest);
            end += len;
            (end - len, len, below(3))
        });
        rounds.push(pieces.collect());
    }
    rounds
}

/// Each rank sends rounds to the next, each followed by an atomic and by no fence. As soon as the
/// next rank sees the atomic, it checks what was put, and destroys what was got.
fn exchange(rank: &Rank<'_>, kernel: &Kernel<'_>, seed: u64) {
    exchange_with(rank, kernel, seed, || ());
}

/// `midway` is called while puts are in flight.
fn exchange_with(rank: &Rank<'_>, kernel: &Kernel<'_>, seed: u64, midway: impl Fn() + Sync) {
    let pattern = |owner: usize| Pattern::new(seed).in_round(owner as u64);
    let (block, next, rounds) = (rank.block, rank.next(), rounds(seed));
    let source = pattern(rank.me).bytes(0, PART);
    rank.write(block, &vec![0; BLOCK]);
    rank.write(block + SOURCE, &source);
    rank.write(block + LENT, &source);
    rank.barrier();
    let send = || {
        for (number, round) in rounds.iter().enumerate() {
            if number == rounds.len() / 2 {
                midway();
            }
            for &(at, len, way) in round {
                let (to, bytes) = (block + PUT_HERE + at, &source[at as usize..][..len as usize]);
                if way == 0 && len <= 8 {
                    let value = bytes.iter().rev().fold(0, |word, &byte| word << 8 | byte as u64);
                    kernel.put_value(next, to, value, len).unwrap();
                } else if way == 1 {
                    kernel.put_staged(next, to, bytes).unwrap();
                } else {
                    kernel.put(next, to, block + SOURCE + at, len).unwrap();
                }
            }
            kernel.atomic(next, block + SENT, 8, AtomicOp::Add, 1).unwrap();
        }
        for (number, round) in (1..).zip(&rounds) {
            for &(at, len, way) in round {
                if way == 0 && len <= 600 {
                    let mut bytes = vec![0; len as usize];
                    kernel.get_staged(next, block + LENT + at, &mut bytes).unwrap();
                    rank.write(block + GOT_HERE + at, &bytes);
                } else {
                    kernel.get(next, block + LENT + at, block + GOT_HERE + at, len).unwrap();
                }
            }
            kernel.atomic(next, block + FETCHED, 8, AtomicOp::Swap, number).unwrap();
        }
        kernel.quiet().unwrap();
    };
    let check = |part, owner, (at, len, _): (u64, u64, u64)| {
        assert!(pattern(owner).matches(at, &rank.read(block + part + at, len)), "{len} at {at}");
    };
    // The newest round comes first, as its bytes are the likeliest to be late.
    let follow = |counter, each: &dyn Fn((u64, u64, u64))| {
        let mut seen = 0;
        while seen < rounds.len() {
            kernel.wait(|| rank.load(block + counter) as usize > seen).unwrap();
            let now = rank.load(block + counter) as usize;
            rounds[seen..now].iter().flatten().rev().copied().for_each(each);
            seen = now;
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(send);
        follow(SENT, &|piece| check(PUT_HERE, rank.previous(), piece));
        follow(FETCHED, &|(at, len, _)| rank.write(block + LENT + at, &vec![0; len as usize]));
    });
    rounds.iter().flatten().for_each(|&piece| check(GOT_HERE, next, piece));
    rank.barrier();
    assert_eq!(rank.load(block + SENT), rounds.len() as u64, "an atomic was applied twice");
}

#[test]
fn an_atomic_follows_earlier_puts_and_gets_over_shm() {
    Job::new(3, SHM).run(|rank| exchange(rank, &rank.kernel(1), 1));
}

#[test]
fn an_atomic_follows_earlier_puts_and_gets_over_tcp() {
    Job::new(3, TCP).run(|rank| (0..3).for_each(|it| exchange(rank, &rank.kernel(it), it as u64)));
}

/// Resets this process's own socket for the rail with this name.
fn reset(rail: &str) {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    for fd in 3..256 {
        // SAFETY: the descriptor is only asked about, and is never closed.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
        if let (Ok(here), Ok(there)) = (socket.local_addr(), socket.peer_addr())
            && rail.ends_with(&format!("{here} to {there}"))
        {
            // SAFETY: the call is given its address's true length.
            unsafe { libc::connect(fd, &nowhere, size_of_val(&nowhere) as libc::socklen_t) };
        }
    }
}

#[test]
fn the_order_holds_across_failovers() {
    Job::new(2, TCP).on_two_hosts().run(|rank| {
        let (kernel, peer) = (rank.kernel(1), rank.pe().remote_heap(rank.next()).unwrap().peer);
        // The job's own connection is among them, and its loss would end the job too.
        let peers = rank.pe().job().engine().peers();
        let rails_on = |network: &str| {
            let rails = peers.iter().flat_map(|peer| peer.stats().rails);
            let working = rails.filter(|rail| rail.up && rail.name.contains(network));
            working.map(|rail| rail.name).collect::<Vec<_>>()
        };
        let has_all = |network: &&str| {
            let has_it = |peer: &Peer| {
                peer.stats().rails.iter().any(|rail| rail.up && rail.name.contains(network))
            };
            peers.iter().all(has_it)
        };
        for (seed, victim) in (0..).zip(RAILS) {
            let failovers = peer.stats().counters.failovers;
            eventually("both rails work", || RAILS.iter().all(has_all));
            exchange_with(rank, &kernel, seed, || {
                let victims = if rank.me == 0 { rails_on(victim) } else { Vec::new() };
                victims.iter().for_each(|name| reset(name));
                let is_victim = |name: &String| victims.contains(name);
                eventually("the resets are noticed", || !rails_on(victim).iter().any(is_victim));
            });
            let has_failed_over = || peer.stats().counters.failovers > failovers;
            eventually("a rail has failed", || rank.me != 0 || has_failed_over());
        }
    });
}

fn under_a_spinning_kernel(driver: Driver, variables: &[(&str, &str)]) {
    Job::new(2, variables).on(driver).run(|rank| {
        let kernel = rank.kernel(0);
        let _spin = Spin::new(driver);
        exchange(rank, &kernel, 4);
    });
}

#[test]
fn a_spinning_cuda_kernel_does_not_block_the_proxy() {
    under_a_spinning_kernel(Driver::Cuda, TCP);
}

#[test]
fn a_spinning_hip_kernel_does_not_block_the_proxy() {
    under_a_spinning_kernel(Driver::Hip, SHM);
}

fn atomics_match_a_model(rank: &Rank<'_>) {
    let (kernel, random) = (rank.kernel(1), Pattern::new(rank.me as u64));
    let mut model = [0_u64; 2];
    for step in 0..400 {
        let [choice, value] = [0, 1].map(|word| random.word(2 * step + word));
        let op = AtomicOp::ALL[choice as usize % AtomicOp::ALL.len()];
        let (width, offset) = [(8, 0), (8, 8), (4, 0), (4, 4), (4, 12)][(choice >> 8) as usize % 5];
        let (word, shift, mask) =
            (&mut model[offset / 8], offset % 8 * 8, !0_u64 >> (64 - 8 * width));
        let old = *word >> shift & mask;
        let compare = if choice >> 16 & 1 == 0 { old } else { !old };
        let new = match op {
            AtomicOp::Swap => value,
            AtomicOp::CompareSwap if compare == old => value,
            AtomicOp::Load | AtomicOp::CompareSwap => old,
            AtomicOp::Add => old.wrapping_add(value),
            AtomicOp::And => old & value,
            AtomicOp::Or => old | value,
            AtomicOp::Xor => old ^ value,
        };
        *word = *word & !(mask << shift) | (new & mask) << shift;
        let (next, there) = (rank.next(), rank.block + offset as u64);
        if choice >> 24 & 1 == 0 || op == AtomicOp::CompareSwap {
            let fetched = kernel.fetch_atomic(next, there, width, op, [value, compare]);
            assert_eq!(fetched, Ok(old), "step {step}: {op:?} on {width} bytes");
        } else {
            kernel.atomic(next, there, width, op, value).unwrap();
        }
    }
}

#[test]
fn atomics_of_both_widths_keep_their_order_over_shm() {
    Job::new(2, SHM).run(atomics_match_a_model);
}

#[test]
fn atomics_of_both_widths_keep_their_order_over_tcp() {
    Job::new(2, TCP).run(atomics_match_a_model);
}

#[test]
fn threads_that_share_a_ring_each_get_their_own_reply() {
    const EACH: u64 = 600;
    Job::new(2, TCP).run(|rank| {
        let (kernel, word) = (rank.kernel(1), rank.block);
        // The puts make the ring wrap while replies wait to be taken.
        let draw = |_| {
            (0..8).for_each(|_| kernel.put_value(0, word + 8, 0, 8).unwrap());
            kernel.fetch_atomic(0, word, 8, AtomicOp::Add, [1, 0]).unwrap()
        };
        let drawn: Vec<u8> = std::thread::scope(|scope| {
            let threads = [(); 3].map(|()| scope.spawn(|| (0..EACH).map(draw).collect::<Vec<_>>()));
            threads
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .flat_map(u64::to_ne_bytes)
                .collect()
        });
        let drawn = rank.pe().job().all_gather(&drawn, None).unwrap().concat();
        let mut drawn: Vec<_> =
            drawn.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        drawn.sort();
        assert!(drawn.into_iter().eq(0..2 * 3 * EACH));
    });
}

#[test]
fn the_hosts_barrier_completes_what_a_kernel_has_left() {
    Job::new(2, TCP).run(|rank| {
        let bytes = Pattern::new(5).bytes(0, PART);
        rank.write(rank.block, &bytes);
        rank.kernel(2).put(rank.next(), rank.block + PART, rank.block, PART).unwrap();
        rank.barrier();
        assert!(rank.read(rank.block + PART, PART) == bytes);
    });
}

#[test]
fn an_idle_proxy_sleeps_and_wakes_for_a_command() {
    Job::new(2, SHM).run(|rank| {
        let is_asleep = |task: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(task.path().join("stat")).unwrap_or_default();
            stat.contains("(ferrywire-proxy) S")
        };
        let tasks = || std::fs::read_dir("/proc/self/task").unwrap().flatten();
        eventually("the proxy sleeps", || tasks().any(is_asleep));
        let old = rank.kernel(0).fetch_atomic(rank.next(), rank.block, 4, AtomicOp::Add, [3, 0]);
        rank.barrier();
        assert_eq!((old, rank.load(rank.block)), (Ok(0), 3));
    });
}
