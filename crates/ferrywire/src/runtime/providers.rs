//! The transports that an engine has opened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{
    self as transport, Link, Memory, Options, Port, PortPair, Registration, Transport,
};

use crate::error::{Error, ErrorKind, Result};
use crate::session::RailInfo;
use crate::wire::control::RailId;

/// Reading a host's GID tables takes milliseconds, and every peer asks at once after a flap.
const PORTS_STAY_FRESH: Duration = Duration::from_millis(200);

/// What the handshake's socket is called, whether or not it may carry data.
const SOCKETS: &str = "tcp";

/// What a session is to know of a link. Only a socket has no transport's `ports`.
pub(crate) fn describe_rail(
    id: RailId,
    link: &dyn Link,
    ports: Option<(&'static str, PortPair)>,
) -> RailInfo {
    let (transport, route) = ports.unzip();
    RailInfo {
        id,
        name: link.describe(),
        transport: transport.unwrap_or(SOCKETS),
        route,
        can: link.capabilities(),
        closes_slowly: link.closes_slowly(),
        is_encrypted: link.is_encrypted(),
        crosses_network: link.crosses_network(),
        stream_follows_writes: link.stream_follows_writes(),
    }
}

pub(crate) struct Provider {
    pub name: &'static str,
    /// Its place in a region's registrations.
    pub index: usize,
    pub transport: Arc<dyn Transport>,
    /// And when they were read.
    ports: Mutex<Option<(Duration, Vec<Port>)>>,
}

impl Provider {
    fn is_fresh(&self, now: Duration) -> bool {
        lock(&self.ports).as_ref().is_some_and(|(read_at, _)| now < *read_at + PORTS_STAY_FRESH)
    }

    /// Its ports as they are now. This blocks if the provider may.
    pub fn read_ports(&self, now: Duration) -> Vec<Port> {
        if !self.is_fresh(now) {
            let ports = self.transport.ports();
            *lock(&self.ports) = Some((now, ports));
        }
        self.last_ports().1
    }

    /// Its ports as far as they can be had without blocking, and when they were read.
    pub fn known_ports(&self, now: Duration) -> (Duration, Vec<Port>) {
        if self.transport.may_block() { self.last_ports() } else { (now, self.read_ports(now)) }
    }

    fn last_ports(&self) -> (Duration, Vec<Port>) {
        lock(&self.ports).clone().unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) struct Providers {
    /// What works here, in order of preference.
    pub usable: Vec<Arc<Provider>>,
    /// What was wanted and does not work here, with the reason.
    pub unusable: Vec<(&'static str, String)>,
    named: bool,
}

impl Providers {
    pub fn open(
        names: &[&'static str],
        options: &Options,
        open: impl Fn(&str, &Options) -> transport::Result<Arc<dyn Transport>>,
    ) -> Result<Self> {
        let mut all = Self { named: options.named, ..Self::default() };
        for &name in names {
            match open(name, options) {
                Ok(transport) => {
                    let index = all.usable.len();
                    all.usable.push(Arc::new(Provider {
                        name,
                        index,
                        transport,
                        ports: Mutex::default(),
                    }));
                }
                Err(cause) => all.pass_over(name, &cause)?,
            }
        }
        if all.usable.is_empty() {
            let reasons = all.unusable.iter().map(|(name, why)| format!("{name}: {why}"));
            let reasons = reasons.collect::<Vec<_>>().join("; ");
            let message = format!("no transport that was asked for works here ({reasons})");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(all)
    }

    fn pass_over(&mut self, name: &'static str, cause: &transport::Error) -> Result<()> {
        match cause.kind() {
            transport::ErrorKind::Setting => {
                return Err(Error::invalid(format!("{name}: {cause}")));
            }
            transport::ErrorKind::Absent => tracing::debug!("{name} is not available: {cause}"),
            _ => tracing::warn!("{name} cannot be used: {cause}"),
        }
        self.unusable.push((name, cause.to_string()));
        Ok(())
    }

    /// Whether [`Provider::known_ports`] is up to date for each.
    pub fn are_fresh(&self, now: Duration) -> bool {
        self.usable.iter().all(|provider| !provider.transport.may_block() || provider.is_fresh(now))
    }

    /// Registers with every provider. A transport that nobody asked for cannot fail the call.
    pub fn register(
        &self,
        name: &str,
        memory: &Memory,
    ) -> Result<Vec<Option<Box<dyn Registration>>>> {
        let mut memory = memory.clone();
        let mut registrations = Vec::new();
        let mut causes = String::new();
        for provider in &self.usable {
            let registration = provider.transport.register(&memory).or_else(|cause| {
                let doing = format!("{} cannot register the region {name:?}", provider.name);
                if self.named {
                    return Err(Error::system(&doing, cause));
                }
                causes += &format!("; {doing}: {cause}");
                tracing::warn!("{doing}, so its transfers there are staged and slower: {cause}");
                Ok(None)
            })?;
            // The first to serve atomics is the only one, as the next might choose another NIC.
            memory.nic_atomics &=
                registration.as_ref().is_none_or(|it| it.atomic_ports().is_empty());
            registrations.push(registration);
        }
        if memory.nic_atomics {
            let message =
                format!("no NIC here can apply the atomics of the region {name:?}{causes}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(registrations)
    }
}
