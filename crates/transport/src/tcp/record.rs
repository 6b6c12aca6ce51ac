//! Records, into which an encrypted stream is cut.
//!
//! A record is its payload's length in 16 bits, that length inverted, and a Noise transport
//! message. Its place in the stream is its nonce, so it opens nowhere else.

use snow::types::Cipher;

use super::cipher::{Aes, TAG};
use crate::{Error, Result};

pub const RECORD_HEADER: usize = 4;
/// What a record adds to its payload.
pub const OVERHEAD: usize = RECORD_HEADER + TAG;
pub const MAX_RECORD: usize = 64 << 10;
pub const MAX_PAYLOAD: usize = MAX_RECORD - OVERHEAD;

/// At most 4 GiB pass under one key: about a hundredth of what TLS 1.3 allows this cipher.
const RECORDS_PER_KEY: u64 = 1 << 16;

/// One end's keys for a socket.
pub struct Keys {
    pub sending: Key,
    pub receiving: Key,
}

/// The key of one direction, which seals or opens its records in order.
pub struct Key {
    cipher: Aes,
    /// The records so far. At a billion a second it would last for centuries.
    count: u64,
}

/// The length of the whole record that starts with `header`.
#[inline]
pub fn record_len(header: [u8; RECORD_HEADER]) -> Result<usize> {
    let len = u16::from_le_bytes([header[0], header[1]]);
    // The tag covers the length too, but a length that grew would be waited for before that shows.
    if !len != u16::from_le_bytes([header[2], header[3]]) || usize::from(len) > MAX_PAYLOAD {
        return Err(forged());
    }
    Ok(usize::from(len) + OVERHEAD)
}

impl Key {
    pub fn new(key: &[u8; 32]) -> Self {
        Self { cipher: Aes::new(key), count: 0 }
    }

    /// Makes a record in place. Its payload lies between room for the header and for the tag.
    #[inline]
    pub fn seal(&mut self, record: &mut [u8]) {
        assert!((OVERHEAD..=MAX_RECORD).contains(&record.len()));
        let len = (record.len() - OVERHEAD) as u16;
        record[..2].copy_from_slice(&len.to_le_bytes());
        record[2..RECORD_HEADER].copy_from_slice(&(!len).to_le_bytes());
        self.cipher.seal(self.count, &[], &mut record[RECORD_HEADER..]);
        self.advance();
    }

    /// Appends a record of at most [`MAX_PAYLOAD`] bytes to `output`.
    pub fn append(&mut self, payload: &[u8], output: &mut Vec<u8>) {
        let start = output.len();
        output.resize(start + payload.len() + OVERHEAD, 0);
        output[start + RECORD_HEADER..][..payload.len()].copy_from_slice(payload);
        self.seal(&mut output[start..]);
    }

    /// Verifies and decrypts what follows a record's header, in place, and gives the payload.
    #[inline]
    pub fn open<'a>(&mut self, message: &'a mut [u8]) -> Result<&'a [u8]> {
        let payload = self.cipher.open(self.count, &[], message).ok_or_else(forged)?;
        self.advance();
        Ok(payload)
    }

    #[inline]
    fn advance(&mut self) {
        self.count += 1;
        if self.count.is_multiple_of(RECORDS_PER_KEY) {
            self.cipher.rekey();
        }
    }
}

#[cold]
fn forged() -> Error {
    Error::failed(
        "an encrypted record failed verification: something on the path changed, dropped, \
         repeated or reordered bytes",
    )
}
