//! MORI-IO's fence. A connection's label is the key of the engine that dialled.

use pyo3::prelude::*;

use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::peer::Peer;

/// Shuts out the label's connections. Gives how many were open, and why any could not be closed.
#[pyfunction]
fn fence(py: Python<'_>, engine: &Engine, label: &str) -> PyResult<(usize, Vec<String>)> {
    let close_all = || {
        let peers = engine.inner.fence(label.as_bytes())?;
        let open = peers.iter().filter(|peer| !peer.is_closed()).count();
        let faults = peers.iter().filter_map(|peer| peer.close().err());
        ferrywire::Result::Ok((open, faults.map(|fault| fault.to_string()).collect()))
    };
    py.detach(close_all).or_raise()
}

#[pyfunction]
fn unfence(engine: &Engine, label: &str) -> PyResult<bool> {
    engine.inner.unfence(label.as_bytes()).or_raise()
}

/// `None` if this side dialled.
#[pyfunction]
fn inbound_label(peer: &Peer) -> Option<String> {
    peer.inner.is_inbound().then(|| String::from_utf8_lossy(peer.inner.label()).into_owned())
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(fence, module)?)?;
    module.add_function(wrap_pyfunction!(inbound_label, module)?)?;
    module.add_function(wrap_pyfunction!(unfence, module)?)
}
