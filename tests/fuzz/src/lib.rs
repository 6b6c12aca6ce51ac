//! Fuzz targets: a real engine, in memory, whose peer sends whatever the input says.
//!
//! Each target has `run`, which takes any bytes and panics on a fault, and `generate`, which makes
//! a well-formed input to start from. `libfuzzer/` wraps them for `cargo fuzz`.

pub mod control;
pub mod frames;
pub mod handshake;
pub mod script;

mod memory;
mod network;
mod scene;
mod watch;

use ferrywire_test_support::Random;

pub struct Target {
    pub name: &'static str,
    /// True if the input left an open connection.
    pub run: fn(&[u8]) -> bool,
    pub generate: fn(&mut Random) -> Vec<u8>,
}

pub const HANDSHAKE: Target =
    Target { name: "handshake", run: handshake::run, generate: handshake::generate };
pub const FRAMES: Target = Target { name: "frames", run: frames::run, generate: frames::generate };
pub const CONTROL: Target =
    Target { name: "control", run: control::run, generate: control::generate };

/// In postcard's encoding, where a variant is a tuple that starts with its number.
fn encode(value: impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(&value).expect("plain data")
}

/// Mostly below `usual`, and sometimes at an edge.
fn number(random: &mut Random, usual: u64) -> u64 {
    if random.percent(90) {
        return random.within(0..usual);
    }
    let edge = random.pick(&[0, usual, memory::LEN as u64, 1 << 24, 1 << 32, 1 << 63]);
    edge.wrapping_sub(random.within(0..9))
}
