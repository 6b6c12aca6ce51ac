//! Sizes and addresses as people type them, with this crate's errors.

use std::net::{SocketAddr, ToSocketAddrs};

use ferrywire_host::text;
pub(crate) use ferrywire_host::text::join_address;

use crate::error::{Error, Result};

/// Reads a count of bytes such as `8`, `4K`, `1MiB` or `1.5G`. Every unit is a power of 1024.
pub fn parse_size(typed: &str) -> Result<u64> {
    text::size(typed)
        .ok_or_else(|| Error::invalid(format!("{typed:?} is not a size such as 8, 4K or 1.5G")))
}

/// Splits `host`, `host:port`, `[v6]:port` or a bare IPv6 address into host and port.
pub fn split_address(typed: &str) -> Result<(String, Option<u16>)> {
    text::address(typed).ok_or_else(|| {
        Error::invalid(format!(
            "{typed:?} is not an address such as host:9000, 192.0.2.1:9000 or [::1]:9000"
        ))
    })
}

pub(crate) fn resolve(host: &str, port: u16) -> std::io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}
