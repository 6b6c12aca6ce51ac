//! Memory that is not what it seems: mapped files, read-only pages, and other engines' mappings.

use std::fs::File;
use std::os::fd::AsRawFd;

use ferrywire::{
    Access, Atomic, AtomicOp, Block, ErrorKind, Plan, RawMemory, Region, Result, Then, secret_name,
};
use ferrywire_conformance::{Pair, Side, finish, kind_of, remote, stage, whole};
use ferrywire_test_support::process::eventually;
use ferrywire_verify::{Landing, Pattern};

use crate::{PATHS, bed, side};

const LEN: u64 = 3 << 20;

struct Mapped(usize);

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the engine has let go of the mapping.
        unsafe { libc::munmap(self.0 as *mut _, LEN as usize) };
    }
}

fn register_file(side: &Side, file: &File, rights: i32, access: Access) -> Result<Region> {
    let anywhere = std::ptr::null_mut();
    let file = file.as_raw_fd();
    // SAFETY: the mapping is new, and the region owns it.
    unsafe {
        let start = libc::mmap(anywhere, LEN as usize, rights, libc::MAP_SHARED, file, 0);
        assert_ne!(start, libc::MAP_FAILED);
        let memory = RawMemory::new(start.cast(), LEN).owner(Box::new(Mapped(start as usize)));
        side.engine.register_raw("file", memory, access)
    }
}

#[test]
fn a_file_that_is_cut_short_fails_only_the_transfers_that_reach_past_its_end() {
    let stage = stage!(a_file_that_is_cut_short_fails_only_the_transfers_that_reach_past_its_end);
    for path in PATHS {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let file = tempfile::tempfile().unwrap();
        file.set_len(LEN).unwrap();
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let mapped = register_file(b, &file, rights, Access::ReadWrite).unwrap();
        let source = a.painted(Pattern::new(1), LEN);
        let back = a.blank(LEN);
        let (target, far_back) = (remote(ab, &mapped), remote(ba, &back));
        finish(ab.write(&source, &target, &whole(LEN)));
        finish(ba.write(&mapped, &far_back, &whole(LEN)));
        Landing::new(Pattern::new(1), 0, 0, LEN).check(&back).unwrap();

        file.set_len(4096).unwrap();
        let add = Atomic::u64(AtomicOp::Add(1));
        for len in [8, 9000, LEN - 4096] {
            let gone = [Block::new(4096, 4096, len)];
            let outcomes = [
                ab.write(&source, &target, &gone),
                ab.write_then(&source, &target, &gone, Then::notify(b"no")),
                ab.read(&back, &target, &gone),
                ab.atomic(&target, 4096, add),
                ba.write(&mapped, &far_back, &gone),
                ba.read(&mapped, &far_back, &gone),
            ];
            assert_eq!(outcomes.map(kind_of), [ErrorKind::System; 6], "{path:?}, {len} bytes");
        }
        assert!(mapped.read_at(4096, &mut [0]).unwrap_err().to_string().contains("cut short"));
        assert!(b.engine.try_notification().unwrap().is_none());
        assert_eq!(finish(ab.atomic(&target, 8, add)), Pattern::new(1).word(1));
        assert_eq!(ab.stats().counters.failovers, 0);
    }
}

#[test]
fn pages_are_registered_with_no_more_rights_than_they_have() {
    let side = side(&[]);
    let file = tempfile::tempfile().unwrap();
    file.set_len(LEN).unwrap();
    for (rights, access, words) in [
        (libc::PROT_READ, Access::ReadWrite, "read-only"),
        (libc::PROT_NONE, Access::ReadOnly, "not all readable"),
    ] {
        let refusal = register_file(&side, &file, rights, access).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    let region = register_file(&side, &file, libc::PROT_READ, Access::ReadOnly).unwrap();
    assert_eq!(region.write_at(0, &[1]).unwrap_err().kind(), ErrorKind::Invalid);
}

/// Whether a file is mapped at this address.
fn maps_a_file(address: *const u8) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let start = format!("{:x}-", address.addr());
    maps.lines().any(|line| line.starts_with(&start) && line.contains("memfd"))
}

