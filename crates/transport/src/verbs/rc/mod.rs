//! Links on reliable-connected queue pairs: native writes, reads and additions, and on lane 0 a
//! byte stream.

mod fetched;
mod flush;
mod lanes;
mod loopback;
mod posts;
mod stream;

use std::any::Any;
use std::time::Duration;

use super::endpoint::Endpoint;
use super::keys::RemoteRegion;
use super::pair::{QueuePair, Service, Shape};
use super::payload::{Incoming, Outgoing};
use super::ports::Ports;
use super::provider::VerbsLink;
use super::queues::Queues;
use super::region::Region;
use super::setup::{Hello, Unconnected};
use crate::{
    Capabilities, Error, Link, Local, Options, Post, RemoteKey, Result, Sleep, Slices, Span,
};
use fetched::Fetched;
use posts::{Posts, Source};
use stream::Stream;

pub(super) struct ReliableLink<Q: Queues> {
    /// First, so that the queue pair is gone before the memory it uses.
    endpoint: Endpoint<Q>,
    posts: Posts<Q>,
    stream: Option<Stream>,
    /// `None` unless both NICs have atomics.
    fetched: Option<Fetched>,
    capabilities: Capabilities,
    local_device: usize,
    remote_device: usize,
}

impl<Q: Queues> VerbsLink for ReliableLink<Q> {
    const SERVICE: Service = Service::Reliable;

    type Queues = Q;

    fn default_lanes(ports: &Ports) -> u8 {
        lanes::count(ports)
    }

    fn pair(&self) -> &QueuePair {
        &self.endpoint.pair
    }

    fn shape(options: &Options, lane: u8, lanes: u8) -> Shape {
        Shape {
            service: Self::SERVICE,
            poster: Q::POSTER,
            depth: options.queue_depth.unwrap_or(lanes::depth(lane, lanes)),
            receives: if lane == 0 && options.notifications { stream::RECEIVES } else { 0 },
            inline: u32::MAX,
        }
    }

    fn connect(half: Unconnected, peer: &Hello) -> Result<Self> {
        let terms = half.terms(peer);
        let local_device = half.hello.device.into();
        let window = lanes::window(terms.speed, half.hello.lanes);
        let stream = Stream::new(&half, peer)?;
        let posts = Posts::new(&half, terms, stream.is_some());
        let fetched = terms.atomics.then(|| Fetched::new(half.pair.device())).transpose()?;
        // SAFETY: the link drops its endpoint before its stream.
        let endpoint =
            unsafe { Endpoint::connect(half, peer, stream.as_ref().map(Stream::receives)) }?;
        let capabilities = Capabilities {
            stream: stream.is_some(),
            rma: true,
            atomics: terms.atomics,
            inline: terms.inline as usize,
            chunk: 1 << (window / 4).ilog2(),
            window,
            copy_below: 512,
        };
        Ok(Self {
            endpoint,
            posts,
            stream,
            fetched,
            capabilities,
            local_device,
            remote_device: peer.device.into(),
        })
    }
}

impl<Q: Queues> ReliableLink<Q> {
    #[inline]
    fn advance(&mut self) {
        match &mut self.stream {
            Some(stream) => stream.advance(&mut self.endpoint),
            None => self.endpoint.harvest(|_, _| {}),
        }
        self.posts.advance(&mut self.endpoint);
    }
}

/// A failure is reported by `poll` alone, after the posts that completed before it. Until then the
/// link takes no more work.
// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl<Q: Queues> Link for ReliableLink<Q> {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn describe(&self) -> String {
        self.endpoint.describe()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        let stream = self.stream.as_mut().ok_or_else(no_stream)?;
        if !self.posts.flush_for_stream(&mut self.endpoint) {
            return Ok(0);
        }
        let fenced = self.posts.awaits_device_flush(&self.endpoint);
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.send(&mut self.endpoint, Outgoing::new(head, body), fenced) })
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        let stream = self.stream.as_mut().ok_or_else(no_stream)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.receive(&mut self.endpoint, Incoming::new(body, spill)) })
    }

    fn import_key(&mut self, key: &[u8]) -> Result<RemoteKey> {
        Ok(Box::new(RemoteRegion::import(key, self.remote_device)?))
    }

    unsafe fn post(&mut self, post: Post<'_>, slices: &mut Slices<'_>) -> Result<()> {
        let remote = post.remote.downcast_ref::<RemoteRegion>().ok_or_else(foreign)?;
        let source = match post.local {
            Local::Inline(bytes) => Source::Inline(bytes),
            Local::Registered(registration) => {
                let region =
                    (registration as &dyn Any).downcast_ref::<Region>().ok_or_else(foreign)?;
                let pinned = region.on(self.local_device).ok_or_else(uncovered)?;
                Source::Registered { pinned, host_address: region.host_address() }
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.posts.post(&mut self.endpoint, post.direction, source, remote, slices) }
    }

    /// A NIC delivers a message after the writes before it, and its completion follows even relaxed
    /// ones into host memory. It says nothing of a GPU's, so there the message waits for the flush.
    fn stream_follows_writes(&self) -> bool {
        self.stream.is_some()
    }

    fn fetch_add(&mut self, remote: &RemoteKey, offset: u64, value: u64) -> Result<bool> {
        let remote = remote.downcast_ref::<RemoteRegion>().ok_or_else(foreign)?;
        let fetched = (self.fetched.as_mut())
            .ok_or_else(|| Error::failed("a NIC of this link has no atomics"))?;
        let Some(old) = fetched.vacant() else { return Ok(false) };
        // SAFETY: the link drops its endpoint before those words.
        let is_posted =
            unsafe { self.posts.fetch_add(&mut self.endpoint, (remote, offset), value, old) };
        if is_posted {
            fetched.occupy();
        }
        Ok(is_posted)
    }

    fn take_fetched(&mut self) -> u64 {
        self.fetched.as_mut().and_then(Fetched::take).unwrap_or(0)
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.posts.probe(&mut self.endpoint))
    }

    fn poll(&mut self) -> Result<usize> {
        self.advance();
        self.posts.report(&self.endpoint)
    }

    fn check(&mut self) -> Result<()> {
        self.endpoint.check();
        Ok(())
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        self.endpoint.arm();
        self.advance();
        self.endpoint.describe_sleep(sleep);
        let can_send = |stream: &Stream| {
            stream.can_send(&self.endpoint) && self.posts.has_room_for_stream(&self.endpoint)
        };
        if self.stream.as_ref().is_some_and(|it| it.has_arrivals() || (sending && can_send(it))) {
            sleep.at_most(Duration::ZERO);
        }
        self.posts.describe_sleep(&self.endpoint, sleep);
        Ok(())
    }
}

fn no_stream() -> Error {
    Error::failed("this link has no byte stream")
}

fn foreign() -> Error {
    Error::failed("a key or region of another transport was given to this link")
}

fn uncovered() -> Error {
    Error::failed("the local region is not registered with this link's NIC")
}
