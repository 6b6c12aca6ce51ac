//! The ports that an engine uses: chosen by `ferrywire_host`, opened and tried once.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire_host::{self as host, DeviceList, Distance, Host, Location};

use super::buffers::Buffers;
use super::data_direct::DataDirect;
use super::device::{Device, PortState};
use super::inspect;
use super::library::Library;
use super::pair::{QueuePair, Shape};
use super::scratch::Scratches;
use super::sys::{self, Sge};
use crate::{Address, Error, ErrorKind, Memory, Options, Port, PortPair, Result};
use ferrywire_sys::sync::lock;

/// A device that has passed its trial.
pub(super) struct Adapter {
    pub device: Arc<Device>,
    pub facts: host::Device,
    /// The most inline bytes that its queue pairs take.
    pub inline: u32,
    pub scratches: Scratches,
    data_direct: Option<DataDirect>,
    /// The local side of flushes.
    flush_bytes: Buffers,
}

impl Adapter {
    /// Where flush reads land.
    pub fn sink(&self) -> Sge {
        self.flush_bytes.segment(0, 1)
    }

    /// What flush writes carry. The sink would not do, as it holds a byte of some other peer's.
    pub fn zero(&self) -> Sge {
        self.flush_bytes.segment(1, 1)
    }

    /// Its second PCI device, if that is nearer to `place` than the NIC itself.
    pub fn direct_path_to(&self, place: &Location) -> Option<&DataDirect> {
        let usual = place.distance(&self.facts.location);
        let is_beside = |distance: Distance| distance <= Distance::HostBridge && distance < usual;
        self.data_direct.as_ref().filter(|direct| is_beside(place.distance(&direct.location)))
    }

    pub fn distance(&self, place: &Location) -> Distance {
        place.distance(self.direct_path_to(place).map_or(&self.facts.location, |it| &it.location))
    }

    /// Whether the kernel's own code stands in for a NIC, so that there is no PCI ordering to relax.
    pub fn is_software(&self) -> bool {
        self.facts.driver.is_none() || self.ignores_local_iova()
    }

    /// Omni-Path and TrueScale check a local key against the process's own addresses.
    pub fn ignores_local_iova(&self) -> bool {
        matches!(self.facts.driver.as_deref(), Some("hfi1" | "ib_qib"))
    }
}

/// The port and GID from which a route starts at present.
pub(super) struct SourcePort {
    pub adapter: usize,
    pub port: u8,
    pub gid_index: u8,
    pub speed: u64,
}

pub(super) struct Ports {
    pub adapters: Vec<Adapter>,
    pub options: Options,
    /// The most physical links behind any one port.
    pub bond_width: usize,
    /// Each port's adapter, and the port as last read.
    ports: Vec<(usize, Mutex<Known>)>,
}

/// A GID that comes between the first reading and the opening of its device raises no event here.
const CONFIRM_AFTER: Duration = Duration::from_secs(10);

/// Reading a GID table opens a file for each slot, so it is read again only when the device has
/// raised an event or the port's state has changed, and once to confirm the first reading.
struct Known {
    port: host::Port,
    confirm_at: Option<Instant>,
    /// The device's count of changes before the read.
    changes: u64,
}

impl Known {
    /// False if the device has gone.
    fn refresh(&mut self, device: &Device, force: bool) -> bool {
        device.read_events();
        let active = device.port(self.port.number).map(|port| port.state == sys::PORT_ACTIVE);
        let changes = device.changes();
        let is_fresh = changes == self.changes
            && self.confirm_at.is_none_or(|at| Instant::now() < at)
            && active.ok() == Some(self.port.is_active());
        if force || !is_fresh {
            let Some(port) = self.port.reread() else { return false };
            *self = Self { port, confirm_at: None, changes };
        }
        true
    }
}

/// How a provider tries a device: with a queue pair of this shape, which it then inspects.
pub(super) struct Trial {
    pub shape: Shape,
    pub inspect: fn(&QueuePair) -> Result<()>,
}

