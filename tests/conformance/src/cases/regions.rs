//! Names, rights and bounds: a peer reaches only what was registered.

use ferrywire::{Access, Atomic, AtomicOp, Block, ErrorKind, MAX_NAME, RawMemory, Region, Then};
use ferrywire_verify::{FILL, GUARD, Landing, Pattern};

use crate::{Bed, Pair, Side, all_blank, finish, kind_of, remote, whole};

/// Registers `len` bytes of `backing` from `offset` as a region of its own.
fn view(side: &Side, name: &str, backing: &Region, offset: u64, len: u64) -> Region {
    let memory = RawMemory::new(backing.as_ptr().wrapping_add(offset as usize), len);
    // SAFETY: the range lies in `backing`, whose memory the handle given as owner keeps alive.
    unsafe {
        side.engine.register_raw(name, memory.owner(Box::new(backing.clone())), Access::ReadWrite)
    }
    .unwrap()
}

pub fn regions_are_found_by_name_once_they_exist(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    for name in ["kv", "層 0/キー", &"n".repeat(MAX_NAME)] {
        assert_eq!(ab.region(name).err().unwrap().kind(), ErrorKind::NotFound);
        let region = b.named(name, 100, Access::ReadOnly);
        let theirs = ab.region(name).unwrap();
        assert_eq!((theirs.name(), theirs.len(), theirs.is_writable()), (name, 100, false));
        let again = b.engine.allocate(name, 1, Access::ReadWrite);
        assert_eq!(again.err().unwrap().kind(), ErrorKind::Invalid);
        region.close().unwrap();
        assert_eq!(ab.region(name).err().unwrap().kind(), ErrorKind::NotFound);
    }
    let too_long = b.engine.allocate(&"n".repeat(MAX_NAME + 1), 1, Access::ReadWrite);
    assert_eq!(too_long.err().unwrap().kind(), ErrorKind::Invalid);
}

pub fn a_read_only_region_is_read_but_never_changed(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(1);
    let len = 50_000;
    let local = a.blank(len);
    let weights = b.named("w", len, Access::ReadOnly);
    let other = b.blank(8);
    pattern.paint(&weights).unwrap();
    let theirs = remote(ab, &weights);
    let add = Atomic::u64(AtomicOp::Add(1));
    let attempts = [
        ab.write(&local, &theirs, &whole(len)),
        ab.put(b"x", &theirs, 0),
        ab.atomic(&theirs, 0, add),
        ab.put_then(b"x", &remote(ab, &other), 0, Then::signal(&theirs, 0, add)),
    ];
    assert_eq!(attempts.map(kind_of), [ErrorKind::AccessDenied; 4]);
    finish(ab.read(&local, &theirs, &whole(len)));
    Landing::new(pattern, 0, 0, len).check(&local).unwrap();
    assert!(all_blank(&other));
}

pub fn a_batch_with_one_bad_block_moves_nothing(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let source = a.painted(Pattern::new(2), 1000);
    let target = b.blank(2000);
    let theirs = remote(ab, &target);
    let max = u64::MAX;
    let bad = [(1, 0, 1000), (0, 1001, 1000), (0, 2001, 0), (max, 0, 2), (0, max, 2), (1, 1, max)];
    for (local, remote, len) in bad {
        let blocks = [Block::new(0, 0, 10), Block::new(local, remote, len)];
        for refused in [ab.write(&source, &theirs, &blocks), ab.read(&source, &theirs, &blocks)] {
            assert_eq!(refused.err().unwrap().kind(), ErrorKind::Invalid, "{blocks:?}");
        }
    }
    let other = bed.connect(a, b.engine.address());
    let refused = [
        ab.put(b"xy", &theirs, 1999),
        ab.send(1, &source, 999, 2),
        ba.receive(1, &target, max, 2),
        ab.write(&target, &theirs, &whole(10)),
        other.write(&source, &theirs, &whole(10)),
    ];
    assert_eq!(refused.map(|r| r.err().map(|e| e.kind())), [Some(ErrorKind::Invalid); 5]);
    finish(ab.flush());
    assert!(all_blank(&target));
    Landing::new(Pattern::new(2), 0, 0, 1000).check(&source).unwrap();
}

pub fn overlapping_registrations_close_independently(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    let backing = b.blank(40_000);
    let ranges = [(100, 30_000), (100, 30_000), (5000, 1000), (20_000, 19_000)];
    let views = ranges.map({
        let mut count = 0;
        let backing = &backing;
        move |(offset, len)| {
            count += 1;
            view(b, &format!("view {count}"), backing, offset, len)
        }
    });
    let remotes = views.each_ref().map(|view| remote(ab, view));
    for (closed, closing) in views.iter().enumerate() {
        for (theirs, (offset, len)) in remotes.iter().zip(ranges).skip(closed) {
            backing.write_at(0, &[FILL; 40_000]).unwrap();
            let pattern = Pattern::new(offset);
            finish(ab.put(&pattern.bytes(0, len), theirs, 0));
            Landing::new(pattern, 0, offset, len).guarded(GUARD).check(&backing).unwrap();
        }
        closing.close().unwrap();
    }
}

pub fn an_old_key_opens_no_new_region_at_the_same_address(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let source = a.painted(Pattern::new(3), 8192);
    let backing = b.blank(8192);
    let mut region = view(b, "kv", &backing, 0, 8192);
    let mut stale = Vec::new();
    for _ in 0..bed.budget.rounds / 4 {
        stale.push(remote(ab, &region));
        region.close().unwrap();
        region = view(b, "kv", &backing, 0, 8192);
        for old in [stale.first().unwrap(), stale.last().unwrap()] {
            assert_eq!(kind_of(ab.write(&source, old, &whole(8192))), ErrorKind::Closed);
            assert_eq!(kind_of(ab.read(&source, old, &whole(8192))), ErrorKind::Closed);
        }
    }
    assert!(all_blank(&backing));
    finish(ab.write(&source, &remote(ab, &region), &whole(8192)));
    Landing::new(Pattern::new(3), 0, 0, 8192).check(&backing).unwrap();
}

pub fn only_the_right_token_connects(bed: &Bed) {
    let owner = bed.second(&[("token", "sesame")]);
    let address = owner.engine.address();
    let stranger = bed.first(&[]);
    let with = |token| ferrywire::ConnectOptions::new().token(token);
    for refused in
        [stranger.engine.connect(address), stranger.engine.connect_with(address, with("barley"))]
    {
        assert_eq!(refused.err().unwrap().kind(), ErrorKind::AccessDenied);
    }
    assert!(owner.engine.peers().is_empty());
    let peer = stranger.engine.connect_with(address, with("sesame")).unwrap();
    let (blocks, len) = crate::scattered(4, 4, 5000);
    super::transfers::there_and_back(&stranger, &peer, &owner, &blocks, len);
}
