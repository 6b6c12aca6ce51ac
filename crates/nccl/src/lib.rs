//! The network plugin for NCCL, RCCL and FlagCX. Internal to ferrywire: no stable Rust API.
//!
//! `abi` exports the tables and turns their pointers into types. `net` and `rma` turn the two
//! interfaces into engine calls. Each device in use is a `domain`: one engine, which its
//! communicators and registrations share, and which ends with the last of them. `gpu_memory`
//! decides which devices take GPU memory, and keeps the GPU's driver off the data path.

mod abi;
mod connect;
mod domain;
mod failure;
mod gpu_memory;
mod handle;
mod log;
mod net;
mod opaque;
mod plugin;
mod pool;
mod registration;
mod rma;

use ferrywire_sys::sync::lock;

/// Writes little-endian words one after another.
fn pack_words(words: &[u64], bytes: &mut [u8]) {
    for (word, place) in words.iter().zip(bytes.as_chunks_mut::<8>().0) {
        *place = word.to_le_bytes();
    }
}

/// Reads exactly `N` little-endian words.
fn unpack_words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let words = bytes.as_chunks::<8>().0;
    (bytes.len() == N * 8).then(|| std::array::from_fn(|index| u64::from_le_bytes(words[index])))
}
