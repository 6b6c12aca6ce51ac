//! Transfers behind a stream's work, and of memory that has been remapped.

use std::time::Duration;

use ferrywire::{Access, Block, Engine, ErrorKind, Peer, RawMemory, Region, RemoteRegion, Then};
use ferrywire_test_gpu::{Count, Driver, Stream, VirtualMemory};
use ferrywire_test_support::process::PATIENCE;

use crate::assert_says;
use crate::caches::{Kind, engine, region};

const WHOLE: [Block; 1] = [Block::new(0, 0, 4096)];
/// Only a fault can end a held transfer within this, or any other, time.
const A_WHILE: Duration = Duration::from_millis(100);

on_stand_ins!(
    a_write_sends_what_its_stream_was_still_writing,
    a_read_lands_after_its_streams_work,
    a_held_transfer_ends_when_cancelled_or_closed,
    an_idle_stream_costs_no_wait,
    a_capturing_stream_is_refused,
    remapped_memory_is_refused_at_both_ends,
);

struct Bed {
    engines: [Engine; 2],
    local: Region,
    far: Region,
    remote: RemoteRegion,
    stream: Stream,
    /// Ordered behind the stream.
    peer: Peer,
}

impl Bed {
    fn new(driver: Driver, transport: &str, far: Kind) -> Self {
        let engines = [(); 2].map(|()| engine(transport));
        let local = region(driver, &engines[0], "local", (Kind::Allocated, 0), 4096);
        let far = region(driver, &engines[1], "far", (far, 0), 4096);
        let stream = Stream::new(driver, 0);
        // SAFETY: a stand-in's streams are never destroyed.
        let peer =
            unsafe { engines[0].connect(engines[1].address()).unwrap().behind(stream.handle) };
        Self { remote: peer.region("far").unwrap(), engines, local, far, stream, peer }
    }

    fn each(driver: Driver) -> impl Iterator<Item = Self> {
        let ways = [("shm", Kind::Allocated), ("shm", Kind::Host), ("tcp", Kind::Allocated)];
        ways.into_iter().map(move |(transport, far)| Self::new(driver, transport, far))
    }
}

fn contents(region: &Region) -> [u8; 4096] {
    let mut bytes = [0; 4096];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn a_write_sends_what_its_stream_was_still_writing(driver: Driver) {
    for Bed { engines, local, far, remote, stream, peer } in Bed::each(driver) {
        let kernel = stream.queue_write(local.as_ptr().addr(), &[7; 4096]);
        let write = peer.write_then(&local, &remote, &WHOLE, Then::notify(b"after")).unwrap();
        peer.notify(b"before").unwrap().wait().unwrap();
        assert_eq!(write.wait_timeout(A_WHILE).unwrap_err().kind(), ErrorKind::Timeout);
        drop(kernel);
        assert_eq!(write.wait_timeout(PATIENCE).unwrap(), 4096);
        assert_eq!(contents(&far), [7; 4096]);
        let notes = [(); 2].map(|()| engines[1].notification(None).unwrap().into_data());
        assert_eq!(notes, [&b"before"[..], b"after"]);
    }
    assert_eq!(driver.count(Count::BusyEventWaits), 0);
}

fn a_read_lands_after_its_streams_work(driver: Driver) {
    for Bed { engines: _engines, local, far, remote, stream, peer } in Bed::each(driver) {
        far.write_at(0, &[9; 4096]).unwrap();
        let kernel = stream.queue_write(local.as_ptr().addr(), &[7; 4096]);
        let read = peer.read(&local, &remote, &WHOLE).unwrap();
        assert!(read.wait_timeout(A_WHILE).is_err());
        drop(kernel);
        read.wait_timeout(PATIENCE).unwrap();
        assert_eq!(contents(&local), [9; 4096]);
    }
}

fn a_held_transfer_ends_when_cancelled_or_closed(driver: Driver) {
    let Bed { engines, local, far, remote, stream, peer } = Bed::new(driver, "shm", Kind::Host);
    local.write_at(0, &[1; 4096]).unwrap();
    let _endless = stream.queue_write(local.as_ptr().addr(), &[7; 4096]);
    let [cancelled, closed] = [(); 2].map(|()| peer.write(&local, &remote, &WHOLE).unwrap());
    cancelled.cancel();
    assert_eq!(cancelled.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Cancelled);
    engines[0].close().unwrap();
    assert_eq!(closed.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(contents(&far), [0; 4096]);
}

fn an_idle_stream_costs_no_wait(driver: Driver) {
    let Bed { engines: _engines, local, remote, peer, .. } =
        Bed::new(driver, "shm", Kind::Allocated);
    let before = driver.count(Count::Waits);
    peer.write(&local, &remote, &WHOLE).unwrap().wait().unwrap();
    assert_eq!(driver.count(Count::Waits) - before, 1, "only the copy's own");
}

fn a_capturing_stream_is_refused(driver: Driver) {
    let Bed { engines: _engines, local, remote, stream, peer, .. } =
        Bed::new(driver, "shm", Kind::Host);
    assert!(
        stream
            .capture(|| assert_says(peer.write(&local, &remote, &WHOLE).unwrap_err(), &["captur"]))
    );
}

fn remapped_memory_is_refused_at_both_ends(driver: Driver) {
    for transport in ["shm", "tcp"] {
        let Bed { engines, remote, far, peer, .. } = Bed::new(driver, transport, Kind::Allocated);
        let memory = VirtualMemory::new(driver, 0, 2 << 20, 2);
        let register = || {
            let raw = RawMemory::new(memory.address as *mut u8, 4 << 20);
            // SAFETY: virtual memory is never freed.
            unsafe { engines[0].register_raw("cache", raw, Access::ReadWrite) }.unwrap()
        };
        let stale = register();
        let back = engines[1].peers().remove(0);
        let stale_there = back.region("cache").unwrap();
        back.write(&far, &stale_there, &WHOLE).unwrap().wait().unwrap();

        memory.remap(1);
        let error = peer.write(&stale, &remote, &WHOLE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_says(error, &["cache", "register it again"]);
        assert!(stale.read_at(0, &mut [0; 8]).is_err());
        assert!(back.write(&far, &stale_there, &WHOLE).unwrap().wait_timeout(PATIENCE).is_err());

        stale.close().unwrap();
        peer.write(&register(), &remote, &WHOLE).unwrap().wait().unwrap();
    }
}
