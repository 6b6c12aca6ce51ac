//! Findings about settings that are malformed or contradict this host.

use ferrywire_host::variables::ENGINE;
use ferrywire_host::{DeviceList, Gid, interfaces, lists};

use super::Severity::{Error, Note, Warning};
use super::{Findings, group, spread};
use crate::doctor::survey::Survey;

/// NCCL's variables that the plugin passes on, and the settings that they become.
const NCCL_NUMBERS: [(&str, &str); 3] = [
    ("NCCL_IB_SL", "service_level"),
    ("NCCL_IB_TC", "traffic_class"),
    ("NCCL_IB_QPS_PER_CONNECTION", "queue_pairs"),
];

/// Other projects' GID indices, each with the list of the ports that it applies to.
const GID_INDICES: [(&str, &str); 4] = [
    ("NCCL_IB_GID_INDEX", "NCCL_IB_HCA"),
    ("MC_GID_INDEX", "MC_FILTER_NIC"),
    ("MORI_IB_GID_INDEX", "MORI_RDMA_DEVICES"),
    ("UCX_IB_GID_INDEX", "UCX_NET_DEVICES"),
];

pub fn check(survey: &Survey, found: &mut Findings) {
    own(survey, found);
    misspelt(survey, found);
    foreign_lists(survey, found);
    nccl(survey, found);
    if let Some(index) = survey.options.gid_index {
        gid_index(survey, "FERRYWIRE_GID_INDEX", index, &survey.devices, found);
    }
    for (variable, list) in GID_INDICES {
        let list = survey.variables.list(list).filter(|_| survey.devices.is_empty());
        let devices = list.map_or(&survey.devices, |resolved| &resolved.devices);
        if let Some(index) =
            as_setting(survey, variable, "gid_index", found).and_then(|it| it.gid_index)
        {
            gid_index(survey, variable, index, devices, found);
        }
    }
}

fn own(survey: &Survey, found: &mut Findings) {
    if let Err(cause) = survey.settings.validate() {
        found.add(Error, format!("No engine can start: {cause}."), "correct or unset it");
    }
    let fix = "name devices of this host in `--devices` or `FERRYWIRE_DEVICES`, or unset it";
    let absent = survey.devices.absent(&survey.host).join(", ");
    match survey.devices.check(&survey.host) {
        Err(cause) => found.add(Error, format!("The device list is wrong: {cause}."), fix),
        Ok(()) if absent.is_empty() => {}
        Ok(()) => {
            let has = survey.host.inventory();
            let message = format!("The device list excludes {absent}, but {has}.");
            found.add(Warning, message, fix);
        }
    }
}

/// Faces have variables of their own, so only a near miss of a setting's name is suspect.
fn misspelt(survey: &Survey, found: &mut Findings) {
    let known: Vec<_> = ENGINE.variables.iter().map(|it| it.name.to_owned()).collect();
    for name in survey.variables.names().filter(|name| !known.iter().any(|it| it == name)) {
        let is_near = |it: &&String| strsim::osa_distance(&name.to_uppercase(), it) <= 2;
        if let Some(meant) = known.iter().find(is_near) {
            let message = format!("{name} is no setting, and has no effect.");
            found.add(Warning, message, format!("spell it `{meant}`"));
        }
    }
}

fn foreign_lists(survey: &Survey, found: &mut Findings) {
    for list in &survey.variables.lists {
        let (variable, part) = (list.variable, list.part);
        let fix = format!("correct `{variable}`, or unset it to let ferrywire choose");
        let resolved = match &list.resolved {
            Ok(resolved) => resolved,
            Err(cause) => {
                found.add(Error, format!("{variable} is wrong, for {part}: {cause}."), fix);
                continue;
            }
        };
        for warning in &resolved.warnings {
            found.add(Warning, format!("{variable}: {warning}."), &fix);
        }
        let selection = survey.host.select(&resolved.devices, None);
        if resolved.devices.is_explicit() && selection.selected().next().is_none() {
            found.add(
                Error,
                format!("{variable} names only ports that are down or have no GID."),
                &fix,
            );
        }
        let kinds = group(selection.selected().map(|it| (it.port.fabric, it.port.name())));
        if kinds.len() > 1 {
            found.add(Warning, format!("{variable} mixes link layers: {}.", spread(&kinds)), &fix);
        }
    }
}

