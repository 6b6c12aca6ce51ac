//! A queue pair connected to itself, which proves that read data has reached a GPU.
//!
//! A read's completion goes to host memory, and may get there before its data reaches another PCI
//! device. A read of that device by the same NIC cannot.

use super::flush::{Flush, FlushBytes};
use crate::verbs::endpoint::Endpoint;
use crate::verbs::pair::{LEAST_DEPTH, Service, Shape};
use crate::verbs::queues::Queues;
use crate::verbs::setup::{Origin, Unconnected};
use crate::{PortPair, Result};

pub(super) struct Loopback<Q> {
    endpoint: Endpoint<Q>,
    /// The link's last request that the newest flush covers.
    serves: u64,
}

impl<Q: Queues> Loopback<Q> {
    pub fn new(origin: &Origin) -> Result<Self> {
        let route = PortPair { remote: origin.route.local.clone(), ..origin.route.clone() };
        let shape = Shape {
            service: Service::Reliable,
            poster: Q::POSTER,
            depth: LEAST_DEPTH,
            receives: 0,
            inline: 0,
        };
        let half = Unconnected::new(&origin.ports, &route, shape)?;
        let itself = half.hello.clone();
        // SAFETY: it has no buffers.
        Ok(Self { endpoint: unsafe { Endpoint::connect(half, &itself, None) }?, serves: 0 })
    }

    /// Whether the link's completed request `number` is in memory. If no flush covers it yet, posts
    /// `flush` for it and for those up to `newest`.
    pub fn settle(
        &mut self,
        number: u64,
        flush: Flush,
        local: &FlushBytes,
        newest: impl FnOnce() -> u64,
    ) -> Result<bool> {
        let endpoint = &mut self.endpoint;
        if number > self.serves {
            endpoint.health()?;
            self.serves = newest();
            // Posts settle in order, so the last flush is done and there is room.
            flush.push(endpoint, local);
            endpoint.submit();
        }
        endpoint.harvest(|_, _| {});
        endpoint.health()?;
        Ok(endpoint.completed == endpoint.issued)
    }
}
