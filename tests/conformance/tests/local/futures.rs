//! Waiting without blocking: futures, peer events and the completion queue.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Wake, Waker};
use std::thread;
use std::time::Duration;

use ferrywire::{Cause, CompletionQueue, ConnectOptions, ErrorKind, Event, MAX_NOTIFICATION};
use ferrywire_conformance::{Pair, finish, next_notification, remote, stage};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{Landing, Pattern};

use crate::{PATHS, bed, side};

struct Tell(Sender<()>);

impl Wake for Tell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// A future that is polled again only when it is woken, so that a lost wake-up fails the test.
struct Task<F> {
    future: F,
    waker: Waker,
    wakes: Receiver<()>,
}

impl<F: Future + Unpin> Task<F> {
    /// Polls a future that cannot have ended yet.
    #[track_caller]
    fn pending(future: F) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending(), "it has ended too soon");
        task
    }

    fn new(future: F) -> Self {
        let (tell, wakes) = channel();
        Self { future, waker: Arc::new(Tell(tell)).into(), wakes }
    }

    fn poll(&mut self) -> Poll<F::Output> {
        poll_with(&mut self.future, &self.waker)
    }

    #[track_caller]
    fn join(mut self) -> F::Output {
        loop {
            self.wakes.recv_timeout(PATIENCE).expect("the task is woken");
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }
}

fn poll_with<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

#[track_caller]
fn block_on<F: Future + Unpin>(future: F) -> F::Output {
    let task = Task::new(future);
    task.waker.wake_by_ref();
    task.join()
}

