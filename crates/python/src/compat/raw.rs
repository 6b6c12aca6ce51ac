//! Mooncake's calls on raw addresses and streams.

use ferrywire_sys::Move;
use ferrywire_sys::checked_copy::{self, Suspect};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{OrRaise, invalid};
use crate::integers::integer;
use crate::peer::bytes_of;
use crate::streams::cannot_wait;

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

fn range(address: Any, length: Any) -> PyResult<(usize, usize)> {
    let (address, len) = (integer(address, "the address")?, integer(length, "the length")?);
    if address.checked_add(len).is_none_or(|end| end > isize::MAX as u64) {
        return Err(invalid(format!("{len} bytes at {address:#x} are outside any memory")));
    }
    Ok((address as usize, len as usize))
}

/// Copies to host memory. A bad address is an error, and no crash.
#[pyfunction]
fn write_address(py: Python<'_>, address: Any, data: Any, length: Any) -> PyResult<()> {
    let (data, (to, len)) = (bytes_of(data, "the data")?, range(address, length)?);
    if len > data.len() {
        return Err(invalid(format!("the length is {len}, but the data has {}", data.len())));
    }
    let one = std::iter::once(Move { from: data.as_ptr().addr(), to, len });
    // SAFETY: the kernel checks the address, and the caller owns what is there.
    py.detach(|| unsafe { checked_copy::copy(one, Suspect::Destination) })
        .map_err(|_| invalid(format!("{len} bytes at {to:#x} are not writable host memory")))
}

/// Copies from host memory. A bad address is an error, and no crash.
#[pyfunction]
fn read_address<'py>(py: Python<'py>, address: Any, length: Any) -> PyResult<Bound<'py, PyBytes>> {
    let (from, len) = range(address, length)?;
    PyBytes::new_with(py, len, |bytes| {
        let one = std::iter::once(Move { from, to: bytes.as_mut_ptr().addr(), len });
        // SAFETY: the destination is the new object's, which nothing else has seen.
        py.detach(|| unsafe { checked_copy::copy(one, Suspect::Source) })
            .map_err(|_| invalid(format!("{len} bytes at {from:#x} are not readable host memory")))
    })
}

#[pyfunction]
fn wait_for_stream(py: Python<'_>, stream: Any) -> PyResult<()> {
    let stream = integer(stream, "the stream")? as usize;
    py.detach(|| ferrywire_gpu::wait_for_stream(stream).map_err(cannot_wait)).or_raise()
}

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_address, module)?)?;
    module.add_function(wrap_pyfunction!(wait_for_stream, module)?)?;
    module.add_function(wrap_pyfunction!(write_address, module)?)
}
