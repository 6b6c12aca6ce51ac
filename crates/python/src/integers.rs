//! Offsets, lengths and ids from ints, sequences and integer arrays.

use ferrywire::Block;
use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyInt, PyList, PySequence, PyString};
use pyo3::{ffi, intern};

use crate::errors::{invalid, type_name};
use crate::memory::dlpack;

#[inline]
pub fn is_int(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyInt>()
}

#[inline]
fn plain(object: &Bound<'_, PyAny>) -> Option<u64> {
    if !is_int(object) {
        return None;
    }
    let mut overflow = 0;
    // SAFETY: `object` is a live int, for which this call raises nothing.
    let value = unsafe { ffi::PyLong_AsLongLongAndOverflow(object.as_ptr(), &mut overflow) };
    // An overflow gives -1.
    u64::try_from(value).ok()
}

#[cold]
fn unusual(object: &Bound<'_, PyAny>, what: &str) -> PyResult<u64> {
    match object.extract::<u64>() {
        Ok(value) if !object.is_instance_of::<PyBool>() => Ok(value),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            let fault = if object.lt(0)? { "negative" } else { "too large" };
            Err(invalid(format!("{what} is {fault}: {object}")))
        }
        _ => Err(PyTypeError::new_err(format!("{what} takes integers, not {}", type_name(object)))),
    }
}

/// A number that is not negative. `what` names the argument in errors.
#[inline]
pub fn integer(object: &Bound<'_, PyAny>, what: &str) -> PyResult<u64> {
    plain(object).map_or_else(|| unusual(object, what), Ok)
}

/// Another library's integers in host memory.
struct Strided {
    address: *const u8,
    shape: Vec<u64>,
    /// In bytes.
    strides: Vec<isize>,
    /// Whether they are signed and how wide they are, if they are integers at all.
    element: Option<(bool, usize)>,
    swapped: bool,
}

impl Strided {
    fn of_buffer(buffer: &PyUntypedBuffer) -> Self {
        let format = buffer.format();
        let foreign: &[u8] = if cfg!(target_endian = "little") { b">!" } else { b"<" };
        Self {
            address: buffer.buf_ptr().cast_const().cast(),
            shape: buffer.shape().iter().map(|&extent| extent as u64).collect(),
            strides: buffer.strides().to_vec(),
            element: match ElementType::from_format(format) {
                _ if buffer.suboffsets().is_some() => None,
                ElementType::SignedInteger { .. } => Some((true, buffer.item_size())),
                ElementType::UnsignedInteger { .. } => Some((false, buffer.item_size())),
                _ => None,
            },
            swapped: format.to_bytes().first().is_some_and(|order| foreign.contains(order)),
        }
    }

    fn of_tensor(tensor: &dlpack::Import) -> Self {
        let width = tensor.bits as isize / 8;
        Self {
            address: tensor.address as *const u8,
            shape: tensor.shape.clone(),
            strides: tensor.strides.iter().map(|&stride| stride as isize * width).collect(),
            element: tensor.integer_sign.map(|signed| (signed, width as usize)),
            swapped: false,
        }
    }

    /// Appends `count` integers, `stride` bytes apart, as 64-bit patterns.
    ///
    /// # Safety
    /// They lie within the array, and its exporter is held.
    unsafe fn append(&self, start: isize, count: u64, stride: isize, out: &mut Vec<u64>) -> bool {
        macro_rules! read {
            ($type:ty) => {{
                let values = (0..count as isize).map(|index| {
                    let at = self.address.wrapping_offset(start + index * stride);
                    // SAFETY: the caller's promise.
                    unsafe { at.cast::<$type>().read_unaligned() }
                });
                if self.swapped {
                    out.extend(values.map(|value| value.swap_bytes() as u64));
                } else {
                    out.extend(values.map(|value| value as u64));
                }
            }};
        }
        match self.element {
            Some((_, 8)) => read!(i64),
            Some((true, 4)) => read!(i32),
            Some((false, 4)) => read!(u32),
            Some((true, 2)) => read!(i16),
            Some((false, 2)) => read!(u16),
            Some((true, 1)) => read!(i8),
            Some((false, 1)) => read!(u8),
            _ => return count == 0,
        }
        true
    }

    /// The integers in row order, and the shape.
    ///
    /// # Safety
    /// The array's exporter is held.
    unsafe fn read(self, what: &str, dimensions: usize) -> PyResult<(Vec<u64>, Vec<u64>)> {
        let (rows, row_stride, count, stride) = match (&self.shape[..], &self.strides[..]) {
            ([], _) if dimensions == 1 => (1, 0, 1, 0),
            (&[count], &[stride]) if dimensions == 1 => (1, 0, count, stride),
            (&[rows, count], &[outer, inner]) if dimensions == 2 => (rows, outer, count, inner),
            (shape, _) => {
                let message =
                    format!("{what} has shape {shape:?}; it takes a {dimensions}-D array");
                return Err(invalid(message));
            }
        };
        let mut values = room_for(rows.saturating_mul(count), what)?;
        for row in 0..rows as isize {
            // SAFETY: the exporter gave this shape and these strides.
            if !unsafe { self.append(row * row_stride, count, stride, &mut values) } {
                return Err(PyTypeError::new_err(format!("{what} is not an array of integers")));
            }
        }
        let signed = self.element.is_some_and(|(signed, _)| signed);
        if signed && (values.iter().fold(0, |all, value| all | value) as i64) < 0 {
            let at = values.iter().position(|&value| (value as i64) < 0).unwrap_or_default();
            return Err(invalid(format!("{what}[{at}] is negative: {}", values[at] as i64)));
        }
        Ok((values, self.shape))
    }
}

