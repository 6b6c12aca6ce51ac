//! Peers in other processes that die, freeze, restart and fork.

use std::thread;
use std::time::{Duration, Instant};

use ferrywire::{ErrorKind, Peer, Region, Result, Transfer};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{Pattern, blank};

use super::{assert_stays_blank, close_patiently, endless};
use crate::{Actor, Bed, Side, finish, kind_of, whole};

/// The promised second, and time for a busy machine to run the threads involved. The engines'
/// `timeout` is far longer, so it cannot be what ends the wait.
const PROMPTLY: Duration = Duration::from_secs(5);

/// An actor with a region "kv", a connection to it, and a source for that region.
fn dial_actor(bed: &Bed, side: &Side) -> (Actor, Peer, Region) {
    let mut actor = bed.actor(&[]);
    let len = bed.budget.bytes / 2;
    actor.blank("kv", len);
    let peer = bed.connect(side, &actor.address);
    (actor, peer, side.painted(Pattern::new(1), len))
}

fn write_to(peer: &Peer, source: &Region) -> Result<Transfer> {
    peer.write(source, &peer.region("kv")?, &whole(source.len()))
}

/// An actor that keeps writing a region of `side`; that region; and the actor as `side` sees it.
fn flooded(bed: &Bed, side: &Side) -> (Actor, Region, Peer) {
    let mut actor = bed.actor(&[]);
    let target = side.blank(bed.budget.bytes / 2);
    assert_eq!(actor.connect(side.engine.address()), bed.transport());
    actor.flood(target.name());
    (actor, target, side.engine.peers().pop().unwrap())
}

