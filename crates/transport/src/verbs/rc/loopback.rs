//! A queue pair connected to itself, which proves that read data has reached a GPU.
//!
//! A read's completion goes to host memory, and may get there before its data reaches another PCI
//! device. A read of that device by the same NIC cannot.

use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use super::flush::{Flush, FlushBytes};
use crate::verbs::chores::Deferred;
use crate::verbs::endpoint::Endpoint;
use crate::verbs::pair::{LEAST_DEPTH, Service, Shape};
use crate::verbs::queues::Queues;
use crate::verbs::setup::{Origin, Unconnected};
use crate::{Error, PortPair, Result};

pub(super) struct Loopback<Q: Queues> {
    /// `None` while the provider's thread makes it, which takes milliseconds.
    endpoint: Option<Deferred<Endpoint<Q>>>,
    made: Receiver<Result<Deferred<Endpoint<Q>>>>,
    /// The link's last request that the newest flush covers.
    serves: u64,
}

impl<Q: Queues> Loopback<Q> {
    pub fn beside(link: &Endpoint<Q>) -> Self {
        let (done, made) = sync_channel(1);
        let origin = link.origin.clone();
        // The link may be gone by then.
        link.pair.device().helper.run(move || drop(done.send(connect(&origin))));
        Self { endpoint: None, made, serves: 0 }
    }

    pub fn is_ready(&self) -> bool {
        self.endpoint.is_some()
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
        let endpoint: &mut Endpoint<Q> = match &mut self.endpoint {
            Some(endpoint) => endpoint,
            None => match self.made.try_recv() {
                Ok(made) => self.endpoint.insert(made?),
                Err(TryRecvError::Empty) => return Ok(false),
                Err(TryRecvError::Disconnected) => {
                    return Err(Error::failed("its queue pair could not be made"));
                }
            },
        };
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

fn connect<Q: Queues>(origin: &Origin) -> Result<Deferred<Endpoint<Q>>> {
    let route = PortPair { remote: origin.route.local.clone(), ..origin.route.clone() };
    let shape = Shape {
        service: Service::Reliable,
        poster: Q::POSTER,
        depth: LEAST_DEPTH,
        receives: 0,
        inline: 0,
    };
    let half = Unconnected::new(&origin.ports, &route, shape)?;
    let (itself, helper) = (half.hello.clone(), half.pair.device().helper.clone());
    // SAFETY: it has no buffers.
    let endpoint = unsafe { Endpoint::connect(half, &itself, None) }?;
    // It stores nothing in a region, so the link's fence need not wait for it.
    Ok(helper.defer_drop(endpoint))
}
