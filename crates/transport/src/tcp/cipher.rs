//! AWS-LC's AES-256-GCM, in the form that Noise gives it.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use snow::types::Cipher;

pub const TAG: usize = 16;

pub struct Aes(LessSafeKey);

impl Aes {
    pub fn new(key: &[u8; 32]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, key).expect("the key has the cipher's length");
        Self(LessSafeKey::new(key))
    }

    /// Encrypts all of `message` but its end, which takes the tag. No `number` may come twice.
    #[inline]
    pub fn seal(&self, number: u64, context: &[u8], message: &mut [u8]) {
        let (text, tag) = message.split_at_mut(message.len() - TAG);
        let made = self.0.seal_in_place_separate_tag(nonce(number), Aad::from(context), text);
        tag.copy_from_slice(made.expect("a message is far below the cipher's limit").as_ref());
    }

    /// Decrypts a message in place, and gives its text if the tag is right.
    #[inline]
    pub fn open<'a>(&self, number: u64, context: &[u8], message: &'a mut [u8]) -> Option<&'a [u8]> {
        Some(self.0.open_in_place(nonce(number), Aad::from(context), message).ok()?)
    }
}

#[inline]
fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher for Aes {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        *self = Self::new(key);
    }

    fn encrypt(&self, number: u64, context: &[u8], text: &[u8], out: &mut [u8]) -> usize {
        let message = &mut out[..text.len() + TAG];
        message[..text.len()].copy_from_slice(text);
        self.seal(number, context, message);
        message.len()
    }

    fn decrypt(
        &self,
        number: u64,
        context: &[u8],
        message: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let mut message = message.to_vec();
        let text = self.open(number, context, &mut message).ok_or(snow::Error::Decrypt)?;
        out[..text.len()].copy_from_slice(text);
        Ok(text.len())
    }
}
