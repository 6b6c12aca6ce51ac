//! The [`Transport`] over a library's NICs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::link::TaggedLink;
use super::region::{self, Retired};
use super::wire::OVERHEAD;
use super::{Endpoint, Limits, Nic, Step};
use crate::{Error, Link, Memory, Offer, Options, Port, PortPair, Registration, Result, Transport};

pub struct Provider<N> {
    nics: Vec<Arc<N>>,
    /// Native access is used on every NIC or on none.
    rma: bool,
    max_message: usize,
    max_registration: u64,
    depth: Option<usize>,
    retired: Arc<Retired>,
}

/// An offer or an answer.
#[derive(Serialize, Deserialize)]
struct Introduction<'a> {
    name: u32,
    slot: usize,
    message: usize,
    direct: bool,
    eager: bool,
    rma: bool,
    address: &'a [u8],
}

impl<'a> Introduction<'a> {
    fn encode(name: u32, limits: Limits, endpoint: &impl Endpoint) -> Result<Vec<u8>> {
        let Limits { slot, message, direct, eager, rma, .. } = limits;
        let address = endpoint.address();
        postcard::to_stdvec(&Introduction { name, slot, message, direct, eager, rma, address })
            .map_err(|cause| Error::failed(format!("encoding a link's address: {cause}")))
    }

    fn decode(bytes: &'a [u8]) -> Result<Self> {
        let introduction = postcard::from_bytes::<Self>(bytes).ok();
        introduction
            .filter(|introduction| introduction.slot > OVERHEAD && introduction.message > 0)
            .ok_or_else(|| Error::failed("the peer's description of its link is malformed"))
    }

    /// Connects, and gives what both ends can do.
    fn accept(&self, endpoint: &mut impl Endpoint, ours: Limits, step: Step) -> Result<Limits> {
        endpoint.connect(self.address, step)?;
        Ok(Limits {
            slot: ours.slot.min(self.slot),
            message: ours.message.min(self.message),
            direct: ours.direct && self.direct,
            eager: ours.eager || self.eager,
            rma: ours.rma && self.rma,
            ..ours
        })
    }
}

impl<N: Nic> Provider<N> {
    pub fn new(nics: Vec<Arc<N>>, options: &Options) -> Self {
        Self {
            rma: nics.iter().all(|nic| nic.limits().rma),
            nics,
            max_message: options.max_message.map_or(usize::MAX, |most| most.max(1) as usize),
            max_registration: options
                .max_registration
                .map_or(u64::MAX, |most| crate::whole_lines(most).max(1)),
            depth: options.queue_depth.map(|depth| depth.max(1) as usize),
            retired: Arc::default(),
        }
    }

    fn endpoint(&self, route: &PortPair) -> Result<(N::Endpoint, Limits)> {
        let port = route.local_port;
        let nic =
            self.nics.get(port).ok_or_else(|| Error::failed(format!("there is no port {port}")))?;
        let nic = nic.for_class(&route.local.class);
        let limits = nic.limits();
        let message = limits.message.min(self.max_message);
        Ok((nic.endpoint(self.depth)?, Limits { message, rma: self.rma, ..limits }))
    }
}

impl<N: Nic> Transport for Provider<N> {
    fn ports(&self) -> Vec<Port> {
        self.nics.iter().map(|nic| nic.port()).collect()
    }

    fn confirms_device_reads(&self) -> bool {
        true
    }

    fn register(&self, memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        if !self.rma || memory.len == 0 {
            return Ok(None);
        }
        region::register(&self.nics, memory, self.max_registration, &self.retired)
    }

    fn offer(&self, route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        let (endpoint, limits) = self.endpoint(route)?;
        let name = u32::from_le_bytes(ferrywire_sys::random()?);
        let offer = Introduction::encode(name, limits, &endpoint)?;
        Ok((Box::new(UnconnectedLink { endpoint, limits, name, route: route.clone() }), offer))
    }

    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let offer = Introduction::decode(offer)?;
        let (mut endpoint, limits) = self.endpoint(route)?;
        let mut limits = offer.accept(&mut endpoint, limits, Step::Offer)?;
        limits.rma = limits.rma && endpoint.reaches_natively();
        let answer = Introduction::encode(offer.name, limits, &endpoint)?;
        Ok((Box::new(TaggedLink::new(endpoint, limits, offer.name, route)?), answer))
    }
}

struct UnconnectedLink<E> {
    endpoint: E,
    limits: Limits,
    name: u32,
    route: PortPair,
}

impl<E: Endpoint> Offer for UnconnectedLink<E> {
    fn complete(mut self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>> {
        let answer = Introduction::decode(answer)?;
        if answer.name != self.name {
            return Err(Error::failed("the peer answered another offer"));
        }
        let limits = answer.accept(&mut self.endpoint, self.limits, Step::Answer)?;
        if limits.rma && !self.endpoint.reaches_natively() {
            let link = self.endpoint.describe();
            return Err(Error::failed(format!("{link}: only the peer's end has native access")));
        }
        Ok(Box::new(TaggedLink::new(self.endpoint, limits, self.name, &self.route)?))
    }
}
