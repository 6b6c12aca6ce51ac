//! DLPack capsules, in and out. The layouts are those of `dlpack.h`, version 1.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use ferrywire::Vendor;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::errors::{invalid, type_name};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const SUBBYTE_PADDED: u64 = 4;

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

#[repr(C)]
#[derive(Clone, Copy)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Legacy)>,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

/// What a capsule of this name holds, if it has that name.
///
/// # Safety
/// `capsule` is a live object, and the GIL is held.
unsafe fn contents<T>(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: the caller's promise. A valid capsule's pointer comes without an exception.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

/// Another library's tensor.
pub struct Import<'py> {
    /// Left unconsumed, so that it keeps the tensor alive and its own destructor releases it.
    pub capsule: Bound<'py, PyAny>,
    pub address: usize,
    pub shape: Vec<u64>,
    /// In elements.
    pub strides: Vec<i64>,
    /// Of one element.
    pub bits: u64,
    /// The element's type code, and the bits and number of its lanes.
    pub element: (u8, u8, u16),
    /// For integers, whether they are signed.
    pub integer_sign: Option<bool>,
    pub read_only: bool,
    device_type: i32,
}

fn request<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, keywords) = (object.py(), PyDict::new(object.py()));
    // The producer then puts its work ahead of the default stream's, which transfers follow.
    keywords.set_item("stream", py.None())?;
    keywords.set_item("max_version", (1, 3))?;
    keywords.set_item("copy", false)?;
    let method = object.getattr(intern!(py, "__dlpack__"))?;
    let capsule = match method.call((), Some(&keywords)) {
        // A producer from before version 1 refuses these keywords.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => method.call0(),
        outcome => outcome,
    };
    capsule.map_err(|error| match error.is_instance_of::<PyBufferError>(py) {
        true => {
            invalid(format!("this {} cannot be shared: {}", type_name(object), error.value(py)))
        }
        false => error,
    })
}

impl<'py> Import<'py> {
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let capsule = request(object)?;
        // SAFETY: by the protocol, a capsule with either name points to that structure, which
        // lives as long as the capsule. Only the version is read before it is known to be 1.
        let (tensor, flags) = unsafe {
            if let Some(managed) = contents::<Versioned>(capsule.as_ptr(), VERSIONED) {
                match (*managed).major {
                    1 => ((*managed).tensor, (*managed).flags),
                    major => {
                        return Err(invalid(format!("DLPack version {major} is not supported")));
                    }
                }
            } else if let Some(managed) = contents::<Legacy>(capsule.as_ptr(), LEGACY) {
                ((*managed).tensor, 0)
            } else {
                return Err(PyTypeError::new_err("__dlpack__ did not return a DLPack capsule"));
            }
        };
        if flags & IS_COPIED != 0 {
            return Err(invalid(format!("this {} exports only copies", type_name(object))));
        }
        let device_type = tensor.device_type;
        if ![CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED].contains(&device_type) {
            let message =
                format!("DLPack device type {device_type} is not host, CUDA or ROCm memory");
            return Err(invalid(message));
        }
        let list = |pointer: *const i64| match usize::try_from(tensor.ndim) {
            // SAFETY: the producer's shape and strides have `ndim` items where they are not null.
            Ok(len) if !pointer.is_null() => unsafe { std::slice::from_raw_parts(pointer, len) },
            _ => &[],
        };
        let shape: Vec<u64> = list(tensor.shape).iter().map(|&extent| extent as u64).collect();
        let strides = match list(tensor.strides) {
            [] => super::row_major(&shape, 1),
            given => given.to_vec(),
        };
        let bits = u64::from(tensor.bits) * u64::from(tensor.lanes);
        let is_integer = tensor.code <= UNSIGNED && tensor.lanes == 1;
        Ok(Self {
            capsule,
            address: tensor.data as usize + tensor.byte_offset as usize,
            shape,
            strides,
            bits: if flags & SUBBYTE_PADDED == 0 { bits } else { bits.next_multiple_of(8) },
            element: (tensor.code, tensor.bits, tensor.lanes),
            integer_sign: is_integer.then_some(tensor.code == SIGNED),
            read_only: flags & READ_ONLY != 0,
            device_type,
        })
    }

    pub fn is_on_host(&self) -> bool {
        [CPU, CUDA_HOST, ROCM_HOST].contains(&self.device_type)
    }

    /// Whether the CPU would fault on it. Managed memory is neither this nor on the host.
    pub fn is_on_device(&self) -> bool {
        [CUDA, ROCM].contains(&self.device_type)
    }
}

/// An exported region. It holds no Python object, so a consumer may delete it without the GIL.
#[repr(C)]
struct Export<Header> {
    header: Header,
    /// The shape, then the stride.
    layout: Box<[i64; 2]>,
    region: ferrywire::Region,
}

unsafe extern "C" fn delete<Header>(header: *mut Header) {
    // SAFETY: the header is the first field of a boxed export, and is deleted once.
    drop(unsafe { Box::from_raw(header.cast::<Export<Header>>()) });
}

/// A consumer renames the capsule and deletes the tensor itself.
unsafe extern "C" fn delete_unconsumed(capsule: *mut ffi::PyObject) {
    // SAFETY: the interpreter passes a capsule that `export` made, with the GIL held.
    unsafe {
        if let Some(header) = contents::<Versioned>(capsule, VERSIONED) {
            delete(header);
        } else if let Some(header) = contents::<Legacy>(capsule, LEGACY) {
            delete(header);
        }
    }
}

/// The type and number of the device that a region is on.
pub fn device_of(region: &ferrywire::Region) -> (i32, i32) {
    match region.gpu() {
        None => (CPU, 0),
        Some((vendor, gpu)) => (if vendor == Vendor::Amd { ROCM } else { CUDA }, gpu as i32),
    }
}

pub fn export(
    py: Python<'_>,
    region: ferrywire::Region,
    versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let layout = Box::new([region.len() as i64, 1]);
    let (device_type, device_id) = device_of(&region);
    let tensor = Tensor {
        data: region.as_ptr().cast(),
        device_type,
        device_id,
        ndim: 1,
        code: UNSIGNED,
        bits: 8,
        lanes: 1,
        shape: &layout[0],
        strides: &layout[1],
        byte_offset: 0,
    };
    let context = null_mut();
    let (pointer, name) = if versioned {
        let header =
            Versioned { major: 1, minor: 0, context, deleter: Some(delete), flags: 0, tensor };
        (Box::into_raw(Box::new(Export { header, layout, region })).cast(), VERSIONED)
    } else {
        let header = Legacy { tensor, context, deleter: Some(delete) };
        (Box::into_raw(Box::new(Export { header, layout, region })).cast(), LEGACY)
    };
    // SAFETY: the name is static, and the destructor suits what the pointer points to.
    unsafe {
        let capsule = ffi::PyCapsule_New(pointer, name.as_ptr(), Some(delete_unconsumed));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}
