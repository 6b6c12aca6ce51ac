//! The originals' variables as engine settings, and this host's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ferrywire::Settings;
use ferrywire_host::lists::{self, Resolved};
use ferrywire_host::variables::{self, Ecosystem, Environment, MOONCAKE, MORI, NIXL, Value};
use ferrywire_host::{DeviceList, Host, interfaces, unquote};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::engine::{Engine, with_keywords};
use crate::errors::{OrRaise, invalid};

/// Settings that yield to `FERRYWIRE_*` variables: a value, and what an error blames for it.
type Fallbacks = BTreeMap<&'static str, (String, String)>;

fn refuse(error: ferrywire_host::Error) -> PyErr {
    invalid(error.to_string())
}

fn ecosystem(library: &str) -> PyResult<&'static Ecosystem> {
    match library {
        "mooncake" => Ok(&MOONCAKE),
        "mori" => Ok(&MORI),
        "nixl" => Ok(&NIXL),
        _ => Err(invalid(format!("no drop-in is called {library:?}"))),
    }
}

/// Starts an engine. `FERRYWIRE_*` variables yield to `settings` and outrank `fallbacks`.
#[pyfunction]
fn start_engine(
    settings: &Bound<'_, PyDict>,
    fallbacks: BTreeMap<String, (Bound<'_, PyAny>, Option<String>)>,
) -> PyResult<Engine> {
    let mut base = Settings::new();
    for (name, (value, source)) in fallbacks {
        base = match source {
            Some(source) => base.fallback_from(&name, value.str()?, &source),
            None => base.fallback(&name, value.str()?),
        };
    }
    Engine::start(settings.py(), with_keywords(base, Some(settings), Settings::set)?)
}

/// A variable's value, as its row of the table reads it. Durations are in seconds.
#[pyfunction]
fn variable(py: Python<'_>, name: &str) -> PyResult<Option<Py<PyAny>>> {
    let Some(reading) = Environment::of_process().get(name).map_err(refuse)? else {
        return Ok(None);
    };
    let value = match reading.value {
        Value::Flag(on) => on.into_py_any(py),
        Value::Number(number) => number.into_py_any(py),
        Value::Duration(duration) => duration.as_secs_f64().into_py_any(py),
        Value::List(items) => items.into_py_any(py),
        other => other.to_string().into_py_any(py),
    };
    value.map(Some)
}

/// Every name in the table of variables.
#[pyfunction]
fn variable_names() -> BTreeSet<&'static str> {
    variables::all().flat_map(|variable| variable.names()).collect()
}

/// The libraries that `FERRYWIRE_COMPAT` asks to replace.
#[pyfunction]
fn drop_ins() -> PyResult<Vec<&'static str>> {
    Environment::of_process().drop_ins().map_err(refuse)
}

/// What a library's variables ask for, but its devices.
#[pyfunction]
fn library_settings(library: &str) -> PyResult<Fallbacks> {
    let asked = Environment::of_process().settings(ecosystem(library)?).map_err(refuse)?;
    Ok(asked.into_iter().map(|one| (one.setting, (one.value, one.source))).collect())
}

pub fn this_host() -> PyResult<Host> {
    Ok(Host::read(Settings::new().options().or_raise()?.sysfs))
}

/// A list of devices, and the variable or argument that it came from.
type Listed = (String, Resolved);

fn as_fallbacks(listed: Option<&Listed>) -> Fallbacks {
    let mut fallbacks = Fallbacks::new();
    if let Some((source, resolved)) = listed {
        resolved.warnings.iter().for_each(|warning| tracing::warn!("{source}: {warning}"));
        if !resolved.devices.is_empty() {
            fallbacks.insert("devices", (resolved.devices.to_string(), source.clone()));
        }
    }
    fallbacks
}

/// The devices that a library's variable names, and the network interfaces.
#[pyfunction]
fn library_devices(library: &str) -> PyResult<(Fallbacks, Vec<String>)> {
    if Settings::new().value("devices").is_some() {
        return Ok(Default::default());
    }
    let listed = Environment::of_process().devices(ecosystem(library)?, &this_host()?);
    let listed = listed.map_err(refuse)?;
    let fallbacks = as_fallbacks(listed.as_ref());
    Ok((fallbacks, listed.map(|(_, resolved)| resolved.interfaces).unwrap_or_default()))
}