#[track_caller]
fn assert_lost(transfer: &Transfer, address: &str) {
    let error = transfer.wait_timeout(PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    assert!(error.to_string().contains(address), "{error} does not name {address}");
}

pub fn a_killed_peer_fails_its_transfers_promptly_and_may_restart(bed: &Bed) {
    let side = bed.first(&[]);
    let (mut actor, peer, source) = dial_actor(bed, &side);
    let old = peer.region("kv").unwrap();
    let back = side.blank(source.len());
    finish(write_to(&peer, &source));
    let transfers = [
        peer.write(&source, &old, &endless(source.len())),
        peer.read(&back, &old, &endless(source.len())),
        peer.receive(1, &side.blank(8), 0, 8),
        peer.flush(),
    ];
    super::endings::await_first_bytes(&back);
    actor.process.kill();
    let killed = Instant::now();
    for transfer in transfers {
        assert_lost(&transfer.unwrap(), &actor.address);
    }
    assert!(killed.elapsed() < PROMPTLY, "took {:?}", killed.elapsed());
    blank(&back).unwrap();
    assert!(peer.is_closed() && side.engine.peers().is_empty());

    let mut reborn = bed.actor(&[("listen", &actor.address)]);
    reborn.blank("kv", source.len());
    assert_eq!(kind_of(peer.write(&source, &old, &whole(source.len()))), ErrorKind::PeerLost);
    let fresh = bed.connect(&side, &actor.address);
    assert_eq!(kind_of(fresh.write(&source, &old, &whole(source.len()))), ErrorKind::Invalid);
    assert!(reborn.is_blank("kv") && crate::all_blank(&back));
    finish(write_to(&fresh, &source));
    reborn.check("kv", 1);
}

pub fn a_frozen_peer_is_lost_after_the_timeout_and_a_busy_one_is_not(bed: &Bed) {
    let timeout = bed.short_timeout();
    let side = bed.first(&[("timeout", &timeout)]);
    let healthy = bed.second(&[]);
    let (mut actor, frozen, source) = dial_actor(bed, &side);
    let (busy, idle) = [(); 2].map(|()| bed.connect(&side, healthy.engine.address())).into();
    let target = crate::remote(&busy, &healthy.blank(source.len()));
    let long = busy.write(&source, &target, &endless(source.len())).unwrap();

    actor.process.stop();
    let stopped = Instant::now();
    // A NIC or a mapping serves a frozen owner's memory, but a notification needs its engine.
    let stalled = frozen.notify(b"anyone there?").unwrap();
    finish(idle.notify(b"not held up"));
    assert_lost(&stalled, &actor.address);
    let waited = stopped.elapsed();
    assert!(
        waited > bed.budget.silence / 3 && waited < bed.budget.silence + PROMPTLY,
        "{waited:?}"
    );

    thread::sleep((bed.budget.silence * 5 / 4).saturating_sub(waited));
    long.cancel();
    assert_eq!(kind_of(Ok(long)), ErrorKind::Cancelled);
    finish(idle.notify(b"still connected"));
    actor.process.resume();
    eventually("the woken end sees the loss too", || actor.peers() == 0);
}

/// Freezes a writer, calls `close`, refills the region and wakes the writer. Gives its error.
fn close_on_frozen_writer(
    bed: &Bed,
    close: fn(&Peer, &Region) -> Result<()>,
) -> (Side, Actor, String) {
    let side = bed.first(&[]);
    let (mut actor, target, writer) = flooded(bed, &side);
    actor.process.stop();
    if let Err(error) = close(&writer, &target) {
        // The one exception: frozen inside a copy into memory that it maps.
        assert!(bed.is_mapped() && error.kind() == ErrorKind::Timeout, "{error}");
        assert!(error.to_string().contains(&actor.address), "{error} does not name the peer");
        actor.process.resume();
        close_patiently(|| close(&writer, &target));
    }
    blank(&target).unwrap();
    actor.process.resume();
    let error = actor.flood_error();
    assert_stays_blank(bed, &target);
    (side, actor, error)
}

pub fn a_frozen_writer_that_is_closed_lands_nothing_on_waking(bed: &Bed) {
    let (side, mut actor, error) = close_on_frozen_writer(bed, |peer, _| peer.close());
    assert!(error.starts_with("PeerLost"), "{error}");
    actor.connect(side.engine.address());
    actor.round_trip(side.blank(5000).name());
}

pub fn a_frozen_writers_stale_key_fails_only_its_own_transfers(bed: &Bed) {
    let (side, mut actor, error) = close_on_frozen_writer(bed, |_, region| region.close());
    assert!(error.starts_with("Closed"), "{error}");
    actor.round_trip(side.blank(5000).name());
}

pub fn a_forked_child_neither_harms_its_parent_nor_hides_its_death(bed: &Bed) {
    let side = bed.first(&[]);
    let (mut actor, target, parent) = flooded(bed, &side);
    actor.order(&["fork"]);
    blank(&target).unwrap();
    super::endings::await_first_bytes(&target);
    actor.round_trip(side.blank(5000).name());
    assert!(side.engine.try_notification().unwrap().is_none());

    let orphan: i32 = actor.order(&["fork-and-linger"]).parse().unwrap();
    let waiting = parent.receive(1, &side.blank(8), 0, 8).unwrap();
    actor.process.kill();
    let outcome = waiting.wait_timeout(PROMPTLY);
    // The writer may have died inside a copy, and the orphan must not keep that open either.
    let closed = target.close();
    // SAFETY: no memory is involved; the orphan sleeps for longer than the waits above.
    unsafe { libc::kill(orphan, libc::SIGKILL) };
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
    closed.unwrap();
}

pub fn connections_leak_nothing_and_idle_ones_cost_no_cpu(bed: &Bed) {
    // A further worker may start at any time, and would look like a leak.
    let settings = [("workers", "1")];
    let (mut dialler, mut acceptor) = (bed.first_actor(&settings), bed.actor(&settings));
    acceptor.blank("kv", 5000);
    // One connection stays open, so that whatever is made on first use is already counted.
    dialler.connect(&acceptor.address);
    dialler.round_trip("kv");
    dialler.cycle(&acceptor.address, "kv", 2);
    let before = [dialler.census(), acceptor.census()];
    dialler.cycle(&acceptor.address, "kv", bed.budget.cycles);
    for (actor, census) in [&dialler, &acceptor].into_iter().zip(before) {
        census.assert_returns(actor.process.id());
    }

    dialler.process.say("await-message");
    acceptor.process.say("await-notification");
    let span = bed.budget.silence / 3;
    eventually("blocked engines use under 2% of a core", || {
        let before = [dialler.census(), acceptor.census()];
        thread::sleep(span);
        let after = [dialler.census(), acceptor.census()];
        let spent = [0, 1].map(|end| after[end].cpu_time - before[end].cpu_time);
        eprintln!("the two ends spent {spent:?} of {span:?}");
        spent.iter().all(|&time| time < span / 50)
    });
}

pub fn a_process_exits_cleanly_in_mid_transfer(bed: &Bed) {
    let side = bed.first(&[]);
    let (mut actor, _target, peer) = flooded(bed, &side);
    actor.process.say("exit");
    let status = actor.process.wait(PATIENCE);
    assert!(status.success(), "{status}");
    eventually("the exit is noticed", || peer.is_closed());
}
