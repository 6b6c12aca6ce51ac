//! A panic in a link ends its connection, and no other.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use ferrywire::{Access, Block, Cause, ErrorKind};
use ferrywire_sim::{Backing, Call, Layout, World};
use ferrywire_verify::Pattern;

const SECOND: Duration = Duration::from_secs(1);
const LEN: u64 = 256 << 10;
const WHOLE: [Block; 1] = [Block::new(0, 0, LEN)];

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn watch(future: &mut (impl Future + Unpin)) -> Arc<Woken> {
    let woken = Arc::<Woken>::default();
    let waker = Waker::from(woken.clone());
    assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
    woken
}

/// Both hosts write to each other until a link of `host` panics.
fn survive(transports: &'static str, backing: Backing, host: usize, call: Call, after: u32) {
    let case = format!("{transports}, {backing:?}, host {host}, {call:?} after {after}");
    let mut layout = Layout::rails(transports, usize::from(transports != "tcp"));
    layout.limits.chunk = 16 << 10;
    layout.task_delay = Duration::from_micros(50);
    let mut world = World::new(after.into(), layout).unwrap();
    let regions = world.engines.each_ref().map(|engine| {
        [("source", Pattern::new(1).bytes(0, LEN)), ("target", vec![0; LEN as usize])]
            .map(|(name, bytes)| backing.region(engine, name, bytes, Access::ReadWrite).unwrap())
    });
    let remotes = [0, 1].map(|side| world.region(side, "target").unwrap());
    world.run_for(SECOND);
    let bystanders = world.connect_bystanders();
    let [source, target] = &regions[host];

    let peer = world.peers[host].clone();
    let mut receive = peer.receive(1, target, 0, 8).unwrap();
    let mut closed = peer.closed();
    let waiters = [watch(&mut receive), watch(&mut closed)];
    world.plant_bug(host, call, after);
    let write = |side: usize| world.peers[side].write(&regions[side][0], &remotes[side], &WHOLE);
    let writes: Vec<_> = (0..8).flat_map(|index| write(index % 2)).collect();

    let has_ended = |world: &World| {
        world.peers.iter().all(|peer| peer.is_closed())
            && writes.iter().all(|write| write.outcome().is_some())
            && waiters.iter().all(|woken| woken.0.load(Ordering::Relaxed))
    };
    assert!(world.run_until(20 * SECOND, has_ended), "{case}");
    for error in [peer.error().unwrap(), receive.outcome().unwrap().unwrap_err()] {
        assert_eq!(
            (error.kind(), error.cause()),
            (ErrorKind::PeerLost, Some(Cause::Bug)),
            "{case}"
        );
    }
    peer.close().unwrap();
    assert_eq!(world.engines[host].peers(), [bystanders[host].clone()], "{case}");

    target.write_at(0, &vec![0; LEN as usize]).unwrap();
    let sent = bystanders[1 - host].send(2, &regions[1 - host][0], 0, LEN).unwrap();
    let received = bystanders[host].receive(2, target, 0, LEN).unwrap();
    assert_eq!([world.wait(&sent).unwrap(), world.wait(&received).unwrap()], [LEN; 2], "{case}");
    let mut bytes = vec![0; LEN as usize];
    target.read_at(0, &mut bytes).unwrap();
    assert!(Pattern::new(1).matches(0, &bytes), "{case}");
    source.close().unwrap();
}

#[test]
fn a_panic_in_a_link_wakes_its_waiters_and_spares_another_connection() {
    for (transports, backing, calls) in [
        ("tcp", Backing::Heap, [Call::Send, Call::Receive]),
        ("tcp", Backing::File, [Call::Send, Call::Receive]),
        ("rc", Backing::Heap, [Call::Post, Call::Poll]),
    ] {
        for (host, after) in [(0, 0), (1, 0), (0, 3), (1, 3), (0, 11), (1, 11)] {
            calls.iter().for_each(|&call| survive(transports, backing, host, call, after));
        }
    }
}
