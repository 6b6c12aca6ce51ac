//! Huge blocks and batches, many peers, and many connections and deaths.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;

use ferrywire::{Access, Block, RawMemory, Region};
use ferrywire_conformance::{Memory, Pair, Side, finish, remote, stage, whole};
use ferrywire_test_support::process::eventually;
use ferrywire_verify::{FILL, Landing, Pattern};

use crate::{PATHS, bed, side};

#[test]
fn a_batch_of_a_million_blocks_is_written_and_read() {
    let stage = stage!(a_batch_of_a_million_blocks_is_written_and_read);
    let (count, len) = (1_000_003, 12);
    // The count is prime, so any stride is a permutation, and no two blocks merge.
    let blocks: Vec<_> =
        (0..count).map(|n| Block::new(n * len, n * 7919 % count * len, len)).collect();
    for path in PATHS {
        let Pair { a, b, ab, .. } = &bed(stage, path).pair();
        let pattern = Pattern::new(1);
        let total = count * len;
        let source = a.painted(pattern, total);
        let target = b.blank(total);
        let back = a.blank(total);
        assert_eq!(finish(ab.write(&source, &remote(ab, &target), &blocks)), total);
        for block in blocks.iter().step_by(997) {
            Landing::new(pattern, block.local, block.remote, len).check(&target).unwrap();
        }
        assert_eq!(finish(ab.read(&back, &remote(ab, &target), &blocks)), total);
        Landing::new(pattern, 0, 0, total).check(&back).unwrap();
    }
}

const TILE: u64 = 4 << 20;
const HUGE: u64 = (4 << 30) + TILE;
/// The tiles at the start, and on both sides of 2 GiB and of 4 GiB, where 32-bit lengths break.
const OWN_TILES: [u64; 5] = [0, 511, 512, 1023, 1024];

/// `HUGE` bytes of addresses over little memory: all tiles but [`OWN_TILES`] are one and the same.
struct Tiled(usize);

