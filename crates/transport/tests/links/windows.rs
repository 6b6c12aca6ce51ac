use super::*;

fn put(window: &Window, offset: u64, bytes: &[u8]) -> bool {
    // SAFETY: the source is a slice.
    unsafe { window.put(offset, bytes.as_ptr(), bytes.len()) }
}

fn get(window: &Window, offset: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    // SAFETY: the destination has `len` bytes.
    unsafe { window.get(offset, bytes.as_mut_ptr(), len) }.then_some(bytes)
}

fn byte(memory: &Memory, offset: u64) -> u8 {
    assert!(offset < memory.len);
    // SAFETY: the offset is within the segment.
    unsafe { (memory.address as *const u8).add(offset as usize).read_volatile() }
}

#[test]
fn a_window_reaches_exactly_its_region_until_it_is_revoked() {
    let (mut owner, mut peer) = shm_pair();
    for len in [1, 5000, (5 << 20) + 3] {
        let memory = allocated(len, true);
        let (grant, window) = share(&mut *owner, &mut *peer, &memory);
        window.prefault();
        assert_eq!(get(&window, 0, len as usize).unwrap(), vec![0; len as usize]);
        assert!(put(&window, 0, &vec![9; len as usize]));
        assert!(!put(&window, len, &[1]) && !put(&window, u64::MAX, &[1, 1]));
        assert!(!grant.is_quiet());
        grant.revoke();
        assert!(grant.is_quiet() && !put(&window, 0, &[1]) && get(&window, 0, 1).is_none());
        assert_eq!((byte(&memory, 0), byte(&memory, len - 1)), (9, 9));
    }
    assert!(put(&share(&mut *owner, &mut *peer, &allocated(0, true)).1, 0, &[]));
}

#[test]
fn a_window_has_its_regions_range_and_rights() {
    let (mut owner, mut peer) = shm_pair();
    let (_grant, window) = share(&mut *owner, &mut *peer, &allocated(8, false));
    assert!(!put(&window, 0, &[1]) && get(&window, 0, 8).is_some());
    assert!(owner.share(&Memory { writable: true, ..allocated(8, false) }).unwrap().is_none());

    let whole = allocated(5 << 20, true);
    let offset = (3 << 20) + 5;
    let part = Memory { address: whole.address + offset as usize, len: 9, ..whole.clone() };
    let (_grant, window) = share(&mut *owner, &mut *peer, &part);
    assert!(put(&window, 0, &[7; 9]) && !put(&window, 9, &[7]));
    let around = [offset - 1, offset, offset + 8, offset + 9].map(|at| byte(&whole, at));
    assert_eq!(around, [0, 7, 7, 0]);
    assert!(owner.share(&Memory { segment: None, ..whole }).unwrap().is_none());
}

#[test]
fn tickets_work_in_any_order_but_only_once() {
    let (mut owner, mut peer) = shm_pair();
    let shares = [1, 2, 3].map(|len| owner.share(&allocated(len, true)).unwrap().unwrap());
    for index in [2, 0, 1] {
        assert_eq!(peer.map(&shares[index].0).unwrap().len(), index as u64 + 1);
    }
    assert!(peer.map(&shares[0].0).is_err() && peer.map(b"?").is_err());
    assert_eq!(send(&mut *peer, b"alive").unwrap(), 5);
}

#[test]
fn a_full_socket_declines_to_share_and_recovers() {
    let (mut owner, mut peer) = shm_pair();
    let memory = allocated(8, true);
    let last = std::iter::from_fn(|| owner.share(&memory).unwrap()).last().unwrap();
    peer.map(&last.0).unwrap();
    assert!(put(&share(&mut *owner, &mut *peer, &memory).1, 0, &[1]));
}

#[test]
fn a_grant_neither_hides_its_links_end_nor_mistakes_it_for_the_peers() {
    let (mut owner, mut peer) = shm_pair();
    let (grant, window) = share(&mut *owner, &mut *peer, &allocated(8, true));
    let inside = window.gate().enter().unwrap();
    grant.revoke();
    drop(owner);
    assert_eq!(read_to_end(&mut *peer), b"");
    assert!(!grant.is_quiet());
    drop(inside);
    assert!(grant.is_quiet());
}

#[test]
fn a_link_does_not_hang_up_while_its_copiers_are_inside() {
    let (mut owner, mut peer) = shm_pair();
    let (grant, window) = share(&mut *owner, &mut *peer, &allocated(8, true));
    let inside = window.gate().enter().unwrap();
    drop(peer);
    assert!(window.gate().is_closed() && !grant.is_quiet());
    owner.check().unwrap();
    drop(inside);
    drop(window);
    assert_eq!(read_to_end(&mut *owner), b"");
}
