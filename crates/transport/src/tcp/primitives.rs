//! Hands snow the curve, the hash and the cipher of libraries that are linked anyway.

use sha2::Digest;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};

use super::cipher::Aes;

type Outcome = Result<(), snow::Error>;

pub struct Primitives {
    /// The only random bytes that an exchange needs.
    pub secret: [u8; 32],
}

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Secret(Some(self.secret))))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<X25519>::default())
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::<Sha256>::default())
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::new(Aes::new(&[0; 32])))
    }
}

struct Secret(Option<[u8; 32]>);

impl Random for Secret {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Outcome {
        let secret = self.0.take().filter(|secret| secret.len() == bytes.len());
        bytes.copy_from_slice(&secret.ok_or(snow::Error::Rng)?);
        Ok(())
    }
}

/// It calls AWS-LC directly: the safe wrapper links every public-key algorithm, 1.8 MB in all.
#[derive(Default)]
struct X25519 {
    private: [u8; 32],
    public: [u8; 32],
}

impl Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        self.public.len()
    }

    fn priv_len(&self) -> usize {
        self.private.len()
    }

    fn set(&mut self, private: &[u8]) {
        self.private.copy_from_slice(private);
        let (public, private) = (self.public.as_mut_ptr(), self.private.as_ptr());
        // SAFETY: both keys have 32 bytes.
        unsafe { aws_lc_sys::X25519_public_from_private(public, private) };
    }

    fn generate(&mut self, random: &mut dyn Random) -> Outcome {
        let mut private = [0; 32];
        random.try_fill_bytes(&mut private)?;
        self.set(&private);
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &self.private
    }

    fn dh(&self, theirs: &[u8], shared: &mut [u8]) -> Outcome {
        let (theirs, shared) = (theirs[..32].as_ptr(), shared[..32].as_mut_ptr());
        // SAFETY: all three have 32 bytes.
        let status = unsafe { aws_lc_sys::X25519(shared, self.private.as_ptr(), theirs) };
        if status == 1 { Ok(()) } else { Err(snow::Error::Dh) }
    }
}

#[derive(Default)]
struct Sha256(sha2::Sha256);

impl Hash for Sha256 {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        32
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn input(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn result(&mut self, hash: &mut [u8]) {
        hash[..32].copy_from_slice(&self.0.finalize_reset());
    }
}
