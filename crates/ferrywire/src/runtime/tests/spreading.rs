//! One peer's rails on several workers.

use ferrywire_sys::sync::lock;

use super::nics::{PORTS, WINDOW};
use super::{Host, LEN, Pair, eventually};

const WORKERS: usize = 3;

/// Writes until all the workers of each host have been inside links at the same moment. So none of
/// them needed the session's lock there.
fn write_until_spread(pair: &Pair, hosts: &[&Host]) {
    hosts.iter().for_each(|host| host.nics.change(|state| state.awaited_inside = WORKERS));
    let mut rounds = 0..;
    eventually("every worker is inside a link", || {
        let round = rounds.next().unwrap();
        pair.finish(&pair.write(round), round);
        hosts.iter().all(|host| host.nics.look(|state| state.most_inside == WORKERS))
    });
}

fn await_rest(host: &Host) {
    let peers = host.engine.node.peers();
    eventually("the connection is cold", || peers.iter().all(|it| !it.is_spread() && !it.is_hot()));
}

#[test]
fn streams_are_spread_at_both_ends_and_gathered_when_idle() {
    let [writer, owner] = [(); 2].map(|()| Host::new(WORKERS, false));
    let pair = Pair::new(&writer, &owner);
    for _ in 0..200 {
        pair.peer.put(&[7; 8], &pair.remote, 0).unwrap().wait().unwrap();
    }
    for host in [&writer, &owner] {
        assert_eq!(lock(&host.engine.node.threads).len(), 1, "small writes need one worker");
    }
    write_until_spread(&pair, &[&writer, &owner]);
    [&writer, &owner].into_iter().for_each(await_rest);
    // Whoever had a rail last, it is still served.
    pair.finish(&pair.write(1 << 20), 1 << 20);
}

#[test]
fn native_posts_are_spread() {
    let [writer, owner] = [(); 2].map(|()| Host::new(WORKERS, true));
    let pair = Pair::new(&writer, &owner);
    write_until_spread(&pair, &[&writer]);
    await_rest(&writer);
    assert_eq!(lock(&owner.engine.node.threads).len(), 1, "the owner's CPU has nothing to do");
}

#[test]
fn a_flow_that_takes_nothing_holds_up_no_other() {
    let [writer, owner] = [(); 2].map(|()| Host::new(WORKERS, false));
    let pair = Pair::new(&writer, &owner);
    write_until_spread(&pair, &[&writer]);
    for port in 0..PORTS {
        writer.nics.change(|state| (state.stalled, state.sent) = (Some(port), [0; PORTS]));
        let write = pair.write(port as u64);
        eventually("the other flows have carried all but its window", || {
            writer.nics.look(|state| state.sent.iter().sum::<u64>()) >= LEN as u64 - 2 * WINDOW
        });
        writer.nics.change(|state| state.stalled = None);
        pair.finish(&write, port as u64);
    }
}

#[test]
fn no_helper_lands_a_byte_once_the_region_is_closed() {
    let [writer, owner] = [(); 2].map(|()| Host::new(WORKERS, false));
    let pair = Pair::new(&writer, &owner);
    write_until_spread(&pair, &[&owner]);
    let mut memory = vec![0u8; LEN];
    let blocks = [crate::Block::new(0, 0, LEN as u64); 64];
    let write = owner.engine.with_borrowed("lent", &mut memory, crate::Access::ReadWrite, |_| {
        let remote = pair.peer.region("lent").unwrap();
        // The links stay slow from here on.
        owner.nics.change(|state| (state.most_inside, state.awaited_inside) = (0, usize::MAX));
        let write = pair.peer.write(&pair.source, &remote, &blocks).unwrap();
        eventually("helpers are landing it", || owner.nics.look(|state| state.most_inside > 1));
        write
    });
    memory.fill(0);
    drop(write.unwrap().wait());
    assert!(memory.iter().all(|&byte| byte == 0));
}
