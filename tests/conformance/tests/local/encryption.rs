//! What a relay between two hosts sees, and what it can change.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use ferrywire::{Access, ErrorKind, Peer};
use ferrywire_conformance::{Side, all_blank, finish, next_notification, remote, whole};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{FILL, Landing, Pattern};

use crate::hosts::may_unshare;
use crate::side;

const LEN: u64 = 2 << 20;
const NAME: &str = "the name of a private region";
const NOTE: &[u8] = b"the text of a private notification";

/// Forwards sockets to an engine, and keeps what the diallers send.
struct Relay {
    address: String,
    shared: Arc<Mutex<Tap>>,
}

#[derive(Default)]
struct Tap {
    seen: Vec<u8>,
    /// The place in `seen` of a byte to change.
    flip: Option<usize>,
    /// The places of bytes to leave out.
    gap: Range<usize>,
    /// Takes no further socket.
    is_closed: bool,
}

impl Relay {
    /// The relay listens here. `open_owner` runs on the thread that dials for it.
    fn before(open_owner: impl FnOnce() -> Side + Send + 'static) -> (Self, Side) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, shared: Arc::default() };
        let (shared, (give, owner)) = (relay.shared.clone(), mpsc::channel());
        thread::spawn(move || {
            let owner = open_owner();
            let address = owner.engine.address().to_owned();
            give.send(owner).unwrap();
            for near in listener.incoming().take_while(|_| !shared.lock().unwrap().is_closed) {
                let (near, far) = (near.unwrap(), TcpStream::connect(&address).unwrap());
                let ends = [&near, &far].map(|end| end.try_clone().unwrap());
                let shared = shared.clone();
                thread::spawn(move || forward(&ends[0], &ends[1], &shared));
                thread::spawn(move || forward(&far, &near, &Mutex::default()));
            }
        });
        (relay, owner.recv().unwrap())
    }

    fn saw(&self, secret: &[u8]) -> bool {
        self.shared.lock().unwrap().seen.windows(secret.len()).any(|window| window == secret)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.lock().unwrap().is_closed = true;
        let _ = TcpStream::connect(&self.address);
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, tap: &Mutex<Tap>) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let mut tap = tap.lock().unwrap();
        let start = tap.seen.len();
        tap.seen.extend(&buffer[..count]);
        if let Some(at) = tap.flip.take_if(|at| *at < start + count) {
            buffer[at - start] ^= 1;
        }
        let [from, until] =
            [tap.gap.start, tap.gap.end].map(|at| at.saturating_sub(start).min(count));
        drop(tap);
        to.write_all(&buffer[..from])?;
        to.write_all(&buffer[until..count])?;
    }
    to.shutdown(Shutdown::Both)
}

/// An engine that takes every socket for one between hosts.
fn apart(extra: &[(&str, &str)]) -> Side {
    side(&[&[("token", "secret"), ("transports", "tcp"), ("encrypt_local", "1")], extra].concat())
}

fn is_encrypted(peer: &Peer) -> bool {
    peer.stats().rails[0].encrypted
}

/// Whether the relay sees a region's name, its bytes and a notification, as they pass.
fn shown_to(relay: &Relay, near: &Side, owner: &Side) -> [bool; 3] {
    let peer = near.engine.connect(&relay.address).unwrap();
    let (pattern, region) = (Pattern::new(1), owner.named(NAME, LEN, Access::ReadWrite));
    finish(peer.write(&near.painted(pattern, LEN), &remote(&peer, &region), &whole(LEN)));
    finish(peer.notify(NOTE));
    Landing::new(pattern, 0, 0, LEN).check(&region).unwrap();
    assert_eq!(next_notification(owner).data(), NOTE);
    let shown = [NAME.as_bytes(), &pattern.bytes(1000, 32), NOTE].map(|secret| relay.saw(secret));
    assert_eq!([&peer, &owner.other_end(&peer)].map(is_encrypted), [!shown[0]; 2]);
    shown
}

#[test]
fn a_relay_reads_nothing_unless_both_ends_turn_encryption_off() {
    let no_token: &[_] = &[("token", ""), ("insecure", "1")];
    for (settings, is_shown) in [(&[][..], false), (no_token, false), (&[("encrypt", "0")], true)] {
        let (relay, owner) = Relay::before(move || apart(settings));
        assert_eq!(shown_to(&relay, &apart(settings), &owner), [is_shown; 3], "{settings:?}");
    }
}

