//! Any bytes at the start of a socket, and the connection that an accepted introduction starts.
//!
//! The input is a byte of flags, and then the other side's stream.

use std::net::SocketAddr;

use ferrywire::simulation;
use ferrywire_test_support::Random;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::network::{Network, OURS, THEIRS, ports};
use crate::scene::Host;
use crate::watch::watched;
use crate::{encode, number};

const LISTENS: u8 = 1;
const HAS_TOKEN: u8 = 2;
/// Puts the right proof in its place, which no fuzzer would find.
const SIGNS: u8 = 4;
/// Puts the right length before the message.
const MEASURES: u8 = 8;

const TOKEN: &str = "token";
const OPENING: usize = 48;
const PROOF: usize = 32;

fn opening(flags: u8, nonce: u8) -> Vec<u8> {
    let has_token = u8::from(flags & HAS_TOKEN != 0);
    [&b"FERRYWIR"[..], &[1, 0, 1, 0, has_token, 0, 0, 0], &[nonce; 32]].concat()
}

/// What the other side must send, after this opening of its own.
fn proof(flags: u8, theirs: &[u8]) -> Vec<u8> {
    let token = if flags & HAS_TOKEN != 0 { TOKEN } else { "" };
    let ours = opening(flags, 0);
    let signed =
        if flags & LISTENS != 0 { [&[0], theirs, &ours] } else { [&[1], &ours[..], theirs] };
    let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("a key of any length");
    mac.chain_update(signed.concat()).finalize().into_bytes().to_vec()
}

/// A listener's verdict comes before its proof.
fn proof_at(flags: u8) -> usize {
    OPENING + usize::from(flags & LISTENS == 0)
}

pub fn run(input: &[u8]) -> bool {
    let Some((&flags, stream)) = input.split_first() else { return false };
    let is_listener = flags & LISTENS != 0;
    let mut stream = stream.to_vec();
    let place = proof_at(flags)..proof_at(flags) + PROOF;
    let mut is_proved = false;
    if stream.len() >= place.end {
        let proof = proof(flags, &stream[..OPENING]);
        if flags & SIGNS != 0 {
            stream[place.clone()].copy_from_slice(&proof);
        }
        is_proved = stream[place.clone()] == proof;
        if let Some((len, message)) = stream[place.end..].split_first_chunk_mut()
            && flags & MEASURES != 0
        {
            *len = (message.len() as u32).to_le_bytes();
        }
    }
    watched(input, || {
        let token = (flags & HAS_TOKEN != 0).then_some(TOKEN);
        let (is_trusted, message) = simulation::shake_hands(is_listener, token, &stream);
        assert!(is_proved || !is_trusted, "it trusts a wrong proof");
        assert!(is_trusted || message.is_none(), "it reads a stranger's message");
        message.is_some_and(|message| start(is_listener, &message))
    })
}

/// Runs the connection for a while against a silent peer.
fn start(is_listener: bool, message: &[u8]) -> bool {
    let host = Host::new(&Network::default(), OURS, "rc,tcp");
    let [socket, _] = host.network.socket();
    let Some(peer) = simulation::read_introduction(&host.engine, is_listener, message, socket)
    else {
        return false;
    };
    assert!(!peer.address().contains(char::is_control), "an address could forge a log line");
    for _ in 0..30 {
        host.settle(&peer, true);
        host.answer_dials(&peer, None);
        host.tick(&peer);
    }
    host.settle(&peer, true);
    true
}

pub fn generate(random: &mut Random) -> Vec<u8> {
    let flags = random.below(4) as u8 | random.pick(&[SIGNS | MEASURES, SIGNS | MEASURES, 0]);
    let mut transports = vec![("rc", ports(THEIRS)), ("tcp", Vec::new()), ("shm", ports(THEIRS))];
    transports.remove(random.below(3));
    for port in transports.iter_mut().flat_map(|(_, ports)| ports) {
        port.speed = number(random, 400_000);
        port.addresses[0].prefix = number(random, 129) as u8;
    }
    let address = random.pick(&["host1:7", "127.0.0.1:7", "[::1]:7", "localhost:7"]);
    let sockets: [SocketAddr; 2] = ["192.0.2.3:7", "[2001:db8::2]:7"].map(|it| it.parse().unwrap());
    let sockets = &sockets[..random.below(3)];
    let introduction = (address, random.percent(50), transports, vec![("ucx", "absent")], sockets);
    let mut message = match (flags & LISTENS != 0, random.percent(90)) {
        (true, true) => encode((0u8, introduction, "label")),
        (true, false) => encode((1u8, 7u128, 1u32)),
        (false, true) => encode((0u8, introduction, 7u128)),
        (false, false) => encode((2u8, "refused")),
    };
    if random.percent(80) {
        let timeout = (number(random, 3), number(random, 1_000_000_000) as u32);
        message.extend(encode((timeout, number(random, 4))));
    }
    let mut stream = opening(flags, random.number() as u8);
    let proof = proof(flags, &stream);
    stream.resize(proof_at(flags), 1);
    [&[flags], &stream[..], &proof, &(message.len() as u32).to_le_bytes(), &message].concat()
}
