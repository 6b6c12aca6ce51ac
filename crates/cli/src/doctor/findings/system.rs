//! Findings about what surrounds the ports: limits, device files, libraries and GPU drivers.

use ferrywire_host::Fabric;
use ferrywire_transport::ErrorKind;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Severity::{Error, Note, Warning};
use super::{Findings, group};
use crate::doctor::survey::Survey;

/// Below this, even the queues of a few connections do not fit.
const LEAST_MEMLOCK: u64 = 1 << 20;

pub fn check(survey: &Survey, found: &mut Findings) {
    let devices_open = devices(survey, found);
    transports(survey, devices_open, found);
    if let Some(cause) = &survey.gpus.broken_driver {
        let fix = "check the driver with `nvidia-smi` or `rocminfo`; its library must match the \
                   host's kernel module";
        found.add(Warning, format!("GPU memory cannot be used: {cause}."), fix);
    }
    if survey.selection.selected().next().is_some() && survey.transports.wants_rdma() {
        memlock(survey, found);
        gpu_routes(survey, found);
    }
    if !survey.host.is_live() && !survey.host.ports.is_empty() {
        let message = "This is a copied tree, so /dev/infiniband, the user-space providers and \
                       the GPU drivers are not checked.";
        found.add(Note, message, "run `ferrywire doctor` where the job runs");
    }
}

/// Reports the selected devices that do not open, and tells whether any does.
fn devices(survey: &Survey, found: &mut Findings) -> bool {
    let inspections = || survey.selection.selected().filter_map(|choice| survey.inspection(choice));
    let any_opens = inspections().any(Result::is_ok);
    // A container often sees every device of its host, and is given only its own.
    let is_fatal = !any_opens || survey.devices.is_explicit();
    let severity = if is_fatal && survey.transports.wants_rdma() { Error } else { Warning };
    let obstacles = inspections().filter_map(|inspection| inspection.as_ref().err());
    for (remedy, mut causes) in group(obstacles.map(|it| (it.remedy, it.cause.as_str()))) {
        causes.dedup();
        let rest = match causes.len() - 1 {
            0 => String::new(),
            others => format!(" So it is with {others} more."),
        };
        found.add(severity, format!("{}.{rest}", causes[0]), remedy);
    }
    any_opens
}

fn transports(survey: &Survey, devices_open: bool, found: &mut Findings) {
    let all = &survey.transports;
    let named = survey.options.named;
    if !named && survey.selection.selected().any(|choice| choice.port.fabric == Fabric::Iwarp) {
        let message = "The ports are iWARP, which the automatic choice passes over for TCP.";
        found.add(Warning, message, "`FERRYWIRE_TRANSPORTS=shm,libfabric`");
    }
    for transport in all.tried() {
        let message = format!("{} cannot be used: {}.", transport.name, transport.reason);
        match transport.failure {
            // Already reported, from the selection.
            Some(ErrorKind::Setting)
                if survey.selection.check(&survey.options.sources).is_err() => {}
            Some(ErrorKind::Setting) => found.add(Error, message, "correct or unset that setting"),
            // Likewise, from the devices.
            Some(ErrorKind::Failed) if transport.name == "rc" && !devices_open => {}
            Some(_) if named => {
                let severity = if all.within_host().is_none() { Error } else { Warning };
                found.add(severity, message, "fix that, or take it out of `FERRYWIRE_TRANSPORTS`");
            }
            None | Some(ErrorKind::Absent) => {}
            Some(_) => {
                let severity = if transport.name == "shm" { Warning } else { Error };
                let fix = "fix that, or list the other transports in `FERRYWIRE_TRANSPORTS`";
                found.add(severity, message, fix);
            }
        }
    }
}

fn memlock(survey: &Survey, found: &mut Findings) {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return };
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let (severity, whose) = match () {
        // The tree may come from anywhere, and this process's privileges may not be the job's.
        _ if !survey.host.is_live() => (Note, " in this shell"),
        _ if is_exempt => return,
        _ if limit < LEAST_MEMLOCK => (Error, ""),
        _ => (Warning, ""),
    };
    let message = format!(
        "The memlock limit{whose} is {} KiB. Registered memory counts against it once for each \
         NIC, and beyond it registration fails with \"Cannot allocate memory\".",
        limit / 1024
    );
    let fix = "`ulimit -l unlimited`; in Docker `--ulimit memlock=-1`; in a systemd unit \
               `LimitMEMLOCK=infinity`; in Kubernetes the capability `IPC_LOCK`";
    found.add(severity, message, fix);
}

fn gpu_routes(survey: &Survey, found: &mut Findings) {
    for gpu in survey.gpus.all.iter().filter(|gpu| gpu.peer_memory_module.is_none()) {
        let vendor = gpu.vendor;
        let mut fix = gpu.vendor.remedy().to_owned();
        let (severity, dmabuf) = match (gpu.exports_dmabuf, survey.has_dmabuf_route(gpu)) {
            (_, Some(true)) => continue,
            (None, _) => (Note, "a copied tree does not show dma-buf support"),
            (Some(false), _) => (Warning, "the GPU driver offers no dma-buf"),
            (Some(true), _) => {
                fix = "load the GPU's peer-memory module, or update the NIC's driver and \
                       rdma-core to releases with `ibv_reg_dmabuf_mr`"
                    .into();
                (Warning, "the NIC's driver takes no dma-buf")
            }
        };
        let message = format!(
            "No peer-memory module is loaded for {vendor} memory, and {dmabuf}. With neither, GPU \
             memory is staged through the host, which is slower."
        );
        found.add(severity, message, fix);
    }
}
