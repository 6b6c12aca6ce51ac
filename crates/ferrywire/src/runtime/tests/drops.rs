//! Links whose drop takes as long as a test likes.

use std::thread;

use super::{Host, PATIENCE, Pair, eventually};
use crate::{ErrorKind, Transfer};

const STALLED: usize = 1;

/// A write some of which a NIC of `writer` has, and never completes.
fn stuck_write(writer: &Host, pair: &Pair) -> Transfer {
    writer.nics.change(|state| state.stalled = Some(STALLED));
    let write = pair.write(1);
    eventually("the port has a post", || writer.nics.look(|state| state.sent[STALLED] > 0));
    write
}

/// Returns once `host` is inside a drop, and its only worker has since served another peer.
fn serve_another_during_a_drop(host: &Host) {
    eventually("a link is being dropped", || host.nics.look(|state| state.held_drops > 0));
    let other = Host::new(1, true);
    let peer = other.engine.connect(host.engine.address()).unwrap();
    for _ in 0..20 {
        peer.notify(b"awake?").unwrap().wait_timeout(PATIENCE).unwrap();
    }
    // It takes each session's lock.
    host.engine.totals();
}

#[test]
fn closing_a_peer_and_its_transfers_wait_for_the_drop_and_nothing_else_does() {
    let [writer, owner] = [(); 2].map(|()| Host::new(1, true));
    let pair = Pair::new(&writer, &owner);
    let write = stuck_write(&writer, &pair);
    writer.nics.change(|state| state.holds_drops = true);
    let peer = pair.peer.clone();
    let closing = thread::spawn(move || peer.close());
    eventually("the connection has ended", || pair.peer.is_closed());
    let waiting = thread::spawn(move || write.wait());
    writer.nics.change(|state| state.stalled = None);
    serve_another_during_a_drop(&writer);
    assert!(!closing.is_finished() && !waiting.is_finished());

    writer.nics.change(|state| state.holds_drops = false);
    closing.join().unwrap().unwrap();
    assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn closing_a_region_waits_for_the_drop_of_a_link_that_uses_it() {
    let [writer, owner] = [(); 2].map(|()| Host::new(1, true));
    let pair = Pair::new(&writer, &owner);
    let write = stuck_write(&writer, &pair);
    writer.nics.change(|state| state.holds_drops = true);
    let source = pair.source;
    let closing = thread::spawn(move || source.close());
    eventually("the link is given up", || writer.nics.look(|state| state.held_drops > 0));
    writer.nics.change(|state| state.stalled = None);
    serve_another_during_a_drop(&writer);
    assert!(!closing.is_finished() && write.outcome().is_none());

    writer.nics.change(|state| state.holds_drops = false);
    closing.join().unwrap().unwrap();
    assert_eq!(write.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_failed_rail_is_replayed_only_once_both_ends_have_dropped_it() {
    for slow_end in 0..2 {
        let hosts = [(); 2].map(|()| Host::new(1, true));
        let [writer, owner] = &hosts;
        let pair = Pair::new(writer, owner);
        let write = stuck_write(writer, &pair);
        hosts[slow_end].nics.change(|state| state.holds_drops = true);
        writer.nics.change(|state| state.failing = Some(STALLED));
        eventually("the link has failed", || writer.nics.look(|state| state.failing.is_none()));
        writer.nics.change(|state| state.stalled = None);
        serve_another_during_a_drop(&hosts[slow_end]);
        assert_eq!(pair.peer.stats().counters.failovers, 0);
        assert!(write.outcome().is_none());

        hosts[slow_end].nics.change(|state| state.holds_drops = false);
        pair.finish(&write, 1);
        assert_eq!(pair.peer.stats().counters.failovers, 1);
    }
}
