//! The UCX provider: a context for each RDMA port that UCX may use or, if there is none, one for
//! shared memory and one for TCP.

mod admission;
mod api;
mod context;
mod endpoint;
mod fork;
#[cfg(test)]
mod layout;
mod requests;
mod sys;

use std::sync::Arc;

use ferrywire_host::Host;

use self::admission::Callers;
use self::api::Api;
use self::context::{Context, Resource, UcxPort};
use self::sys::{UCP_FEATURE_RMA, UCP_FEATURE_TAG, UCP_FEATURE_WAKEUP};
use crate::middleware::location::{self, PortLocation};
use crate::middleware::{Limits, Provider};
use crate::{Error, ErrorKind, Options, Result, Transport};

const MESSAGES: u64 = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
/// The transports with which one process reads or writes another's own memory.
const CROSS_MEMORY: [&str; 3] = ["cma", "knem", "xpmem"];
/// Fits three of loopback's packets. UCX's own 8 KiB take a system call each.
const TCP_SEGMENT: &str = "191K";
const HOST_LIMITS: Limits = Limits {
    slot: 64 << 10,
    message: 1 << 30,
    direct: true,
    eager: false,
    runs_ahead: false,
    reads_after_close: false,
    rma: false,
    needs_flush: true,
};

type Settings = Vec<(&'static str, String)>;

pub fn open(options: &Options) -> Result<Arc<dyn Transport>> {
    let api = Api::get()?;
    // UCX itself says what its variables and files allow. A context alone opens no port.
    let allowed = Context::open(api, MESSAGES, &[("RCACHE_ENABLE", "n".into())])?.resources();
    let nics = rdma_ports(&allowed, options)?;
    let ports = if nics.is_empty() {
        let tcp = open_tcp(api, &allowed, options)?;
        let port = open_shared_memory(api, &allowed, tcp.clone(), options)?.or(tcp);
        let why = "UCX_TLS and UCX_NET_DEVICES leave UCX no way to reach another process";
        vec![port.ok_or_else(|| Error::new(ErrorKind::Setting, why))?]
    } else {
        nics.into_iter().map(|nic| open_nic(api, nic, &allowed, options)).collect::<Result<_>>()?
    };
    Ok(Arc::new(Provider::new(ports, options)))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("UCX_{name}")).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

/// Those of `defaults` for which the user has set no variable.
fn unless_set(defaults: &[(&'static str, &str)]) -> Settings {
    defaults
        .iter()
        .filter(|(name, _)| !is_set(name))
        .map(|&(name, value)| (name, value.into()))
        .collect()
}

/// Whether a transport's puts and gets are the NIC's own.
fn is_reliable_rdma(transport: &str) -> bool {
    transport.starts_with("rc_") || transport.starts_with("dc_")
}

fn rdma_ports(allowed: &[Resource], options: &Options) -> Result<Vec<ferrywire_host::Port>> {
    let list = location::device_list(options)?;
    let mut ports = location::selected_ports(options)?;
    if is_set("NET_DEVICES") {
        ports = Host::read(&options.sysfs).ports;
        ports.retain(|port| list.allows(&port.device.name, port.number));
    }
    ports.retain(|port| allowed.iter().any(|resource| resource.device == port.name()));
    if ports.is_empty() && list.is_explicit() {
        let why =
            format!("UCX can use none of the devices {list}; check UCX_TLS and UCX_NET_DEVICES");
        return Err(Error::new(ErrorKind::Setting, why));
    }
    Ok(ports)
}

fn open_nic(
    api: &'static Api,
    nic: ferrywire_host::Port,
    allowed: &[Resource],
    options: &Options,
) -> Result<Arc<UcxPort>> {
    let name = nic.name();
    let mut settings = vec![
        ("NET_DEVICES", name.clone()),
        // Nothing but the NIC may carry a put.
        ("SHM_DEVICES", String::new()),
        ("SELF_DEVICES", String::new()),
        ("PREFER_OFFLOAD", "y".into()),
        // A cache would widen each registration, and keep it alive after it is closed.
        ("RCACHE_ENABLE", "n".into()),
        // The engine has heartbeats of its own. UCX 1.13 would add a datagram lane for these, and
        // abort if the endpoint closed before that lane had connected.
        ("KEEPALIVE_INTERVAL", "inf".into()),
    ];
    // Later releases have no such setting, as their NICs have no cache of their own.
    if api.version < (1, 16) {
        settings.push(("IB_REG_METHODS", "direct".into()));
    }
    if location::has_soft_roce(options) {
        // This check reads a field that only ConnectX fills, and so drops every IPv4 datagram.
        settings.push(("UD_ETH_DGID_CHECK", "n".into()));
        // Soft-RoCE repeats a closing queue pair's event, and UCX 1.13 aborts on the second.
        settings.push(("IB_ASYNC_EVENTS", "n".into()));
    }
    // A worker's queues are sized for thousands of peers, and each of these has one.
    settings.extend(unless_set(&[
        ("IB_RX_QUEUE_LEN", "128"),
        ("IB_RX_BUFS_GROW", "128"),
        ("IB_TX_BUFS_GROW", "64"),
    ]));
    // A list that names only `rc_verbs` leaves out the transport that sets up its connections.
    if let Ok(list) = std::env::var("UCX_TLS")
        && !list.starts_with('^')
        && !allowed.iter().any(|found| found.transport.starts_with("ud_"))
    {
        settings.push(("TLS", list + ",ud_verbs:aux"));
    }
    let chosen = |value: u8| (value != 0).then_some(u32::from(value));
    for (setting, value) in [
        ("IB_GID_INDEX", options.gid_index),
        ("IB_SL", chosen(options.service_level)),
        ("IB_TRAFFIC_CLASS", chosen(options.traffic_class)),
    ] {
        settings.extend(value.map(|value| (setting, value.to_string())));
    }
    settings.extend(options.partition_key.map(|key| ("IB_PKEY", format!("{key:#x}"))));

    let rma =
        allowed.iter().any(|found| found.device == name && is_reliable_rdma(&found.transport));
    let features = MESSAGES | if rma { UCP_FEATURE_RMA } else { 0 };
    let gid = nic.ranked_gids(options.gid_index).into_iter().next();
    let subnet = gid.filter(|_| nic.is_ethernet()).map(|gid| gid.subnet());
    let mut port = Arc::new(UcxPort {
        context: Context::open(api, features, &settings)?,
        location: PortLocation::new(
            name,
            format!("UCX {}", nic.fabric),
            subnet,
            Some(nic),
            options,
        ),
        limits: Limits { slot: 16_000, direct: false, rma, ..HOST_LIMITS },
        callers: None,
        farther: None,
    });
    if rma
        && !port.revokes_keys()?
        && let Some(port) = Arc::get_mut(&mut port)
    {
        tracing::warn!(
            nic = port.location.name(),
            "UCX caches registrations, so transfers go as messages"
        );
        port.limits.rma = false;
    }
    Ok(port)
}

fn open_tcp(
    api: &'static Api,
    allowed: &[Resource],
    options: &Options,
) -> Result<Option<Arc<UcxPort>>> {
    let mut devices: Vec<_> = allowed
        .iter()
        .filter(|found| found.transport == "tcp")
        .map(|found| found.device.clone())
        .collect();
    if devices.is_empty() {
        return Ok(None);
    }
    // Under peer error handling UCX copies every message through its segments, so a rendezvous only
    // adds a round trip.
    let mut settings = unless_set(&[("RNDV_THRESH", "inf")]);
    let (send, receive) = (variable("TCP_TX_SEG_SIZE"), variable("TCP_RX_SEG_SIZE"));
    let send = send.or(receive.clone()).unwrap_or(TCP_SEGMENT.into());
    let receive = receive.unwrap_or(send.clone());
    // UCX does not check a segment against its receiver's buffer, so only like ends may pair.
    let class = format!("UCX TCP with segments of {}", format!("{send}/{receive}").to_uppercase());
    settings.extend([("TCP_TX_SEG_SIZE", send), ("TCP_RX_SEG_SIZE", receive)]);
    let interface = options.interface.to_canonical();
    // The variable may choose another network, but takes no engine off loopback.
    if interface.is_loopback() || !interface.is_unspecified() && !is_set("NET_DEVICES") {
        let own = location::interface_of(interface).map(|(own, _)| own.name);
        devices = vec![own.ok_or_else(|| {
            Error::failed(format!("UCX: no interface has the address {interface}"))
        })?];
        if interface.is_ipv6() {
            settings.extend(unless_set(&[("TCP_AF_PRIO", "inet6")]));
        }
    }
    settings.extend([
        ("TLS", "tcp".into()),
        ("NET_DEVICES", devices.join(",")),
        ("RCACHE_ENABLE", "n".into()),
        // If a connection breaks while an uncopied message is half sent, UCX completes it twice.
        ("ZCOPY_THRESH", "inf".into()),
        // `Admission` takes it that making an endpoint connects it.
        ("TCP_CONN_NB", "n".into()),
    ]);
    let context = Context::open(api, MESSAGES, &settings)?;
    let location =
        PortLocation::new(format!("tcp/{}", devices.join(",")), class, None, None, options);
    let limits = Limits { eager: true, runs_ahead: true, ..HOST_LIMITS };
    let callers = Some(if options.own_user_only { Callers::OwnUser } else { Callers::Anyone });
    Ok(Some(Arc::new(UcxPort { context, location, limits, callers, farther: None })))
}

fn open_shared_memory(
    api: &'static Api,
    allowed: &[Resource],
    farther: Option<Arc<UcxPort>>,
    options: &Options,
) -> Result<Option<Arc<UcxPort>>> {
    let has =
        |names: &[&str]| allowed.iter().any(|found| names.contains(&found.transport.as_str()));
    if !has(&["posix", "sysv", "xpmem"]) {
        return Ok(None);
    }
    let settings = [
        ("NET_DEVICES", String::new()),
        ("RCACHE_ENABLE", "n".into()),
        // Without this, peer error handling rules out the shared-memory transports.
        ("MM_ERROR_HANDLING", "y".into()),
        // A sender that wrote the receiver's memory itself could do so after the receiver closed.
        ("RNDV_SCHEME", "get_zcopy".into()),
    ];
    let context = Context::open(api, MESSAGES, &settings)?;
    let location = PortLocation::new(
        "shared memory".into(),
        format!("UCX shared memory of {}", shared_memory_scope()),
        None,
        None,
        options,
    );
    let limits = Limits { reads_after_close: has(&CROSS_MEMORY), ..HOST_LIMITS };
    Ok(Some(Arc::new(UcxPort { context, location, limits, callers: None, farther })))
}

/// Alike for processes that can open each other's segments: one kernel, namespaces and user.
fn shared_memory_scope() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let [ipc, pid] = ["ipc", "pid"]
        .map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default());
    format!(
        "{} {} {} user {}",
        boot.trim(),
        ipc.display(),
        pid.display(),
        rustix::process::geteuid().as_raw()
    )
}
