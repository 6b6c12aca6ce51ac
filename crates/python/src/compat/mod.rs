//! What the drop-ins of `ferrywire.compat` need beyond the public API.

mod devices;
mod runs;
mod space;

use ferrywire::{ConnectOptions, Settings};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::engine::{Engine, with_keywords};
use crate::errors::OrRaise;
use crate::integers::integer;
use crate::memory::Pinned;
use crate::peer::Peer;
use crate::plan::Plan;
use crate::region::{Region, RemoteRegion};

/// So that taking notifications ends even while peers keep sending.
const MAX_TAKEN: usize = 1 << 16;

/// Starts an engine. `FERRYWIRE_*` variables yield to `settings` and outrank `fallbacks`.
#[pyfunction]
fn start_engine(settings: &Bound<'_, PyDict>, fallbacks: &Bound<'_, PyDict>) -> PyResult<Engine> {
    let base = with_keywords(Settings::new(), Some(fallbacks), Settings::fallback)?;
    Engine::start(settings.py(), with_keywords(base, Some(settings), Settings::set)?)
}

/// The text of a setting's `FERRYWIRE_*` variable.
#[pyfunction]
fn variable(name: &str) -> Option<String> {
    Settings::new().value(name)
}

#[pyfunction]
fn random_token() -> PyResult<String> {
    ferrywire::random_token().or_raise()
}

#[pyfunction]
fn split_address(text: &str) -> PyResult<(String, Option<u16>)> {
    ferrywire::split_address(text).or_raise()
}

/// Registers memory that the caller keeps valid. Peers may write it if this process may.
#[pyfunction]
fn register_address(
    engine: &Bound<'_, Engine>,
    name: &str,
    address: &Bound<'_, PyAny>,
    length: &Bound<'_, PyAny>,
) -> PyResult<Region> {
    let (address, len) = (integer(address, "the address")?, integer(length, "the length")?);
    let pinned = Pinned::at_address(engine.py(), address as usize, len)?;
    let writable = !pinned.read_only;
    Engine::register_pinned(engine, name, pinned, writable)
}

/// Connects, and introduces this side as `label`.
#[pyfunction]
fn connect_as(
    engine: &Bound<'_, Engine>,
    address: String,
    token: Option<&str>,
    label: &str,
) -> PyResult<Peer> {
    let mut options = ConnectOptions::new().label(label.as_bytes());
    if let Some(token) = token {
        options = options.token(token);
    }
    Engine::dial(engine, address, options)
}

#[pyfunction]
fn region_names(py: Python<'_>, peer: &Peer) -> PyResult<Vec<String>> {
    peer.region_names(py, "")
}

#[pyfunction]
fn look_up(py: Python<'_>, peer: &Peer, names: Vec<String>) -> PyResult<Vec<Option<RemoteRegion>>> {
    Ok(peer.look_up(py, &names)?.into_iter().map(|found| found.map(RemoteRegion)).collect())
}

/// Takes the notifications that have arrived, each with the label of the side that dialled.
#[pyfunction]
fn take_notifications<'py>(
    py: Python<'py>,
    engine: &Engine,
) -> PyResult<Vec<(String, Bound<'py, PyBytes>)>> {
    let arrivals = std::iter::from_fn(|| engine.inner.try_notification().transpose());
    let notes: ferrywire::Result<Vec<_>> = py.detach(|| arrivals.take(MAX_TAKEN).collect());
    let convert = |note: &ferrywire::Notification| {
        (String::from_utf8_lossy(note.peer().label()).into_owned(), PyBytes::new(py, note.data()))
    };
    Ok(notes.or_raise()?.iter().map(convert).collect())
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Plan>()?;
    module.add_class::<runs::Runs>()?;
    module.add_class::<space::LocalSpace>()?;
    module.add_class::<space::RemoteSpace>()?;
    module.add_function(wrap_pyfunction!(connect_as, module)?)?;
    module.add_function(wrap_pyfunction!(look_up, module)?)?;
    module.add_function(wrap_pyfunction!(random_token, module)?)?;
    module.add_function(wrap_pyfunction!(region_names, module)?)?;
    module.add_function(wrap_pyfunction!(register_address, module)?)?;
    module.add_function(wrap_pyfunction!(split_address, module)?)?;
    module.add_function(wrap_pyfunction!(start_engine, module)?)?;
    module.add_function(wrap_pyfunction!(take_notifications, module)?)?;
    module.add_function(wrap_pyfunction!(variable, module)?)?;
    devices::export(module)
}