fn nccl(survey: &Survey, found: &mut Findings) {
    let variables = &survey.variables;
    let list = variables.list("NCCL_IB_HCA").filter(|it| !it.devices.is_empty());
    if let Some(list) = list.filter(|_| survey.devices.is_empty()) {
        let message = "NCCL_IB_HCA steers only NCCL. It has no effect on KV-cache transfers \
                       (Python, Mooncake, NIXL, MORI-IO) or on OpenSHMEM.";
        found.add(
            Note,
            message,
            format!("to steer those too: `FERRYWIRE_DEVICES={}`", list.devices),
        );
    }
    let has_rdma = survey.selection.selected().next().is_some();
    if has_rdma && variables.get("NCCL_IB_DISABLE").is_some_and(|value| value.trim() != "0") {
        let message = "NCCL_IB_DISABLE keeps NCCL on TCP, though this host has RDMA.";
        found.add(Warning, message, "`unset NCCL_IB_DISABLE`");
    }
    if let Some(text) = variables.get("NCCL_SOCKET_IFNAME").filter(|_| survey.host.is_live())
        && let Err(cause) = lists::nccl_interfaces(text, &interfaces())
    {
        let fix = "name one of those in `NCCL_SOCKET_IFNAME`, or unset it";
        found.add(Error, format!("NCCL_SOCKET_IFNAME is wrong: {cause}."), fix);
    }
    if let Some(index) = variables.get("NCCL_IB_PKEY").and_then(|it| it.trim().parse().ok()) {
        let selection = survey.host.select(list.map_or(&survey.devices, |it| &it.devices), None);
        let lacking = selection.selected().filter(|it| it.port.partition_key(index).is_none());
        let ports = lacking.map(|choice| choice.port.name()).collect::<Vec<_>>().join(", ");
        if index > 0 && !ports.is_empty() {
            let message = format!("NCCL_IB_PKEY={index} is an empty slot on {ports}.");
            let fix = "give an index, not a key: see /sys/class/infiniband/*/ports/*/pkeys";
            found.add(Error, message, fix);
        }
    }
    for (variable, setting) in NCCL_NUMBERS {
        as_setting(survey, variable, setting, found);
    }
}

/// Reads another project's number as the setting that it becomes. -1 and `auto` mean unset.
fn as_setting(
    survey: &Survey,
    variable: &str,
    setting: &str,
    found: &mut Findings,
) -> Option<ferrywire_transport::Options> {
    let value =
        survey.variables.get(variable).filter(|value| !matches!(value.trim(), "-1" | "auto"))?;
    // Another bad setting would take the blame.
    survey.settings.options().ok()?;
    let options = survey.settings.clone().set(setting, value).options();
    let fix = format!("correct or unset `{variable}`");
    options
        .inspect_err(|cause| found.add(Error, format!("{variable} is wrong: {cause}."), fix))
        .ok()
}

fn gid_index(
    survey: &Survey,
    variable: &str,
    index: u32,
    devices: &DeviceList,
    found: &mut Findings,
) {
    let fix = format!("`unset {variable}`: ferrywire then finds each port's GID, wherever it is");
    let setting = format!("{variable}={index}");
    let selection = survey.host.select(devices, None);
    let (ethernet, others): (Vec<_>, Vec<_>) =
        selection.selected().partition(|choice| choice.port.is_ethernet());
    if ethernet.is_empty() && others.iter().any(|choice| choice.port.gid(index).is_none()) {
        let message =
            format!("{setting} is an empty slot, and is ignored: no port in use is RoCE.");
        found.add(Note, message, &fix);
    }
    let (mut empty, mut kinds, mut worse) = (Vec::new(), Vec::new(), Vec::new());
    let kind = |gid: &Gid| {
        let owner = if gid.netdev.is_some() { "" } else { " of another namespace" };
        format!("{}, {}{owner}", gid.kind, gid.scope())
    };
    for choice in ethernet {
        let (name, Some(best)) = (choice.port.name(), choice.gid()) else { continue };
        let best_is = format!("index {}", best.index);
        let Some(gid) = choice.port.gid(index) else {
            empty.push((best_is, name));
            continue;
        };
        kinds.push((kind(gid), name.clone()));
        if kind(gid) != kind(best) {
            worse.push((best_is, name));
        }
    }
    if !empty.is_empty() {
        let best = spread(&group(empty));
        found.add(Error, format!("{setting} is an empty slot. The best GID is {best}."), &fix);
    }
    match group(kinds).as_slice() {
        [(kind, _)] if !worse.is_empty() => {
            let best = spread(&group(worse));
            found.add(Warning, format!("{setting} is {kind}. The best GID is {best}."), &fix);
        }
        [] | [_] => {}
        kinds => {
            found.add(Warning, format!("{setting} differs between ports: {}.", spread(kinds)), &fix)
        }
    }
}
