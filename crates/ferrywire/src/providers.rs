//! The transports that an engine has opened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{self as transport, Memory, Options, Port, Registration, Transport};

use crate::{Error, ErrorKind, Result};

/// Reading a host's GID tables takes milliseconds, and every peer asks at once after a flap.
const PORTS_STAY_FRESH: Duration = Duration::from_millis(200);

pub(crate) const TCP: &str = "tcp";

pub(crate) struct Provider {
    pub name: &'static str,
    /// Its place in a region's registrations.
    pub index: usize,
    pub transport: Arc<dyn Transport>,
    ports: Mutex<Option<(Duration, Vec<Port>)>>,
}

impl Provider {
    pub fn ports(&self, now: Duration) -> Vec<Port> {
        let mut known = lock(&self.ports);
        match &*known {
            Some((read_at, ports)) if now < *read_at + PORTS_STAY_FRESH => ports.clone(),
            _ => known.insert((now, self.transport.ports())).1.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Providers {
    /// What works here, in order of preference, `tcp` included.
    pub usable: Vec<&'static str>,
    /// What was wanted and does not work here, with the reason.
    pub unusable: Vec<(&'static str, String)>,
    opened: Vec<Arc<Provider>>,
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
            if name != TCP {
                match open(name, options) {
                    Ok(transport) => {
                        let (index, ports) = (all.opened.len(), Mutex::default());
                        all.opened.push(Arc::new(Provider { name, index, transport, ports }));
                    }
                    Err(cause) => {
                        all.pass_over(name, &cause)?;
                        continue;
                    }
                }
            }
            all.usable.push(name);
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

    pub fn get(&self, name: &str) -> Option<&Arc<Provider>> {
        self.opened.iter().find(|provider| provider.name == name)
    }

    /// Registers with every provider. A transport that nobody asked for cannot fail the call.
    pub fn register(
        &self,
        name: &str,
        memory: &Memory,
    ) -> Result<Vec<Option<Box<dyn Registration>>>> {
        let register = |provider: &Arc<Provider>| {
            provider.transport.register(memory).or_else(|cause| {
                let doing = format!("{} cannot register the region {name:?}", provider.name);
                if self.named {
                    return Err(Error::system(&doing, cause));
                }
                tracing::warn!("{doing}, so its transfers there are staged and slower: {cause}");
                Ok(None)
            })
        };
        self.opened.iter().map(register).collect()
    }
}
