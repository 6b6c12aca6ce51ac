//! What errors tell a program: the peer, the cause and the system's number.

use std::error::Error as _;
use std::io;
use std::net::{TcpListener, TcpStream};

use ferrywire::{Cause, Engine, ErrorKind, Settings};
use ferrywire_conformance::{Pair, finish, remote, stage};
use ferrywire_test_support::process::{PATIENCE, eventually};

use crate::{PATHS, bed, side};

#[test]
fn a_goodbye_and_a_crash_have_different_causes() {
    let stage = stage!(a_goodbye_and_a_crash_have_different_causes);
    for path in PATHS {
        let bed = bed(stage, path);
        let (side, polite) = (bed.first(&[]), bed.second(&[]));
        let mut doomed = bed.actor(&[]);
        let ends = [
            (polite.engine.address(), Cause::PeerClosed),
            (&doomed.address.clone(), Cause::HungUp),
        ];
        let peers = ends.map(|(address, _)| bed.connect(&side, address));
        let receives = peers.each_ref().map(|peer| peer.receive(1, &side.blank(8), 0, 8).unwrap());
        polite.engine.close().unwrap();
        doomed.process.kill();
        for ((peer, receive), (address, cause)) in peers.iter().zip(receives).zip(ends) {
            let running = receive.wait_timeout(PATIENCE).unwrap_err();
            for error in [running, peer.error().unwrap(), peer.notify(b"").unwrap_err()] {
                let told = (error.kind(), error.cause(), error.peer());
                assert_eq!(told, (ErrorKind::PeerLost, Some(cause), Some(address)), "{error}");
            }
        }
    }
}

#[test]
fn a_frozen_peer_is_silent() {
    let stage = stage!(a_frozen_peer_is_silent);
    let bed = bed(stage, PATHS[2]);
    let mut frozen = bed.actor(&[]);
    let side = bed.first(&[("timeout", "3")]);
    let peer = bed.connect(&side, &frozen.address);
    frozen.process.stop();
    eventually("the peer is lost", || peer.is_closed());
    assert_eq!(peer.error().unwrap().cause(), Some(Cause::Silent));
}

#[test]
fn errors_of_a_living_peer_name_it_and_a_callers_own_do_not() {
    let stage = stage!(errors_of_a_living_peer_name_it_and_a_callers_own_do_not);
    for path in PATHS {
        let Pair { a, b, ab, .. } = &bed(stage, path).pair();
        let region = b.blank(8);
        let target = remote(ab, &region);
        region.close().unwrap();
        let receive = ab.receive(1, &a.blank(8), 0, 8).unwrap();
        let closed = ab.put(b"x", &target, 0).and_then(|put| put.wait_timeout(PATIENCE));
        for (error, kind) in [
            (ab.region("missing").unwrap_err(), ErrorKind::NotFound),
            (receive.wait_timeout(Default::default()).unwrap_err(), ErrorKind::Timeout),
            (closed.unwrap_err(), ErrorKind::Closed),
        ] {
            let told = (error.kind(), error.peer(), error.cause(), error.raw_os_error());
            assert_eq!(told, (kind, Some(b.engine.address()), None, None), "{error}");
        }
        assert_eq!(a.blank(8).write_at(8, b"x").unwrap_err().peer(), None);
    }
}

#[test]
fn the_systems_refusals_keep_their_numbers() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap().to_string();
    let error = Engine::new(Settings::new().listen(&taken)).unwrap_err();
    assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::System, Some(libc::EADDRINUSE)));
    assert!(error.source().unwrap().is::<io::Error>());
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::AddrInUse);

    // A port that this test holds, and on which nothing listens.
    let socket = TcpStream::connect(&taken).unwrap();
    let deaf = socket.local_addr().unwrap().to_string();
    let error = side(&[]).engine.connect(&deaf).unwrap_err();
    let told = (error.cause(), error.peer(), error.raw_os_error());
    assert_eq!(told, (Some(Cause::Unreachable), Some(&*deaf), Some(libc::ECONNREFUSED)), "{error}");
}

#[test]
fn memory_is_busy_while_a_peer_is_inside_a_copy() {
    let stage = stage!(memory_is_busy_while_a_peer_is_inside_a_copy);
    let Pair { a, b, ab, ba } = &bed(stage, PATHS[1]).pair();
    let region = b.blank(8);
    let target = remote(ab, &region);
    finish(ab.put(b"x", &target, 0));
    let inside = target.window().unwrap().gate().enter().unwrap();
    for error in [region.close().unwrap_err(), ba.close().unwrap_err()] {
        let told = (error.kind(), error.cause(), error.peer());
        assert_eq!(told, (ErrorKind::Timeout, Some(Cause::MemoryBusy), Some(a.engine.address())));
    }
    drop(inside);
    region.close().unwrap();
    ba.close().unwrap();
}
