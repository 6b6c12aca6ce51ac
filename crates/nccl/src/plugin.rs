//! What a host has set up: its devices, the domains open on them, and its unfinished dials.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use ferrywire::Settings;
use ferrywire_host::variables::Environment;
use ferrywire_nccl_setup::{Device, InNccl, Medium, Setup};

use crate::connect::{Dial, ListenComm};
use crate::domain::Domain;
use crate::failure::{Failure, Result};
use crate::gpu_memory::{GpuPath, try_devices};
use crate::handle::Handle;
use crate::lock;
use crate::log;
use crate::net::{Protocol, SendComm};

/// A family of tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// Those with `finalize`. Their hosts have back ends that share device names with the plugin.
    Nccl,
    EarlyNccl,
    FlagCx,
}

/// One for each family, so that hosts that share a process do not end each other's work.
pub struct Plugin {
    family: Family,
    state: Mutex<State>,
}

/// A device, physical or virtual, as the host is told of it.
pub struct Description {
    pub device: Device,
    pub members: Vec<usize>,
    pub takes_gpu_memory: bool,
    pub takes_dma_buf: bool,
}

/// What an engine is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    /// With a communicator's traffic class.
    Messages(Option<u8>),
    OneSided,
}

struct State {
    setup: Option<Setup>,
    /// The protocol that the user insists on.
    protocol: Option<Protocol>,
    /// For each physical device.
    gpu_paths: Vec<GpuPath>,
    /// The members of each virtual device.
    fused: Vec<Vec<usize>>,
    /// The virtual devices date from before the last `init`. A host that has reloaded the library
    /// must not count them, and one that kept it loaded still uses their numbers.
    fused_are_old: bool,
    /// Calls of `init` that await `finalize`.
    contexts: usize,
    /// By members and purpose.
    domains: BTreeMap<(Vec<usize>, Purpose), Weak<Domain>>,
    dials: BTreeMap<u64, Dial>,
    last_dial: u64,
}

impl Plugin {
    pub const fn new(family: Family) -> Self {
        let state = State {
            setup: None,
            protocol: None,
            gpu_paths: Vec::new(),
            fused: Vec::new(),
            fused_are_old: false,
            contexts: 0,
            domains: BTreeMap::new(),
            dials: BTreeMap::new(),
            last_dial: 0,
        };
        Self { family, state: Mutex::new(state) }
    }

