//! The package's Python modules that the extension calls.
//!
//! They are imported with the extension, as a later import would fail at the descriptor limit and
//! during interpreter exit: just when there is something to report.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub struct Module {
    name: &'static str,
    loaded: PyOnceLock<Py<PyModule>>,
}

pub static ARRAYS: Module = Module::new("ferrywire._arrays");
pub static DEVICES: Module = Module::new("ferrywire._devices");
pub static LOG: Module = Module::new("ferrywire._log");
pub static LOOPS: Module = Module::new("ferrywire._loops");
pub static STREAMS: Module = Module::new("ferrywire._streams");
pub static TENSORS: Module = Module::new("ferrywire._tensors");

impl Module {
    const fn new(name: &'static str) -> Self {
        Self { name, loaded: PyOnceLock::new() }
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyModule>> {
        let module = self.loaded.get_or_try_init(py, || py.import(self.name).map(Bound::unbind))?;
        Ok(module.bind(py))
    }
}

pub fn load(py: Python<'_>) -> PyResult<()> {
    [&ARRAYS, &DEVICES, &LOG, &LOOPS, &STREAMS, &TENSORS]
        .iter()
        .try_for_each(|module| module.get(py).map(drop))
}
