//! The libfabric provider: chooses one of the library's providers, and opens a domain on each of
//! its NICs.

mod api;
mod bindings;
mod domain;
mod efa;
mod endpoint;
mod environment;
mod handles;
mod import;
#[cfg(test)]
mod layout;
mod peer_lock;
mod sys;
mod waiting;

use std::net::IpAddr;
use std::sync::Arc;

use ferrywire_host::{Host, Location};

use self::api::{Api, Hints, Info};
use self::domain::Domain;
use self::handles::Handles;
use self::sys::{FI_HMEM, FI_REMOTE_COMM, FI_RMA};
use crate::middleware::Provider;
use crate::middleware::location::{self, PortLocation};
use crate::{Error, ErrorKind, Options, Result, Transport};

/// Best first. `rc` cannot use the NICs of those before `verbs`, or not as well.
const PREFERRED: [&str; 8] = ["efa", "cxi", "opx", "psm2", "verbs", "tcp", "net", "shm"];
const OWN_NICS: usize = 4;
/// Those that run over the kernel's sockets, and so are bound to the engine's interface.
const OVER_SOCKETS: [&str; 4] = ["tcp", "net", "sockets", "udp"];
/// Those whose NICs can check and revoke keys. The software providers check a key only when a
/// write begins, and go on writing after it is closed.
const KEY_CHECKING: [&str; 3] = ["efa", "cxi", "verbs"];

pub fn open(options: &Options) -> Result<Arc<dyn Transport>> {
    Ok(Arc::new(Provider::new(open_domains(options)?, options)))
}

/// What a kernel that spins on NVIDIA's memory may expect of the NICs that write there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuWrites {
    /// The library may call the GPU's driver, and so wait for that kernel.
    NeedTheDriver,
    /// The NIC alone moves the bytes, in no order.
    Unordered,
    /// The NIC alone moves them, each aligned 128 bytes in order.
    InOrderedLines,
}

/// Tries the NICs that `options` select.
pub fn gpu_writes(options: &Options) -> Result<GpuWrites> {
    let mut writes = GpuWrites::InOrderedLines;
    for domain in open_domains(options)? {
        if !domain.efa.get().is_some_and(|efa| efa.gpu_direct) {
            return Ok(GpuWrites::NeedTheDriver);
        }
        if !efa::keeps_lines_in_order(&Handles::disabled(&domain, Some(1))?.endpoint) {
            writes = GpuWrites::Unordered;
        }
    }
    Ok(writes)
}

fn open_domains(options: &Options) -> Result<Vec<Arc<Domain>>> {
    let absent = |why: &str| Error::new(ErrorKind::Absent, why);
    let has_own_nic = has_own_nic(options);
    if !options.named && !has_own_nic {
        return Err(absent("this host has no EFA, Slingshot or Omni-Path NIC"));
    }
    let api = Api::get()?;
    let discover = || api.offers(Hints::default());
    let mut offers = if has_own_nic {
        discover()?
    } else {
        environment::starting(api, location::has_soft_roce(options), discover)?
    };
    offers.sort_by_key(rank);
    let Some(best) = offers.first() else { return Err(nothing_offered()) };
    if !options.named && rank(best).0 >= OWN_NICS {
        return Err(absent("libfabric offers no provider for an EFA, Slingshot or Omni-Path NIC"));
    }

    let (provider, core) = (best.provider(), best.core());
    let wanted = Hints { provider: Some(&provider), ..Hints::default() };
    let chosen = if OVER_SOCKETS.contains(&core.as_str()) {
        environment::tuned_for(api, &provider, || on_interface(api, wanted, options))?
    } else {
        if KEY_CHECKING.contains(&core.as_str()) {
            // While EFA may use shared memory for peers on this host, it has no descriptor to wait on.
            let rma = FI_RMA | if core == "efa" { FI_REMOTE_COMM } else { 0 };
            let wanted = Hints { binds_regions: core == "cxi", ..wanted };
            for caps in [rma | FI_HMEM, rma] {
                let richer = environment::tuned_for(api, &provider, || {
                    api.offers(Hints { caps, ..wanted })
                })?;
                if !richer.is_empty() {
                    offers = richer;
                    break;
                }
            }
        }
        offers.retain(|info| info.provider() == provider);
        on_nics(offers, options)?
    };
    if chosen.is_empty() {
        let interface = options.interface;
        let devices = options.devices.as_deref().unwrap_or("any");
        return Err(Error::failed(format!(
            "libfabric's {provider} provider has no domain for interface {interface} and devices \
             {devices}; `fi_info -p {core}` lists those it has"
        )));
    }
    let domains = chosen.into_iter().map(|(info, location)| Domain::open(api, info, location));
    environment::tuned_for(api, &provider, || domains.collect())
}

