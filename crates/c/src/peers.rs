//! Connections, and the regions at their other ends.

use std::ffi::{CString, c_char};
use std::ptr::{self, NonNull};

use ferrywire::{ConnectOptions, Peer, RemoteRegion};

use crate::arguments::{make, optional_text, required, text};
use crate::engine::ferrywire_engine;
use crate::errors::{c_string, contain, ferrywire_status, guard};

/// A connection to another engine. Either end may start transfers.
pub struct ferrywire_peer {
    pub(crate) inner: Peer,
    address: CString,
    transport: CString,
}

impl ferrywire_peer {
    pub(crate) fn new(inner: Peer) -> Self {
        Self { address: c_string(inner.address()), transport: c_string(inner.transport()), inner }
    }
}

/// A peer's region. It is good for that connection alone.
pub struct ferrywire_remote(pub(crate) RemoteRegion);

/// What has passed on a connection. Times are in seconds.
#[repr(C)]
pub struct ferrywire_stats {
    pub bytes_written: u64,
    pub bytes_read: u64,
    /// What this engine's CPU moved for the peer.
    pub bytes_served: u64,
    pub transfers: u64,
    pub failures: u64,
    pub in_flight: u64,
    pub failovers: u64,
    /// The age of the oldest running transfer, or 0.
    pub oldest: f64,
    /// What half and 99% of the transfers took at most, to a factor of 2, or 0.
    pub latency_p50: f64,
    pub latency_p99: f64,
}

/// Makes a new connection, within the engine's timeout. A NULL token is the engine's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_connect(
    engine: Option<&ferrywire_engine>,
    address: *const c_char,
    token: *const c_char,
    result: *mut *mut ferrywire_peer,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            let options = match optional_text(token, "token")? {
                Some(token) => ConnectOptions::new().token(token),
                None => ConnectOptions::new(),
            };
            let engine = &required(engine, "engine")?.inner;
            Ok(ferrywire_peer::new(engine.connect_with(text(address, "address")?, options)?))
        })
    }
}

/// The other engine's address. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_address(peer: Option<&ferrywire_peer>) -> *const c_char {
    peer.map_or(ptr::null(), |peer| peer.address.as_ptr())
}

/// The transport that was agreed, such as "shm". It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_transport(peer: Option<&ferrywire_peer>) -> *const c_char {
    peer.map_or(ptr::null(), |peer| peer.transport.as_ptr())
}

/// A random number that every handle on the connection gives, at both ends.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_id(peer: Option<&ferrywire_peer>) -> u64 {
    peer.map_or(0, |peer| peer.inner.id() as u64)
}

/// FERRYWIRE_OK while the connection is open, and then why it ended.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_status(peer: Option<&ferrywire_peer>) -> ferrywire_status {
    guard(|| required(peer, "peer")?.inner.error().map_or(Ok(()), |why| Err(why.into())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_peer_stats(
    peer: Option<&ferrywire_peer>,
    result: *mut ferrywire_stats,
) -> ferrywire_status {
    guard(|| {
        let result = required(NonNull::new(result), "result")?;
        let stats = required(peer, "peer")?.inner.stats();
        let quantile = |share| stats.latency.quantile(share).unwrap_or_default().as_secs_f64();
        let stats = ferrywire_stats {
            bytes_written: stats.counters.bytes_written,
            bytes_read: stats.counters.bytes_read,
            bytes_served: stats.counters.bytes_served,
            transfers: stats.counters.transfers,
            failures: stats.counters.failures,
            in_flight: stats.counters.in_flight,
            failovers: stats.counters.failovers,
            oldest: stats.oldest.as_secs_f64(),
            latency_p50: quantile(0.5),
            latency_p99: quantile(0.99),
        };
        // SAFETY: the header's contract.
        unsafe { result.write(stats) };
        Ok(())
    })
}

/// Ends the connection: once this succeeds, nothing more from it lands here.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_close(peer: Option<&ferrywire_peer>) -> ferrywire_status {
    guard(|| Ok(required(peer, "peer")?.inner.close()?))
}

/// Frees the handle. The connection stays open, as it may have others.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_peer_free(peer: Option<Box<ferrywire_peer>>) {
    contain(|| drop(peer));
}

/// Asks the peer for a region, and waits for the answer within the engine's timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_lookup(
    peer: Option<&ferrywire_peer>,
    name: *const c_char,
    result: *mut *mut ferrywire_remote,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            Ok(ferrywire_remote(required(peer, "peer")?.inner.region(text(name, "name")?)?))
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_remote_length(remote: Option<&ferrywire_remote>) -> u64 {
    remote.map_or(0, |remote| remote.0.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_remote_free(remote: Option<Box<ferrywire_remote>>) {
    contain(|| drop(remote));
}