/// A broadcast array or a range can claim more items than memory holds.
fn room_for(count: u64, what: &str) -> PyResult<Vec<u64>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(count as usize);
    reserved.map(|()| values).map_err(|_| invalid(format!("{what} has too many items: {count}")))
}

/// The integers and shape of an array, or `None` if `object` is no array.
pub fn array(
    object: &Bound<'_, PyAny>,
    what: &str,
    dimensions: usize,
) -> PyResult<Option<(Vec<u64>, Vec<u64>)>> {
    // SAFETY: `object` is live.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
        // PyO3 refuses a buffer without dimensions: a NumPy scalar, which converts as an int does.
        let Ok(buffer) = PyUntypedBuffer::get(object) else { return Ok(None) };
        // SAFETY: `buffer` is held.
        unsafe { Strided::of_buffer(&buffer).read(what, dimensions) }.map(Some)
    } else if object.hasattr(intern!(object.py(), "__dlpack__"))? {
        let tensor = dlpack::Import::new(object)?;
        if !tensor.is_on_host() {
            return Err(invalid(format!("{what} is on a GPU; pass a tensor in host memory")));
        }
        // SAFETY: `tensor` holds the capsule.
        unsafe { Strided::of_tensor(&tensor).read(what, dimensions) }.map(Some)
    } else {
        Ok(None)
    }
}

/// One argument of a batch.
pub enum Column {
    /// The same for every block.
    One(u64),
    Many(Vec<u64>),
}

impl Column {
    pub fn new(object: &Bound<'_, PyAny>, what: &str) -> PyResult<Self> {
        if let Some(value) = plain(object) {
            Ok(Self::One(value))
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            Self::of_items(list.iter().map(Ok), list.len(), what)
        } else if object.is_instance_of::<PyString>()
            || object.is_instance_of::<PyBytes>()
            || object.is_instance_of::<PyByteArray>()
        {
            unusual(object, what).map(Self::One)
        } else if let Some((values, shape)) = array(object, what, 1)? {
            Ok(if shape.is_empty() { Self::One(values[0]) } else { Self::Many(values) })
        } else if object.cast::<PySequence>().is_ok() {
            Self::of_items(object.try_iter()?, object.len()?, what)
        } else {
            unusual(object, what).map(Self::One)
        }
    }

    fn of_items<'py>(
        items: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
        count: usize,
        what: &str,
    ) -> PyResult<Self> {
        let mut values = room_for(count as u64, what)?;
        for item in items {
            let item = item?;
            values.push(match plain(&item) {
                Some(value) => value,
                None => unusual(&item, &format!("{what}[{}]", values.len()))?,
            });
        }
        Ok(Self::Many(values))
    }

    pub fn as_slice(&self) -> &[u64] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Many(values) => values,
        }
    }

    pub fn into_vec(self) -> Vec<u64> {
        match self {
            Self::One(value) => vec![value],
            Self::Many(values) => values,
        }
    }

    #[inline]
    fn get(&self, index: usize) -> u64 {
        match self {
            Self::One(value) => *value,
            Self::Many(values) => values[index],
        }
    }
}

/// The local side, the remote side and the lengths of a batch, of matching sizes.
pub struct Batch {
    columns: [Column; 3],
    count: usize,
}

impl Batch {
    pub fn new(arguments: [(&Bound<'_, PyAny>, &str); 3]) -> PyResult<Self> {
        let column = |index: usize| Column::new(arguments[index].0, arguments[index].1);
        let columns = [column(0)?, column(1)?, column(2)?];
        let mut sizes =
            columns.iter().zip(arguments).filter_map(|(column, (_, what))| match column {
                Column::One(_) => None,
                Column::Many(values) => Some((values.len(), what)),
            });
        let (count, first) = sizes.next().unwrap_or((1, ""));
        if let Some((other, what)) = sizes.find(|&(other, _)| other != count) {
            return Err(invalid(format!("{first} has {count} items, but {what} has {other}")));
        }
        Ok(Self { columns, count })
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Block> {
        let [local, remote, len] = &self.columns;
        (0..self.count).map(|at| Block::new(local.get(at), remote.get(at), len.get(at)))
    }

    pub fn blocks(&self) -> ferrywire::Result<Vec<Block>> {
        let mut blocks = Vec::new();
        let no_room = |_| ferrywire::Error::out_of_memory(format!("{} blocks", self.count));
        blocks.try_reserve_exact(self.count).map_err(no_room)?;
        blocks.extend(self.iter());
        Ok(blocks)
    }
}
