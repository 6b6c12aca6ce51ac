//! A tensor as its program describes it.

use std::fmt;
use std::ops::Range;

use super::layout::{Axis, Entry};
use crate::api::{RawMemory, Region};
use crate::error::{Error, Result};

/// Where a tensor lies in a larger one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    shape: Vec<u64>,
    start: Vec<u64>,
}

impl Shard {
    /// `shape` is the whole's, and `start` is the index in it of the tensor's first element.
    pub fn new(shape: &[u64], start: &[u64]) -> Self {
        Self { shape: shape.into(), start: start.into() }
    }

    /// The whole's shape.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The index in the whole of the tensor's first element.
    pub fn start(&self) -> &[u64] {
        &self.start
    }
}

/// One tensor, for [`Engine::register_tensors`](crate::Engine::register_tensors).
///
/// `dtype` is only compared with the peer's. Use NumPy's and PyTorch's names, such as
/// `"bfloat16"`, to match a Python peer.
#[must_use]
pub struct Tensor {
    pub(super) memory: RawMemory,
    pub(super) storage: Option<usize>,
    offset: u64,
    dtype: String,
    item_bytes: u64,
    shape: Vec<u64>,
    strides: Option<Vec<i64>>,
    shard: Option<Shard>,
}

impl Tensor {
    /// A row-major tensor whose first element is `offset` bytes into a region. The set keeps the
    /// memory alive, and is closed separately from the region.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) unless the region owns its memory, as it does after
    /// [`Engine::allocate`](crate::Engine::allocate) or
    /// [`Engine::register`](crate::Engine::register). Use [`from_raw`](Self::from_raw) then.
    pub fn in_region(
        region: &Region,
        offset: u64,
        dtype: &str,
        item_bytes: u64,
        shape: &[u64],
    ) -> Result<Self> {
        let memory = RawMemory::of_region(region, 0..region.len(), "Tensor::from_raw")?;
        // SAFETY: the memory's owner is the region's core, which owns it in turn.
        let tensor = unsafe { Self::from_raw(memory, offset, dtype, item_bytes, shape) };
        Ok(tensor.storage(region.as_ptr().addr()))
    }

    /// As [`in_region`](Self::in_region), in host or GPU memory that is given by address.
    ///
    /// # Safety
    /// As for [`Engine::register_raw`](crate::Engine::register_raw): the memory stays valid until
    /// the set is closed or, if it has an owner, while that lives.
    pub unsafe fn from_raw(
        memory: RawMemory,
        offset: u64,
        dtype: &str,
        item_bytes: u64,
        shape: &[u64],
    ) -> Self {
        let (dtype, shape) = (dtype.into(), shape.into());
        Self { memory, storage: None, offset, dtype, item_bytes, shape, strides: None, shard: None }
    }

    /// The bytes from one element to the next in each dimension, which may be 0 or negative.
    /// Peers can reach all bytes from its lowest element to its highest.
    pub fn strides(self, strides: &[i64]) -> Self {
        Self { strides: Some(strides.into()), ..self }
    }

    /// It is part of a larger tensor. Without this, it is whole.
    pub fn shard(self, shard: Shard) -> Self {
        Self { shard: Some(shard), ..self }
    }

    /// Names the allocation that it is a view of, by any number such as its address. Views of one
    /// allocation that follow each other share a region, which makes many small ones cheap.
    pub fn storage(self, id: usize) -> Self {
        Self { storage: Some(id), ..self }
    }

    /// Checks it. The entry's offset and the span of its elements are addresses.
    pub(super) fn describe(&self, name: String) -> Result<(Entry, Range<u64>)> {
        let Self { offset, item_bytes, ref shape, .. } = *self;
        let (whole, start) =
            self.shard.as_ref().map_or((shape, None), |it| (&it.shape, Some(&it.start)));
        let lengths = [Some(whole.len()), start.map(Vec::len), self.strides.as_ref().map(Vec::len)];
        if let Some(len) = lengths.into_iter().flatten().find(|&len| len != shape.len()) {
            return Err(Error::invalid(format!(
                "the tensor {name:?} has {} dimensions, but its shard or its strides have {len}",
                shape.len()
            )));
        }
        let mut row_major = item_bytes as i64;
        let axis = |index: usize| {
            let stride = self.strides.as_ref().map_or(row_major, |strides| strides[index]);
            row_major = row_major.wrapping_mul(shape[index] as i64);
            let start = start.map_or(0, |start| start[index]);
            Axis { whole: whole[index], start, len: shape[index], stride }
        };
        let mut axes: Vec<_> = (0..shape.len()).rev().map(axis).collect();
        axes.reverse();
        let entry = Entry { name, dtype: self.dtype.clone(), item_bytes, region: 0, offset, axes };

        let memory = self
            .memory
            .addresses()
            .map_err(|cause| entry.fault(&format!("is at fault: {cause}")))?;
        let span = entry.span_within(memory.end - memory.start)?;
        let offset = if span.is_empty() { 0 } else { memory.start + offset };
        Ok((Entry { offset, ..entry }, memory.start + span.start..memory.start + span.end))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("dtype", &self.dtype)
            .field("shape", &self.shape)
            .field("strides", &self.strides)
            .field("shard", &self.shard)
            .finish_non_exhaustive()
    }
}
