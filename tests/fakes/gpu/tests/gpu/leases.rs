//! Leases on GPU memory, by each of its routes.

use ferrywire::{Access, Block, Engine, ErrorKind, RawMemory, Region, Settings, Then};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{FILL, Pattern};

use crate::first_gpu;

const LEN: u64 = 1 << 20;

on_every_gpu!(a_lease_ends_with_its_transfer_or_stops_it);

/// The start of an allocation that has `spare` bytes more.
fn gpu_region(engine: &Engine, name: &str, len: u64, spare: u64) -> Region {
    let buffer = first_gpu().allocate(len + spare).unwrap();
    let memory = RawMemory::new(buffer.address(), len).owner(Box::new(buffer));
    // SAFETY: the region owns the buffer.
    unsafe { engine.register_raw(name, memory, Access::ReadWrite) }.unwrap()
}

fn bytes(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; LEN as usize];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn a_lease_ends_with_its_transfer_or_stops_it() {
    // Staged, mapped, and packed: a peer may not map part of an allocation.
    for (transport, spare) in [("tcp", 0), ("shm", 0), ("shm", 2 * LEN)] {
        let [owner, user] =
            [(); 2].map(|()| Engine::new(Settings::new().transports(transport)).unwrap());
        let cache = gpu_region(&owner, "kv", 2 * LEN, spare);
        let local = gpu_region(&user, "own", LEN, 0);
        let (painted, blank) = (Pattern::new(1).bytes(0, LEN), vec![FILL; LEN as usize]);
        let peer = user.connect(owner.address()).unwrap();
        let remote = peer.region("kv").unwrap();
        let whole = [Block::new(0, 0, LEN)];
        let under = |lease: &ferrywire::Lease| Then::nothing().lease(lease.id());

        local.write_at(0, &painted).unwrap();
        let [to_write, to_read, to_close] = [(); 3].map(|()| owner.lease().unwrap());
        peer.write_then(&local, &remote, &whole, under(&to_write)).unwrap().wait().unwrap();
        assert!(to_write.wait_timeout(PATIENCE).is_ok() && bytes(&cache) == painted);
        local.write_at(0, &blank).unwrap();
        peer.read_then(&local, &remote, &whole, under(&to_read)).unwrap().wait().unwrap();
        assert!(to_read.wait_timeout(PATIENCE).is_ok() && bytes(&local) == painted);

        cache.write_at(0, &blank).unwrap();
        let endless = vec![whole[0]; 100_000];
        let write = peer.write_then(&local, &remote, &endless, under(&to_close)).unwrap();
        eventually("the write is under way", || bytes(&cache) != blank);
        eventually("the lease closes", || to_close.close().is_ok());
        cache.write_at(0, &blank).unwrap();
        assert_eq!(write.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
        assert!(bytes(&cache) == blank, "{transport}, {spare}");
    }
}
