//! The ports that the libraries open serve their link's other end alone.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::role;
use ferrywire_transport::{Link, Options, Result};

use crate::pair::{Pair, listeners, memory, route, spin_until};
use crate::setup::{Library, named, open, open_nics};
use crate::simulated;

fn read_byte(link: &mut dyn Link) -> Result<Option<u8>> {
    let mut byte = [0];
    link.poll()?;
    // SAFETY: there is no body.
    Ok((unsafe { link.receive(&[], &mut byte) }? == 1).then_some(byte[0]))
}

// An offer is answered twice, so the end that is left over knows the link's address and tags.
role!(ANSWERED_TWICE, |parent| {
    let transport = open(named()).unwrap();
    let route = route(&*transport, 0);
    let (half, offer) = transport.offer(&route).unwrap();
    let (mut stranger, _) = transport.answer(&route, &offer).unwrap();
    let (mut far, answer) = transport.answer(&route, &offer).unwrap();
    let mut near = half.complete(&answer).unwrap();
    // SAFETY: there are no bodies.
    assert_eq!(unsafe { stranger.send(b"s", &[]) }.unwrap(), 1);
    let (mut turns, mut heard) = (0, Ok(None));
    spin_until(|| {
        turns += 1;
        if turns == 2000 {
            // SAFETY: as above.
            assert_eq!(unsafe { far.send(b"p", &[]) }.unwrap(), 1);
        }
        let _ = (stranger.poll(), far.poll());
        heard = read_byte(&mut *near);
        !matches!(heard, Ok(None))
    });
    parent.say(heard.map_or_else(|error| error.to_string(), |it| char::from(it.unwrap()).into()));
});

mod no_message_is_taken_from_a_third_end {
    use super::*;

    fn check(library: Library) {
        let heard = Child::spawn(library.command(ANSWERED_TWICE)).hear();
        match library {
            Library::Ucx(_) => assert!(heard.contains("besides the peer"), "{heard}"),
            _ => assert_eq!(heard, "p"),
        }
    }

    crate::on_each! { check:
        libfabric_tcp Libfabric("tcp"),
        simulated_efa Simulated("efa"),
        ucx_tcp Ucx("tcp"),
    }
}

role!(CALLED_AHEAD_OF_THE_PEER, |parent| {
    let transport = open(named()).unwrap();
    let route = route(&*transport, 0);
    let (half, offer) = transport.offer(&route).unwrap();
    let offerers = listeners();
    let (mut far, answer) = transport.answer(&route, &offer).unwrap();
    let port = listeners().into_iter().find(|port| !offerers.contains(port)).unwrap();
    let _stranger = TcpStream::connect(port).unwrap();
    for _ in 0..2000 {
        far.poll().unwrap();
    }
    let near = half.complete(&answer).unwrap();
    far.confirm(&near.confirmation().unwrap());
    let mut outcome = Ok(0);
    spin_until(|| {
        outcome = far.poll();
        outcome.is_err()
    });
    parent.say(outcome.unwrap_err());
});

#[test]
fn a_caller_who_is_ahead_of_the_peer_does_not_take_its_place_in_ucx() {
    let heard = Child::spawn(Library::Ucx("tcp").command(CALLED_AHEAD_OF_THE_PEER)).hear();
    assert!(heard.contains("besides the peer"), "{heard}");
}

role!(LINKED, |parent| {
    let transport = open(named()).unwrap();
    let mut pair = Pair::new(&*transport, &*transport);
    for _ in 0..2 {
        pair.carry(b"hello", &[], &[]);
        pair.swap();
    }
    // On loopback, an open port has accepted by the time that `connect` returns.
    let accepts =
        |port: &SocketAddr| TcpStream::connect_timeout(port, Duration::from_millis(50)).is_ok();
    let ports = listeners();
    parent.say(format!("{} of {}", ports.iter().filter(|it| accepts(it)).count(), ports.len()));
    pair.carry(b"still here", &[], &[]);
});

mod a_port_accepts_nobody_once_its_link_is_up {
    use super::*;

    fn check(library: Library) {
        let mut child = Child::spawn(library.command(LINKED));
        assert_eq!(child.hear(), "0 of 2");
        child.finish();
    }

    crate::on_each! { check: libfabric_tcp Libfabric("tcp"), ucx_tcp Ucx("tcp"), }
}

role!(CALLED_IN_SILENCE, |parent| {
    let transport = open(named()).unwrap();
    let mut pair = Pair::new(&*transport, &*transport);
    let callers: Vec<_> =
        listeners().iter().map(|port| TcpStream::connect(port).unwrap()).collect();
    for _ in 0..10 {
        assert_eq!((pair.near.poll().unwrap(), pair.far.poll().unwrap()), (0, 0));
    }
    drop(pair);
    for mut caller in &callers {
        caller.set_read_timeout(Some(PATIENCE / 2)).unwrap();
        let end = caller.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    parent.say(callers.len());
});

/// In libfabric 1.17, `net` is what later releases call `tcp`.
#[test]
fn a_caller_who_says_nothing_does_not_outlast_the_link() {
    assert_eq!(Child::spawn(Library::Libfabric("net").command(CALLED_IN_SILENCE)).hear(), "2");
}

role!(WILDCARDS, |parent| {
    let on = |interface: &str| {
        open(Options { interface: interface.parse().unwrap(), ..named() }).unwrap()
    };
    let (all, one) = (on("0.0.0.0"), on("127.0.0.1"));
    // Which end's connection UCX keeps depends on their ports.
    for (near, far) in [(&all, &all), (&all, &one), (&one, &all)].repeat(4) {
        Pair::new(&**near, &**far).carry(b"hello", &[], &[]);
    }
    parent.say("passed");
});

#[test]
fn ucx_admits_the_peer_however_many_ports_each_end_has() {
    assert_eq!(Child::spawn(Library::Ucx("tcp").command(WILDCARDS)).hear(), "passed");
}

role!(OFFERER, |parent| {
    let transport = open(named()).unwrap();
    let _half = transport.offer(&route(&*transport, 0)).unwrap();
    parent.say(format!("{:?}", listeners().iter().map(SocketAddr::ip).collect::<Vec<_>>()));
});

#[test]
fn no_ucx_variable_takes_an_engine_off_loopback() {
    let mut command = Library::Ucx("tcp").command(OFFERER);
    command.env("UCX_NET_DEVICES", "all");
    assert_eq!(Child::spawn(command).hear(), "[127.0.0.1]");
}

simulated!(keys_that_the_library_leaves_to_us_follow_no_order, "offsets", || {
    let mut bytes = [0; 64];
    let first_key =
        |_| open_nics("simulated0").register(&memory(&mut bytes, true)).unwrap().unwrap().key();
    assert_eq!((0..4).map(first_key).collect::<BTreeSet<_>>().len(), 4);
});
