//! Polling, timeouts, futures, threads, back-pressure and flush.

use std::future::Future;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use ferrywire::{Atomic, AtomicOp, Block, ErrorKind};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{Landing, Pattern};

use super::endless;
use super::transfers::there_and_back;
use crate::{Bed, Pair, finish, remote, scattered, whole};

fn block_on<F: Future>(future: F) -> F::Output {
    block_on_while(future, || {})
}

/// The least that an executor does: it polls again only when woken. It calls `pending` before it
/// sleeps.
fn block_on_while<F: Future>(future: F, mut pending: impl FnMut()) -> F::Output {
    struct ChannelWaker(mpsc::Sender<()>);
    impl Wake for ChannelWaker {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        pending();
        woken.recv_timeout(PATIENCE).expect("the future is woken");
    }
}

pub fn a_transfer_ends_whether_polled_awaited_or_left_alone(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(1);
    let len = bed.budget.bytes / 2;
    let source = a.painted(pattern, len);
    for way in ["poll", "await", "leave"] {
        let target = b.blank(len);
        let transfer = ab.write(&source, &remote(ab, &target), &whole(len)).unwrap();
        match way {
            "poll" => eventually("polling ends the transfer", || transfer.is_done()),
            "await" => assert_eq!(block_on(&transfer).unwrap(), len),
            _ => eventually("the background thread ends it", || transfer.outcome().is_some()),
        }
        Landing::new(pattern, 0, 0, len).check(&target).unwrap();
        assert_eq!(transfer.try_wait().unwrap().unwrap(), len);
        assert_eq!(transfer.wait().unwrap(), len);
    }
}

pub fn a_pending_future_is_woken(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let inbox = b.blank(8);
    // Each is sent only once its future has been found pending.
    let mut unsent = Some(b"wake up");
    let notify = || drop(unsent.take().map(|data| ab.notify(data).unwrap()));
    assert_eq!(block_on_while(b.engine.next_notification(), notify).unwrap().data(), b"wake up");
    let mut unsent = Some(b"again");
    let send = || drop(unsent.take().map(|data| ab.send_bytes(1, data).unwrap()));
    assert_eq!(block_on_while(ba.receive(1, &inbox, 0, 8).unwrap(), send).unwrap(), 5);
}

pub fn a_wait_that_times_out_leaves_the_transfer_running(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let receive = ba.receive(1, &b.blank(8), 0, 8).unwrap();
    for limit in [Duration::ZERO, Duration::from_millis(10)] {
        assert_eq!(receive.wait_timeout(limit).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(b.engine.notification(Some(limit)).err().unwrap().kind(), ErrorKind::Timeout);
    }
    assert!(!receive.is_done());
    finish(ab.send_bytes(1, b"late"));
    assert_eq!(finish(Ok(receive)), 4);
}

pub fn many_threads_share_one_peer(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    thread::scope(|scope| {
        for thread in 0..6 {
            let (near, peer, far) = if thread % 2 == 0 { (a, ab, b) } else { (b, ba, a) };
            scope.spawn(move || {
                for round in 0..bed.budget.rounds.div_ceil(16) {
                    let (blocks, len) = scattered(round, 8, bed.budget.bytes / 64 + thread);
                    there_and_back(near, peer, far, &blocks, len);
                }
            });
        }
    });
}

pub fn full_queues_hold_transfers_back_and_fail_none(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(2);
    let count = bed.budget.blocks / 5;
    let step = 200;
    let len = count * step;
    let (source, far) = (a.painted(pattern, len), b.painted(pattern, len));
    let (target, back) = (b.blank(len), a.blank(len));
    let (to, from) = (remote(ab, &target), remote(ab, &far));
    let transfers: Vec<_> = (0..count)
        .map(|index| [Block::new(index * step, index * step, step)])
        .flat_map(|block| [ab.write(&source, &to, &block), ab.read(&back, &from, &block)])
        .collect();
    assert!(transfers.into_iter().all(|transfer| finish(transfer) == step));
    for destination in [&target, &back] {
        Landing::new(pattern, 0, 0, len).check(destination).unwrap();
    }
}

pub fn small_work_does_not_wait_behind_a_huge_transfer(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let len = bed.budget.bytes;
    let local = a.blank(len);
    let bulk = b.blank(len);
    let small = b.words(1);
    let (to_bulk, to_small) = (remote(ab, &bulk), remote(ab, &small));
    for reading in [false, true] {
        let start = if reading { ferrywire::Peer::read } else { ferrywire::Peer::write };
        let huge = start(ab, &local, &to_bulk, &endless(len)).unwrap();
        finish(ab.put(&7u64.to_ne_bytes(), &to_small, 0));
        assert_eq!(finish(ab.atomic(&to_small, 0, Atomic::u64(AtomicOp::Swap(0)))), 7);
        finish(ab.read(&a.blank(8), &to_small, &whole(8)));
        finish(ab.notify(b"ahead"));
        assert_eq!(crate::next_notification(b).data(), b"ahead");
        assert!(huge.outcome().is_none(), "the huge transfer ended first");
        huge.cancel();
        assert_eq!(crate::kind_of(Ok(huge)), ErrorKind::Cancelled);
    }
}

pub fn a_flush_ends_after_everything_before_it(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    finish(ab.flush());
    let pattern = Pattern::new(3);
    let len = bed.budget.bytes / 2;
    let source = a.painted(pattern, len);
    let far = b.painted(pattern, len);
    let counter = b.words(1);
    let (target, back) = (b.blank(len), a.blank(len));
    let [to, from, count] = [&target, &far, &counter].map(|region| remote(ab, region));
    let unmatched = ab.receive(1, &a.blank(8), 0, 8).unwrap();
    let step = len / 16;
    for block in (0..16).map(|index| [Block::new(index * step, index * step, step)]) {
        ab.write(&source, &to, &block).unwrap();
        ab.read(&back, &from, &block).unwrap();
        ab.atomic(&count, 0, Atomic::u64(AtomicOp::Add(1))).unwrap();
    }
    finish(ab.flush());
    assert_eq!(counter.load(0).unwrap(), 16);
    for destination in [&target, &back] {
        Landing::new(pattern, 0, 0, len).check(destination).unwrap();
    }
    assert!(!unmatched.is_done());
}
