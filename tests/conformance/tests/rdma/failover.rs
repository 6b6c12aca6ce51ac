//! Rails that fail and return under a stream of transfers.

use ferrywire::{ErrorKind, Peer};
use ferrywire_conformance::{Bed, Provider, remote, whole};
use ferrywire_test_support::process::{PATIENCE, eventually};

use crate::network::{Netem, Undo, configure, down, without_ipv4};
use crate::traffic::Traffic;
use crate::{one_rail, vm_test};

fn two_rails(transport: &'static str) -> Provider {
    Provider::new(transport).devices("rxe0,rxe2", "rxe1,rxe3")
}

/// Whether a link whose name has all these words is up.
fn is_up(peer: &Peer, words: &[&str]) -> bool {
    peer.stats()
        .rails
        .iter()
        .any(|rail| rail.up && words.iter().all(|word| rail.name.contains(word)))
}

fn either_rail_goes_down_and_returns(bed: &Bed) {
    let pair = bed.pair();
    Traffic::during(&pair, |traffic| {
        traffic.crosses(&[0, 1]);
        for (rail, device) in [(0, "rxe0"), (1, "rxe2")] {
            let failovers = pair.ab.stats().counters.failovers;
            let outage = down(rail);
            traffic.until("the rail is given up", || !is_up(&pair.ab, &[device]));
            traffic.goes_on();
            traffic.crosses(&[1 - rail]);
            assert!(pair.ab.stats().counters.failovers > failovers);
            drop(outage);
            traffic.crosses(&[0, 1]);
        }
    });
    assert_eq!(pair.ab.stats().transport, bed.transport());
}
vm_test!(either_rail_goes_down_and_returns, two_rails("rc"));

fn so_do_unreliable_rails(bed: &Bed) {
    either_rail_goes_down_and_returns(bed);
}
vm_test!(so_do_unreliable_rails, two_rails("uc"));

fn a_rail_that_drops_everything_without_an_event_is_left_and_rejoined(bed: &Bed) {
    let pair = bed.pair();
    Traffic::during(&pair, |traffic| {
        traffic.crosses(&[0, 1]);
        let outage = Netem::new("loss 100%");
        traffic.until("the NIC's retries run out", || pair.ab.stats().counters.failovers > 0);
        traffic.goes_on();
        drop(outage);
        traffic.crosses(&[0, 1]);
    });
}
vm_test!(a_rail_that_drops_everything_without_an_event_is_left_and_rejoined, two_rails("rc"));

fn with_every_rail_gone_tcp_carries_on_where_it_is_allowed(bed: &Bed) {
    let pair = bed.pair_with(&[("transports", "rc,tcp")]);
    Traffic::during(&pair, |traffic| {
        traffic.crosses(&[0]);
        let outage = down(0);
        traffic.until("tcp takes over", || pair.ab.stats().transport == "tcp");
        traffic.goes_on();
        drop(outage);
        traffic.until("rc takes over again", || pair.ab.stats().transport == "rc");
        traffic.crosses(&[0]);
    });
}
vm_test!(with_every_rail_gone_tcp_carries_on_where_it_is_allowed, one_rail("rc"));

fn a_named_transport_is_never_left_and_its_loss_names_the_port(bed: &Bed) {
    let pair = bed.pair_with(&[("timeout", &bed.short_timeout())]);
    let (source, target) = (pair.a.blank(4096), pair.b.blank(4096));
    let there = remote(&pair.ab, &target);
    let _outage = down(0);
    let write = pair.ab.write(&source, &there, &whole(4096));
    let error = write.and_then(|write| write.wait_timeout(PATIENCE)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    for part in [pair.b.engine.address(), "rxe0:1", "192.0.2.1", "rxe1:1", "192.0.2.2"] {
        assert!(error.to_string().contains(part), "{part} is not in: {error}");
    }
}
vm_test!(a_named_transport_is_never_left_and_its_loss_names_the_port, one_rail("rc"));

/// As in a pod: the port's address is on a macvlan, and comes back in another slot after a flap.
fn a_gid_that_moves_to_another_slot_is_found_again(bed: &Bed) {
    let _bare = without_ipv4('a');
    let plug = "link add pod link rail0a type macvlan mode bridge; link set pod addrgenmode none; \
                link set pod up; address add 192.0.2.7/24 dev pod";
    let _pod = Undo::after("ip", plug, "link del pod");
    let slot_of = |gid: &str| {
        let read = |slot| {
            std::fs::read_to_string(format!("/sys/class/infiniband/rxe0/ports/1/gids/{slot}"))
        };
        (0..16).find(|&slot| read(slot).is_ok_and(|text| text.trim().ends_with(gid)))
    };
    let slot = || slot_of("ffff:c000:0207");
    eventually("the GID appears", || slot().is_some());
    let pair = bed.pair();
    let first = slot().unwrap();
    Traffic::during(&pair, |traffic| {
        traffic.goes_on();
        assert!(is_up(&pair.ab, &[&format!("(GID {first}, 192.0.2.7)")]));
        configure("ip", "address del 192.0.2.7/24 dev pod");
        traffic.until("the links end", || !is_up(&pair.ab, &["192.0.2.7"]));
        configure("ip", "address add 169.254.0.1/16 dev pod; address add 192.0.2.7/24 dev pod");
        traffic.until("the GID returns", || slot().is_some());
        let second = slot().unwrap();
        assert_ne!(first, second);
        // This connection may have moved to the link-local GID meanwhile, and stays there.
        traffic.until("a new connection uses it", || {
            let peer = bed.connect(&pair.a, pair.b.engine.address());
            is_up(&peer, &[&format!("(GID {second}, 192.0.2.7)")])
        });
        traffic.goes_on();
    });
}
// Soft-RoCE takes packets for a macvlan only from its own device.
vm_test!(
    a_gid_that_moves_to_another_slot_is_found_again,
    Provider::new("rc").devices("rxe0", "rxe0")
);
