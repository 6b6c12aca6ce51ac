//! Regions over a program's own memory, and when the engine lets go of it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use ferrywire::{Access, Block, ErrorKind, RawMemory, Region, RemoteRegion, Transfer};
use ferrywire_conformance::{Pair, Side, finish, kind_of, remote, stage, whole};
use ferrywire_test_support::process::eventually;
use ferrywire_verify::{Landing, Pattern};

use crate::{PATHS, bed, side};

const LEN: u64 = 1 << 20;

/// A region that holds pattern 1, and a handle that is dead once the engine has freed its memory.
fn tracked(side: &Side, name: &str, access: Access) -> (Region, Weak<()>) {
    let mut bytes = Pattern::new(1).bytes(0, LEN);
    let alive = Arc::new(());
    let memory = RawMemory::new(bytes.as_mut_ptr(), LEN).owner(Box::new((bytes, alive.clone())));
    // SAFETY: the region owns the bytes.
    let region = unsafe { side.engine.register_raw(name, memory, access) };
    (region.unwrap(), Arc::downgrade(&alive))
}

fn names(side: &Side) -> Vec<String> {
    let mut names: Vec<_> = side.engine.regions().iter().map(|it| it.name().to_owned()).collect();
    names.sort();
    names
}

/// Has `a` queue many writes to a region of `b`'s, of which the first has landed.
fn flood(Pair { a, ab, .. }: &Pair, region: &Region) -> (RemoteRegion, Vec<Transfer>) {
    let source = a.painted(Pattern::new(1), LEN);
    let target = remote(ab, region);
    let write = || ab.write(&source, &target, &whole(LEN));
    finish(write());
    let writes = (0..200).map(|_| write().unwrap()).collect();
    (target, writes)
}

/// Reuses the memory of a flooded region, and checks that nothing more lands in it.
fn assert_is_free(pair: &Pair, bytes: &mut [u8], (target, writes): (RemoteRegion, Vec<Transfer>)) {
    assert!(Pattern::new(1).matches(0, bytes));
    bytes.fill(0);
    eventually("the writes have ended", || writes.iter().all(Transfer::is_done));
    assert_eq!(kind_of(pair.ab.put(b"late", &target, 0)), ErrorKind::Closed);
    assert!(std::hint::black_box(bytes).iter().all(|&byte| byte == 0));
    assert!(pair.b.engine.regions().is_empty());
}

#[test]
fn a_local_region_serves_transfers_and_messages_and_no_peer_finds_it() {
    let stage = stage!(a_local_region_serves_transfers_and_messages_and_no_peer_finds_it);
    for path in PATHS {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let [source, sink] = [(); 2].map(|()| a.named("scratch", LEN, Access::Local));
        Pattern::new(1).paint(&source).unwrap();
        assert_eq!(ba.region("scratch").unwrap_err().kind(), ErrorKind::NotFound);

        let target = remote(ab, &b.blank(LEN));
        finish(ab.write(&source, &target, &whole(LEN)));
        finish(ab.read(&sink, &target, &whole(LEN)));
        Landing::new(Pattern::new(1), 0, 0, LEN).check(&sink).unwrap();

        let inbox = b.named("inbox", LEN, Access::Local);
        let send = ab.send(1, &source, 5, LEN / 2);
        assert!(ba.list_regions("").unwrap().is_empty());
        assert_eq!(finish(ba.receive(1, &inbox, 0, LEN)), LEN / 2);
        finish(send);
        Landing::new(Pattern::new(1), 5, 0, LEN / 2).check(&inbox).unwrap();
    }
}

#[test]
fn a_dropped_local_region_is_freed_with_its_last_transfer() {
    let stage = stage!(a_dropped_local_region_is_freed_with_its_last_transfer);
    for path in PATHS {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let (_, unused) = tracked(a, "scratch", Access::Local);
        assert_eq!(unused.strong_count(), 0);

        let (source, alive) = tracked(a, "scratch", Access::Local);
        let inbox = b.blank(LEN);
        let write = ab.write(&source, &remote(ab, &b.blank(LEN)), &whole(LEN)).unwrap();
        let send = ab.send(1, &source, 0, LEN).unwrap();
        drop(source);
        assert_eq!((alive.strong_count(), names(a)), (1, vec!["scratch".to_owned()]));
        finish(ba.receive(1, &inbox, 0, LEN));
        Landing::new(Pattern::new(1), 0, 0, LEN).check(&inbox).unwrap();
        eventually("the memory is freed", || alive.strong_count() == 0);
        assert_eq!([finish(Ok(write)), finish(Ok(send))], [LEN; 2]);
        assert!(a.engine.regions().is_empty());
    }
}

#[test]
fn a_dropped_region_stays_open_until_it_is_found_again_and_closed() {
    let stage = stage!(a_dropped_region_stays_open_until_it_is_found_again_and_closed);
    for path in PATHS {
        let Pair { a, b, ab, .. } = &bed(stage, path).pair();
        let [closed, forgotten] = ["a", "b"].map(|name| tracked(b, name, Access::ReadOnly).1);
        let (local, _) = tracked(b, "c", Access::Local);
        assert_eq!(names(b), ["a", "b", "c"]);
        let sink = a.blank(LEN);
        let source = ab.region("a").unwrap();
        finish(ab.read(&sink, &source, &whole(LEN)));
        Landing::new(Pattern::new(1), 0, 0, LEN).check(&sink).unwrap();
        ab.region("b").unwrap();

        b.engine.regions().iter().filter(|it| it.name() != "b").for_each(|it| it.close().unwrap());
        assert!(local.is_closed());
        assert_eq!(names(b), ["b"]);
        eventually("the memory is freed", || closed.strong_count() == 0);
        assert_eq!(kind_of(ab.read(&sink, &source, &whole(8))), ErrorKind::Closed);
        b.engine.close().unwrap();
        eventually("the rest is freed", || forgotten.strong_count() == 0);
    }
}