/// Asks sysfs, as loading the library takes far longer than the rest of an engine's start.
fn has_own_nic(options: &Options) -> bool {
    location::devices(options, "cxi").next().is_some()
        || location::devices(options, "infiniband").any(|device| {
            let driver = device.path().join("device/driver").read_link();
            driver.is_ok_and(|driver| driver.ends_with("efa") || driver.ends_with("hfi1"))
        })
}

fn rank(info: &Info) -> (usize, bool) {
    let core = info.core();
    let location = PREFERRED.iter().position(|name| *name == core);
    // That layer builds reliability on datagrams in software: a last resort.
    let location = location.filter(|_| !info.provider().ends_with("ofi_rxd"));
    (location.unwrap_or(PREFERRED.len()), info.provider() != core)
}

fn nothing_offered() -> Error {
    let what = "libfabric has no provider with reliable-datagram endpoints and tagged messages";
    match std::env::var("FI_PROVIDER") {
        Ok(value) => Error::new(
            ErrorKind::Setting,
            format!("{what} under FI_PROVIDER={value}; `fi_info -l` lists its providers"),
        ),
        Err(_) => Error::failed(format!("{what}; FI_LOG_LEVEL=info shows why")),
    }
}

/// The domain at the engine's own address or, for a wildcard, one for each interface.
fn on_interface(
    api: &'static Api,
    wanted: Hints<'_>,
    options: &Options,
) -> Result<Vec<(Info, PortLocation)>> {
    let source = Some(options.interface.to_canonical()).filter(|address| !address.is_unspecified());
    let mut offers = api.offers(Hints { source, ..wanted })?;
    offers.retain(|info| {
        let suits = |ip: IpAddr| match source {
            Some(source) => ip == source,
            None => ip.is_ipv4() || options.interface.is_ipv6(),
        };
        Some(info.provider().as_str()) == wanted.provider && info.ip_address().is_some_and(suits)
    });
    // Loopback would pair with another host's loopback.
    let is_outward = |info: &Info| info.ip_address().is_some_and(|ip| !ip.is_loopback());
    if offers.iter().any(is_outward) {
        offers.retain(is_outward);
    }
    Ok(one_per_nic(offers).into_iter().map(|info| located(info, None, options)).collect())
}

fn on_nics(offers: Vec<Info>, options: &Options) -> Result<Vec<(Info, PortLocation)>> {
    let host = Host::read(&options.sysfs);
    let list = location::device_list(options)?;
    let is_verbs = offers.iter().any(|info| info.core() == "verbs");
    let selected = if is_verbs { location::selected_ports(options)? } else { Vec::new() };
    let mut chosen = Vec::new();
    for info in one_per_nic(offers) {
        let name = nic_name(&info);
        let mut ports = host.ports.iter().filter(|port| port.device.name == name).peekable();
        let rdma = if ports.peek().is_none() {
            if info.core() != "shm" && !list.allows(&name, 1) {
                continue;
            }
            None
        } else if is_verbs {
            let Some(port) = selected.iter().find(|port| port.device.name == name) else {
                continue;
            };
            Some(port.clone())
        } else {
            let Some(port) = ports.find(|port| list.allows(&name, port.number)) else { continue };
            Some(port.clone())
        };
        chosen.push(located(info, rdma, options));
    }
    Ok(chosen)
}

/// A NIC is offered once for each address and variant; this keeps the first with its best address.
fn one_per_nic(mut offers: Vec<Info>) -> Vec<Info> {
    offers.retain(|info| !info.domain_name().ends_with("-xrc"));
    offers.sort_by_cached_key(|info| {
        let reach = match info.ip_address() {
            Some(IpAddr::V4(_)) => 0,
            Some(IpAddr::V6(ip)) if !ip.is_unicast_link_local() => 1,
            Some(_) => 2,
            None => 3,
        };
        let name = nic_name(info);
        (name.len(), name, reach)
    });
    offers.dedup_by_key(|info| nic_name(info));
    offers
}

fn nic_name(info: &Info) -> String {
    info.domain_name().trim_end_matches("-rdm").to_owned()
}

fn located(
    info: Info,
    rdma: Option<ferrywire_host::Port>,
    options: &Options,
) -> (Info, PortLocation) {
    // Releases that speak different protocols under one name must not be paired.
    let class = format!("libfabric {} (protocol {})", info.provider(), info.endpoint().protocol);
    let subnet = info.ip_address().and_then(location::interface_of).map(|(_, subnet)| subnet);
    let name = format!("{}/{}", info.core(), nic_name(&info));
    let mut location = PortLocation::new(name, class, subnet, rdma, options);
    if info.core() == "cxi" {
        let device = options.sysfs.join("class/cxi").join(nic_name(&info)).join("device");
        location.place = Some(Location::of_directory(&device));
    }
    (info, location)
}
