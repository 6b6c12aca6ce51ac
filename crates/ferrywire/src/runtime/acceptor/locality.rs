//! Whether a socket seems to stay within this host, where it needs no encryption.

use std::fs;
use std::net::SocketAddr;

use ferrywire_sys::Fd;
use rustix::net;
use sha2::{Digest, Sha256};

use crate::settings::Config;
use crate::wire::handshake::{Place, Privacy};

/// `socket` is connected to `there`, or on its way.
pub fn privacy_of(config: &Config, socket: &Fd, there: SocketAddr) -> Privacy {
    let is_local = looks_local(socket, there) && !(config.encrypt && config.encrypt_local);
    Privacy { encrypts: config.encrypt, place: is_local.then(this_place).flatten() }
}

fn looks_local(socket: &Fd, there: SocketAddr) -> bool {
    let there = there.ip().to_canonical();
    let here = net::getsockname(socket).ok().and_then(|here| SocketAddr::try_from(here).ok());
    // Dialling a wildcard reaches loopback.
    there.is_loopback()
        || there.is_unspecified()
        || here.is_some_and(|here| here.ip().to_canonical() == there)
}

/// Read each time, as a process may be restored from a checkpoint on another host.
fn this_place() -> Option<Place> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok()?;
    let hash = Sha256::digest(format!("{} {}", boot.trim(), namespace.display()));
    hash.first_chunk().copied().map(Place)
}
