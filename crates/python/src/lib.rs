//! `ferrywire._native`, the extension module of the Python package. Internal: no stable Rust API.
//!
//! Two rules keep it free of deadlocks. Engine threads never take the GIL: what they have for
//! Python goes through `deferred` or `awaiting`. The other mutexes here are locked only with
//! the GIL held and never across a call into Python, so a forked child finds them free.

mod atomic;
mod awaiting;
mod broadcast;
mod compat;
mod deferred;
mod engine;
mod errors;
mod events;
mod files;
mod integers;
mod job;
mod lease;
mod logging;
mod memory;
mod modules;
mod page_part;
mod pages;
mod peer;
mod polling;
mod process;
mod queue;
mod region;
mod registry;
mod shard;
mod stats;
mod streams;
mod tensors;
mod text;
mod transfer;
mod update;
mod waiting;

use ferrywire_sys::sync::lock;
use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    ferrywire_sys::fork::watch();
    logging::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<atomic::Signal>()?;
    module.add_class::<awaiting::WakeQueue>()?;
    module.add_class::<awaiting::Pending>()?;
    module.add_class::<broadcast::Broadcast>()?;
    module.add_class::<broadcast::Delivery>()?;
    module.add_class::<broadcast::Subscription>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Notification>()?;
    module.add_class::<events::Event>()?;
    module.add_class::<events::Events>()?;
    module.add_class::<job::Job>()?;
    module.add_class::<lease::Lease>()?;
    module.add_class::<pages::Pages>()?;
    module.add_class::<pages::RemotePages>()?;
    module.add_class::<peer::Peer>()?;
    module.add_class::<queue::CompletionQueue>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<region::RemoteRegion>()?;
    module.add_class::<shard::Shard>()?;
    module.add_class::<tensors::RemoteTensors>()?;
    module.add_class::<tensors::Tensors>()?;
    module.add_class::<transfer::Transfer>()?;
    module.add_class::<update::Update>()?;
    module.add_function(wrap_pyfunction!(process::shut_down, module)?)?;
    module.add_function(wrap_pyfunction!(stats::all_stats, module)?)?;
    compat::export(module)?;
    errors::load_classes(module.py());
    modules::load(module.py())
}