impl Tiled {
    fn region(side: &Side, name: &str) -> Region {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the fixed mappings replace only parts of the new one, which the region owns.
        unsafe {
            let shared =
                OwnedFd::from_raw_fd(libc::memfd_create(c"tile".as_ptr(), libc::MFD_CLOEXEC));
            assert_eq!(libc::ftruncate(shared.as_raw_fd(), TILE as i64), 0);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let start = libc::mmap(std::ptr::null_mut(), HUGE as usize, rights, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            for tile in (0..HUGE / TILE).filter(|tile| !OWN_TILES.contains(tile)) {
                let at = start.byte_add((tile * TILE) as usize);
                let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
                assert_eq!(libc::mmap(at, TILE as usize, rights, flags, shared.as_raw_fd(), 0), at);
            }
            let memory = RawMemory::new(start.cast(), HUGE).owner(Box::new(Self(start as usize)));
            side.engine.register_raw(name, memory, Access::ReadWrite).unwrap()
        }
    }
}

impl Drop for Tiled {
    fn drop(&mut self) {
        // SAFETY: the engine has let go of the mapping.
        unsafe { libc::munmap(self.0 as *mut _, HUGE as usize) };
    }
}

#[test]
fn one_block_of_more_than_four_gibibytes_moves() {
    let stage = stage!(one_block_of_more_than_four_gibibytes_moves);
    let len = (4 << 30) + 1;
    let tiles = || OWN_TILES.into_iter().chain([1]).map(|tile| (Pattern::new(tile), tile * TILE));
    // Each path in one direction, as each takes seconds.
    for (path, reading) in PATHS.into_iter().zip([true, false, false]) {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let source = Tiled::region(a, "source");
        let target = match path.1 {
            Memory::Allocated => b.engine.allocate("target", HUGE, Access::ReadWrite).unwrap(),
            Memory::Registered => Tiled::region(b, "target"),
        };
        for (pattern, at) in tiles() {
            source.write_at(at, &pattern.bytes(0, TILE)).unwrap();
            target.write_at(at, &vec![FILL; TILE as usize]).unwrap();
        }
        let transfer = match reading {
            true => ba.read(&target, &remote(ba, &source), &whole(len)),
            false => ab.write(&source, &remote(ab, &target), &whole(len)),
        };
        assert_eq!(transfer.unwrap().wait().unwrap(), len);
        for (pattern, at) in tiles() {
            Landing::new(pattern, 0, at, TILE.min(len - at)).check(&target).unwrap();
        }
        Landing::new(Pattern::new(0), 0, len + 64, 0).guarded(64).check(&target).unwrap();
    }
}

#[test]
fn thirty_two_engines_dial_each_other_at_once() {
    const ENGINES: u64 = 32;
    let limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`.
    unsafe {
        let mut limit = limit;
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
    // Every other engine speaks only TCP, so the mesh has both transports.
    let sides: Vec<_> = (0..ENGINES)
        .map(|n| side(&[("transports", if n % 2 == 0 { "shm,tcp" } else { "tcp" })]))
        .collect();
    let inboxes: Vec<_> =
        sides.iter().map(|side| side.named("in", ENGINES * 100, Access::ReadWrite)).collect();
    let pattern = |from, to| Pattern::new(from * ENGINES + to);
    thread::scope(|scope| {
        for (side, from) in sides.iter().zip(0..) {
            let dial = |other: &Side| {
                side.engine.start_connect(other.engine.address(), ferrywire::ConnectOptions::new())
            };
            let dialling: Vec<_> = sides.iter().map(dial).collect();
            scope.spawn(move || {
                for (dialling, to) in dialling.into_iter().zip(0..) {
                    let peer = dialling.unwrap().wait(None).unwrap();
                    finish(peer.put(
                        &pattern(from, to).bytes(0, 100),
                        &peer.region("in").unwrap(),
                        from * 100,
                    ));
                }
            });
        }
    });
    for ((side, inbox), to) in sides.iter().zip(&inboxes).zip(0..) {
        assert_eq!(side.engine.peers().len() as u64, 2 * ENGINES);
        for from in 0..ENGINES {
            Landing::new(pattern(from, to), 0, from * 100, 100).check(inbox).unwrap();
        }
    }
}

#[test]
fn peers_cost_no_thread_each() {
    let stage = stage!(peers_cost_no_thread_each);
    for path in [PATHS[0], PATHS[2]] {
        let bed = bed(stage, path);
        let (mut owner, dialler) = (bed.actor(&[]), bed.first(&[]));
        owner.blank("kv", 256 * 100);
        let threads = owner.census().threads;
        let peers: Vec<_> = (0..256).map(|_| bed.connect(&dialler, &owner.address)).collect();
        for (peer, at) in peers.iter().zip((0..).step_by(100)) {
            finish(peer.put(&Pattern::new(1).bytes(at, 100), &peer.region("kv").unwrap(), at));
        }
        owner.check("kv", 1);
        assert_eq!((owner.peers(), owner.census().threads), (256, threads));
    }
}

#[test]
fn a_hundred_thousand_transfers_open_no_connection() {
    let stage = stage!(a_hundred_thousand_transfers_open_no_connection);
    let bed = bed(stage, PATHS[2]);
    let (mut owner, side) = (bed.actor(&[]), bed.first(&[]));
    owner.blank("kv", 800_000);
    let peer = bed.connect(&side, &owner.address);
    let target = peer.region("kv").unwrap();
    let sockets = |owner: &ferrywire_conformance::Actor| {
        let open = std::fs::read_dir(format!("/proc/{}/fd", owner.process.id())).unwrap();
        open.flat_map(|entry| std::fs::read_link(entry.unwrap().path())).collect::<Vec<_>>()
    };
    let before = sockets(&owner);
    for index in 0..100_000 {
        peer.put(&Pattern::new(1).word(index).to_le_bytes(), &target, 8 * index).unwrap();
    }
    finish(peer.flush());
    owner.check("kv", 1);
    assert_eq!(sockets(&owner), before);
}

#[test]
fn a_thousand_connections_leak_nothing() {
    let stage = stage!(a_thousand_connections_leak_nothing);
    for path in &PATHS[1..] {
        let bed = bed(stage, *path);
        let (mut dialler, mut owner) = (bed.first_actor(&[]), bed.actor(&[]));
        owner.blank("kv", 5000);
        let before = [dialler.census(), owner.census()];
        for _ in 0..10 {
            dialler.cycle(&owner.address, "kv", 100);
        }
        for (actor, census) in [dialler, owner].iter().zip(before) {
            census.assert_returns(actor.process.id());
            let growth = actor.census().resident_bytes.saturating_sub(census.resident_bytes);
            assert!(growth < 16 << 20, "grew by {growth} bytes");
        }
    }
}

/// The peers are forked children with engines of their own, which exit in mid-transfer.
#[test]
fn a_thousand_dead_peers_leak_nothing_and_hold_up_no_other() {
    let stage = stage!(a_thousand_dead_peers_leak_nothing_and_hold_up_no_other);
    for path in PATHS {
        let bed = bed(stage, path);
        let (mut parent, mut owner) = (bed.first_actor(&[]), bed.actor(&[]));
        owner.blank("kv", 20_000);
        parent.connect(&owner.address);
        parent.round_trip("kv");
        let before = owner.census();
        for _ in 0..10 {
            parent.order(&["fork-writers", &owner.address, "kv", "34"]);
            parent.round_trip("kv");
        }
        eventually("only the living peer is left", || owner.peers() == 1);
        before.assert_returns(owner.process.id());
    }
}