#[test]
fn a_handle_keeps_no_memory_of_a_closed_region_or_a_dead_peer() {
    let stage = stage!(a_handle_keeps_no_memory_of_a_closed_region_or_a_dead_peer);
    let bed = bed(stage, PATHS[1]);
    let mut owner = bed.actor(&[]);
    let Pair { a, b, ab, .. } = &bed.pair();
    owner.blank("kv", LEN);
    let region = b.blank(LEN);
    let peer = bed.connect(a, &owner.address);
    let handles = [remote(ab, &region), peer.region("kv").unwrap()];
    let addresses = handles.each_ref().map(|handle| handle.window().unwrap().address());
    assert_eq!(addresses.map(|address| maps_a_file(address)), [true; 2]);

    region.close().unwrap();
    owner.process.kill();
    eventually("both are unmapped", || !addresses.iter().any(|&address| maps_a_file(address)));
    assert_eq!(kind_of(ab.put(&[1], &handles[0], 0)), ErrorKind::Closed);
    assert_eq!(kind_of(peer.put(&[1], &handles[1], 0)), ErrorKind::PeerLost);
}

fn view(side: &Side, name: &str, of: &Region, offset: u64, len: u64, access: Access) -> Region {
    let memory = RawMemory::new(of.as_ptr().wrapping_add(offset as usize), len);
    // SAFETY: the view's owner keeps the allocation alive.
    unsafe { side.engine.register_raw(name, memory.owner(Box::new(of.clone())), access) }.unwrap()
}

#[test]
fn part_of_an_allocation_is_mapped_only_if_the_peer_may_reach_all_of_it() {
    let stage = stage!(part_of_an_allocation_is_mapped_only_if_the_peer_may_reach_all_of_it);
    let Pair { b, ab, .. } = &bed(stage, PATHS[1]).pair();
    let is_mapped = |region: &Region| remote(ab, region).window().is_some();
    let writable = Access::ReadWrite;
    let half = LEN / 2 + 1;
    let secret = b.engine.allocate(&secret_name().unwrap(), LEN, writable).unwrap();
    assert!(is_mapped(&view(b, "all", &secret, 0, LEN, writable)));
    assert!(!is_mapped(&view(b, "all, to read", &secret, 0, LEN, Access::ReadOnly)));
    assert!(!is_mapped(&view(b, "gap#0", &secret, 0, half, writable)));
    assert!(!is_mapped(&view(b, "gap#1", &secret, half + 1, LEN - half - 1, writable)));
    let layers = [
        view(b, "kv#0", &secret, 0, half, writable),
        view(b, "kv#1", &secret, half, LEN - half, writable),
    ];
    assert_eq!(layers.each_ref().map(is_mapped), [true; 2]);
    finish(ab.put(&Pattern::new(1).bytes(0, 99), &remote(ab, &layers[1]), 5));
    Landing::new(Pattern::new(1), 0, half + 5, 99).check(&secret).unwrap();

    let public = b.engine.allocate("public", LEN, writable).unwrap();
    assert!(is_mapped(&view(b, "early", &public, 8, 8, writable)));
    public.close().unwrap();
    assert!(!is_mapped(&view(b, "late", &public, 8, 8, writable)));
}

#[test]
fn a_transfer_over_several_regions_counts_as_one() {
    let stage = stage!(a_transfer_over_several_regions_counts_as_one);
    for path in PATHS {
        let Pair { a, b, ab, .. } = &bed(stage, path).pair();
        let lengths = [8, LEN, 9000];
        let targets = lengths.map(|len| b.blank(len));
        let mut plan = Plan::new();
        for target in &targets {
            let source = a.painted(Pattern::new(target.len()), target.len());
            plan.extend(&source, &remote(ab, target), &whole(target.len())).unwrap();
        }
        let start = || ab.write_plan(&plan, Then::notify(b"all"));
        let total = finish(start());
        for target in &targets {
            Landing::new(Pattern::new(target.len()), 0, 0, target.len()).check(target).unwrap();
        }
        let counters = ab.stats().counters;
        assert_eq!(total, lengths.iter().sum::<u64>());
        assert_eq!((counters.transfers, counters.bytes_written), (1, total));

        let second = start().unwrap();
        second.cancel();
        let failed = u64::from(second.wait().is_err());
        let counters = ab.stats().counters;
        assert_eq!((counters.transfers, counters.failures), (2 - failed, failed));
        assert_eq!(counters.in_flight, 0);
    }
}
