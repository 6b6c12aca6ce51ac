//! Listening, advertising, and agreeing on a transport.

use ferrywire::{Engine, ErrorKind, Settings};
use ferrywire_conformance::cases::transfers::there_and_back;
use ferrywire_conformance::{scattered, stage};

use crate::hosts::{Host, may_unshare};
use crate::side;

fn port_of(address: &str) -> &str {
    address.rsplit_once(':').unwrap().1
}

#[test]
fn ipv4_ipv6_and_host_names_all_carry_data() {
    let (blocks, len) = scattered(1, 8, 50_000);
    let forms = [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("127.0.0.1:0", "127.0.0.1", "localhost"),
        ("[::1]:0", "[::1]", "[::1]"),
        ("::1", "[::1]", "[::1]"),
    ];
    for transport in ["shm", "tcp"] {
        let near = side(&[("transports", transport)]);
        for (listen, advertised, dialled) in forms {
            let far = side(&[("listen", listen)]);
            let port = port_of(far.engine.address());
            assert_ne!(port, "0");
            assert_eq!(far.engine.address(), format!("{advertised}:{port}"));
            let peer = near.engine.connect(&format!("{dialled}:{port}")).unwrap();
            assert_eq!((peer.address(), peer.transport()), (far.engine.address(), transport));
            assert_eq!(far.other_end(&peer).address(), near.engine.address());
            there_and_back(&near, &peer, &far, &blocks, len);
        }
        let by_name = side(&[("listen", "localhost:0")]);
        let peer = near.engine.connect(by_name.engine.address()).unwrap();
        there_and_back(&near, &peer, &by_name, &blocks, len);
    }
}

#[test]
fn a_port_in_use_is_named() {
    let first = side(&[]);
    let error = Engine::new(Settings::new().listen(first.engine.address())).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(error.to_string().contains(first.engine.address()), "{error}");
}

#[test]
fn an_address_beyond_loopback_needs_a_token_or_consent() {
    for listen in ["0.0.0.0:0", "[::]:0", "127.0.0.1:0,0.0.0.0:0"] {
        let error = Engine::new(Settings::new().listen(listen)).err().unwrap();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(text.contains("token") && text.contains("insecure"), "{text}");
    }
}

#[test]
fn only_the_given_address_is_bound_and_no_wildcard_is_advertised() {
    let stage = stage!(only_the_given_address_is_bound_and_no_wildcard_is_advertised);
    if !may_unshare("bound and advertised addresses") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "eth0", "192.0.2");
    near.link(&far, "eth1", "198.51.100");
    let mut dialler = near.actor(stage, &[]);

    for listen in ["127.0.0.1:0", "198.51.100.2:0"] {
        let owner = far.actor(stage, &[("listen", listen)]);
        let elsewhere = format!("192.0.2.2:{}", port_of(&owner.address));
        let error = dialler.try_order(&["connect", &elsewhere]).unwrap_err();
        assert!(error.starts_with("PeerLost") && error.contains(&elsewhere), "{error}");
    }
    let wildcard = far.actor(stage, &[("listen", "0.0.0.0:0")]);
    assert_eq!(dialler.connect(&wildcard.address), "tcp", "{}", wildcard.address);
    let advertised = far.actor(stage, &[("listen", "0.0.0.0:7000"), ("advertise", "198.51.100.2")]);
    assert_eq!(advertised.address, "198.51.100.2:7000");
    dialler.connect(&advertised.address);

    let open = far.actor(stage, &[("listen", "192.0.2.2:0"), ("token", ""), ("insecure", "true")]);
    near.actor(stage, &[("token", "")]).connect(&open.address);
}

#[test]
fn the_first_common_transport_is_taken_and_none_fails_showing_both_lists() {
    let cases = [("auto", "auto", "shm"), ("tcp,shm", "shm,tcp", "tcp"), ("shm,tcp", "tcp", "tcp")];
    for (dialler, acceptor, expected) in cases {
        let (near, far) = (side(&[("transports", dialler)]), side(&[("transports", acceptor)]));
        let peer = near.engine.connect(far.engine.address()).unwrap();
        assert_eq!([peer.transport(), far.other_end(&peer).transport()], [expected; 2]);
    }
    let (near, far) = (side(&[("transports", "shm")]), side(&[("transports", "tcp")]));
    for (dialler, acceptor) in [(&near, &far), (&far, &near)] {
        let error = dialler.engine.connect(acceptor.engine.address()).err().unwrap();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(text.contains("shm") && text.contains("tcp"), "{text}");
        assert!(acceptor.engine.peers().is_empty());
    }
}
