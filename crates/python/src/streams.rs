//! The GPU stream that a transfer starts behind. `ferrywire._streams` knows the frameworks.

use std::sync::Arc;

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_gpu::Event;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};

use crate::errors::OrRaise;
use crate::modules;

/// A Python function that gives a framework's current stream on the GPU with a given number, or
/// a tuple of several frameworks'.
pub type CurrentStream = Arc<Py<PyAny>>;

/// A GPU that a registration has memory on.
pub struct Home {
    gpu: usize,
    /// An address on that GPU, by which its driver is found.
    address: usize,
    current_stream: CurrentStream,
}

/// The distinct homes of a registration's arrays. Host memory has none.
pub fn homes<'a>(
    arrays: impl IntoIterator<Item = (&'a ferrywire::Region, Option<CurrentStream>)>,
) -> Vec<Home> {
    let mut homes: Vec<Home> = Vec::new();
    for (region, current_stream) in arrays {
        if let (Some((_, gpu)), Some(current_stream)) = (region.gpu(), current_stream)
            && !homes.iter().any(|it| it.gpu == gpu && it.current_stream.is(&*current_stream))
        {
            homes.push(Home { gpu, address: region.as_ptr().addr(), current_stream });
        }
    }
    homes
}

/// For memory that no framework owns.
pub fn of_allocation(py: Python<'_>) -> PyResult<CurrentStream> {
    Ok(Arc::new(modules::STREAMS.get(py)?.getattr("of_any_framework")?.unbind()))
}

/// A handle on `peer` that orders transfers as the argument `stream` says, or `None` for no order.
#[inline]
pub fn behind(
    py: Python<'_>,
    peer: &ferrywire::Peer,
    homes: &[Home],
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Option<ferrywire::Peer>> {
    // SAFETY: the handle serves one call, during which its caller or framework keeps the stream.
    Ok(chosen(py, homes, stream)?.map(|stream| unsafe { peer.behind(stream) }))
}

/// Waits for the work on the stream that the argument `stream` stands for.
pub fn finish(py: Python<'_>, homes: &[Home], stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
    let Some(stream) = chosen(py, homes, stream)? else { return Ok(()) };
    py.detach(|| homes.iter().try_for_each(|home| wait_for(home.address, &[stream]))).or_raise()
}

/// The stream that the argument `stream` stands for.
#[inline]
pub fn chosen(
    py: Python<'_>,
    homes: &[Home],
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Option<usize>> {
    Ok(match stream {
        None if homes.is_empty() => None,
        None => current(py, homes)?,
        Some(given) if given.is(&*PyBool::new(py, false)) => None,
        Some(given) => {
            let streams = modules::STREAMS.get(py)?;
            Some(streams.call_method1(intern!(py, "handle_of"), (given,))?.extract()?)
        }
    })
}

fn current(py: Python<'_>, homes: &[Home]) -> PyResult<Option<usize>> {
    let mut first = None;
    for home in homes {
        let mut follow = |stream: &Bound<'_, PyAny>| -> PyResult<()> {
            let stream: usize = stream.extract()?;
            // A transfer follows one stream, so this thread waits for any others.
            if *first.get_or_insert(stream) != stream {
                py.detach(|| wait_for(home.address, &[stream])).or_raise()?;
            }
            Ok(())
        };
        let found = home.current_stream.bind(py).call1((home.gpu,))?;
        match found.cast::<PyTuple>() {
            Ok(streams) => streams.iter().try_for_each(|stream| follow(&stream))?,
            Err(_) => follow(&found)?,
        }
    }
    Ok(first)
}

/// Waits for the work that is queued on `streams` of the GPU that holds `address`.
pub fn wait_for(address: usize, streams: &[usize]) -> Result<()> {
    let mut marks = Marks::default();
    marks.add(address, streams)?;
    marks.wait()
}

/// Points in GPU streams, which any thread may wait for. An idle stream leaves none.
#[derive(Default)]
pub struct Marks(Vec<Box<dyn Event>>);

impl Marks {
    /// Marks the work that is queued on `streams` of the GPU that holds `address`.
    pub fn add(&mut self, address: usize, streams: &[usize]) -> Result<()> {
        if let Some(device) = ferrywire_gpu::locate_unchecked(address, 1).map_err(cannot_wait)? {
            for &stream in streams {
                self.0.extend(device.record(stream).map_err(cannot_wait)?);
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn wait(self) -> Result<()> {
        self.0.iter().try_for_each(|event| event.wait()).map_err(cannot_wait)
    }
}

pub fn cannot_wait(cause: ferrywire_sys::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot wait for a GPU stream: {cause}"))
}
