//! What else comes to an engine's port: probes, noise, silence and other versions.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use ferrywire::{ConnectOptions, ErrorKind};
use ferrywire_conformance::{finish, stage};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::Pattern;

use crate::{PATHS, bed, side};

/// The first frame, whose layout no release may change: magic, version range, flags, nonce.
pub fn opening(oldest: u16, newest: u16) -> Vec<u8> {
    [&b"FERRYWIR"[..], &oldest.to_le_bytes(), &newest.to_le_bytes(), &[0; 4], &[7; 32]].concat()
}

pub fn knock(address: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    // The engine may hang up before it has all.
    let _ = socket.write_all(bytes);
    socket
}

/// What the engine says before it hangs up, which it must.
#[track_caller]
fn last_words(mut socket: TcpStream) -> Vec<u8> {
    let mut words = Vec::new();
    if let Err(error) = socket.read_to_end(&mut words) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    words
}

#[test]
fn strangers_are_dropped_in_bounded_memory_while_a_real_peer_connects() {
    let stage = stage!(strangers_are_dropped_in_bounded_memory_while_a_real_peer_connects);
    let bed = bed(stage, PATHS[2]);
    let mut owner = bed.actor(&[("timeout", "3")]);
    let near = bed.first(&[]);
    owner.blank("kv", 4096);
    let before = owner.census();
    let openings = [
        Vec::new(),
        b"FERRY".to_vec(),
        opening(1, 1)[..30].to_vec(),
        opening(1, 1),
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        Pattern::new(1).bytes(0, 1 << 20),
        [opening(1, 1), vec![0xFF; 1 << 20]].concat(),
    ];
    let strangers: Vec<_> =
        openings.iter().cycle().take(350).map(|bytes| knock(&owner.address, bytes)).collect();
    drop(knock(&owner.address, b""));

    let peer = bed.connect(&near, &owner.address);
    finish(peer.put(&Pattern::new(1).bytes(0, 4096), &peer.region("kv").unwrap(), 0));
    owner.check("kv", 1);
    assert_eq!(owner.peers(), 1);
    assert!(owner.census().resident_bytes < before.resident_bytes + (8 << 20));
    peer.close().unwrap();
    for stranger in strangers {
        assert!(last_words(stranger).len() <= opening(1, 1).len() + 1);
    }
    before.assert_returns(owner.process.id());
}

#[test]
fn a_listener_shows_its_versions_and_goes_on_only_if_one_is_common() {
    let owner = side(&[]);
    let refusal = last_words(knock(owner.engine.address(), &opening(7, 9)));
    assert_eq!((refusal.len(), &refusal[..10]), (48, &opening(1, 1)[..10]));

    // A later release offers a wider range. The engine reads its proof, and finds that wrong.
    let answer = last_words(knock(owner.engine.address(), &[opening(1, 9), vec![0; 32]].concat()));
    assert_eq!(answer[48..], [0]);
}

#[test]
fn a_dialler_names_both_versions_when_none_is_common() {
    let near = side(&[]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let connecting = near.engine.start_connect(&address, ConnectOptions::new()).unwrap();
    let mut socket = listener.accept().unwrap().0;
    socket.write_all(&opening(7, 9)).unwrap();
    let error = connecting.wait(Some(PATIENCE)).err().unwrap();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!([&address, "7 to 9", "1 to "].iter().all(|part| text.contains(*part)), "{text}");
}

#[test]
fn dialling_a_silent_port_ends_at_the_timeout_and_holds_up_no_other() {
    let near = side(&[]);
    let far = side(&[]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let stuck = near.engine.start_connect(&address, ConnectOptions::new()).unwrap();
    finish(near.engine.connect(far.engine.address()).unwrap().notify(b"meanwhile"));
    assert!(stuck.try_wait().is_none());

    let brief = ConnectOptions::new().timeout(std::time::Duration::from_millis(200));
    let error = near.engine.connect_with(&address, brief).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    assert!(error.to_string().contains(&address), "{error}");
}
