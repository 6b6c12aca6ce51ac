//! Counters as plain dictionaries.

use ferrywire::{Counters, Latency, PeerStats, RailStats};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::process;

fn counters<'py>(py: Python<'py>, counters: &Counters) -> PyResult<Bound<'py, PyDict>> {
    [
        ("bytes_written", counters.bytes_written),
        ("bytes_read", counters.bytes_read),
        ("bytes_served", counters.bytes_served),
        ("transfers", counters.transfers),
        ("failures", counters.failures),
        ("in_flight", counters.in_flight),
        ("notifications_sent", counters.notifications_sent),
        ("notifications_received", counters.notifications_received),
        ("failovers", counters.failovers),
    ]
    .into_py_dict(py)
}

/// All times are in seconds.
fn latency<'py>(py: Python<'py>, latency: &Latency) -> PyResult<Bound<'py, PyDict>> {
    let quantile = |share| latency.quantile(share).map(|bound| bound.as_secs_f64());
    let buckets = latency.buckets().map(|(bound, count)| (bound.as_secs_f64(), count));
    let dict = [("count", latency.count())].into_py_dict(py)?;
    dict.set_item("sum", latency.sum().as_secs_f64())?;
    dict.set_item("p50", quantile(0.5))?;
    dict.set_item("p99", quantile(0.99))?;
    dict.set_item("buckets", buckets.collect::<Vec<_>>())?;
    Ok(dict)
}

fn rail<'py>(py: Python<'py>, rail: &RailStats) -> PyResult<Bound<'py, PyDict>> {
    let dict = [("name", rail.name.as_str()), ("transport", rail.transport)].into_py_dict(py)?;
    dict.set_item("up", rail.up)?;
    dict.set_item("encrypted", rail.encrypted)?;
    dict.set_item("bytes", rail.bytes)?;
    dict.set_item("failures", rail.failures)?;
    dict.set_item("latency", latency(py, &rail.latency)?)?;
    dict.set_item("oldest", rail.oldest.as_secs_f64())?;
    Ok(dict)
}

pub fn peer<'py>(py: Python<'py>, peer: &PeerStats) -> PyResult<Bound<'py, PyDict>> {
    let dict = counters(py, &peer.counters)?;
    dict.set_item("address", &peer.address)?;
    dict.set_item("transport", peer.transport)?;
    dict.set_item("flows", peer.flows())?;
    dict.set_item("encrypted", peer.is_encrypted())?;
    dict.set_item("latency", latency(py, &peer.latency)?)?;
    dict.set_item("oldest", peer.oldest.as_secs_f64())?;
    let rails: PyResult<Vec<_>> = peer.rails.iter().map(|stats| rail(py, stats)).collect();
    dict.set_item("rails", rails?)?;
    Ok(dict)
}

pub fn of<'py>(py: Python<'py>, engine: &ferrywire::Engine) -> PyResult<Bound<'py, PyDict>> {
    let (totals, peers) = py.detach(|| (engine.totals(), engine.stats()));
    let dict = counters(py, &totals)?;
    dict.set_item("address", engine.address())?;
    let peers: PyResult<Vec<_>> = peers.iter().map(|stats| peer(py, stats)).collect();
    dict.set_item("peers", peers?)?;
    Ok(dict)
}

/// The statistics of every open engine in this process.
#[pyfunction]
pub fn all_stats(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    process::engines().iter().map(|engine| of(py, engine)).collect()
}