/// The devices and the partition that Mooncake would use.
#[pyfunction]
fn mooncake_devices(device_name: &str) -> PyResult<Fallbacks> {
    let host = this_host()?;
    let (mut fallbacks, devices) = mooncake_selection(device_name, &host)?;
    if let Some(key) = mooncake_partition(&devices, &host)? {
        fallbacks.insert("partition_key", (format!("{key:#x}"), "MC_PKEY_INDEX".into()));
    }
    Ok(fallbacks)
}

/// The devices that the engine would use, and the setting that asks for them.
pub fn mooncake_selection(device_name: &str, host: &Host) -> PyResult<(Fallbacks, DeviceList)> {
    if let Some(own) = Settings::new().value("devices") {
        return Ok((Fallbacks::new(), DeviceList::parse(&own).unwrap_or_default()));
    }
    let listed = mooncake_list(device_name, host)?;
    Ok((as_fallbacks(listed.as_ref()), listed.unwrap_or_default().1.devices))
}

fn mooncake_list(device_name: &str, host: &Host) -> PyResult<Option<Listed>> {
    let variable = Environment::of_process().devices(&MOONCAKE, host).map_err(refuse)?;
    let is_topology = variable.as_ref().is_some_and(|(source, _)| source == "MC_CUSTOM_TOPO_JSON");
    if is_topology || unquote(device_name).is_empty() {
        return Ok(variable);
    }
    let mut named = lists::device_name(device_name, host)
        .map_err(|cause| invalid(format!("device_name: {cause}")))?;
    if let Some((source, filter)) = variable {
        let both = host.ports.iter().filter(|port| {
            let allows = |list: &DeviceList| list.allows(&port.device.name, port.number);
            allows(&named.devices) && allows(&filter.devices)
        });
        let both: Vec<_> = both.map(|port| port.name()).collect();
        if both.is_empty() {
            return Err(invalid(format!("{source} leaves out every device of device_name")));
        }
        named.devices = DeviceList::parse(&both.join(",")).map_err(refuse)?;
    }
    Ok(Some(("device_name".into(), named)))
}

/// The key in the slot that `MC_PKEY_INDEX` names. The first slot is the engine's default too.
fn mooncake_partition(devices: &DeviceList, host: &Host) -> PyResult<Option<u16>> {
    let index = Environment::of_process().number("MC_PKEY_INDEX").map_err(refuse)?;
    let Some(index @ 1..) = index.filter(|_| Settings::new().value("partition_key").is_none())
    else {
        return Ok(None);
    };
    let selection = host.select(devices, None);
    let mut keys = selection.selected().map(|choice| choice.port.partition_key(index as u32));
    match keys.next() {
        None => Ok(None),
        Some(Some(key)) if keys.all(|other| other == Some(key)) => Ok(Some(key)),
        Some(_) => Err(invalid(format!(
            "MC_PKEY_INDEX is {index}, but that slot is empty on a port or differs between ports; \
             name fewer devices, or give the key itself in FERRYWIRE_PARTITION_KEY"
        ))),
    }
}

/// Each running interface with each of its addresses, those likeliest to reach other hosts first.
#[pyfunction]
fn host_addresses() -> Vec<(String, String)> {
    let all = interfaces();
    let preferred = lists::nccl_interfaces("", &all).unwrap_or_default();
    let mut addresses: Vec<_> = (all.iter().filter(|interface| interface.running))
        .flat_map(|interface| interface.addresses.iter().map(move |net| (interface, net.address)))
        .filter(|(_, address)| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
        .collect();
    addresses.sort_by_key(|(interface, address)| {
        let is_preferred = preferred.iter().any(|other| other.name == interface.name);
        (interface.loopback, !is_preferred, address.is_ipv6())
    });
    addresses.iter().map(|(interface, ip)| (interface.name.clone(), ip.to_string())).collect()
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(host_addresses, module)?)?;
    module.add_function(wrap_pyfunction!(drop_ins, module)?)?;
    module.add_function(wrap_pyfunction!(library_devices, module)?)?;
    module.add_function(wrap_pyfunction!(library_settings, module)?)?;
    module.add_function(wrap_pyfunction!(mooncake_devices, module)?)?;
    module.add_function(wrap_pyfunction!(start_engine, module)?)?;
    module.add_function(wrap_pyfunction!(variable, module)?)?;
    module.add_function(wrap_pyfunction!(variable_names, module)?)
}
