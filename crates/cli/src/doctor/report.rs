//! The report, which is both the JSON document and the source of the text.

use ferrywire_host::variables::Fallback;
use ferrywire_host::{Choice, DeviceList};
use serde::Serialize;

use super::findings::{self, Finding, Severity};
use super::gpus;
use super::pairs::{Matrix, Pair, Sockets};
use super::survey::Survey;
use super::transports::Transport;
use super::variables::name_in;
use crate::Failure;

#[derive(Serialize)]
pub struct Report {
    pub ports: Vec<Port>,
    pub gpus: Vec<Gpu>,
    pub transports: Vec<Transport>,
    /// The transport to a process on this host, and to one elsewhere.
    pub within_host: Option<&'static str>,
    pub between_hosts: Option<&'static str>,
    /// Whether sockets between hosts are to be encrypted.
    pub encrypt: bool,
    pub lists: Vec<List>,
    pub variables: Vec<Variable>,
    pub findings: Vec<Finding>,
    pub pairs: Vec<Pair>,
    /// To the other host of `--listen` or `--connect`.
    pub sockets: Option<Sockets>,
}

#[derive(Serialize)]
pub struct Port {
    pub device: String,
    pub port: u8,
    pub selected: bool,
    pub usable: bool,
    pub gid_index: Option<u32>,
    pub reason: String,
    pub gid: Option<String>,
    pub state: String,
    pub link_layer: String,
    pub network: String,
    pub gbit_per_s: f64,
    pub mtu: Option<u32>,
    pub numa_node: Option<u32>,
}

#[derive(Serialize)]
pub struct Gpu {
    pub name: String,
    pub pci_address: Option<String>,
    /// The nearest selected ports, which it uses in turn.
    pub ports: Vec<String>,
    pub distance: Option<String>,
    pub dmabuf: Option<bool>,
    pub peer_memory_module: Option<String>,
}

/// A device list that is set, and the ports that it selects.
#[derive(Serialize)]
pub struct List {
    pub setting: String,
    pub value: String,
    pub applies_to: &'static str,
    pub selects: Vec<String>,
}

/// A setting that a part takes from another project's variable.
#[derive(Serialize)]
pub struct Variable {
    pub name: String,
    /// The name, with the file and line if it is set in one.
    pub source: String,
    pub applies_to: &'static str,
    pub setting: &'static str,
    pub value: String,
}

impl Report {
    pub fn new(survey: &Survey, matrix: Option<Result<Matrix, Failure>>) -> Self {
        let starts = survey.settings_allow_an_engine();
        Self {
            ports: survey.selection.choices.iter().map(|choice| port(survey, choice)).collect(),
            gpus: survey.gpus.all.iter().map(|it| gpu(survey, it)).collect(),
            transports: survey.transports.all.clone(),
            within_host: survey.transports.within_host().filter(|_| starts),
            between_hosts: survey.transports.between_hosts().filter(|_| starts),
            encrypt: survey.settings.encrypts().unwrap_or(true),
            lists: lists(survey),
            variables: variables(survey),
            findings: findings::all(survey, matrix.as_ref()),
            sockets: matrix.iter().flatten().next().map(|matrix| matrix.sockets),
            pairs: matrix.and_then(Result::ok).map(|matrix| matrix.pairs).unwrap_or_default(),
        }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn has_errors(&self) -> bool {
        self.count(Severity::Error) > 0
    }
}

fn port(survey: &Survey, choice: &Choice) -> Port {
    let port = &choice.port;
    let obstacle = survey.inspection(choice).and_then(|inspection| inspection.as_ref().err());
    let gid = choice.gid().filter(|_| obstacle.is_none());
    Port {
        device: port.device.name.clone(),
        port: port.number,
        selected: choice.is_selected() && gid.is_some(),
        usable: gid.is_some(),
        gid_index: gid.map(|gid| gid.index),
        reason: match obstacle {
            Some(_) if choice.is_selected() => "its device cannot be opened".into(),
            _ => choice.reason.clone(),
        },
        gid: gid.map(ToString::to_string),
        state: port.state.clone(),
        link_layer: port.link_layer.clone(),
        network: port.fabric.to_string(),
        gbit_per_s: port.speed as f64 / 1000.0,
        mtu: survey.mtu(choice),
        numa_node: port.device.location.numa_node,
    }
}

fn gpu(survey: &Survey, gpu: &gpus::Gpu) -> Gpu {
    let (distance, nearest) = survey.selection.nearest(&gpu.location).unzip();
    let nearest = nearest.unwrap_or_default();
    Gpu {
        name: gpu.name.clone(),
        pci_address: gpu.pci_address.clone(),
        ports: nearest.iter().map(|choice| choice.port.name()).collect(),
        distance: distance.map(|distance| distance.to_string()),
        dmabuf: survey.has_dmabuf_route(gpu),
        peer_memory_module: gpu.peer_memory_module.clone(),
    }
}

fn lists(survey: &Survey) -> Vec<List> {
    let selects = |devices: &DeviceList| {
        survey.host.select(devices, None).selected().map(|choice| choice.port.name()).collect()
    };
    let own = (!survey.devices.is_empty()).then(|| List {
        setting: "devices".into(),
        value: survey.devices.to_string(),
        applies_to: "every part, ahead of its own list",
        selects: selects(&survey.devices),
    });
    let others = survey.variables.parts.iter().filter_map(|part| {
        let (typed, resolved) = part.lists.first()?;
        Some(List {
            setting: name_in(&typed.source).into(),
            value: typed.text.clone(),
            applies_to: part.name,
            selects: match resolved {
                Ok(it) if it.devices.is_empty() && !it.interfaces.is_empty() => {
                    it.interfaces.clone()
                }
                Ok(it) => selects(&it.devices),
                Err(_) => Vec::new(),
            },
        })
    });
    own.into_iter().chain(others).collect()
}

fn variables(survey: &Survey) -> Vec<Variable> {
    let mut all = Vec::new();
    for part in &survey.variables.parts {
        for Fallback { setting, value, source } in part.settings(&survey.settings, &survey.host) {
            let name = name_in(&source).to_owned();
            all.push(Variable { name, source, applies_to: part.name, setting, value });
        }
    }
    all
}
