//! Finds the memory of a caller's object, and keeps it alive and in place.

pub mod dlpack;
pub mod dtype;

use std::sync::Arc;

use ferrywire::{Access, Error, ErrorKind, RawMemory, Tensor};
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
    /// Of its lowest byte. It has `len` bytes up to its highest.
    address: usize,
    len: u64,
    pub shape: Vec<u64>,
    elements: Elements,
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

/// How an array's elements lie in its memory.
struct Elements {
    /// Of one element.
    bits: u64,
    /// In bytes. `None` if the array is C-contiguous.
    strides: Option<Vec<i64>>,
    /// From the lowest byte to the first element.
    offset: u64,
}

impl Elements {
    /// `strides` are in bytes, or empty for a C-contiguous array. Also gives the bytes it spans.
    fn new(shape: &[u64], strides: &[i64], bits: u64) -> PyResult<(Self, u64)> {
        let overflow = || invalid("the array's size overflows");
        let width = bits.div_ceil(8);
        let mut axes = shape.iter().zip(strides).zip(row_major(shape, width as i64));
        if shape.contains(&0) || axes.all(|((&extent, &is), should)| extent == 1 || is == should) {
            let all = shape.iter().try_fold(bits, |bits, &extent| bits.checked_mul(extent));
            let len = all.ok_or_else(overflow)?.div_ceil(8);
            return Ok((Self { bits, strides: None, offset: 0 }, len));
        }
        let (mut offset, mut len) = (0, width);
        for (&extent, &stride) in shape.iter().zip(strides) {
            let reach = stride.unsigned_abs().checked_mul(extent - 1).ok_or_else(overflow)?;
            len = len.checked_add(reach).ok_or_else(overflow)?;
            offset += if stride < 0 { reach } else { 0 };
        }
        Ok((Self { bits, strides: Some(strides.into()), offset }, len))
    }
}

impl Pinned {
    /// `first` is the address of the first element. The rest is as for [`Elements::new`].
    fn bare(
        first: usize,
        (shape, strides, bits): (Vec<u64>, &[i64], u64),
        dtype: String,
        read_only: bool,
    ) -> PyResult<Self> {
        let (elements, len) = Elements::new(&shape, strides, bits)?;
        let address = first.wrapping_sub(elements.offset as usize);
        Ok(Self {
            address,
            len,
            shape,
            elements,
            dtype,
            read_only,
            current_stream: None,
            owner: None,
        })
    }

    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let pinned = Self::strided(object)?;
        if pinned.elements.strides.is_some() {
            return Err(invalid(
                "the array is not C-contiguous, and a copy of it would not be the caller's memory",
            ));
        }
        Ok(pinned)
    }

    pub fn strided(object: &Bound<'_, PyAny>) -> PyResult<Self> {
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
        Self::bare(address, (vec![len], &[], 8), "uint8".into(), !writable)
    }

    fn of_view(view: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let format: String = view.getattr("format")?.extract()?;
        // Field names stand between colons.
        if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
            return Err(PyTypeError::new_err("an array of Python objects cannot be shared"));
        }
        if view.getattr("suboffsets")?.is_truthy()? {
            return Err(invalid("an array of pointers to its rows cannot be shared"));
        }
        let shape: Vec<u64> = view.getattr("shape")?.extract()?;
        let flat = if shape.is_empty() {
            view.call_method1("cast", ("B",))?
        } else {
            view.clone().into_any()
        };
        let buffer = PyUntypedBuffer::get(&flat)?;
        let width: usize = view.getattr("itemsize")?.extract()?;
        let strides: Vec<i64> = view.getattr("strides")?.extract()?;
        let (layout, dtype) =
            ((shape, &*strides, width as u64 * 8), dtype::of_format(&format, width));
        Self::bare(buffer.buf_ptr() as usize, layout, dtype, buffer.readonly())
    }

    fn of_tensor<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Self, Bound<'py, PyAny>)> {
        let tensor = dlpack::Import::new(object)?;
        let (code, bits, lanes) = tensor.element;
        let (dtype, needs_driver) = (dtype::of_dlpack(code, bits, lanes), tensor.is_on_device());
        let dlpack::Import { capsule, address, shape, mut strides, bits, read_only, .. } = tensor;
        strides
            .iter_mut()
            .for_each(|stride| *stride = stride.wrapping_mul(bits.div_ceil(8) as i64));
        let pinned = Self::bare(address, (shape, &strides, bits), dtype, read_only)?;
        if !is_on_device(object.py(), pinned.address, pinned.len)? && needs_driver && pinned.len > 0
        {
            let message = "the tensor is on a GPU, but no CUDA or HIP driver library knows it";
            return Err(exception(ErrorKind::Unsupported, message));
        }
        Ok((pinned, capsule))
    }

    fn of_cuda_array(interface: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (address, read_only): (usize, bool) = interface.get_item("data")?.extract()?;
        let shape: Vec<u64> = interface.get_item("shape")?.extract()?;
        let code: String = interface.get_item("typestr")?.extract()?;
        let width = code.get(2..).and_then(|digits| digits.parse::<u32>().ok());
        let width = width.ok_or_else(|| invalid(format!("the typestr {code:?} gives no size")))?;
        let strides: Option<Vec<i64>> = interface.call_method1("get", ("strides",))?.extract()?;
        let strides = strides.unwrap_or_default();
        let dtype = dtype::of_typestr(&code, width as usize);
        let mut pinned =
            Self::bare(address, (shape, &strides, u64::from(width) * 8), dtype, read_only)?;
        // The interface also serves pinned and managed memory, which the CPU can reach.
        pinned.read_only |= Self::at_address(interface.py(), pinned.address, pinned.len)?.read_only;
        Ok(pinned)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn into_tensor(mut self) -> PyResult<Tensor> {
        let (dtype, shape) = (std::mem::take(&mut self.dtype), std::mem::take(&mut self.shape));
        let (Elements { bits, offset, .. }, strides) =
            (&self.elements, self.elements.strides.clone());
        if !bits.is_multiple_of(8) {
            return Err(invalid(format!(
                "an element of {dtype} is part of a byte; view it as uint8"
            )));
        }
        let (offset, item_bytes) = (*offset, bits / 8);
        // SAFETY: the memory's owner keeps it alive and in place.
        let tensor =
            unsafe { Tensor::from_raw(self.into_raw(), offset, &dtype, item_bytes, &shape) };
        Ok(if let Some(strides) = strides { tensor.strides(&strides) } else { tensor })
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
