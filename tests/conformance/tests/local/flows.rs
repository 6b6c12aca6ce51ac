//! Many TCP flows between two hosts, on a link that caps each of them.

use std::collections::BTreeSet;

use ferrywire_conformance::{Actor, stage};
use ferrywire_test_support::process::eventually;

use crate::hosts::{Host, may_unshare};

const LINK: &str = "rail0";
/// So slow that a busy machine still keeps up with several flows.
const FLOW_MEGABITS: u32 = 40;
const MANY: usize = 4;
const FIRST_PORT: u32 = 40000;
const PORTS: u32 = 256;

/// Gives each port that the host may dial from a class of its own.
fn cap_each_flow(host: &Host) {
    let last_port = FIRST_PORT + PORTS - 1;
    host.run(&format!(
        "echo {FIRST_PORT} {last_port} >/proc/sys/net/ipv4/ip_local_port_range
        tc qdisc add dev {LINK} root handle 1: htb
        for port in $(seq {FIRST_PORT} {last_port}); do
            class=1:$((port - {FIRST_PORT} + 1))
            echo class add dev {LINK} parent 1: classid $class htb rate {FLOW_MEGABITS}mbit
            echo filter add dev {LINK} parent 1: protocol ip prio 1 \
                u32 match ip sport $port 0xffff flowid $class
        done | tc -batch -"
    ));
}

/// The ports of the host's connected sockets that have delivered at least `bytes`, by its kernel.
fn flows(host: &Host, bytes: u64) -> BTreeSet<u16> {
    let flow = |row: &str| {
        let acknowledged = row.split_whitespace().find_map(|it| it.strip_prefix("bytes_acked:"));
        let (_, port) = row.split_whitespace().nth(2)?.rsplit_once(':')?;
        (acknowledged.map_or(0, |it| it.parse().unwrap()) >= bytes).then(|| port.parse().unwrap())
    };
    host.run("ss -HOtin state established").lines().filter_map(flow).collect()
}

fn await_many_flows(host: &Host, apart_from: &BTreeSet<u16>) -> BTreeSet<u16> {
    let mut busy = BTreeSet::new();
    eventually("many flows carry data", || {
        busy = &flows(host, 256 << 10) - apart_from;
        busy.len() >= MANY
    });
    busy
}

fn await_checked_writes(sender: &mut Actor) {
    let mut streamed = || sender.order(&["streamed"]).parse::<u64>().unwrap();
    let before = streamed();
    // More than can have been in flight.
    eventually("further writes have been checked", || streamed() > before + 4);
}

#[test]
fn flows_are_added_under_a_cap_lose_nothing_to_cuts_and_go_when_idle() {
    let stage = stage!(flows_are_added_under_a_cap_lose_nothing_to_cuts_and_go_when_idle);
    if !may_unshare("capped flows") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, LINK, "192.0.2");
    cap_each_flow(&near);
    // A flow is given up after a fifth of the timeout.
    let settings = |listen| [("listen", listen), ("timeout", "10"), ("workers", "3")];
    let mut sender = near.actor(stage, &settings("192.0.2.1:7000"));
    let mut receiver = far.actor(stage, &settings("192.0.2.2:7000"));
    receiver.blank("kv", 8 << 20);
    receiver.order(&["receive-stream", "kv"]);
    assert_eq!(sender.connect("192.0.2.2:7000"), "tcp");
    let first = flows(&near, 0);
    assert_eq!(first.len(), 1, "a new peer has one socket");
    sender.order(&["send-stream", "kv"]);

    // The handshake's socket and two more fall silent. Later, two of their successors are reset.
    let mut cut = BTreeSet::new();
    for (verdict, also) in [("drop", first), ("reject with tcp reset", BTreeSet::new())] {
        let victims: BTreeSet<_> =
            await_many_flows(&near, &cut).into_iter().take(2).chain(also).collect();
        far.run(&format!(
            "nft 'table inet cut {{ chain in {{
                type filter hook input priority 0; tcp sport {victims:?} {verdict};
            }}; }}'"
        ));
        eventually("the cut flows are given up", || flows(&near, 0).is_disjoint(&victims));
        await_checked_writes(&mut sender);
        far.mend();
        cut.extend(victims);
    }
    await_many_flows(&near, &cut);
    await_checked_writes(&mut sender);
    sender.order(&["end-stream"]);

    eventually("the idle peer has one socket", || {
        [&near, &far].iter().all(|host| flows(host, 0).len() == 1)
    });
    receiver.blank("later", 1 << 20);
    sender.round_trip("later");
    assert_eq!(receiver.peers(), 1);
}
