//! What providers and the engine need of the operating system.

pub mod address_space;
pub mod checked_copy;
pub mod copy;
mod fd;
pub mod fork;
pub mod headroom;
pub mod mapping;
pub mod owner;
mod pages;
pub mod sync;

pub use fd::Fd;
pub use pages::Pages;

use crate::{Error, Result};

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::failed(format!("cannot get random bytes: {cause}")))?;
    Ok(bytes)
}
