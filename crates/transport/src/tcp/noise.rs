//! Agreeing on a socket's keys, by the Noise protocol.
//!
//! Each end sends one share of a Diffie-Hellman exchange, under a key that both already have. The
//! secrets behind the shares are then forgotten, so a token that leaks later opens no recording.

use super::cipher::TAG;
use super::primitives::Primitives;
use super::record::{Key, Keys};
use crate::{Error, Result};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// The length of each end's message: a public key and a tag.
pub const KEY_SHARE: usize = 32 + TAG;

/// One end of the exchange. The dialler sends first.
pub struct KeyExchange(snow::HandshakeState);

impl KeyExchange {
    /// Both ends need the same `shared_key` and `context`. `secret` is random, and used only once.
    pub fn new(
        is_dialler: bool,
        shared_key: &[u8; 32],
        context: &[u8],
        secret: [u8; 32],
    ) -> Result<Self> {
        let start = || {
            let builder =
                snow::Builder::with_resolver(PROTOCOL.parse()?, Box::new(Primitives { secret }));
            let builder = builder.psk(0, shared_key)?.prologue(context)?;
            if is_dialler { builder.build_initiator() } else { builder.build_responder() }
        };
        start().map(Self).map_err(failed)
    }

    pub fn send_share(&mut self, output: &mut Vec<u8>) -> Result<()> {
        let mut share = [0; KEY_SHARE];
        self.0.write_message(&[], &mut share).map_err(failed)?;
        output.extend_from_slice(&share);
        Ok(())
    }

    pub fn receive_share(&mut self, share: &[u8]) -> Result<()> {
        self.0.read_message(share, &mut []).map(drop).map_err(failed)
    }

    /// The keys, once both shares have crossed.
    pub fn finish(mut self) -> Result<Keys> {
        if !self.0.is_handshake_finished() {
            return Err(Error::failed("the key exchange is not finished"));
        }
        // snow's own transport cannot work in place, which would cost a copy at each end.
        let (diallers, listeners) = self.0.dangerously_get_raw_split();
        let (ours, theirs) =
            if self.0.is_initiator() { (diallers, listeners) } else { (listeners, diallers) };
        Ok(Keys { sending: Key::new(&ours), receiving: Key::new(&theirs) })
    }
}

fn failed(cause: snow::Error) -> Error {
    Error::failed(match cause {
        snow::Error::Decrypt => "the key exchange was changed on its way".to_owned(),
        cause => format!("the key exchange failed: {cause}"),
    })
}
