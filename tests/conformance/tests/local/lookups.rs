//! Finding a peer's regions: what a listing shows, and a question that gets lost.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use ferrywire::{Access, ErrorKind, secret_name};
use ferrywire_test_support::process::PATIENCE;

use crate::side;

#[test]
fn a_listing_shows_a_secret_name_only_to_one_who_knows_it() {
    let (asker, owner) = (side(&[]), side(&[]));
    let (told, untold) = (secret_name().unwrap(), secret_name().unwrap());
    let many: Vec<_> = (0..3000).map(|index| format!("kv#{index:04}")).collect();
    let others = [format!("{told}#0"), format!("{untold}#0"), untold, "a".into(), "z".into()];
    for name in many.iter().chain(&others) {
        owner.named(name, 1, Access::ReadOnly);
    }
    let peer = asker.engine.connect(owner.engine.address()).unwrap();
    assert_eq!(peer.list_regions("kv#").unwrap(), many);
    assert_eq!(peer.list_regions("").unwrap().len(), many.len() + 2);
    assert_eq!(peer.list_regions(&told).unwrap(), others[..1]);
    for guess in ["unnamed-", &format!("unnamed-{:032x}", 0)] {
        let page = peer.start_listing(guess).unwrap().wait(None).unwrap();
        assert!(page.iter().all(|name| !name.starts_with("unnamed")), "{page:?}");
    }
    assert!(peer.region(&others[2]).is_ok());
}

/// Forwards a connection, and changes the number of the look-up that asks for `"lost"`.
fn garble(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(());
        }
        if let Some(name) = buffer[..count].windows(5).position(|run| run == b"\x04lost") {
            buffer[name - 1] ^= 0x40;
        }
        to.write_all(&buffer[..count])?;
    }
}

#[test]
fn a_lookup_that_a_living_peer_misreads_ends_after_the_timeout() {
    let asker = side(&[("transports", "tcp"), ("timeout", "3")]);
    let owner = side(&[]);
    owner.named("kv", 1, Access::ReadOnly);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay = listener.local_addr().unwrap().to_string();
    let to = TcpStream::connect(owner.engine.address()).unwrap();
    thread::spawn(move || {
        let from = listener.accept().unwrap().0;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &to, &mut &from));
            let _ = garble(&from, &to);
            to.shutdown(Shutdown::Both)
        })
    });
    let peer = asker.engine.connect(&relay).unwrap();
    let failure = peer.start_lookup("lost").unwrap().wait(Some(PATIENCE)).unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::PeerLost);
    assert!(failure.to_string().contains("has not answered a look-up"), "{failure}");
    assert!(peer.region("kv").is_ok());
}