#[test]
fn every_reader_gets_each_later_event_once_and_then_the_engines_end() {
    let (server, client) = (side(&[]), side(&[]));
    let early = client.engine.connect(server.engine.address()).unwrap();
    let early = server.other_end(&early);
    // It is listed before it is announced, and this waits for both.
    finish(early.flush());
    let [waited, awaited] = [(); 2].map(|()| server.engine.events());
    assert!(waited.try_next().unwrap().is_none());
    assert_eq!(waited.wait(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);
    drop(Task::pending(awaited.next_event()));

    let next = Task::pending(awaited.next_event());
    let options = ConnectOptions::new().label(b"rank 3");
    let dialled = client.engine.connect_with(server.engine.address(), options).unwrap();
    for event in [next.join(), waited.wait(Some(PATIENCE))] {
        let Ok(Event::Connected(peer)) = event else { panic!("{event:?}") };
        assert_eq!((peer.id(), peer.label()), (dialled.id(), &b"rank 3"[..]));
    }

    let next = Task::pending(awaited.next_event());
    dialled.close().unwrap();
    for event in [next.join(), waited.wait(Some(PATIENCE))] {
        let Ok(Event::Disconnected(peer, why)) = event else { panic!("{event:?}") };
        assert_eq!((peer.id(), why.cause()), (dialled.id(), Some(Cause::PeerClosed)));
    }

    server.engine.close().unwrap();
    for events in [waited, awaited] {
        let event = events.try_next();
        let Ok(Some(Event::Disconnected(peer, why))) = event else { panic!("{event:?}") };
        assert_eq!((&peer, why.kind()), (&early, ErrorKind::Closed));
        assert_eq!(events.try_next().unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn closing_an_engine_without_peers_wakes_its_readers_and_its_dials() {
    let side = side(&[]);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    let events = side.engine.events();
    let next = Task::pending(events.next_event());
    let dial = Task::pending(side.engine.start_connect(&address, ConnectOptions::new()).unwrap());
    side.engine.close().unwrap();
    assert_eq!(next.join().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(dial.join().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn disconnecting_ends_transfers_and_wakes_both_ends() {
    let stage = stage!(disconnecting_ends_transfers_and_wakes_both_ends);
    for path in PATHS {
        let Pair { a, b: _b, ab, ba } = &bed(stage, path).pair();
        let receive = Task::pending(ab.receive(1, &a.blank(8), 0, 8).unwrap());
        let [here, twin, there] = [ab, ab, ba].map(|peer| Task::pending(peer.closed()));
        ab.disconnect();
        assert!(ab.is_closed());
        for why in [receive.join().unwrap_err(), here.join(), twin.join(), block_on(ab.closed())] {
            assert_eq!(why.kind(), ErrorKind::Closed, "{why}");
        }
        assert_eq!(there.join().cause(), Some(Cause::PeerClosed));
        ab.close().unwrap();
    }
}

#[test]
fn connecting_and_looking_up_return_while_the_peer_is_frozen() {
    let stage = stage!(connecting_and_looking_up_return_while_the_peer_is_frozen);
    for path in PATHS {
        let bed = bed(stage, path);
        let side = bed.first(&[]);
        let mut owner = bed.actor(&[]);
        owner.blank("kv", 64);
        owner.process.stop();
        let connecting = side.engine.start_connect(&owner.address, ConnectOptions::new()).unwrap();
        assert_eq!(connecting.wait(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);
        let connecting = Task::pending(connecting);
        owner.process.resume();
        let peer = connecting.join().unwrap();

        owner.process.stop();
        let [found, missing] =
            ["kv", "other"].map(|name| Task::pending(peer.start_lookup(name).unwrap()));
        let listing = Task::pending(peer.start_listing("").unwrap());
        owner.process.resume();
        assert_eq!(missing.join().unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(listing.join().unwrap(), ["kv"]);
        let put = peer.put(&Pattern::new(4).bytes(0, 64), &found.join().unwrap(), 0);
        assert_eq!(block_on(put.unwrap()).unwrap(), 64);
        owner.check("kv", 4);

        owner.process.stop();
        let orphan = Task::pending(peer.start_lookup("late").unwrap());
        owner.process.kill();
        assert_eq!(orphan.join().unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

#[test]
fn a_connection_that_nobody_claims_is_closed() {
    let (server, client) = (side(&[]), side(&[]));
    let events = client.engine.events();
    let connecting = client.engine.start_connect(server.engine.address(), ConnectOptions::new());
    let Event::Connected(peer) = events.wait(Some(PATIENCE)).unwrap() else { panic!() };
    drop(connecting);
    assert_eq!(block_on(peer.closed()).kind(), ErrorKind::Closed);
    eventually("the server has no peer", || server.engine.peers().is_empty());
}

#[test]
fn a_dial_that_is_never_answered_fails_its_future_and_hangs_up() {
    let side = side(&[]);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    let options = ConnectOptions::new().timeout(Duration::from_millis(300));
    let connecting = side.engine.start_connect(&address, options).unwrap();
    let mut socket = mute.accept().unwrap().0;
    let error = block_on(connecting).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(&*address)), "{error}");
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
}

fn is_readable(queue: &CompletionQueue, within: Duration) -> bool {
    let mut entry = libc::pollfd { fd: queue.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the call is given one valid entry.
    unsafe { libc::poll(&mut entry, 1, within.as_millis() as i32) == 1 }
}

#[test]
fn a_queues_descriptor_is_readable_while_an_outcome_waits() {
    let stage = stage!(a_queues_descriptor_is_readable_while_an_outcome_waits);
    for path in PATHS {
        let Pair { a, b: _b, ab, ba } = &bed(stage, path).pair();
        let (queue, inbox) = (CompletionQueue::new().unwrap(), a.blank(8));
        (1..=4).for_each(|tag| queue.push(tag, ab.receive(tag, &inbox, 0, 8).unwrap()));
        assert!(!is_readable(&queue, Duration::ZERO) && queue.try_pop().is_none());
        assert_eq!(queue.pop(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);

        for tag in [3, 1] {
            finish(ba.send_bytes(tag, &vec![7; tag as usize]));
            assert!(is_readable(&queue, PATIENCE));
            let (key, outcome) = queue.try_pop().unwrap();
            assert_eq!((key, outcome.unwrap()), (tag, tag));
            assert!(!is_readable(&queue, Duration::ZERO));
        }

        let ended = ab.notify(b"").unwrap();
        ended.wait_timeout(PATIENCE).unwrap();
        queue.push(9, ended);
        ab.close().unwrap();
        let mut outcomes = Vec::new();
        while !queue.is_empty() {
            assert!(is_readable(&queue, PATIENCE));
            outcomes.extend(queue.try_pop().map(|(key, it)| (key, it.map_err(|it| it.kind()))));
        }
        outcomes[1..].sort_by_key(|outcome| outcome.0);
        assert_eq!(
            outcomes,
            [(9, Ok(0)), (2, Err(ErrorKind::Closed)), (4, Err(ErrorKind::Closed))]
        );
        assert!(!is_readable(&queue, Duration::ZERO));
    }
}

#[test]
fn threads_that_share_a_queue_get_each_outcome_once() {
    const EACH: u64 = 2000;
    let stage = stage!(threads_that_share_a_queue_get_each_outcome_once);
    for path in PATHS {
        let Pair { a: _a, b, ab, .. } = &bed(stage, path).pair();
        let (queue, target) = (&CompletionQueue::new().unwrap(), &remote(ab, &b.blank(8)));
        let pop = |_| {
            let (key, outcome): (_, ferrywire::Result<u64>) = queue.pop(Some(PATIENCE)).unwrap();
            assert_eq!(outcome.unwrap(), key % 8);
            key
        };
        let keys: BTreeSet<_> = thread::scope(|scope| {
            let poppers = [(); 3].map(|()| scope.spawn(|| (0..EACH).map(pop).collect::<Vec<_>>()));
            for key in 0..3 * EACH {
                queue.push(key, ab.put(&[7; 8][..key as usize % 8], target, 0).unwrap());
            }
            poppers.into_iter().flat_map(|popper| popper.join().unwrap()).collect()
        });
        assert!(keys.into_iter().eq(0..3 * EACH) && queue.is_empty());
    }
}

#[test]
fn a_full_queue_is_ready_again_once_the_peer_has_caught_up() {
    let (sender, reader) = (side(&[]), side(&[]));
    let peer = sender.engine.connect(reader.engine.address()).unwrap();
    finish(peer.ready());
    let large = vec![7; MAX_NOTIFICATION];
    let refused = |taken| Some((taken, peer.notify(&large).err()?));
    let (taken, refusal) = (0..2048).find_map(refused).unwrap();
    assert_eq!(refusal.kind(), ErrorKind::QueueFull);

    // Giving up one wait leaves the others waiting.
    drop(Task::pending(peer.ready().unwrap()));
    let ready = Task::pending(peer.ready().unwrap());
    (0..taken).for_each(|_| drop(next_notification(&reader)));
    ready.join().unwrap();
    peer.notify(&large).unwrap();
}

#[test]
fn cancelling_one_wait_for_room_spares_another_and_a_close_ends_it() {
    let (sender, reader) = (side(&[]), side(&[]));
    let peer = sender.engine.connect(reader.engine.address()).unwrap();
    let large = vec![7; MAX_NOTIFICATION];
    (0..32).for_each(|_| drop(peer.notify(&large).unwrap()));
    let [cancelled, other] = [(); 2].map(|()| peer.ready().unwrap());
    cancelled.cancel();
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    let other = Task::pending(other);
    peer.close().unwrap();
    assert_eq!(other.join().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_buffered_send_says_when_its_buffer_is_free() {
    const LARGE: u64 = 1 << 20;
    let stage = stage!(a_buffered_send_says_when_its_buffer_is_free);
    for path in PATHS {
        let Pair { a, b, ab, ba } = &bed(stage, path).pair();
        let (buffer, inbox) = (a.painted(Pattern::new(0), LARGE), b.blank(LARGE));
        let (large, has_left) = ab.send_buffered(0, &buffer, 0, LARGE).unwrap();
        assert!(!has_left && large.outcome().is_none());
        assert_eq!(finish(ba.receive(0, &inbox, 0, LARGE)), LARGE);
        assert_eq!(finish(Ok(large)), LARGE);

        let mut left_at_once = 0;
        for tag in 1..=50 {
            buffer.write_at(0, &Pattern::new(tag).bytes(0, 999)).unwrap();
            let (send, has_left) = ab.send_buffered(tag, &buffer, 0, 999).unwrap();
            if has_left {
                left_at_once += 1;
                buffer.write_at(0, &[0; 999]).unwrap();
            }
            let inbox = b.blank(2000);
            assert_eq!(finish(ba.receive(tag, &inbox, 0, 2000)), 999);
            Landing::new(Pattern::new(tag), 0, 0, 999).check(&inbox).unwrap();
            assert_eq!(block_on(send).unwrap(), 999);
        }
        assert!(left_at_once > 0);
    }
}

struct Faulty;

impl Wake for Faulty {
    fn wake(self: Arc<Self>) {
        panic!("a bug in the program's executor");
    }
}

#[test]
fn a_waker_that_panics_when_woken_harms_nothing() {
    let stage = stage!(a_waker_that_panics_when_woken_harms_nothing);
    for path in PATHS {
        let bed = bed(stage, path);
        let Pair { a, b, ab, ba } = &bed.pair();
        let other = bed.connect(a, b.engine.address());
        let faulty = Waker::from(Arc::new(Faulty));
        let receive = ab.receive(1, &a.blank(8), 0, 8).unwrap();
        let mut closed = ab.closed();
        assert!(poll_with(&mut &receive, &faulty).is_pending());
        assert!(poll_with(&mut closed, &faulty).is_pending());
        let (received, ended) = (Task::pending(&receive), Task::pending(ab.closed()));

        finish(ba.send_bytes(1, b"ok"));
        assert_eq!(received.join().unwrap(), 2);
        finish(ba.notify(b"still open"));
        ba.close().unwrap();
        assert_eq!(ended.join().cause(), Some(Cause::PeerClosed));
        finish(b.other_end(&other).notify(b"still served"));
    }
}

#[test]
fn a_waker_that_panics_under_the_lock_ends_only_its_connection() {
    static CANNOT_CLONE: RawWakerVTable =
        RawWakerVTable::new(|_| -> RawWaker { panic!("a bug in the program") }, drop, drop, drop);
    // SAFETY: none of its functions uses the pointer.
    let faulty = unsafe { Waker::new(std::ptr::null(), &CANNOT_CLONE) };
    let stage = stage!(a_waker_that_panics_under_the_lock_ends_only_its_connection);
    for path in PATHS {
        let bed = bed(stage, path);
        let Pair { a, b, ab, ba } = &bed.pair();
        let other = bed.connect(a, b.engine.address());
        let receive = |tag| ab.receive(tag, &a.blank(8), 0, 8).unwrap();
        let (innocent, ended) = (Task::pending(receive(1)), Task::pending(ab.closed()));

        let Poll::Ready(outcome) = poll_with(&mut receive(2), &faulty) else { panic!("it hangs") };
        for why in [outcome.unwrap_err(), innocent.join().unwrap_err(), ended.join()] {
            assert_eq!((why.kind(), why.cause()), (ErrorKind::PeerLost, Some(Cause::Bug)), "{why}");
        }
        assert_eq!(block_on(ba.closed()).kind(), ErrorKind::PeerLost);
        finish(b.other_end(&other).notify(b"still served"));
        a.engine.close().unwrap();
    }
}