impl Ports {
    /// `library` is the shared one if `None`. It is loaded only on a host with ports to use.
    pub fn open(library: Option<Library>, options: &Options, trial: &Trial) -> Result<Self> {
        let setting = |error: host::Error| Error::new(ErrorKind::Setting, error.to_string());
        let list = DeviceList::parse(options.devices.as_deref().unwrap_or("")).map_err(setting)?;
        let host = Host::read_listed(&options.sysfs, &list);
        let selection = host.select(&list, options.gid_index);
        selection.check(&options.sources).map_err(setting)?;
        let chosen: Vec<_> = (selection.choices.iter())
            .filter(|choice| choice.is_selected() || choice.standby)
            .filter(|choice| options.named || choice.port.fabric.suits_verbs())
            .collect();
        if chosen.is_empty() {
            let reason = match selection.selected().next() {
                _ if host.ports.is_empty() => host.inventory(),
                Some(choice) => format!("{} needs libfabric", choice.port.name()),
                None => format!("no RDMA port is usable ({})", selection.skipped()),
            };
            return Err(Error::new(ErrorKind::Absent, reason));
        }
        let library = library.map_or_else(Library::shared, Ok)?;
        library.protect_from_fork();

        let bond_width = chosen.iter().filter_map(|it| Some(it.port.links(it.gid()?))).max();
        let mut this = Self {
            adapters: Vec::new(),
            options: options.clone(),
            bond_width: bond_width.unwrap_or(1),
            ports: Vec::new(),
        };
        let mut failures = Vec::new();
        for ports in chosen.chunk_by(|a, b| a.port.device.name == b.port.device.name) {
            let numbers: Vec<_> = ports.iter().map(|choice| choice.port.number).collect();
            match open_adapter(library, &host, &ports[0].port.device, &numbers, options, trial) {
                Ok(adapter) => {
                    let index = this.adapters.len();
                    this.adapters.push(adapter);
                    this.ports.extend(ports.iter().map(|choice| {
                        let known = Known {
                            port: choice.port.clone(),
                            confirm_at: Some(Instant::now() + CONFIRM_AFTER),
                            changes: 0,
                        };
                        (index, Mutex::new(known))
                    }));
                }
                Err(error) if list.is_explicit() => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        // A container often sees every device of its host, and may open only its own.
        let worst = failures.iter().min_by_key(|error| error.kind() == ErrorKind::Absent);
        if let Some(error) = worst.filter(|_| this.adapters.is_empty()) {
            return Err(error.clone());
        }
        for error in failures {
            tracing::warn!("leaving out an RDMA device: {error}");
        }
        this.check_partition()?;
        Ok(this)
    }

    /// A partition that no active port is in is a wrong setting, not a failed link.
    fn check_partition(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (adapter, port) in &self.ports {
            let port = &lock(port).port;
            if port.is_active() {
                let device = &self.adapters[*adapter].device;
                outcome = device.partition_index(port.number, &self.options).map(drop);
                if outcome.is_ok() {
                    break;
                }
            }
        }
        outcome
    }

    pub fn describe(&self) -> Vec<Port> {
        let describe = |(adapter, known): &(usize, Mutex<Known>)| {
            let mut known = lock(known);
            if !known.refresh(&self.adapters[*adapter].device, false) {
                return Port { name: known.port.name(), speed: 0, addresses: Vec::new() };
            }
            let port = &known.port;
            let address = |gid: &host::Gid| Address {
                bytes: gid.address.octets(),
                prefix: gid.subnet().mapped().1,
                class: gid.class(port.fabric),
            };
            let addresses = port.ranked_gids(self.options.gid_index).iter().map(address).collect();
            Port { name: port.name(), speed: port.speed, addresses }
        };
        self.ports.iter().map(describe).collect()
    }

    /// Finds a route's GID again: indices move as interfaces come and go.
    pub fn locate(&self, route: &PortPair) -> Result<SourcePort> {
        let (adapter, known) = (self.ports.get(route.local_port))
            .ok_or_else(|| Error::failed(format!("there is no RDMA port {}", route.local_port)))?;
        let class = &route.local.class;
        let address = Ipv6Addr::from(route.local.bytes);
        if *class != route.remote.class {
            return Err(Error::failed(format!("{class:?} cannot reach {:?}", route.remote.class)));
        }
        let mut known = lock(known);
        let device = &self.adapters[*adapter].device;
        let find = |port: &host::Port| {
            let is_wanted =
                |gid: &&host::Gid| gid.address == address && gid.class(port.fabric) == *class;
            let gids = port.ranked_gids(self.options.gid_index);
            let gid = gids.iter().find(is_wanted)?;
            if self.options.gid_index == Some(gid.index) {
                let held = device.gid(port.number, gid.index.try_into().ok()?);
                return (held == Some(route.local.bytes)).then_some(gid.index);
            }
            port.present_index(address, gid.kind)
        };
        let index =
            find(&known.port).or_else(|| known.refresh(device, true).then(|| find(&known.port))?);
        let port = &known.port;
        let (name, address) = (port.name(), address.to_canonical());
        let index = index.ok_or_else(|| match port.is_active() {
            true => Error::failed(format!("{name} no longer has the GID {address}")),
            false => Error::failed(format!("{name} is down")),
        })?;
        let gid_index = index.try_into().map_err(|_| {
            Error::failed(format!(
                "{name} has {address} at GID index {index}; verbs reaches only 255"
            ))
        })?;
        Ok(SourcePort { adapter: *adapter, port: port.number, gid_index, speed: port.speed })
    }

    /// Each port's adapter.
    pub fn owners(&self) -> impl Iterator<Item = usize> {
        self.ports.iter().map(|&(adapter, _)| adapter)
    }

    pub fn owner(&self, port: usize) -> Option<usize> {
        Some(self.ports.get(port)?.0)
    }

    /// Each port's adapter and megabits a second.
    pub fn speeds(&self) -> impl Iterator<Item = (&Adapter, u64)> {
        self.ports.iter().map(|(owner, known)| (&self.adapters[*owner], lock(known).port.speed))
    }

    pub fn has_active_port(&self, adapter: usize) -> bool {
        let is_active = |known: &Mutex<Known>| {
            let port = &lock(known).port;
            let state = self.adapters[adapter].device.last_state(port.number);
            state.map_or(port.is_active(), |state| matches!(state, PortState::Active { .. }))
        };
        self.ports.iter().any(|(owner, known)| *owner == adapter && is_active(known))
    }

    pub fn place_of(&self, memory: &Memory) -> Option<Location> {
        match &memory.device {
            None => (memory.len > 0).then(|| Location::of_memory(memory.address)),
            Some(gpu) => Some(Location::of_pci_device(&self.options.sysfs, &gpu.pci_address()?)),
        }
    }
}

fn open_adapter(
    library: Library,
    host: &Host,
    facts: &host::Device,
    ports: &[u8],
    options: &Options,
    trial: &Trial,
) -> Result<Adapter> {
    let device = Arc::new(inspect::open(library, host, facts, ports)?);
    let pair = QueuePair::create(&device, trial.shape)?;
    (trial.inspect)(&pair)?;
    let inline = pair.capacity().max_inline_data;
    let flush_bytes = Buffers::new(&device, 2, 64)?;
    let data_direct = options.data_direct.then(|| DataDirect::of(&device, host.root())).flatten();
    let (facts, scratches) = (facts.clone(), Scratches::default());
    Ok(Adapter { device, facts, inline, scratches, data_direct, flush_bytes })
}
