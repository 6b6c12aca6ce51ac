//! Which NICs lie nearest to each NUMA node and GPU, in Mooncake's terms.

use std::collections::{BTreeMap, BTreeSet};

use ferrywire_gpu::Vendor;
use ferrywire_host::{Choice, Host, Location, numa_nodes};
use pyo3::prelude::*;

use super::settings::{mooncake_selection, this_host};

/// The nearest devices, and then the others.
type Nics = (Vec<String>, Vec<String>);

/// The NICs of each place, such as `cpu:0` or `cuda:3`.
#[pyfunction]
fn mooncake_topology(py: Python<'_>, device_name: &str) -> PyResult<BTreeMap<String, Nics>> {
    let host = this_host()?;
    let (_, devices) = mooncake_selection(device_name, &host)?;
    let selection = host.select(&devices, None);
    let name = |choice: &Choice| choice.port.device.name.clone();
    let all: BTreeSet<_> = selection.selected().map(name).collect();
    let split = |place: Location| {
        let nearest = selection.nearest(&place).map(|(_, choices)| choices).unwrap_or_default();
        let nearest: BTreeSet<_> = nearest.into_iter().map(name).collect();
        all.iter().cloned().partition(|device| nearest.contains(device))
    };
    let places = py.detach(|| places(&host));
    Ok(places.into_iter().map(|(name, place)| (name, split(place))).collect())
}

fn places(host: &Host) -> Vec<(String, Location)> {
    let node = |node| (format!("cpu:{node}"), Location::of_numa_node(Some(node)));
    let mut places: Vec<_> = numa_nodes(host.root()).into_iter().map(node).collect();
    let gpus = ferrywire_gpu::list().inspect_err(|cause| tracing::warn!("listing GPUs: {cause}"));
    for gpu in gpus.unwrap_or_default() {
        let prefix = if gpu.vendor() == Vendor::Amd { "hip" } else { "cuda" };
        let place = gpu.pci_address().map(|it| Location::of_pci_device(host.root(), &it));
        places.push((format!("{prefix}:{}", gpu.ordinal()), place.unwrap_or_default()));
    }
    places
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(mooncake_topology, module)?)
}
