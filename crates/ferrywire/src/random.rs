//! Bytes that nobody can guess.

use crate::error::{Error, ErrorKind, Result};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    ferrywire_sys::random().map_err(|cause| Error::new(ErrorKind::System, cause.to_string()))
}

/// A fresh token of 32 hexadecimal digits.
pub fn random_token() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(random()?)))
}
