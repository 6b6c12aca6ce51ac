//! The start of every socket, as a state machine that does no I/O.
//!
//! 1. The dialler, then the listener, sends an opening: magic, version range, flags and a nonce.
//! 2. The dialler proves that it has the token, by a keyed hash of both openings.
//! 3. The listener gives its verdict and, only if that is good, its own proof.
//! 4. Each sends one message with its length: a hello, and then a welcome.
//!
//! The openings also settle whether the socket is encrypted: see [`privacy`]. If it is, a key share
//! follows each proof, and the messages and all that comes after them are records.
//!
//! With no token the proofs are of an empty one, and the verdict is on the other socket's user.

mod privacy;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use ferrywire_transport::tcp::{KEY_SHARE, KeyExchange, Keys, MAX_PAYLOAD, record_len};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub(crate) use self::privacy::{Place, Privacy};
use super::control::encode;
use super::hello::Welcome;
use crate::error::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"FERRYWIR";
/// The wire versions that this release speaks.
pub(crate) const VERSIONS: RangeInclusive<u16> = 1..=1;
const OPENING: usize = 48;
const PROOF: usize = 32;
/// Where in an opening its nonce may give way to a [`Place`].
const PLACE: usize = 32;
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
    Record(usize),
    Nothing,
}

/// What is derived from the token and the openings.
#[derive(Clone, Copy)]
enum Derived {
    DiallersProof,
    ListenersProof,
    SharedKey,
}

enum Encryption {
    Off,
    Agreeing(Box<KeyExchange>),
    On(Keys),
    /// The ends' settings differ. That is believed only once the proof has vouched for the flags,
    /// so nobody on the path can talk a user into turning encryption off.
    Disputed(Error),
}

