//! Files as regions, and transfers between them and this process's memory.

use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;

use ferrywire::{Access, FileOptions, FilePlan};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::engine::{Engine, Offer};
use crate::errors::{OrRaise, invalid, type_name};
use crate::integers::{Batch, is_int};
use crate::peer::Direction;
use crate::region::Region;
use crate::transfer::Transfer;
use crate::{streams, waiting};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// The keywords that say how a path is opened.
#[derive(Default, PartialEq)]
pub struct Opening {
    pub create: bool,
    pub direct: bool,
    pub sync: bool,
}

pub fn register(
    engine: &Bound<'_, Engine>,
    file: Any,
    (len, writable): (Option<u64>, bool),
    opening: Opening,
    offer: &Offer,
) -> PyResult<Region> {
    let (py, inner) = (engine.py(), &engine.get().inner);
    let region = if is_int(file) || file.hasattr("fileno")? {
        if opening != Opening::default() {
            return Err(invalid(
                "create, direct and sync are for a path; an open file has its flags",
            ));
        }
        // What Python has buffered would be missing, and would later overwrite what is stored.
        if file.hasattr("flush")? {
            file.call_method0("flush")?;
        }
        let fd = if is_int(file) { file.clone() } else { file.call_method0("fileno")? };
        of_descriptor(py, inner, (&offer.name, offer.access), fd.extract()?, len)?
    } else {
        let path = py.import("os")?.call_method1("fsdecode", (file,)).map_err(|_| {
            let kind = type_name(file);
            PyTypeError::new_err(format!(
                "file is a path, an open file or a descriptor, not {kind}"
            ))
        })?;
        let (path, Opening { create, direct, sync }) = (path.extract::<PathBuf>()?, opening);
        let options =
            FileOptions::new().read_only(!writable).create(create).direct(direct).sync(sync);
        let options = len.map_or(options, |len| options.size(len));
        waiting::detached(py, || inner.open_file(&offer.name, path, options, offer.access))?
    };
    Ok(Region::new(engine, region, false, offer, None))
}

pub fn of_descriptor(
    py: Python<'_>,
    engine: &ferrywire::Engine,
    (name, access): (&str, Access),
    fd: RawFd,
    len: Option<u64>,
) -> PyResult<ferrywire::Region> {
    if fd < 0 {
        return Err(invalid(format!("{fd} is no file descriptor")));
    }
    // SAFETY: the caller keeps it open for this call, which only duplicates it.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    waiting::detached(py, || engine.register_file(name, fd, len, access))
}

/// Starts a store, which is a write, or a load.
pub fn start(
    engine: &Bound<'_, Engine>,
    direction: Direction,
    (memory, file): (&Region, &Region),
    [memory_offsets, file_offsets, lengths]: [Any; 3],
    stream: Option<Any>,
) -> PyResult<Transfer> {
    let py = engine.py();
    let mut plan = FilePlan::new();
    if let Some(stream) = streams::chosen(py, memory.homes(), stream)? {
        // SAFETY: the plan serves one call, during which its caller or framework keeps the stream.
        unsafe { plan.set_stream(stream) };
    }
    let (inner, memory, file) = (&engine.get().inner, memory.inner()?, file.inner()?);
    let batch = Batch::new([
        (memory_offsets, "memory_offsets"),
        (file_offsets, "file_offsets"),
        (lengths, "lengths"),
    ])?;
    let started = py.detach(|| {
        plan.extend(&memory, &file, &batch.blocks()?)?;
        if direction == Direction::Write { inner.store_plan(&plan) } else { inner.load_plan(&plan) }
    });
    Ok(Transfer::new(py, engine.as_unbound(), started.or_raise()?))
}
