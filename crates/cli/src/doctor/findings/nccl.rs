//! Findings about the NCCL plugin's variables, and the files that NCCL reads them from.

use ferrywire_host::variables::Value;
use ferrywire_host::{interfaces, lists};

use super::Findings;
use super::Severity::{Error, Note, Warning};
use crate::doctor::survey::Survey;
use crate::doctor::variables::{Part, name_in};

/// A file that is no nccl.conf at all must not bury the other findings.
const MOST_LINES: usize = 8;

/// Comes after the other checks of settings, as it ends with whatever they have missed.
pub fn check(survey: &Survey, found: &mut Findings) {
    let files = &survey.variables.nccl_conf;
    for warning in files.warnings.iter().take(MOST_LINES) {
        let fix = "give NCCL a readable file with one `NAME=value` on each line, and nothing else";
        found.add(Warning, format!("{warning}."), fix);
    }
    for repeat in files.repeats.iter().take(MOST_LINES) {
        found.add(Note, format!("{repeat}."), "delete the line that is not meant");
    }
    for part in survey.variables.parts.iter().filter(|part| part.is_plugin()) {
        reach_of_list(survey, part, found);
        sockets(survey, part, found);
        partition(survey, part, found);
        let log = part.environment.get("FERRYWIRE_LOG").map_err(Into::into);
        if !found.has_error()
            && let Err(cause) = log.and_then(|_| part.plugin_setup(&survey.settings, &survey.host))
        {
            let message = format!("These settings stop {}: {cause}.", part.name);
            found.add(Error, message, "correct or unset that variable");
        }
    }
}

fn reach_of_list(survey: &Survey, part: &Part, found: &mut Findings) {
    if let Some((typed, Ok(list))) = part.lists.first()
        && !list.devices.is_empty()
        && survey.devices.is_empty()
    {
        let message = format!(
            "{} steers only NCCL. It has no effect on KV-cache transfers (Python, Mooncake, NIXL, \
             MORI-IO) or on OpenSHMEM.",
            typed.source
        );
        let fix = format!("to steer those too: `FERRYWIRE_DEVICES={}`", list.devices);
        found.add(Note, message, fix);
    }
}

fn sockets(survey: &Survey, part: &Part, found: &mut Findings) {
    if let Ok(Some(disable)) = part.environment.get("NCCL_IB_DISABLE")
        && disable.value != Value::Number(0)
        && survey.selection.selected().next().is_some()
    {
        let message = format!("{} keeps NCCL on TCP, though this host has RDMA.", disable.source);
        found.add(Warning, message, format!("`unset {}`", name_in(&disable.source)));
    }
    if let Some(list) = part.environment.typed("NCCL_SOCKET_IFNAME")
        && survey.host.is_live()
        && let Err(cause) = lists::nccl_interfaces(&list.text, &interfaces())
    {
        let fix = format!("name one of those in `{}`, or unset it", name_in(&list.source));
        found.add(Error, format!("{} is wrong: {cause}.", list.source), fix);
    }
}

fn partition(survey: &Survey, part: &Part, found: &mut Findings) {
    let Ok(Some(reading)) = part.environment.get("NCCL_IB_PKEY") else { return };
    let Value::Number(index @ 1..) = reading.value else { return };
    let selection = survey.host.select(survey.devices_of(part), None);
    let lacking = selection.selected().filter(|it| it.port.partition_key(index as u32).is_none());
    let ports = lacking.map(|choice| choice.port.name()).collect::<Vec<_>>().join(", ");
    if !ports.is_empty() {
        let message =
            format!("{} is an empty slot on {ports}.", super::assignment(&reading.source, index));
        let fix = "give an index, not a key: see /sys/class/infiniband/*/ports/*/pkeys";
        found.add(Error, message, fix);
    }
}
