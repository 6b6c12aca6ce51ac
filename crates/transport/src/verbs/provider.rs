//! The [`Transport`] that every verbs provider shares.

use std::marker::PhantomData;
use std::sync::Arc;

use super::ece::Features;
use super::keeper::Keeper;
use super::library::Library;
use super::pair::{QueuePair, Service, Shape};
use super::ports::{Ports, Trial};
use super::queues::Queues;
use super::region::Region;
use super::setup::{Hello, Unconnected};
use crate::{Error, Link, Memory, Offer, Options, Port, PortPair, Registration, Result, Transport};

/// A kind of link on one queue pair.
pub(super) trait VerbsLink: Link + Sized + 'static {
    const SERVICE: Service;

    /// A device to which these cannot attach is left out.
    type Queues: Queues;

    /// Unless `queue_pairs` is set.
    fn default_lanes(ports: &Ports) -> u8;

    fn shape(options: &Options, lane: u8, lanes: u8) -> Shape;

    fn connect(half: Unconnected, peer: &Hello) -> Result<Self>;

    fn pair(&self) -> &QueuePair;
}

pub(super) struct Provider<L> {
    _keeper: Keeper,
    ports: Arc<Ports>,
    lanes: u8,
    link: PhantomData<fn() -> L>,
}

impl<L: VerbsLink> Provider<L> {
    pub fn open(library: Option<Library>, options: &Options) -> Result<Arc<dyn Transport>> {
        // SAFETY: the trial's queue pair is new, and the queues are dropped at once.
        let inspect = |pair: &QueuePair| unsafe { L::Queues::attach(pair) }.map(drop);
        let ports =
            Ports::open(library, options, &Trial { shape: L::shape(options, 0, 1), inspect })?;
        let lanes = options.queue_pairs.unwrap_or_else(|| L::default_lanes(&ports)).max(1);
        let _keeper = Keeper::start(ports.adapters.iter().map(|it| it.device.clone()).collect())?;
        Ok(Arc::new(Self { _keeper, ports: Arc::new(ports), lanes, link: PhantomData }))
    }

    fn half(&self, route: &PortPair, lanes: u8) -> Result<Unconnected> {
        let shape = L::shape(&self.ports.options, route.lane, lanes);
        let mut half = Unconnected::new(&self.ports, route, shape)?;
        half.hello.lanes = lanes;
        Ok(half)
    }
}

impl<L: VerbsLink> Transport for Provider<L> {
    fn ports(&self) -> Vec<Port> {
        self.ports.describe()
    }

    fn lanes(&self) -> u8 {
        self.lanes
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
        let mut half = self.half(route, self.lanes)?;
        half.hello.features = Features::of(&half.pair);
        let offer = half.hello.encode();
        Ok((Box::new(Offered { half, link: self.link }), offer))
    }

    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let peer = Hello::decode(offer)?;
        let half = self.half(route, peer.lanes)?;
        // A NIC of another vendor refuses them, and the link does without.
        let takes_features = Features::of(&half.pair).is_some()
            && peer.features.is_some_and(|offered| offered.request(&half.pair).is_ok());
        let mut answer = half.hello.clone();
        let link = L::connect(half, &peer)?;
        answer.features = Features::of(link.pair()).filter(|_| takes_features);
        Ok((Box::new(link), answer.encode()))
    }
}

struct Offered<L> {
    half: Unconnected,
    link: PhantomData<fn() -> L>,
}

impl<L: VerbsLink> Offer for Offered<L> {
    fn complete(self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>> {
        let peer = Hello::decode(answer)?;
        if let Some(agreed) = peer.features {
            (agreed.request(&self.half.pair))
                .map_err(|cause| Error::os("taking the NIC features that the peer chose", cause))?;
        }
        Ok(Box::new(L::connect(self.half, &peer)?))
    }
}
