//! The [`Transport`] that every verbs provider shares.

use std::marker::PhantomData;
use std::sync::Arc;

use super::library::Library;
use super::pair::{QueuePair, Service, Shape};
use super::ports::{Ports, Trial};
use super::queues::Queues;
use super::region::Region;
use super::setup::{Hello, Unconnected};
use crate::{Link, Memory, Offer, Options, Port, PortPair, Registration, Result, Transport};

/// A kind of link on one queue pair.
pub(super) trait VerbsLink: Link + Sized + 'static {
    const SERVICE: Service;

    /// A device to which these cannot attach is left out.
    type Queues: Queues;

    fn lanes(ports: &Ports) -> u8;

    fn shape(options: &Options, lane: u8) -> Shape;

    fn connect(half: Unconnected, peer: &Hello) -> Result<Self>;
}

pub(super) struct Provider<L> {
    ports: Arc<Ports>,
    link: PhantomData<fn() -> L>,
}

impl<L: VerbsLink> Provider<L> {
    pub fn open(library: Option<Library>, options: &Options) -> Result<Arc<dyn Transport>> {
        // SAFETY: the trial's queue pair is new, and the queues are dropped at once.
        let inspect = |pair: &QueuePair| unsafe { L::Queues::attach(pair) }.map(drop);
        let ports = Ports::open(library, options, &Trial { shape: L::shape(options, 0), inspect })?;
        Ok(Arc::new(Self { ports: Arc::new(ports), link: PhantomData }))
    }

    fn half(&self, route: &PortPair) -> Result<Unconnected> {
        Unconnected::new(&self.ports, route, L::shape(&self.ports.options, route.lane))
    }
}

impl<L: VerbsLink> Transport for Provider<L> {
    fn ports(&self) -> Vec<Port> {
        self.ports.describe()
    }

    fn lanes(&self) -> u8 {
        L::lanes(&self.ports)
    }

    fn confirms_device_reads(&self) -> bool {
        true
    }

    fn register(&self, memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        Ok(match L::SERVICE {
            Service::Reliable => Some(Box::new(Region::register(&self.ports, memory)?)),
            Service::Unreliable => None,
        })
    }

    fn offer(&self, route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        let half = self.half(route)?;
        let offer = half.hello.encode();
        Ok((Box::new(Offered { half, link: self.link }), offer))
    }

    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let peer = Hello::decode(offer)?;
        let half = self.half(route)?;
        let answer = half.hello.encode();
        Ok((Box::new(L::connect(half, &peer)?), answer))
    }
}

struct Offered<L> {
    half: Unconnected,
    link: PhantomData<fn() -> L>,
}

impl<L: VerbsLink> Offer for Offered<L> {
    fn complete(self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>> {
        Ok(Box::new(L::connect(self.half, &Hello::decode(answer)?)?))
    }
}
