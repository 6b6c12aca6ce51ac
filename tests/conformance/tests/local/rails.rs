//! Two TCP rails between two hosts, with either one cut and mended under load.

use ferrywire_conformance::{Actor, Stage, stage};
use ferrywire_test_support::process::eventually;

use crate::hosts::{Host, may_unshare};

const RAILS: [(&str, &str); 2] = [("rail0", "192.0.2"), ("rail1", "198.51.100")];
const MEBIBYTE: u64 = 1 << 20;

fn two_hosts() -> (Host, Host) {
    let (near, far) = (Host::new(), Host::new());
    for (name, network) in RAILS {
        near.link(&far, name, network);
    }
    (near, far)
}

/// Bytes that `interface` has sent, by the kernel's count.
fn sent(host: &Host, interface: &str) -> u64 {
    let table = host.run("cat /proc/net/dev");
    let row = table.lines().find_map(|row| row.trim().strip_prefix(&format!("{interface}:")));
    row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

fn await_traffic(sender: &mut Actor, host: &Host, interfaces: &[&str], when: &str) {
    let mut streamed = || sender.order(&["streamed"]).parse::<u64>().unwrap();
    let (checked, before): (_, Vec<_>) =
        (streamed(), interfaces.iter().map(|i| sent(host, i)).collect());
    eventually(&format!("{interfaces:?} carry checked data {when}"), || {
        streamed() > checked + 16
            && interfaces
                .iter()
                .zip(&before)
                .all(|(name, bytes)| sent(host, name) > bytes + MEBIBYTE)
    });
}

fn survives_either_cut(stage: Stage, listen: [&str; 2]) {
    let (near, far) = two_hosts();
    // A rail is given up after a fifth of the timeout.
    let settings = |listen| [("listen", listen), ("transports", "tcp"), ("timeout", "5")];
    let mut sender = near.actor(stage, &settings(listen[0]));
    let mut receiver = far.actor(stage, &settings(listen[1]));
    receiver.blank("kv", 2 * MEBIBYTE);
    receiver.order(&["receive-stream", "kv"]);
    sender.connect("192.0.2.2:7000");
    sender.order(&["send-stream", "kv"]);
    await_traffic(&mut sender, &near, &["rail0", "rail1"], "at first");
    // The first cut takes the handshake's own socket.
    for (cut, other) in [("rail0", "rail1"), ("rail1", "rail0")] {
        let failovers = sender.order(&["failovers"]);
        far.cut(cut);
        eventually("the failover is counted", || sender.order(&["failovers"]) != failovers);
        await_traffic(&mut sender, &near, &[other], "during the cut");
        far.mend();
        await_traffic(&mut sender, &near, &[cut, other], "after the cut");
    }
    sender.order(&["end-stream"]);
    assert_eq!(receiver.peers(), 1);
    let rails = sender.order(&["rails"]);
    // Each may have several flows.
    for far_end in ["192.0.2.2:7000", "198.51.100.2:7000"] {
        let is_up = |rail: &str| rail.starts_with("true") && rail.ends_with(far_end);
        assert!(rails.split('\t').any(is_up), "{rails}");
    }
}

#[test]
fn a_stream_survives_losing_either_rail_on_wildcards() {
    let stage = stage!(a_stream_survives_losing_either_rail_on_wildcards);
    if may_unshare("TCP rails") {
        survives_either_cut(stage, ["0.0.0.0:0", "0.0.0.0:7000"]);
    }
}

#[test]
fn a_stream_survives_losing_either_rail_on_listed_addresses() {
    let stage = stage!(a_stream_survives_losing_either_rail_on_listed_addresses);
    if may_unshare("TCP rails") {
        survives_either_cut(
            stage,
            ["192.0.2.1:0,198.51.100.1:0", "192.0.2.2:7000,198.51.100.2:7000"],
        );
    }
}

#[test]
fn when_acknowledgements_are_dropped_both_ends_see_the_loss() {
    let stage = stage!(when_acknowledgements_are_dropped_both_ends_see_the_loss);
    if !may_unshare("dropped acknowledgements") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "rail0", "192.0.2");
    let mut writer = near.actor(stage, &[("timeout", "2")]);
    let mut owner = far.actor(stage, &[("listen", "192.0.2.2:0"), ("timeout", "2")]);
    owner.blank("kv", MEBIBYTE);
    writer.connect(&owner.address);
    writer.flood("kv");
    near.run(
        "nft 'table inet deaf { chain in { type filter hook input priority 0; policy drop; }; }'",
    );
    let error = writer.flood_error();
    assert!(error.starts_with("PeerLost") && error.contains(&owner.address), "{error}");
    eventually("the owner sees the loss", || owner.peers() == 0);
}

#[test]
fn a_link_that_comes_up_after_the_connection_was_made_is_used() {
    let stage = stage!(a_link_that_comes_up_after_the_connection_was_made_is_used);
    if !may_unshare("a late link") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "rail0", "192.0.2");
    let mut sender = near.actor(stage, &[("transports", "tcp")]);
    let mut receiver = far.actor(stage, &[("listen", "0.0.0.0:7000")]);
    receiver.blank("kv", 2 * MEBIBYTE);
    receiver.order(&["receive-stream", "kv"]);
    sender.connect("192.0.2.2:7000");
    sender.order(&["send-stream", "kv"]);
    near.link(&far, "rail1", "198.51.100");
    await_traffic(&mut sender, &near, &["rail0", "rail1"], "once both are up");
    sender.order(&["end-stream"]);
}

/// TCP tries again 0.2 s after a loss, and then at 0.6, 1.4, 3, 6.2 and 12.6 s.
#[test]
fn a_cut_shorter_than_the_timeout_loses_nothing_though_tcp_would_retry_only_later() {
    let stage =
        stage!(a_cut_shorter_than_the_timeout_loses_nothing_though_tcp_would_retry_only_later);
    if !may_unshare("a long cut") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "rail0", "192.0.2");
    let mut sender = near.actor(stage, &[("timeout", "10")]);
    let mut receiver = far.actor(stage, &[("listen", "192.0.2.2:7000"), ("timeout", "10")]);
    receiver.blank("kv", 2 * MEBIBYTE);
    receiver.order(&["receive-stream", "kv"]);
    sender.connect("192.0.2.2:7000");
    sender.order(&["send-stream", "kv"]);
    await_traffic(&mut sender, &near, &["rail0"], "at first");
    far.cut("rail0");
    std::thread::sleep(std::time::Duration::from_secs(7));
    far.mend();
    await_traffic(&mut sender, &near, &["rail0"], "after the cut");
    sender.order(&["end-stream"]);
}
