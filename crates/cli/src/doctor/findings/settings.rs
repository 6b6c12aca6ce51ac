//! Findings about settings that are malformed or contradict this host.

use std::net::{ToSocketAddrs, UdpSocket};

use ferrywire_host::variables::{self, JOBS};
use ferrywire_host::{DeviceList, Gid, text};

use super::Severity::{Error, Note, Warning};
use super::{Findings, assignment, group, spread};
use crate::doctor::survey::Survey;
use crate::doctor::variables::{Part, name_in, names};

pub fn check(survey: &Survey, found: &mut Findings) {
    own(survey, found);
    if survey.host.is_live() {
        addresses(survey, found);
    }
    misspelt(found);
    if let Some(index) = survey.options.gid_index {
        gid_index(survey, "FERRYWIRE_GID_INDEX", index, &survey.devices, found);
    }
    for part in &survey.variables.parts {
        values(part, found);
        lists(survey, part, found);
        let row = part.ecosystem.feeding("gid_index");
        if let Some(asked) = row.and_then(|row| part.environment.setting(row).ok()?)
            && let Ok(index) = asked.value.parse()
        {
            gid_index(survey, &asked.source, index, survey.devices_of(part), found);
        }
    }
}

fn own(survey: &Survey, found: &mut Findings) {
    if let Err(cause) = survey.settings.validate() {
        found.add(Error, format!("No engine can start: {cause}."), "correct or unset it");
    }
    if survey.settings.encrypts().is_ok_and(|encrypts| !encrypts) {
        let message = "Encryption is off: the network can read and change TCP transfers, and hosts \
                       that have it on refuse this one.";
        found.add(Note, message, "unset `FERRYWIRE_ENCRYPT` on every host");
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

/// Tries the addresses without taking their ports, which a running job may hold.
fn addresses(survey: &Survey, found: &mut Findings) {
    for setting in ["listen", "advertise"] {
        let Some(list) = survey.settings.value(setting) else { continue };
        for (host, _) in text::items(&list).filter_map(text::address) {
            let outcome = match setting {
                "listen" => UdpSocket::bind((&*host, 0)).map(drop),
                _ => (&*host, 0).to_socket_addrs().map(drop),
            };
            if let Err(cause) = outcome {
                // Peers may know a name that this host does not, but the NCCL plugin needs it here.
                let message = format!("{host} cannot be used here to {setting}: {cause}.");
                let fix = format!("correct or unset `FERRYWIRE_{}`", setting.to_uppercase());
                found.add(Error, message, fix);
            }
        }
    }
}

/// Other programs may have variables with this prefix too, so only a near miss is suspect.
fn misspelt(found: &mut Findings) {
    let own = variables::all().map(|variable| variable.name);
    let own: Vec<_> = own.filter(|name| name.starts_with("FERRYWIRE_")).collect();
    for name in names().filter(|name| !own.contains(&name.as_str())) {
        let distance = |known: &str| strsim::osa_distance(&name.to_uppercase(), known);
        if let Some(meant) = own.iter().filter(|it| distance(it) <= 2).min_by_key(|it| distance(it))
        {
            let message = format!("{name} is no setting, and has no effect.");
            found.add(Warning, message, format!("spell it `{meant}`"));
        }
    }
}

fn values(part: &Part, found: &mut Findings) {
    // What launchers set counts only under that launcher, and has names that others use too.
    let is_launchers =
        |name: &str| std::ptr::eq(part.ecosystem, &JOBS) && !name.starts_with("FERRYWIRE_");
    for name in part.ecosystem.variables.iter().map(|it| it.name).filter(|it| !is_launchers(it)) {
        if let (Err(cause), Some(typed)) =
            (part.environment.get(name), part.environment.typed(name))
        {
            let fix = format!("correct or unset `{}`", name_in(&typed.source));
            found.add(Error, format!("{cause}."), fix);
        }
    }
}

fn lists(survey: &Survey, part: &Part, found: &mut Findings) {
    let [(typed, resolved), unused @ ..] = &part.lists[..] else { return };
    let variable = &typed.source;
    for (other, _) in unused {
        let message = format!("{} has no effect beside {variable}.", other.source);
        found.add(Warning, message, "unset one of them");
    }
    let fix = format!("correct `{}`, or unset it to let ferrywire choose", name_in(variable));
    let resolved = match resolved {
        Ok(resolved) => resolved,
        Err(cause) => {
            return found.add(
                Error,
                format!("{variable} is wrong, for {}: {cause}.", part.name),
                fix,
            );
        }
    };
    for warning in &resolved.warnings {
        found.add(Warning, format!("{variable}: {warning}."), &fix);
    }
    let selection = survey.host.select(&resolved.devices, None);
    if resolved.devices.is_explicit() && selection.selected().next().is_none() {
        let message = format!("{variable} names only ports that are down or have no GID.");
        found.add(Error, message, &fix);
    }
    let kinds = group(selection.selected().map(|it| (it.port.fabric, it.port.name())));
    if kinds.len() > 1 {
        found.add(Warning, format!("{variable} mixes link layers: {}.", spread(&kinds)), &fix);
    }
}

fn gid_index(
    survey: &Survey,
    source: &str,
    index: u32,
    devices: &DeviceList,
    found: &mut Findings,
) {
    let variable = name_in(source);
    let fix = format!("`unset {variable}`: ferrywire then finds each port's GID, wherever it is");
    let setting = assignment(source, index);
    let selection = survey.host.select(devices, None);
    let (ethernet, others): (Vec<_>, Vec<_>) =
        selection.selected().partition(|choice| choice.port.is_ethernet());
    if ethernet.is_empty() && others.iter().any(|choice| choice.port.gid(index).is_none()) {
        let message =
            format!("{setting} is an empty slot, and is ignored: no port in use is RoCE.");
        found.add(Note, message, &fix);
    }
    let mut empty = Vec::new();
    let mut kinds = Vec::new();
    let mut worse = Vec::new();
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
