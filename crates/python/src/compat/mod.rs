//! What the drop-ins of `ferrywire.compat` need beyond the public API.

mod dialler;
mod directory;
mod fence;
mod files;
mod handles;
mod lingering;
mod link;
mod local;
mod names;
mod raw;
mod request;
mod runs;
mod settings;
mod table;
mod topology;
mod work;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::engine::{Engine, Offer};
use crate::errors::OrRaise;
use crate::integers::integer;
use crate::memory::Pinned;
use crate::peer::Peer;
use crate::region::Region;
use crate::waiting;

/// So that taking notifications ends even while peers keep sending.
const MAX_TAKEN: usize = 1 << 16;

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
    let offer = Offer::new(Some(name), !pinned.read_only, true)?;
    Engine::register_pinned(engine, pinned, &offer)
}

/// Registers an object as `Engine.register` does. Peers may write it if this process may.
#[pyfunction]
fn register_object(
    engine: &Bound<'_, Engine>,
    name: &str,
    object: &Bound<'_, PyAny>,
) -> PyResult<Region> {
    let pinned = Pinned::new(object)?;
    let offer = Offer::new(Some(name), !pinned.read_only, true)?;
    Engine::register_pinned(engine, pinned, &offer)
}

/// Publishes a name, as an empty region.
#[pyfunction]
fn register_name(engine: &Bound<'_, Engine>, name: &str) -> PyResult<Region> {
    let inner = &engine.get().inner;
    let offer = Offer::new(Some(name), false, true)?;
    let register = || inner.register(name, Vec::new(), offer.access);
    Ok(Region::new(engine, waiting::detached(engine.py(), register)?, false, &offer, None))
}

#[pyfunction]
fn region_name(
    address: &Bound<'_, PyAny>,
    serial: u64,
    len: &Bound<'_, PyAny>,
) -> PyResult<String> {
    Ok(names::region(integer(address, "the address")?, serial, integer(len, "the length")?))
}

#[pyfunction]
fn journal_entry(sequence: u64, name: &str) -> String {
    names::journal_entry(sequence, name)
}

#[pyfunction]
fn region_names(py: Python<'_>, peer: &Peer) -> PyResult<Vec<String>> {
    peer.region_names(py, "")
}

/// Takes the notifications that have arrived, each with the label of the side that dialled.
#[pyfunction]
fn take_notifications<'py>(
    py: Python<'py>,
    engine: &Engine,
) -> PyResult<Vec<(String, Bound<'py, PyBytes>)>> {
    let arrivals = std::iter::from_fn(|| engine.inner.try_notification().transpose());
    let notes: ferrywire::Result<Vec<_>> = py.detach(|| {
        engine.inner.help();
        arrivals.take(MAX_TAKEN).collect()
    });
    let convert = |note: &ferrywire::Notification| {
        (String::from_utf8_lossy(note.peer().label()).into_owned(), PyBytes::new(py, note.data()))
    };
    Ok(notes.or_raise()?.iter().map(convert).collect())
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<files::FileJob>()?;
    module.add_class::<files::FileSpace>()?;
    module.add_class::<files::RemovedFile>()?;
    module.add_class::<handles::Link>()?;
    module.add_class::<handles::Prepared>()?;
    module.add_class::<handles::Request>()?;
    module.add_class::<local::LocalSpace>()?;
    module.add_class::<runs::Runs>()?;
    module.add_function(wrap_pyfunction!(journal_entry, module)?)?;
    module.add_function(wrap_pyfunction!(region_name, module)?)?;
    module.add_function(wrap_pyfunction!(register_name, module)?)?;
    module.add_function(wrap_pyfunction!(register_object, module)?)?;
    module.add_function(wrap_pyfunction!(random_token, module)?)?;
    module.add_function(wrap_pyfunction!(region_names, module)?)?;
    module.add_function(wrap_pyfunction!(register_address, module)?)?;
    module.add_function(wrap_pyfunction!(split_address, module)?)?;
    module.add_function(wrap_pyfunction!(take_notifications, module)?)?;
    fence::export(module)?;
    raw::export(module)?;
    topology::export(module)?;
    settings::export(module)
}
