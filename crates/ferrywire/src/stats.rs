//! Counters.

use std::time::Duration;

use crate::latency::Latency;

/// What has passed between this engine and a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of this engine's writes and sends that succeeded.
    pub bytes_written: u64,
    /// Bytes of this engine's reads and receives that succeeded.
    pub bytes_read: u64,
    /// Bytes that this engine moved for the peer. What the peer or a NIC moves alone is not seen.
    pub bytes_served: u64,
    /// Operations that succeeded.
    pub transfers: u64,
    /// Operations that failed or were cancelled.
    pub failures: u64,
    /// Operations still running.
    pub in_flight: u64,
    /// Notifications that the peer took.
    pub notifications_sent: u64,
    /// Notifications that came from the peer.
    pub notifications_received: u64,
    /// Rails that failed while the connection lived on.
    pub failovers: u64,
}

impl Counters {
    pub(crate) fn add(&mut self, other: &Self) {
        self.bytes_written += other.bytes_written;
        self.bytes_read += other.bytes_read;
        self.bytes_served += other.bytes_served;
        self.transfers += other.transfers;
        self.failures += other.failures;
        self.in_flight += other.in_flight;
        self.notifications_sent += other.notifications_sent;
        self.notifications_received += other.notifications_received;
        self.failovers += other.failovers;
    }
}

/// One path to a peer: a socket, a ring or a queue pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailStats {
    /// Its two ends.
    pub name: String,
    /// Its transport's name.
    pub transport: &'static str,
    /// Whether it works now.
    pub up: bool,
    /// Whether what it carries is encrypted and signed.
    pub encrypted: bool,
    /// Payload bytes that this engine started on it.
    pub bytes: u64,
    /// How often it has failed.
    pub failures: u64,
    /// From sending a piece of a transfer to its answer. One piece is timed at a time.
    pub latency: Latency,
    /// The age of the oldest transfer that awaits an answer on it, or zero.
    pub oldest: Duration,
}

/// The state of one connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStats {
    /// The other engine's address.
    pub address: String,
    /// The transport that carries data now.
    pub transport: &'static str,
    /// What has passed.
    pub counters: Counters,
    /// From a transfer's submission to its end, good or bad. It leaves out receives, and what ends
    /// inside the call that starts it, as a small copy into a mapped region does.
    pub latency: Latency,
    /// The age of the oldest of those that still runs, or zero. In a flood it may be 0.1 s too high.
    pub oldest: Duration,
    /// Every rail that has worked, the handshake socket first. That one also counts the bytes of
    /// flows that are no longer needed.
    pub rails: Vec<RailStats>,
}

impl PeerStats {
    /// How many sockets are up: the handshake's, and those that `tcp` has added beside it.
    pub fn flows(&self) -> usize {
        self.rails.iter().filter(|rail| rail.up && rail.transport == "tcp").count()
    }

    /// Whether its data is encrypted. Over RDMA only the handshake socket is: see the rails.
    pub fn is_encrypted(&self) -> bool {
        let carriers = || self.rails.iter().filter(|rail| rail.transport == self.transport);
        carriers().next().is_some() && carriers().all(|rail| rail.encrypted)
    }
}