/// Random bytes, for one handshake only.
pub(crate) struct Fresh {
    pub nonce: [u8; 32],
    pub secret: [u8; 32],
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
    /// Whether the openings have shown both ends to be in one [`Place`].
    pub is_within_host: bool,
    ours: Vec<u8>,
    theirs: Vec<u8>,
    expect: Expect,
    input: Vec<u8>,
    privacy: Privacy,
    secret: [u8; 32],
    encryption: Encryption,
    /// The records so far of an encrypted message.
    message: Vec<u8>,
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
        privacy: Privacy,
        Fresh { nonce, secret }: Fresh,
    ) -> Self {
        let flags = privacy.flags() | if token.is_some() { HAS_TOKEN } else { 0 };
        let (first, last) = (versions.start().to_le_bytes(), versions.end().to_le_bytes());
        let mut ours = [&MAGIC[..], &first, &last, &flags.to_le_bytes(), &nonce].concat();
        if let Some(Place(place)) = &privacy.place {
            ours[PLACE..].copy_from_slice(place);
        }
        let output = if side == Side::Dialler { ours.clone() } else { Vec::new() };
        Self {
            side,
            token,
            versions,
            version: 0,
            is_within_host: false,
            ours,
            theirs: Vec::new(),
            expect: Expect::Magic,
            input: Vec::new(),
            privacy,
            secret,
            encryption: Encryption::Off,
            message: Vec::new(),
            output,
            refusal: None,
        }
    }

    /// The most that [`Self::feed`] may be given. What comes after the handshake is not its own.
    pub fn wanted(&self) -> usize {
        let whole = match self.expect {
            Expect::Magic => MAGIC.len(),
            Expect::Opening => OPENING - MAGIC.len(),
            Expect::Proof if matches!(self.encryption, Encryption::Agreeing(_)) => {
                PROOF + KEY_SHARE
            }
            Expect::Proof => PROOF,
            Expect::Verdict => 1,
            Expect::Length => 4,
            Expect::Message(len) | Expect::Record(len) => len,
            Expect::Nothing => 0,
        };
        whole - self.input.len()
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<Event>> {
        self.input.extend_from_slice(bytes);
        if self.wanted() > 0 {
            return Ok(None);
        }
        let mut input = std::mem::take(&mut self.input);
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
                (self.length_arrived([input[0], input[1], input[2], input[3]])?, None)
            }
            Expect::Record(_) => self.record_arrived(&mut input)?,
            Expect::Message(_) => (Expect::Nothing, Some(Event::Message(input))),
            Expect::Nothing => (Expect::Nothing, None),
        };
        self.expect = next;
        Ok(event)
    }

    pub fn send(&mut self, message: &[u8]) {
        if let Encryption::On(keys) = &mut self.encryption {
            // The first record that is not full ends the message.
            let (full, last) = message.as_chunks::<MAX_PAYLOAD>();
            full.iter().for_each(|payload| keys.sending.append(payload, &mut self.output));
            keys.sending.append(last, &mut self.output);
        } else {
            self.output.extend_from_slice(&(message.len() as u32).to_le_bytes());
            self.output.extend_from_slice(message);
        }
    }

    /// The keys for the rest of the socket's life, if it is encrypted.
    pub fn into_keys(self) -> Option<Keys> {
        if let Encryption::On(keys) = self.encryption { Some(keys) } else { None }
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
        let flags = u32::from_le_bytes([rest[4], rest[5], rest[6], rest[7]]);
        match (self.token.is_some(), flags & HAS_TOKEN != 0) {
            (false, true) => {
                return Err(denied("it has a token, and this engine has none (FERRYWIRE_TOKEN)"));
            }
            (true, false) => {
                return Err(denied("this engine has a token, and it has none (FERRYWIRE_TOKEN)"));
            }
            _ => {}
        }
        let place = Place(std::array::from_fn(|at| self.theirs[PLACE + at]));
        self.is_within_host = self.privacy.is_shared(flags, place);
        self.encryption = match self.privacy.agree(flags, place) {
            Ok(true) => Encryption::Agreeing(Box::new(self.start_exchange()?)),
            Ok(false) => Encryption::Off,
            Err(dispute) => Encryption::Disputed(dispute),
        };
        if self.side == Side::Listener {
            return Ok(Expect::Proof);
        }
        self.send_proof()?;
        Ok(Expect::Verdict)
    }

    fn start_exchange(&mut self) -> Result<KeyExchange> {
        let key = self.derive(Derived::SharedKey)?.finalize().into_bytes().into();
        let secret = std::mem::take(&mut self.secret);
        KeyExchange::new(self.side == Side::Dialler, &key, &self.openings(), secret)
            .map_err(Error::lost)
    }

    fn proof_arrived(&mut self, input: &[u8]) -> Result<Expect> {
        let (proof, share) = input.split_at(PROOF);
        let is_listener = self.side == Side::Listener;
        let theirs = if is_listener { Derived::DiallersProof } else { Derived::ListenersProof };
        let is_good = self.derive(theirs)?.verify_slice(proof).is_ok();
        if let Some(refusal) =
            self.refusal.take().or_else(|| (!is_good).then(|| denied("the tokens differ")))
        {
            self.output.extend(is_listener.then_some(0));
            return Err(refusal);
        }
        if let Encryption::Agreeing(exchange) = &mut self.encryption {
            exchange.receive_share(share).map_err(|cause| denied(&cause.to_string()))?;
        }
        if is_listener {
            self.output.push(1);
            self.send_proof()?;
        }
        match std::mem::replace(&mut self.encryption, Encryption::Off) {
            Encryption::Agreeing(exchange) => {
                self.encryption = Encryption::On(exchange.finish().map_err(Error::lost)?);
            }
            Encryption::Disputed(dispute) => {
                // Only the first release reads on, as it knows of no such dispute.
                if is_listener {
                    self.send(&encode(&Welcome::Refused(privacy::FIRST_RELEASE.to_owned())));
                }
                return Err(dispute);
            }
            settled => self.encryption = settled,
        }
        Ok(Expect::Length)
    }

    fn length_arrived(&self, bytes: [u8; 4]) -> Result<Expect> {
        if let Encryption::On(_) = self.encryption {
            return Ok(Expect::Record(record_len(bytes).map_err(Error::lost)? - bytes.len()));
        }
        match u32::from_le_bytes(bytes) as usize {
            len @ 1..=MAX_MESSAGE => Ok(Expect::Message(len)),
            _ => Err(misshapen()),
        }
    }

    fn record_arrived(&mut self, record: &mut [u8]) -> Result<(Expect, Option<Event>)> {
        let Encryption::On(keys) = &mut self.encryption else { return Err(misshapen()) };
        let payload = keys.receiving.open(record).map_err(Error::lost)?;
        self.message.extend_from_slice(payload);
        if !(1..=MAX_MESSAGE).contains(&self.message.len()) {
            Err(misshapen())
        } else if payload.len() == MAX_PAYLOAD {
            Ok((Expect::Length, None))
        } else {
            Ok((Expect::Nothing, Some(Event::Message(std::mem::take(&mut self.message)))))
        }
    }

    fn send_proof(&mut self) -> Result<()> {
        let is_listener = self.side == Side::Listener;
        let ours = if is_listener { Derived::ListenersProof } else { Derived::DiallersProof };
        let proof = self.derive(ours)?.finalize().into_bytes();
        self.output.extend_from_slice(&proof);
        if let Encryption::Agreeing(exchange) = &mut self.encryption {
            exchange.send_share(&mut self.output).map_err(Error::lost)?;
        }
        Ok(())
    }

    /// It covers both openings, so it cannot be replayed, reflected, or moved to an older version
    /// or to a socket in clear.
    fn derive(&self, what: Derived) -> Result<Hmac<Sha256>> {
        let key = self.token.as_deref().unwrap_or_default();
        let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes())
            .map_err(|cause| Error::system("cannot use the token", cause))?;
        Ok(mac.chain_update([what as u8]).chain_update(self.openings()))
    }

    /// The dialler's, and then the listener's.
    fn openings(&self) -> Vec<u8> {
        match self.side {
            Side::Dialler => [&self.ours[..], &self.theirs].concat(),
            Side::Listener => [&self.theirs[..], &self.ours].concat(),
        }
    }
}

fn misshapen() -> Error {
    stranger("its introduction is empty or oversized")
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
