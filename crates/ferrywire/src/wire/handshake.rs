//! The start of every socket, as a state machine that does no I/O.
//!
//! 1. The dialler, then the listener, sends an opening: magic, version range, flags and a nonce.
//! 2. The dialler proves that it has the token, by a keyed hash of both openings.
//! 3. The listener gives its verdict and, only if that is good, its own proof.
//! 4. Each sends one message with its length: a hello, and then a welcome.
//!
//! With no token the proofs are of an empty one, and the verdict is on the other socket's user.

use std::ops::RangeInclusive;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"FERRYWIR";
/// The wire versions that this release speaks.
pub(crate) const VERSIONS: RangeInclusive<u16> = 1..=1;
const OPENING: usize = 48;
const PROOF: usize = 32;
const HAS_TOKEN: u32 = 1;
const MAX_MESSAGE: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Dialler,
    Listener,
}

#[derive(Clone, Copy)]
enum Expect {
    Magic,
    Opening,
    Proof,
    Verdict,
    Length,
    Message(usize),
    Nothing,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The other end is an engine that this one can talk to, and has yet to prove itself.
    Opened,
    /// The other end has proved itself.
    Trusted,
    Message(Vec<u8>),
}

pub(crate) struct Handshake {
    side: Side,
    token: Option<String>,
    versions: RangeInclusive<u16>,
    /// The newest version that both speak, once the openings have crossed.
    pub version: u16,
    ours: Vec<u8>,
    theirs: Vec<u8>,
    expect: Expect,
    input: Vec<u8>,
    /// What is to be sent, after an error too.
    pub output: Vec<u8>,
    /// Set by a listener that will not have the dialler, whatever it proves.
    pub refusal: Option<Error>,
}

impl Handshake {
    pub fn new(
        side: Side,
        token: Option<String>,
        versions: RangeInclusive<u16>,
        nonce: [u8; 32],
    ) -> Self {
        let flags = if token.is_some() { HAS_TOKEN } else { 0 };
        let (first, last) = (versions.start().to_le_bytes(), versions.end().to_le_bytes());
        let ours = [&MAGIC[..], &first, &last, &flags.to_le_bytes(), &nonce].concat();
        let output = if side == Side::Dialler { ours.clone() } else { Vec::new() };
        Self {
            side,
            token,
            versions,
            version: 0,
            ours,
            theirs: Vec::new(),
            expect: Expect::Magic,
            input: Vec::new(),
            output,
            refusal: None,
        }
    }

