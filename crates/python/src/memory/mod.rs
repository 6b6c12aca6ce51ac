//! Finds the memory of a caller's object, and keeps it alive and in place.

pub mod dlpack;
pub mod dtype;

use std::sync::Arc;

use ferrywire::{Access, Error, ErrorKind, RawMemory};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::deferred::Owner;
use crate::engine::Offer;
use crate::errors::{exception, invalid, type_name};
use crate::streams::CurrentStream;
use crate::{modules, waiting};

pub struct Pinned {
    address: usize,
    len: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub read_only: bool,
    /// `None` for memory that is known only by its address.
    pub current_stream: Option<CurrentStream>,
    owner: Option<Owner>,
}

/// The strides of a C-ordered array whose elements are `width` apart.
fn row_major(shape: &[u64], width: i64) -> Vec<i64> {
    let mut strides = vec![width; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as i64);
    }
    strides
}

fn not_contiguous() -> PyErr {
    invalid("the array is not C-contiguous, and a copy of it would not be the caller's memory")
}

/// The size in bytes of a contiguous array, whose strides count `width` for an element.
fn contiguous_len(shape: &[u64], strides: &[i64], width: i64, bits: u64) -> PyResult<u64> {
    let expected = row_major(shape, width);
    let mut axes = shape.iter().zip(strides).zip(&expected);
    if !shape.contains(&0) && axes.any(|((&extent, is), should)| extent > 1 && is != should) {
        return Err(not_contiguous());
    }
    let bits = shape.iter().try_fold(bits, |bits, &extent| bits.checked_mul(extent));
    bits.map(|bits| bits.div_ceil(8)).ok_or_else(|| invalid("the array's size overflows"))
}

impl Pinned {
    fn bare(address: usize, len: u64, shape: Vec<u64>, dtype: String, read_only: bool) -> Self {
        Self { address, len, shape, dtype, read_only, current_stream: None, owner: None }
    }

    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let (source, dtype, hold): (Bound<'_, PyAny>, Option<String>, Bound<'_, PyAny>) =
            modules::ARRAYS.get(py)?.call_method1("prepare", (object,))?.extract()?;
        // SAFETY: `source` is live.
        let has_buffer = unsafe { pyo3::ffi::PyObject_CheckBuffer(source.as_ptr()) } != 0;
        let (mut pinned, export) = match has_buffer.then(|| PyMemoryView::from(&source)) {
            Some(Ok(view)) => (Self::of_view(&view)?, view.into_any()),
            // An array on a GPU may have the buffer slot, and refuse.
            _ if source.hasattr("__dlpack__")? => Self::of_tensor(&source)?,
            _ if source.hasattr("__cuda_array_interface__")? => {
                (Self::of_cuda_array(&source.getattr("__cuda_array_interface__")?)?, source.clone())
            }
            Some(Err(refusal)) => return Err(refusal),
            None => {
                return Err(PyTypeError::new_err(format!(
                    "a {} offers neither the buffer protocol nor DLPack",
                    type_name(object)
                )));
            }
        };
        hold.call_method1("keep", (export,))?;
        let current_stream = modules::STREAMS.get(py)?.call_method1("of_array", (object, &hold))?;
        pinned.current_stream = Some(Arc::new(current_stream.unbind()));
        pinned.owner = Some(Owner::new(hold.unbind()));
        if let Some(dtype) = dtype {
            pinned.dtype = dtype;
        }
        Ok(pinned)
    }

    /// Memory that the caller keeps valid, as the drop-ins' callers do.
    pub fn at_address(py: Python<'_>, address: usize, len: u64) -> PyResult<Self> {
        let writable = is_on_device(py, address, len)?
            || waiting::detached(py, || ferrywire::inspect_host_memory(address, len))?.is_writable;
        Ok(Self::bare(address, len, vec![len], "uint8".into(), !writable))
    }

    fn of_view(view: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let format: String = view.getattr("format")?.extract()?;
        // Field names stand between colons.
        if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
            return Err(PyTypeError::new_err("an array of Python objects cannot be shared"));
        }
        if !view.getattr("c_contiguous")?.is_truthy()? {
            return Err(not_contiguous());
        }
        let shape: Vec<u64> = view.getattr("shape")?.extract()?;
        let flat = if shape.is_empty() {
            view.call_method1("cast", ("B",))?
        } else {
            view.clone().into_any()
        };
        let buffer = PyUntypedBuffer::get(&flat)?;
        let (address, len) = (buffer.buf_ptr() as usize, buffer.len_bytes() as u64);
        let dtype = dtype::of_format(&format, view.getattr("itemsize")?.extract()?);
        Ok(Self::bare(address, len, shape, dtype, buffer.readonly()))
    }

    fn of_tensor<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Self, Bound<'py, PyAny>)> {
        let tensor = dlpack::Import::new(object)?;
        let len = contiguous_len(&tensor.shape, &tensor.strides, 1, tensor.bits)?;
        let needs_driver = tensor.is_on_device() && len > 0;
        let (code, bits, lanes) = tensor.element;
        let dtype = dtype::of_dlpack(code, bits, lanes);
        let dlpack::Import { capsule, address, shape, read_only, .. } = tensor;
        if !is_on_device(object.py(), address, len)? && needs_driver {
            let message = "the tensor is on a GPU, but no CUDA or HIP driver library knows it";
            return Err(exception(ErrorKind::Unsupported, message));
        }
        Ok((Self::bare(address, len, shape, dtype, read_only), capsule))
    }

    fn of_cuda_array(interface: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (address, read_only): (usize, bool) = interface.get_item("data")?.extract()?;
        let shape: Vec<u64> = interface.get_item("shape")?.extract()?;
        let code: String = interface.get_item("typestr")?.extract()?;
        let width = code.get(2..).and_then(|digits| digits.parse::<u32>().ok());
        let width = width.ok_or_else(|| invalid(format!("the typestr {code:?} gives no size")))?;
        let strides: Option<Vec<i64>> = interface.call_method1("get", ("strides",))?.extract()?;
        let strides = strides.unwrap_or_default();
        let len = contiguous_len(&shape, &strides, width.into(), u64::from(width) * 8)?;
        // The interface also serves pinned and managed memory, which the CPU can reach.
        let found = Self::at_address(interface.py(), address, len)?;
        let dtype = dtype::of_typestr(&code, width as usize);
        Ok(Self { shape, dtype, read_only: found.read_only || read_only, ..found })
    }

    pub fn check_writable(&self, offer: &Offer) -> PyResult<()> {
        if offer.access == Access::ReadWrite && self.read_only {
            let name = &offer.name;
            return Err(invalid(format!(
                "the memory for {name:?} is read-only: register it with writable=False"
            )));
        }
        Ok(())
    }

    pub fn into_raw(self) -> RawMemory {
        let mut memory = RawMemory::new(self.address as *mut u8, self.len);
        if self.read_only {
            memory = memory.read_only();
        }
        if let Some(owner) = self.owner {
            memory = memory.owner(Box::new(owner));
        }
        memory
    }
}

fn is_on_device(py: Python<'_>, address: usize, len: u64) -> PyResult<bool> {
    waiting::detached(py, || match ferrywire_gpu::locate(address, len) {
        Ok(device) => Ok(device.is_some()),
        Err(cause) => Err(Error::new(ErrorKind::Invalid, cause.to_string())),
    })
}
