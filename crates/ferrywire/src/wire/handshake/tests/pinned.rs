//! The exact bytes of the handshake. Released engines send and expect these, so they never change.
//!
//! A proof is HMAC-SHA256, keyed by the token, of the prover (0 dials, 1 listens), the dialler's
//! opening and the listener's. With a 2 in front, that is Noise's pre-shared key. The encrypted
//! bytes are those that Python's `noiseprotocol` gives.

use super::{BETWEEN_HOSTS, Event, Handshake, IN_CLEAR, Side, end, within};
use crate::wire::pinned::bytes;

const OPENING: &str = "'FERRYWIR' 0100 0100";

/// Feeds one end all that the other sends. It says `message` once it trusts the other.
fn converse(end: &mut Handshake, message: &[u8], heard: &str) -> Vec<Event> {
    let mut events = Vec::new();
    for byte in bytes(heard) {
        let Ok(event) = end.feed(&[byte]) else { break };
        if event == Some(Event::Trusted) {
            end.send(message);
        }
        events.extend(event);
    }
    events
}

#[track_caller]
fn assert_says(end: &mut Handshake, dialler: &str, listener: &str) {
    let mut sides = [(dialler, "hello"), (listener, "welcome")];
    sides.rotate_left(usize::from(end.side == Side::Listener));
    let [(said, ours), (heard, theirs)] = sides;
    let events = converse(end, ours.as_bytes(), heard);
    assert_eq!(events, [Event::Opened, Event::Trusted, Event::Message(theirs.into())]);
    assert_eq!(end.output, bytes(said));
}

#[test]
fn an_encrypted_socket_keeps_its_bytes_across_a_change_of_key() {
    let dialler = format!(
        "{OPENING} 07000000 11*32
         0ca2b470eafa13f744133016133e8fcd0b5554611379f6732e265a2d921f4123
         7b0d47d93427f8311160781c7c733fd89f88970aef490d8aa0ee19a4cb8a1b14
         cc04dfcb52f16610add308a32b3d3170
         0500 faff 0194a0151ba47ed4a3cfb222e6dd842fab47456254"
    );
    let listener = format!(
        "{OPENING} 07000000 22*32 01
         cafb6589e89b11af01df877727e5afda536c0e31fd186eefb64054a7042a6c31
         ff2ee45601ec1b67310c7790404585ae697331eee1c1f8cf2419731c1fff3e6b
         afdf38472a36bafad18a4b127055e55e
         0700 f8ff d7fd717bbfc472fefa536c8002fcb7994b65ac2c1f52ce"
    );
    assert_says(&mut end(Side::Listener, Some("secret"), BETWEEN_HOSTS), &dialler, &listener);
    let mut end = end(Side::Dialler, Some("secret"), BETWEEN_HOSTS);
    assert_says(&mut end, &dialler, &listener);

    let mut key = end.into_keys().unwrap().sending;
    let mut record = |payload: &[u8]| {
        let mut record = Vec::new();
        key.append(payload, &mut record);
        record
    };
    assert_eq!(record(b"frame"), bytes("0500 faff f2e10b279bfcc69256e0d0a7c2aeda0c88eff748b0"));
    (2..1 << 16).for_each(|_| drop(record(b"")));
    assert_eq!(record(b"frame"), bytes("0500 faff 37645054f34a94cfb9d4d7d756930e5397ffba4acc"));
}

#[test]
fn the_first_release_is_met_in_clear_within_a_host() {
    let dialler = format!(
        "{OPENING} 07000000 11*16 55*16
         b94c19f9cfe116e0e494dbbf58b69b0756b673b1fa48e863c512010b75106e11 05000000 'hello'"
    );
    let listener = format!(
        "{OPENING} 01000000 22*32 01
         b622a02ab865e694b55906e4ee0eaff0b9d36b7ae88f962ff101fee7f304eab4 07000000 'welcome'"
    );
    assert_says(&mut end(Side::Dialler, Some("secret"), within(0x55)), &dialler, &listener);
}

#[test]
fn the_first_release_is_met_between_hosts_with_encryption_off_and_no_token() {
    let dialler = format!(
        "{OPENING} 00000000 11*32
         5d1825f405954d5ac25e34f5def1e250c194bcc2da08d1caa96814754a156ee3 05000000 'hello'"
    );
    let listener = format!(
        "{OPENING} 02000000 22*32 01
         0c011de21c77695b3169c0cd21a7c905072328b87695ec12a87861409f4fbf53 07000000 'welcome'"
    );
    assert_says(&mut end(Side::Listener, None, IN_CLEAR), &dialler, &listener);
}

#[test]
fn the_first_release_is_otherwise_refused_in_a_message_that_it_can_read() {
    let dialler = format!(
        "{OPENING} 01000000 11*32 b93fa7f9ea65f9c6864937632576bff9dd5a987670bfd1a072f086e955c288eb"
    );
    let mut end = end(Side::Listener, Some("secret"), BETWEEN_HOSTS);
    assert_eq!(converse(&mut end, b"welcome", &dialler), [Event::Opened]);
    let start = bytes(&format!(
        "{OPENING} 07000000 22*32 01
         e54fb962a24c10e49185df490459f7fb5f0fb07b7a99679d7fff497dceec637d"
    ));
    let (len, message) = end.output.strip_prefix(&start[..]).unwrap().split_first_chunk().unwrap();
    assert_eq!(u32::from_le_bytes(*len) as usize, message.len());
    // `Welcome::Refused`, and its text.
    assert_eq!(message[0], 2);
    assert!(String::from_utf8_lossy(message).contains("set encrypt=False"));
}

#[test]
fn a_wrong_proof_gets_a_zero_and_no_proof_in_return() {
    for dialler in ["01000000 11*32 00*32", "07000000 11*32 00*80"] {
        let mut end = end(Side::Listener, Some("secret"), BETWEEN_HOSTS);
        let events = converse(&mut end, b"welcome", &format!("{OPENING} {dialler}"));
        assert_eq!(events, [Event::Opened]);
        assert_eq!(end.output, bytes(&format!("{OPENING} 07000000 22*32 00")));
    }
}
