//! `ferrywire.RemotePages`.

use std::collections::BTreeMap;

use ferrywire::{ErrorKind, RemoteRegion};
use pyo3::prelude::*;

use super::layout::{Array, Format, Layout};
use super::names::{self, ArrayName};
use crate::errors::exception;
use crate::peer::Peer;

/// A peer's paged KV cache, for transfers with that peer.
#[pyclass(frozen, module = "ferrywire")]
pub struct RemotePages {
    /// The name that its owner gave it.
    #[pyo3(get)]
    name: String,
    pub(super) layout: Layout,
    pub(super) arrays: Vec<RemoteRegion>,
}

/// What the names of a peer's regions say of one cache.
#[derive(Default)]
struct Listed {
    arrays: Vec<ArrayName>,
    /// By the index of the first array that has each.
    formats: BTreeMap<u64, Format>,
    /// The names of the arrays, in order, and then those of the formats.
    names: Vec<String>,
}

impl Listed {
    fn ask(py: Python<'_>, peer: &Peer, cache: &str) -> PyResult<Self> {
        let mut listed = Self::default();
        let prefix = names::array_prefix(cache);
        let mut found = peer.region_names(py, &prefix)?;
        listed
            .arrays
            .extend(found.iter().filter_map(|name| ArrayName::parse(&name[prefix.len()..])));
        listed.arrays.sort();
        listed.names.extend(listed.arrays.iter().map(|array| array.spell(cache)));

        let format_prefix = names::format_prefix(cache);
        if format_prefix != prefix {
            found = peer.region_names(py, &format_prefix)?;
        }
        for name in found {
            if let Some((index, format)) = names::parse_format(&name[format_prefix.len()..]) {
                listed.formats.insert(index, format);
                listed.names.push(name);
            }
        }
        Ok(listed)
    }

    /// `None` if arrays are missing, as they are while a cache is being registered or closed.
    fn layout(&self, regions: &[RemoteRegion]) -> Option<Layout> {
        let count = self.arrays.len() as u64;
        let mut arrays = Vec::new();
        for ((name, region), index) in self.arrays.iter().zip(regions).zip(0..) {
            if name.index != index || name.arrays != count {
                return None;
            }
            let format = self.formats.range(..=index).next_back().map(|(_, format)| format.clone());
            arrays.push(Array::new(name.planes, name.pages, region.len(), format)?);
        }
        (count > 0).then_some(Layout(arrays))
    }
}

impl RemotePages {
    pub fn exists(py: Python<'_>, peer: &Peer, name: &str) -> PyResult<bool> {
        Ok(!Listed::ask(py, peer, name)?.arrays.is_empty())
    }

    pub fn look_up(py: Python<'_>, peer: &Peer, name: &str) -> PyResult<Self> {
        let listed = Listed::ask(py, peer, name)?;
        // Asking for the formats too, and last, shows that they are those of these arrays, and not
        // of a cache that had the name before.
        let regions: Option<Vec<_>> = peer.look_up(py, &listed.names)?.into_iter().collect();
        if let Some(mut arrays) = regions
            && let Some(layout) = listed.layout(&arrays)
        {
            arrays.truncate(layout.0.len());
            return Ok(Self { name: name.into(), layout, arrays });
        }
        let mut message = format!("{} has no paged cache called {name:?}", peer.inner.address());
        if peer.look_up(py, &[name.into()])?.iter().flatten().any(|region| !may_name_cache(region))
        {
            message += ", but a plain region: ask for that with peer.region()";
        }
        Err(exception(ErrorKind::NotFound, message))
    }
}

/// Whether a region looks like the one that reserves a cache's name.
pub fn may_name_cache(region: &RemoteRegion) -> bool {
    region.is_empty() && !region.is_writable()
}

#[pymethods]
impl RemotePages {
    /// How many block ids it has.
    #[getter]
    fn count(&self) -> u64 {
        self.layout.pages()
    }

    /// The bytes that one block id stands for, over all layers.
    #[getter]
    fn block_nbytes(&self) -> u64 {
        self.layout.bytes_per_id()
    }

    fn __repr__(&self) -> String {
        let (name, count, bytes) = (&self.name, self.count(), self.block_nbytes());
        format!("<ferrywire.RemotePages {name:?}, {count} blocks of {bytes} bytes>")
    }
}