#[test]
fn owned_storage_comes_back_with_what_landed_and_nothing_lands_later() {
    let stage = stage!(owned_storage_comes_back_with_what_landed_and_nothing_lands_later);
    for path in PATHS {
        let pair = &bed(stage, path).pair();
        let storage = vec![0; LEN as usize].into_boxed_slice();
        let address = storage.as_ptr();
        let owned = pair.b.engine.register_owned("kv", storage, Access::ReadWrite).unwrap();
        let writes = flood(pair, &owned);
        let leaked = Region::clone(&owned);
        let mut storage = owned.release();
        assert_eq!(storage.as_ptr(), address);
        assert_eq!(leaked.write_at(0, b"late").unwrap_err().kind(), ErrorKind::Closed);
        assert_is_free(pair, &mut storage, writes);
    }
}

struct Inline([u8; 8], #[expect(dead_code, reason = "kept for its count")] Arc<()>);

impl AsMut<[u8]> for Inline {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn owned_storage_is_dropped_once_however_its_registration_ends() {
    let side = side(&[]);
    let alive = Arc::new(());
    let register =
        || side.engine.register_owned("kv", Inline([0; 8], alive.clone()), Access::ReadWrite);
    let owned = register().unwrap();
    assert_eq!(register().err().unwrap().kind(), ErrorKind::Invalid);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(owned);
    assert_eq!((Arc::strong_count(&alive), names(&side)), (1, vec![]));

    // It has moved since it was registered, and outlives its engine.
    let owned = Box::new(register().unwrap());
    owned.write_at(0, b"in place").unwrap();
    drop(side);
    assert_eq!(&owned.release().0, b"in place");
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn borrowed_bytes_are_free_after_the_closure_whatever_it_leaks_and_if_it_panics() {
    let stage =
        stage!(borrowed_bytes_are_free_after_the_closure_whatever_it_leaks_and_if_it_panics);
    for (path, panics) in PATHS.into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let pair @ Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let far = remote(ba, &a.painted(Pattern::new(1), LEN));
        let mut bytes = vec![0; LEN as usize];
        let mut leaks = None;
        let body = |region: &Region| {
            let writes = flood(pair, region);
            (0..50).for_each(|_| std::mem::forget(ba.read(region, &far, &whole(LEN)).unwrap()));
            let waiting = [ba.receive(1, region, 0, 8), ba.send(2, region, 0, LEN)];
            leaks = Some((region.clone(), writes, waiting));
            assert!(!panics, "a bug in the program");
        };
        let borrow = || b.engine.with_borrowed("kv", &mut bytes, Access::ReadWrite, body).unwrap();
        assert_eq!(catch_unwind(AssertUnwindSafe(borrow)).is_err(), panics);

        let (region, writes, waiting) = leaks.unwrap();
        assert_eq!(waiting.map(kind_of), [ErrorKind::Closed; 2]);
        assert_eq!(region.read_at(0, &mut [0]).unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(kind_of(ba.read(&region, &far, &whole(8))), ErrorKind::Closed);
        finish(ab.send_bytes(1, b"too late"));
        assert_is_free(pair, &mut bytes, writes);
    }
}

#[test]
fn raw_memory_keeps_its_bounds_and_its_rights() {
    let stage = stage!(raw_memory_keeps_its_bounds_and_its_rights);
    for path in PATHS {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let mut bytes = vec![0u8; 64];
        let part = bytes.as_mut_ptr().wrapping_add(3);
        // SAFETY: the regions that this makes are closed while the bytes live.
        let register =
            |name, memory, access| unsafe { b.engine.register_raw(name, memory, access) };
        for wrong in [
            RawMemory::new(std::ptr::null_mut(), 8),
            RawMemory::new(part, u64::MAX),
            RawMemory::new(part, 8).read_only(),
        ] {
            let refusal = register("kv", wrong, Access::ReadWrite).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Invalid, "{refusal}");
        }
        let open = register("kv", RawMemory::new(part, 8), Access::ReadWrite).unwrap();
        let fixed =
            register("fixed", RawMemory::new(part, 8).read_only(), Access::ReadOnly).unwrap();
        finish(ab.put(b"12345678", &remote(ab, &open), 0));
        assert_eq!(kind_of(ab.put(b"9", &remote(ab, &open), 8)), ErrorKind::Invalid);
        assert_eq!(kind_of(ab.put(b"9", &remote(ab, &fixed), 0)), ErrorKind::AccessDenied);
        let read = ba.read(&fixed, &remote(ba, &a.blank(8)), &[Block::new(0, 0, 8)]);
        assert_eq!(kind_of(read), ErrorKind::Invalid);
        b.engine.close().unwrap();
        assert_eq!(bytes, [&[0; 3][..], b"12345678", &[0; 53]].concat());
    }
}
