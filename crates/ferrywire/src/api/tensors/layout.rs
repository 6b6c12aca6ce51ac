//! What a set tells its peers: where each tensor lies in memory, and in the whole.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::limits::{MAX_AXES, MAX_DESCRIPTION};
use crate::wire::control::encode;

/// Sizes stay below this, so that no sum of a few of them overflows.
const MOST_BYTES: u64 = 1 << 56;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Part of the names of the set's regions.
    pub serial: u64,
    /// The size of each.
    pub regions: Vec<u64>,
    pub tensors: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub dtype: String,
    pub item_bytes: u64,
    /// Where its first element is. An empty tensor is nowhere.
    pub region: u32,
    pub offset: u64,
    pub axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    /// The whole tensor's size, and the stretch of it that this one holds.
    pub whole: u64,
    pub start: u64,
    pub len: u64,
    /// In bytes.
    pub stride: i64,
}

pub fn description_name(set: &str) -> String {
    format!("{set}#tensors")
}

impl Layout {
    pub fn region_name(&self, set: &str, index: usize) -> String {
        format!("{set}#{:x}.{index:x}", self.serial)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = encode(self);
        check_description_size(bytes.len() as u64).map(|()| bytes)
    }

    /// What this accepts lies within its regions.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let layout: Self = postcard::from_bytes(bytes)
            .map_err(|_| Error::invalid("it is no description of tensors"))?;
        for entry in &layout.tensors {
            let size = layout.regions.get(entry.region as usize);
            entry.span_within(size.copied().unwrap_or(0))?;
        }
        layout.check_names().map(|()| layout)
    }

    pub fn check_names(&self) -> Result<()> {
        let mut seen = HashSet::with_capacity(self.tensors.len());
        let twice = self.tensors.iter().find(|entry| !seen.insert(&entry.name));
        twice.map_or(Ok(()), |entry| Err(entry.fault("is given twice")))
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.iter().map(|entry| entry.name.as_str())
    }

    /// The bytes of all its tensors, tied ones each time.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().filter_map(Entry::bytes).fold(0, u64::saturating_add)
    }
}

pub fn check_description_size(len: u64) -> Result<()> {
    if len <= MAX_DESCRIPTION {
        return Ok(());
    }
    let most = MAX_DESCRIPTION >> 20;
    Err(Error::invalid(format!(
        "the tensors' names and shapes take {len} bytes, and a set has at most {most} MiB of them"
    )))
}

impl Entry {
    pub fn is_empty(&self) -> bool {
        self.axes.iter().any(|axis| axis.len == 0)
    }

    fn bytes(&self) -> Option<u64> {
        let first = if self.is_empty() { 0 } else { self.item_bytes };
        self.axes.iter().try_fold(first, |bytes, axis| bytes.checked_mul(axis.len))
    }

    pub fn sizes(&self, of: impl Fn(&Axis) -> u64) -> Vec<u64> {
        self.axes.iter().map(of).collect()
    }

    /// Checks it, and gives the bytes from its lowest element to its highest, out of `size`.
    pub fn span_within(&self, size: u64) -> Result<Range<u64>> {
        if self.axes.len() > MAX_AXES {
            return Err(self.fault(&format!("has more than {MAX_AXES} dimensions")));
        }
        if self.axes.iter().any(|it| it.start > it.whole || it.len > it.whole - it.start) {
            let (shape, start) = (self.sizes(|it| it.len), self.sizes(|it| it.start));
            return Err(self.fault(&format!(
                "has shape {shape:?}, which from {start:?} on does not fit in a whole of {:?}",
                self.sizes(|it| it.whole)
            )));
        }
        if self.item_bytes == 0 || self.bytes().is_none_or(|bytes| bytes > MOST_BYTES) {
            return Err(self.fault("has elements of no bytes, or more bytes than any memory"));
        }
        if self.is_empty() {
            return Ok(0..0);
        }
        let (mut low, mut high) = (i128::from(self.offset), i128::from(self.offset));
        for axis in &self.axes {
            let reach = i128::from(axis.stride) * i128::from(axis.len - 1);
            *(if reach < 0 { &mut low } else { &mut high }) += reach;
        }
        high += i128::from(self.item_bytes);
        if low < 0 || high > size.min(MOST_BYTES).into() {
            return Err(self.fault(&format!("takes bytes {low}..{high} of memory that has {size}")));
        }
        Ok(low as u64..high as u64)
    }

    pub fn fault(&self, what: &str) -> Error {
        Error::invalid(format!("the tensor {:?} {what}", self.name))
    }
}