    /// Reads the variables and finds the devices, unless they are in use.
    pub fn init(&self, will_finalize: bool) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.domains.retain(|_, domain| domain.strong_count() > 0);
        if state.contexts == 0 && state.domains.is_empty() {
            state.set_up(self.family)?;
        }
        state.contexts += usize::from(will_finalize);
        Ok(())
    }

    /// The last call ends every thread, whatever the host has left open.
    pub fn finalize(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.contexts = state.contexts.saturating_sub(1);
        if state.contexts > 0 {
            return Ok(());
        }
        state.dials.clear();
        let open = std::mem::take(&mut state.domains).into_values().filter_map(|it| it.upgrade());
        let closed: Vec<_> = open.map(|domain| domain.engine.close()).collect();
        closed.into_iter().collect::<ferrywire::Result<()>>()?;
        log::stop();
        Ok(())
    }

    pub fn device_count(&self) -> Result<usize> {
        let state = lock(&self.state);
        Ok(state.setup()?.devices.len() + if state.fused_are_old { 0 } else { state.fused.len() })
    }

    pub fn describe(&self, index: i32) -> Result<Description> {
        let state = lock(&self.state);
        let Setup { devices: physical, settings, .. } = state.setup()?;
        let members = state.members(index)?;
        let mut device = physical[members[0]].clone();
        for other in members[1..].iter().map(|&member| &physical[member]) {
            device.name = format!("{}+{}", device.name, other.name);
            device.speed += other.speed;
            device.rail = device.rail.filter(|_| device.rail == other.rail);
            device.plane = device.plane.filter(|_| device.plane == other.plane);
        }
        let sysfs = settings.options().unwrap_or_default().sysfs;
        let (takes_gpu_memory, takes_dma_buf) = state.gpu_path(&members).offer(&device, &sysfs);
        Ok(Description { device, members, takes_gpu_memory, takes_dma_buf })
    }

    /// Appends a device that stripes over physical ones, and returns its index.
    pub fn fuse(&self, members: &[i32]) -> Result<usize> {
        let state = &mut *lock(&self.state);
        let physical = &state.setup()?.devices;
        let link_layer = |member: usize| match physical[member].medium {
            Medium::Rdma { is_ethernet, .. } => is_ethernet,
            Medium::Interface => true,
        };
        let mut checked = Vec::new();
        for &member in members {
            let Some(member) = usize::try_from(member).ok().filter(|&it| it < physical.len())
            else {
                return Err(Failure::usage(format_args!("there is no physical device {member}")));
            };
            let name = &physical[member].name;
            if checked.contains(&member) {
                return Err(Failure::usage(format_args!("{name} is listed twice")));
            } else if checked.first().is_some_and(|&first| link_layer(first) != link_layer(member))
            {
                return Err(Failure::usage(format_args!("{name} has another link layer")));
            }
            checked.push(member);
        }
        let first_virtual = physical.len();
        if std::mem::take(&mut state.fused_are_old) {
            state.fused.clear();
        }
        state.fused.push(checked);
        Ok(first_virtual + state.fused.len() - 1)
    }

    pub fn listen(&self, device: i32, class: Option<u8>) -> Result<ListenComm> {
        let domain = lock(&self.state).domain(device, Purpose::Messages(class))?;
        ListenComm::new(domain)
    }

    /// Fails, with the reason, unless every device can add signals with its NIC.
    pub fn check_one_sided(&self) -> Result<()> {
        let state = lock(&self.state);
        state.setup()?.transport_with_atomics().map_err(Failure::usage)?;
        if state.gpu_paths.contains(&GpuPath::Refused) {
            return Err(Failure::usage("a device takes no GPU memory, where signals are kept"));
        }
        Ok(())
    }

    pub fn listen_one_sided(&self, device: i32) -> Result<ListenComm> {
        let domain = lock(&self.state).domain(device, Purpose::OneSided)?;
        ListenComm::new(domain)
    }

    /// Starts or continues a dial. `handle` notes which, between calls.
    pub fn connect(
        &self,
        device: i32,
        class: Option<u8>,
        handle: &mut Handle,
    ) -> Result<Option<SendComm>> {
        let mut state = lock(&self.state);
        let mut dial = match state.dials.remove(&std::mem::take(&mut handle.attempt)) {
            Some(dial) => dial,
            None => Dial::start(state.domain(device, Purpose::Messages(class))?, handle, 0)?,
        };
        if let Some(greeted) = dial.poll()? {
            drop(state);
            return SendComm::new(dial.domain, greeted).map(Some);
        }
        state.last_dial += 1;
        handle.attempt = state.last_dial;
        state.dials.insert(handle.attempt, dial);
        Ok(None)
    }
}

impl State {
    fn set_up(&mut self, family: Family) -> Result<()> {
        let earlier = self.setup.take();
        let environment = &match family {
            Family::FlagCx => Environment::of_process().for_flagcx(),
            _ => Environment::of_process(),
        };
        self.protocol = Protocol::asked(environment)?;
        let dma_buf = environment.number("NCCL_DMABUF_ENABLE").map_err(Failure::usage)?;
        let dma_buf = dma_buf.map(|number| number != 0);
        let mut setup = Setup::read(environment, Settings::new()).map_err(Failure::usage)?;
        setup.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        // A transport that cannot open fails here, while the host can still choose another plugin.
        let settings = setup.settings_for(&[&setup.devices[0]], None);
        let transports = Domain::open(settings, None, GpuPath::Unneeded)?.engine.transports();

        self.gpu_paths = if family == Family::FlagCx {
            let path = GpuPath::NicOrStaged { allows_dma_buf: dma_buf != Some(false) };
            vec![path; setup.devices.len()]
        } else {
            let nccl_protocols = environment.text("NCCL_PROTO");
            try_devices(&setup, &transports, self.protocol, dma_buf, nccl_protocols.as_deref())
        };
        if family == Family::Nccl {
            rename_clashing(&mut setup.devices, &self.gpu_paths, environment);
        }

        let names: Vec<_> = setup.devices.iter().map(|device| device.name.as_str()).collect();
        tracing::info!("version {}, using {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        if earlier.is_none_or(|earlier| earlier.devices != setup.devices) {
            self.fused.clear();
        }
        self.fused_are_old = true;
        self.setup = Some(setup);
        Ok(())
    }

