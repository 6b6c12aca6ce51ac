//! Findings about the ports themselves.

use ferrywire_host::{Choice, Fabric, GidType, Verdict};

use super::Severity::{self, Error, Note, Warning};
use super::{Findings, group, spread};
use crate::doctor::survey::Survey;

pub fn check(survey: &Survey, found: &mut Findings) {
    unusable(survey, found);
    weak_gids(survey, found);
    mixed_networks(survey, found);
    slower(survey, found);
    mtus(survey, found);
    shared_subnets(survey, found);
}

fn unusable(survey: &Survey, found: &mut Findings) {
    let is_needed = survey.devices.is_explicit() || survey.selection.selected().next().is_none();
    let faults = survey.listed().filter_map(|choice| {
        let port = &choice.port;
        let state = choice.port.physical_state.as_str();
        let severity = match () {
            _ if !survey.transports.wants_rdma() => Note,
            _ if is_needed => Error,
            _ if choice.standby => Warning,
            _ => Note,
        };
        let fix = match choice.verdict {
            Verdict::NoGid => {
                "give the port's network interface an address in this network namespace: in a \
                 pod use `hostNetwork: true`, or a macvlan or SR-IOV interface on the NIC"
            }
            Verdict::Down if state == "LinkUp" && !port.is_ethernet() => {
                "the link is up but no subnet manager has set it up: start one on the fabric \
                 (`sudo systemctl start opensm`)"
            }
            Verdict::Down if port.is_ethernet() => {
                "bring its interface up (`rdma link` names it; `sudo ip link set NAME up`), and \
                 check the cable and the switch port"
            }
            Verdict::Down => {
                "check the cable and the switch port (`ibstat`); enable a disabled port with \
                 `sudo ibportstate -C DEVICE -D 0 PORT enable`"
            }
            _ => return None,
        };
        let what = match choice.verdict {
            Verdict::NoGid => "No GID, as every slot of the table is empty".into(),
            _ => format!("Port down ({}, {state})", port.state),
        };
        Some(((severity, what, fix), port.name()))
    });
    for ((severity, what, fix), ports) in group(faults) {
        found.add(severity, format!("{what}: {}.", ports.join(", ")), fix);
    }
}

fn weak_gids(survey: &Survey, found: &mut Findings) {
    let roce = survey.listed().filter(|choice| choice.port.fabric == Fabric::Roce);
    let weaknesses = roce.flat_map(|choice| {
        let gids = choice.port.ranked_gids(None);
        let has_own = gids.iter().any(|gid| gid.netdev.is_some());
        let own: Vec<_> = gids.iter().filter(|gid| gid.netdev.is_some()).collect();
        let interface = own.first().and_then(|gid| gid.netdev.as_deref()).unwrap_or_default();
        let foreign = (!gids.is_empty() && !has_own).then(|| {
            let fix = "give this container its own interface on the NIC, or the host's network";
            ("Only GIDs of another network namespace, which cannot be used from here", fix.into())
        });
        let local = (has_own && own.iter().all(|gid| gid.scope().is_link_local())).then(|| {
            let fix =
                format!("add an address: `sudo ip address add ADDRESS/PREFIX dev {interface}`");
            ("Only link-local GIDs, which no router forwards", fix)
        });
        let old = (has_own && own.iter().all(|gid| gid.kind == GidType::RoceV1)).then(|| {
            let fix = "keep its peers on the same switch or VLAN, or turn on RoCE v2 in the \
                       NIC's driver or firmware";
            ("Only RoCE v1 GIDs, which no router forwards and RoCE v2 cannot reach", fix.into())
        });
        let each = [foreign, local, old].into_iter().flatten();
        each.map(move |(what, fix)| ((if_used(choice), what, fix), choice.port.name()))
    });
    for ((severity, what, fix), ports) in group::<(_, _, String), _>(weaknesses) {
        found.add(severity, format!("{what}: {}.", ports.join(", ")), fix);
    }
}

fn if_used(choice: &Choice) -> Severity {
    if choice.is_selected() { Warning } else { Note }
}

fn mixed_networks(survey: &Survey, found: &mut Findings) {
    let kind = |choice: &Choice| match choice.port.fabric {
        fabric if choice.port.is_ethernet() => format!("Ethernet ({fabric})"),
        fabric => fabric.to_string(),
    };
    let usable = survey.listed().filter(|choice| choice.gid().is_some());
    let kinds = group(usable.map(|choice| (kind(choice), choice.port.name())));
    let used = group(survey.selection.selected().map(|choice| (kind(choice), ())));
    let (severity, outcome) = match used.as_slice() {
        _ if kinds.len() < 2 => return,
        [(only, _)] => (Note, format!("Only {only} is used")),
        _ => (Warning, "Each reaches only its own kind".into()),
    };
    let fix = "name the ports of the network that the peers are on in `FERRYWIRE_DEVICES`, if \
               that is another";
    found.add(severity, format!("Mixed link layers: {}. {outcome}.", spread(&kinds)), fix);
}

fn slower(survey: &Survey, found: &mut Findings) {
    let slow = survey.listed().filter(|choice| choice.verdict == Verdict::Slower);
    let rate = |choice: &Choice| format!("{} Gb/s", choice.port.speed as f64 / 1000.0);
    let rates = group(slow.map(|choice| (rate(choice), choice.port.name())));
    if !rates.is_empty() {
        let message = format!("Left out as slower than the rest: {}.", spread(&rates));
        let fix = "if it should be as fast, check its cable and switch port; to use it anyway, \
                   name it in `FERRYWIRE_DEVICES`";
        found.add(Note, message, fix);
    }
}

fn mtus(survey: &Survey, found: &mut Findings) {
    let selected = survey.selection.selected();
    let mtus = group(selected.filter_map(|it| Some((survey.mtu(it)?, it.port.name()))));
    if mtus.len() > 1 {
        let message =
            format!("MTUs differ: {}. Each link runs at its smaller end's.", spread(&mtus));
        let fix = "give every interface and switch port the same: `sudo ip link set NAME mtu 9000`";
        found.add(Warning, message, fix);
    }
}

fn shared_subnets(survey: &Survey, found: &mut Findings) {
    let roce = survey.selection.selected().filter(|choice| choice.port.fabric == Fabric::Roce);
    let subnets = roce.filter_map(|choice| {
        // Every link has the same link-local IPv6 prefix.
        let gid =
            choice.gid().filter(|it| it.scope() != ferrywire_host::GidScope::Ipv6LinkLocal)?;
        let guess = if gid.known_prefix.is_some() { "" } else { "probably " };
        Some((format!("{guess}{}", gid.subnet()), choice.port.name()))
    });
    for (subnet, ports) in group(subnets).into_iter().filter(|(_, ports)| ports.len() > 1) {
        let message = format!(
            "Several NICs in one subnet ({subnet}): {}. Linux may answer ARP for one from \
             another, and RoCE v2 then ends in \"retries exceeded\".",
            ports.join(", ")
        );
        let fix = "give each NIC its own subnet; or run \
                   `sudo sysctl net.ipv4.conf.all.arp_ignore=1` and \
                   `sudo sysctl net.ipv4.conf.all.arp_announce=2`, \
                   and give each a routing table (`ip rule add from ADDRESS table N`)";
        found.add(Warning, message, fix);
    }
}