#[test]
fn within_a_host_nothing_is_encrypted_and_the_settings_may_differ() {
    let (relay, owner) = Relay::before(|| side(&[("encrypt", "0")]));
    assert_eq!(shown_to(&relay, &side(&[("transports", "tcp")]), &owner), [true; 3]);
}

/// Moves this thread, and those that it starts, to a host of their own.
fn move_to_another_host() {
    // SAFETY: it changes only which network this thread's new sockets are in.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
}

#[test]
fn a_forwarded_port_is_encrypted_though_it_is_loopback_at_both_ends() {
    if !may_unshare("a forwarded port") {
        return;
    }
    let open = |encrypt| side(&[("token", "secret"), ("transports", "tcp"), ("encrypt", encrypt)]);
    let (relay, owner) = Relay::before(move || {
        move_to_another_host();
        open("")
    });
    assert_eq!(shown_to(&relay, &open(""), &owner), [false; 3]);

    let error = open("off").engine.connect(&relay.address).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("this engine has encryption turned off"), "{error}");
}

#[test]
fn a_relay_to_another_namespace_carries_the_data_unless_a_socket_directory_is_named() {
    if !may_unshare("a forwarded port") {
        return;
    }
    let open =
        |folder| side(&[("token", "secret"), ("transports", "shm,tcp"), ("socket_dir", folder)]);
    let (relay, _owner) = Relay::before(move || {
        move_to_another_host();
        open("")
    });
    let transport = |folder| open(folder).engine.connect(&relay.address).unwrap().transport();
    assert_eq!(["", "/dev/shm"].map(transport), ["tcp", "shm"]);
}

/// Starts a write of which the relay changes one bit, halfway.
fn damaged_write(relay: &Relay, peer: &Peer, near: &Side) -> ferrywire::Result<u64> {
    let target = peer.region(NAME).unwrap();
    relay.shared.lock().unwrap().flip = Some(LEN as usize / 2);
    peer.write(&near.painted(Pattern::new(1), LEN), &target, &whole(LEN))?.wait_timeout(PATIENCE)
}

#[test]
fn a_changed_bit_ends_the_connection_with_its_cause_and_never_lands() {
    let (relay, owner) = Relay::before(|| apart(&[("timeout", "2")]));
    let (near, region) = (apart(&[]), owner.named(NAME, LEN, Access::ReadWrite));
    let peer = near.engine.connect(&relay.address).unwrap();
    let other_end = owner.other_end(&peer);
    relay.shared.lock().unwrap().is_closed = true;
    assert_eq!(damaged_write(&relay, &peer, &near).unwrap_err().kind(), ErrorKind::PeerLost);
    eventually("the owner loses the peer", || other_end.is_closed());
    let cause = other_end.error().unwrap().to_string();
    assert!(cause.contains("an encrypted record failed verification"), "{cause}");

    let mut found = vec![0; LEN as usize];
    region.read_at(0, &mut found).unwrap();
    let sent = Pattern::new(1).bytes(0, LEN);
    let landed = found.iter().zip(&sent).take_while(|(found, sent)| found == sent).count();
    assert!((1..LEN as usize / 2).contains(&landed), "{landed}");
    assert!(found[landed..].iter().all(|&byte| byte == FILL));
}

#[test]
fn bytes_left_out_of_the_last_record_end_the_write_and_none_of_that_record_lands() {
    let (relay, owner) = Relay::before(|| apart(&[("timeout", "2")]));
    let (near, region) = (apart(&[]), owner.named(NAME, 60_000, Access::ReadWrite));
    let peer = near.engine.connect(&relay.address).unwrap();
    let (source, target) = (near.painted(Pattern::new(1), 60_000), peer.region(NAME).unwrap());
    let mut tap = relay.shared.lock().unwrap();
    (tap.is_closed, tap.gap) = (true, tap.seen.len() + 20_000..tap.seen.len() + 40_000);
    drop(tap);
    let outcome = peer.write(&source, &target, &whole(60_000)).unwrap().wait_timeout(PATIENCE);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
    assert!(all_blank(&region));
}