    /// The most that [`Self::feed`] may be given. What comes after the handshake is not its own.
    pub fn wanted(&self) -> usize {
        let whole = match self.expect {
            Expect::Magic => MAGIC.len(),
            Expect::Opening => OPENING - MAGIC.len(),
            Expect::Proof => PROOF,
            Expect::Verdict => 1,
            Expect::Length => 4,
            Expect::Message(len) => len,
            Expect::Nothing => 0,
        };
        whole - self.input.len()
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<Event>> {
        self.input.extend_from_slice(bytes);
        if self.wanted() > 0 {
            return Ok(None);
        }
        let input = std::mem::take(&mut self.input);
        let (next, event) = match std::mem::replace(&mut self.expect, Expect::Nothing) {
            Expect::Magic if input == MAGIC => (Expect::Opening, None),
            Expect::Magic => return Err(stranger("it is not a ferrywire engine")),
            Expect::Opening => (self.opening_arrived(&input)?, Some(Event::Opened)),
            Expect::Verdict if input == [1] => (Expect::Proof, None),
            Expect::Verdict if self.token.is_none() => {
                return Err(not_own_user("it admits only its own user's processes"));
            }
            Expect::Verdict => return Err(denied("the tokens differ")),
            Expect::Proof => (self.proof_arrived(&input)?, Some(Event::Trusted)),
            Expect::Length => {
                match u32::from_le_bytes([input[0], input[1], input[2], input[3]]) as usize {
                    len @ 1..=MAX_MESSAGE => (Expect::Message(len), None),
                    _ => return Err(stranger("its introduction is empty or oversized")),
                }
            }
            Expect::Message(_) => (Expect::Nothing, Some(Event::Message(input))),
            Expect::Nothing => (Expect::Nothing, None),
        };
        self.expect = next;
        Ok(event)
    }

    pub fn send(&mut self, message: &[u8]) {
        self.output.extend_from_slice(&(message.len() as u32).to_le_bytes());
        self.output.extend_from_slice(message);
    }

    fn opening_arrived(&mut self, rest: &[u8]) -> Result<Expect> {
        self.theirs = [&MAGIC[..], rest].concat();
        // Even if the two cannot talk, so that the dialler can say why.
        if self.side == Side::Listener {
            self.output.extend_from_slice(&self.ours);
        }
        let (first, last) =
            (u16::from_le_bytes([rest[0], rest[1]]), u16::from_le_bytes([rest[2], rest[3]]));
        let (oldest, newest) = (*self.versions.start(), *self.versions.end());
        if first.max(oldest) > last.min(newest) {
            let message = format!(
                "it speaks wire versions {first} to {last}, and this engine {oldest} to {newest}"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.version = last.min(newest);
        match (self.token.is_some(), u32::from(rest[4]) & HAS_TOKEN != 0, self.side) {
            (false, true, _) => {
                Err(denied("it has a token, and this engine has none (FERRYWIRE_TOKEN)"))
            }
            (true, false, _) => {
                Err(denied("this engine has a token, and it has none (FERRYWIRE_TOKEN)"))
            }
            (.., Side::Listener) => Ok(Expect::Proof),
            (.., Side::Dialler) => {
                self.send_proof()?;
                Ok(Expect::Verdict)
            }
        }
    }

    fn proof_arrived(&mut self, proof: &[u8]) -> Result<Expect> {
        if let Some(refusal) = self.refusal.take() {
            self.output.push(0);
            return Err(refusal);
        }
        let other = if self.side == Side::Dialler { Side::Listener } else { Side::Dialler };
        let is_good = self.proof_of(other)?.verify_slice(proof).is_ok();
        if self.side == Side::Listener {
            self.output.push(is_good.into());
            if is_good {
                self.send_proof()?;
            }
        }
        if is_good { Ok(Expect::Length) } else { Err(denied("the tokens differ")) }
    }

    fn send_proof(&mut self) -> Result<()> {
        let proof = self.proof_of(self.side)?.finalize().into_bytes();
        self.output.extend_from_slice(&proof);
        Ok(())
    }

    /// It covers both openings, so it cannot be replayed, reflected or moved to an older version.
    fn proof_of(&self, prover: Side) -> Result<Hmac<Sha256>> {
        let key = self.token.as_deref().unwrap_or_default();
        let mut mac = Hmac::new_from_slice(key.as_bytes())
            .map_err(|cause| Error::system("cannot use the token", cause))?;
        let (first, second) = if self.side == Side::Dialler {
            (&self.ours, &self.theirs)
        } else {
            (&self.theirs, &self.ours)
        };
        for part in [&[u8::from(prover == Side::Listener)][..], first, second] {
            Mac::update(&mut mac, part);
        }
        Ok(mac)
    }
}

fn denied(message: &str) -> Error {
    Error::new(ErrorKind::AccessDenied, message)
}

pub(crate) fn not_own_user(cause: &str) -> Error {
    denied(&format!(
        "{cause}; give both ends the same token (FERRYWIRE_TOKEN), or set insecure \
         (FERRYWIRE_INSECURE=1) at both to admit anyone"
    ))
}

fn stranger(message: &str) -> Error {
    Error::new(ErrorKind::PeerLost, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn end(side: Side, token: Option<&str>, versions: RangeInclusive<u16>) -> Handshake {
        Handshake::new(side, token.map(str::to_owned), versions, [side as u8; 32])
    }

    /// Runs two ends, `step` bytes at a time, flipping one byte on the way if asked.
    fn meet(
        mut ends: [Handshake; 2],
        step: usize,
        flip: Option<usize>,
    ) -> ([Result<bool>; 2], Vec<u8>) {
        let (mut trusted, mut traffic) = ([Ok(false), Ok(false)], Vec::new());
        while let Some(from) =
            (0..2).find(|&from| !ends[from].output.is_empty() && ends[1 - from].wanted() > 0)
        {
            let count = ends[from].output.len().min(ends[1 - from].wanted()).min(step);
            let start = traffic.len();
            traffic.extend(ends[from].output.drain(..count));
            if let Some(at) = flip.filter(|at| (start..traffic.len()).contains(at)) {
                traffic[at] ^= 1;
            }
            match ends[1 - from].feed(&traffic[start..]) {
                Ok(Some(Event::Trusted)) => trusted[1 - from] = Ok(true),
                Err(error) => trusted[1 - from] = Err(error),
                Ok(_) => {}
            }
        }
        (trusted, traffic)
    }

    fn with_tokens(dialler: Option<&str>, listener: Option<&str>) -> [Handshake; 2] {
        [end(Side::Dialler, dialler, VERSIONS), end(Side::Listener, listener, VERSIONS)]
    }

    #[test]
    fn unequal_tokens_are_refused_at_both_ends() {
        for (dialler, listener) in [(Some("a"), Some("b")), (None, Some("b")), (Some("a"), None)] {
            for outcome in meet(with_tokens(dialler, listener), 99, None).0 {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::AccessDenied);
            }
        }
    }

    #[test]
    fn versions_meet_where_ranges_overlap_and_are_named_where_not() {
        let ends = |theirs| [end(Side::Dialler, None, 1..=2), end(Side::Listener, None, theirs)];
        assert!(meet(ends(2..=5), 99, None).0.into_iter().all(Result::unwrap));
        for outcome in meet(ends(3..=5), 99, None).0 {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("1 to 2") && error.contains("3 to 5"), "{error}");
        }
    }

    #[test]
    fn the_newest_version_in_common_is_kept() {
        let mut listener = end(Side::Listener, None, 1..=3);
        let opening = end(Side::Dialler, None, 2..=5).output;
        listener.feed(&opening[..8]).unwrap();
        listener.feed(&opening[8..]).unwrap();
        assert_eq!(listener.version, 3);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn equal_tokens_meet_however_bytes_are_split_and_are_never_sent(step in 1..60usize, token in "[a-z]{8,80}") {
            let (trusted, traffic) = meet(with_tokens(Some(&token), Some(&token)), step, None);
            prop_assert!(trusted.into_iter().all(Result::unwrap));
            prop_assert!(!traffic.windows(token.len()).any(|window| window == token.as_bytes()));
        }

        #[test]
        fn the_dialler_never_trusts_a_tampered_exchange(flip in 0..2 * (OPENING + PROOF) + 1) {
            let ([dialler, _], _) = meet(with_tokens(Some("secret"), Some("secret")), 99, Some(flip));
            prop_assert!(!matches!(dialler, Ok(true)));
        }
    }
}
