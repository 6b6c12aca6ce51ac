//! Which ports to use, with a reason for each.

use std::cmp::Reverse;

use crate::variables::Sources;
use crate::{DeviceList, Distance, Error, Fabric, Gid, Host, Location, Port, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Selected,
    /// The device list leaves it out.
    Unlisted,
    Down,
    NoGid,
    /// The forced GID index is an empty slot.
    EmptySlot,
    /// Better ports are on another kind of network.
    OtherFabric,
    Slower,
    /// An earlier port carries the same bond.
    SameBond,
}

#[derive(Clone, Debug)]
pub struct Choice {
    pub port: Port,
    pub verdict: Verdict,
    /// Best first; none if the port is unusable.
    pub gids: Vec<Gid>,
    /// It is unusable now, but belongs with the selected ports once that changes.
    pub standby: bool,
    /// Why this GID, or why the port is skipped.
    pub reason: String,
}

impl Choice {
    pub fn is_selected(&self) -> bool {
        self.verdict == Verdict::Selected
    }

    pub fn gid(&self) -> Option<&Gid> {
        self.gids.first()
    }

    fn skip(&mut self, verdict: Verdict, reason: String) {
        self.verdict = verdict;
        self.reason = reason;
    }
}

/// A choice for every port of a host, in the host's order.
#[derive(Clone, Debug)]
pub struct Selection {
    pub choices: Vec<Choice>,
    /// The setting at fault, and why.
    error: Option<(&'static str, String)>,
}

impl Selection {
    pub fn selected(&self) -> impl Iterator<Item = &Choice> {
        self.choices.iter().filter(|choice| choice.is_selected())
    }

    /// Fails if the device list or the GID index contradicts the host. The error names the setting.
    pub fn check(&self, sources: &Sources) -> Result<()> {
        let Some((setting, cause)) = &self.error else { return Ok(()) };
        Err(Error(format!("{}: {cause}", sources.name(setting))))
    }

    /// Why each skipped port is skipped, on one line.
    pub fn skipped(&self) -> String {
        let skipped = self.choices.iter().filter(|choice| !choice.is_selected());
        let reasons: Vec<_> = skipped.map(|c| format!("{}: {}", c.port.name(), c.reason)).collect();
        reasons.join("; ")
    }

    /// The selected ports that are nearest to `place`, and how near.
    pub fn nearest(&self, place: &Location) -> Option<(Distance, Vec<&Choice>)> {
        let distance = |choice: &Choice| choice.port.device.location.distance(place);
        let least = self.selected().map(distance).min()?;
        Some((least, self.selected().filter(|choice| distance(choice) == least).collect()))
    }
}

impl Host {
    /// Chooses the usable ports that `devices` names or, if it only excludes, the fastest class.
    pub fn select(&self, devices: &DeviceList, gid_index: Option<u32>) -> Selection {
        let mut choices: Vec<_> =
            self.ports.iter().map(|port| judge(port, devices, gid_index)).collect();
        let mut fabric = None;
        if !devices.is_explicit() {
            fabric = keep_best_class(&mut choices);
        }
        merge_bonds(&mut choices);
        for choice in &mut choices {
            choice.standby = matches!(choice.verdict, Verdict::Down | Verdict::NoGid)
                && fabric.is_none_or(|fabric| fabric == choice.port.fabric);
        }
        let mut selection = Selection { choices, error: None };
        let slot_is_to_blame = selection.selected().next().is_none()
            && selection.choices.iter().any(|choice| choice.verdict == Verdict::EmptySlot);
        selection.error = match devices.check(self) {
            Err(error) => Some(("devices", error.to_string())),
            Ok(()) if slot_is_to_blame => {
                Some(("gid_index", format!("it leaves no port to use: {}", selection.skipped())))
            }
            Ok(()) => None,
        };
        selection
    }
}

fn judge(port: &Port, devices: &DeviceList, forced: Option<u32>) -> Choice {
    let gids = port.ranked_gids(forced);
    let (verdict, reason) = match (gids.as_slice(), forced) {
        _ if !devices.allows(&port.device.name, port.number) => {
            (Verdict::Unlisted, "left out by the device list".into())
        }
        _ if !port.is_active() => {
            (Verdict::Down, format!("the port is {} ({})", port.state, port.physical_state))
        }
        ([], Some(index)) if !port.gids.is_empty() => {
            let filled: Vec<_> = port.gids.iter().map(|gid| gid.index.to_string()).collect();
            let filled = filled.join(", ");
            (Verdict::EmptySlot, format!("GID index {index} is empty (filled: {filled})"))
        }
        ([], _) => (Verdict::NoGid, "its GID table is empty".into()),
        ([best, rest @ ..], _) => (Verdict::Selected, gid_reason(port, best, rest, forced)),
    };
    Choice { port: port.clone(), verdict, gids, standby: false, reason }
}

fn gid_reason(port: &Port, best: &Gid, rest: &[Gid], forced: Option<u32>) -> String {
    let why = match rest.first() {
        _ if forced == Some(best.index) => "the GID index is set".into(),
        _ if !port.is_ethernet() && best.index > 0 => "routers reach this GID".into(),
        _ if !port.is_ethernet() => format!("on {} the GID is index 0", port.fabric),
        Some(next) => best.advantage(next),
        None => "it is the only GID".into(),
    };
    if port.fabric != Fabric::Roce {
        return why;
    }
    let interface = best.netdev.as_deref().unwrap_or("no interface of this namespace");
    format!("{}, {} on {interface}; {why}", best.kind, best.scope())
}

/// Keeps the ports of one fabric and speed. Verbs fabrics come first, as `rc` does among transports.
fn keep_best_class(choices: &mut [Choice]) -> Option<Fabric> {
    let classes: Vec<_> =
        choices.iter().filter(|c| c.is_selected()).map(|c| (c.port.fabric, c.port.speed)).collect();
    let &(fabric, speed) = classes.iter().max_by_key(|&class @ &(fabric, speed)| {
        let members = classes.iter().filter(|other| *other == class).count();
        (fabric.suits_verbs(), speed, members, Reverse(fabric))
    })?;
    let best = format!("{} Gb/s {fabric}", speed as f64 / 1000.0);
    for choice in choices.iter_mut().filter(|choice| choice.is_selected()) {
        if choice.port.fabric != fabric {
            let reason = format!("on another kind of network than the {best} ports");
            choice.skip(Verdict::OtherFabric, reason);
        } else if choice.port.speed < speed {
            choice.skip(Verdict::Slower, format!("slower than the {best} ports"));
        }
    }
    Some(fabric)
}

/// Keeps one port of each bond: the one with the best GID, which is the bond's own address.
fn merge_bonds(choices: &mut [Choice]) {
    let mut members: Vec<_> = (choices.iter().enumerate())
        .filter(|(_, choice)| choice.is_selected())
        .filter_map(|(at, choice)| {
            let gid = choice.gid()?;
            Some((choice.port.bond(gid)?, gid.scope(), at))
        })
        .collect();
    members.sort();
    for bond in members.chunk_by(|a, b| a.0 == b.0) {
        let kept = choices[bond[0].2].port.name();
        for (name, _, at) in &bond[1..] {
            choices[*at].skip(Verdict::SameBond, format!("{kept} already stands for {name}"));
        }
    }
}
