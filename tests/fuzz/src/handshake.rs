//! Any bytes at the start of a socket, and the connection that an accepted introduction starts.
//!
//! The input is a byte of flags, and then the other side's stream.

use std::net::SocketAddr;

use ferrywire::simulation;
use ferrywire_test_support::Random;
use ferrywire_transport::tcp::{KeyExchange, MAX_PAYLOAD};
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
const ENCRYPTS: u8 = 16;
/// The socket seems to stay within the engine's host.
const IS_LOCAL: u8 = 32;
/// Where encryption is due, puts a key share and a record in place of the measured message.
const SEALS: u8 = 64;

const TOKEN: &str = "token";
const OPENING: usize = 48;
const PROOF: usize = 32;

/// Its nonce and its place are all `fill`.
fn opening(flags: u8, encryption: u8, fill: u8) -> Vec<u8> {
    let flags = u8::from(flags & HAS_TOKEN != 0) | encryption;
    [&b"FERRYWIR"[..], &[1, 0, 1, 0, flags, 0, 0, 0], &[fill; 32]].concat()
}

/// The engine's bits for encryption in its opening.
fn encryption(flags: u8) -> u8 {
    if flags & ENCRYPTS != 0 { 6 } else { 2 }
}

/// The dialler's opening and the listener's, where the other side's is `theirs`.
fn openings(flags: u8, theirs: &[u8]) -> Vec<u8> {
    let ours = opening(flags, encryption(flags), 0);
    if flags & LISTENS != 0 { [theirs, &ours].concat() } else { [&ours, theirs].concat() }
}

fn derive(flags: u8, purpose: u8, theirs: &[u8]) -> [u8; 32] {
    let token = if flags & HAS_TOKEN != 0 { TOKEN } else { "" };
    let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("a key of any length");
    mac.chain_update([purpose]).chain_update(openings(flags, theirs)).finalize().into_bytes().into()
}

/// What the other side must send, after this opening of its own.
fn proof(flags: u8, theirs: &[u8]) -> [u8; PROOF] {
    derive(flags, u8::from(flags & LISTENS == 0), theirs)
}

/// A listener's verdict comes before its proof.
fn proof_at(flags: u8) -> usize {
    OPENING + usize::from(flags & LISTENS == 0)
}

/// Whether the engine must refuse to hear in clear from the side with this opening.
fn needs_encryption(flags: u8, theirs: &[u8]) -> bool {
    let is_first_release = theirs[12] & 2 == 0;
    let is_local = flags & IS_LOCAL != 0 && (is_first_release || theirs[32..OPENING] == [0; 16]);
    flags & ENCRYPTS != 0 && !is_local
}

/// The other side's key share, and then `message` in a record. It plays both ends of the exchange,
/// as the engine's secret is known here.
fn encrypt(flags: u8, theirs: &[u8], message: &[u8]) -> ferrywire_transport::Result<Vec<u8>> {
    let (key, context) = (derive(flags, 2, theirs), openings(flags, theirs));
    let other = usize::from(flags & LISTENS == 0);
    let end = |end| KeyExchange::new(end == 0, &key, &context, [u8::from(end == other); 32]);
    let (mut ends, mut shares) = (vec![end(0)?, end(1)?], [Vec::new(), Vec::new()]);
    for from in 0..2 {
        ends[from].send_share(&mut shares[from])?;
        ends[1 - from].receive_share(&shares[from])?;
    }
    let mut stream = shares[other].clone();
    let message = &message[..message.len().min(MAX_PAYLOAD - 1)];
    ends.remove(other).finish()?.sending.append(message, &mut stream);
    Ok(stream)
}

pub fn run(input: &[u8]) -> bool {
    let Some((&flags, stream)) = input.split_first() else { return false };
    let is_listener = flags & LISTENS != 0;
    let mut stream = stream.to_vec();
    let place = proof_at(flags)..proof_at(flags) + PROOF;
    let (mut is_proved, mut may_hear) = (false, false);
    if stream.len() >= place.end {
        let mut rest = stream.split_off(place.end);
        let theirs = stream[..OPENING].to_vec();
        let proof = proof(flags, &theirs);
        if flags & SIGNS != 0 {
            stream[place.clone()].copy_from_slice(&proof);
        }
        is_proved = stream[place] == proof;
        may_hear = !needs_encryption(flags, &theirs);
        if let Some((len, message)) = rest.split_first_chunk_mut()
            && flags & MEASURES != 0
        {
            *len = (message.len() as u32).to_le_bytes();
            if !may_hear && flags & SEALS != 0 {
                rest = encrypt(flags, &theirs, message).expect("both ends are alike");
                may_hear = true;
            }
        }
        stream.extend(rest);
    }
    watched(input, || {
        let token = (flags & HAS_TOKEN != 0).then_some(TOKEN);
        let privacy = (flags & ENCRYPTS != 0, flags & IS_LOCAL != 0);
        let (is_trusted, message) = simulation::shake_hands(is_listener, token, privacy, &stream);
        assert!(is_proved || !is_trusted, "it trusts a wrong proof");
        assert!(is_trusted || message.is_none(), "it reads a stranger's message");
        assert!(may_hear || message.is_none(), "it reads a message that is not encrypted");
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
    let privacy = random.pick(&[0, ENCRYPTS, ENCRYPTS, ENCRYPTS | IS_LOCAL]);
    let help = if random.percent(85) { SIGNS | MEASURES | SEALS } else { 0 };
    let flags = random.below(4) as u8 | privacy | help;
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
    let encryption = if random.percent(85) { encryption(flags) } else { random.pick(&[0, 2, 6]) };
    let mut stream = opening(flags, encryption, random.pick(&[0, 1, 0xff]));
    let proof = proof(flags, &stream);
    stream.resize(proof_at(flags), 1);
    [&[flags], &stream[..], &proof, &(message.len() as u32).to_le_bytes(), &message].concat()
}