    fn setup(&self) -> Result<&Setup> {
        self.setup.as_ref().ok_or_else(|| Failure::misuse("init has not succeeded"))
    }

    fn members(&self, index: i32) -> Result<Vec<usize>> {
        let physical = self.setup()?.devices.len();
        let members = usize::try_from(index).ok().and_then(|index| match index {
            _ if index < physical => Some(vec![index]),
            _ => self.fused.get(index - physical).cloned(),
        });
        members.ok_or_else(|| Failure::argument(format_args!("there is no device {index}")))
    }

    /// A virtual device takes GPU memory only if all its members do.
    fn gpu_path(&self, members: &[usize]) -> GpuPath {
        let first = self.gpu_paths[members[0]];
        if members.iter().all(|&it| self.gpu_paths[it] == first) { first } else { GpuPath::Refused }
    }

    fn domain(&mut self, index: i32, purpose: Purpose) -> Result<Arc<Domain>> {
        let setup = self.setup()?;
        let members = self.members(index)?;
        let devices: Vec<_> = members.iter().map(|&member| &setup.devices[member]).collect();
        let has_classes = devices[0].medium != Medium::Interface;
        let purpose = match purpose {
            Purpose::Messages(class) => Purpose::Messages(class.filter(|_| has_classes)),
            other => other,
        };
        let key = (members, purpose);
        if let Some(domain) = self.domains.get(&key).and_then(Weak::upgrade) {
            return Ok(domain);
        }
        let mut gpu_path = self.gpu_path(&key.0);
        let settings = match purpose {
            Purpose::Messages(class) => setup.settings_for(&devices, class),
            // Even a rank on this host is reached by the NIC, which alone may add to its signals.
            Purpose::OneSided => {
                let with_atomics = setup.transport_with_atomics().map_err(Failure::usage)?;
                if let GpuPath::Nic { transport, .. } = &mut gpu_path {
                    *transport = with_atomics;
                }
                setup.settings_for(&devices, None).transports(with_atomics)
            }
        };
        let domain = Arc::new(Domain::open(settings, self.protocol, gpu_path)?);
        self.domains.insert(key, Arc::downgrade(&domain));
        Ok(domain)
    }
}

/// NCCL merges devices of one name. Its own back ends would then take the plugin's number for
/// theirs, and the plugin would get GPU buffers because they can. Another name keeps them apart.
fn rename_clashing(devices: &mut [Device], gpu_paths: &[GpuPath], environment: &Environment) {
    let needs_plain_names = environment.typed("NCCL_NET_FORCE_MERGE").is_some();
    for (device, &gpu_path) in devices.iter_mut().zip(gpu_paths) {
        let (clash, remedy) = match device.in_nccl {
            InNccl::OtherNumber => ("another number", "list the ports to use in NCCL_IB_HCA"),
            InNccl::SameNumber if gpu_path == GpuPath::Refused => {
                ("GPU memory, which it cannot take here", "set NCCL_NET_GDR_LEVEL=LOC")
            }
            _ => continue,
        };
        if needs_plain_names {
            let name = &device.name;
            tracing::warn!(
                "{name} keeps its name for NCCL_NET_FORCE_MERGE, though NCCL's own back ends may \
                 give it {clash}: {remedy}"
            );
        } else {
            device.name += "_fw";
        }
    }
}
