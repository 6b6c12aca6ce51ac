//! Paged KV caches, moved by block id.
//!
//! Each array of a cache is a region whose name tells peers its layout:
//! `NAME#INDEX/ARRAYS:PLANESxPAGES`. A plane is one run of pages, such as one layer's keys.

use ferrywire::{Block, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::engine::{Engine, access};
use crate::errors::{OrRaise, exception, invalid};
use crate::integers::Column;
use crate::memory::Pinned;
use crate::peer::Peer;
use crate::plan::{Builder, Plan};
use crate::region::Region;
use crate::waiting;

#[derive(Clone, Copy)]
struct Shape {
    planes: u64,
    pages: u64,
    page_bytes: u64,
}

struct Plane {
    array: usize,
    start: u64,
    page_bytes: u64,
}

impl Shape {
    fn new(planes: u64, pages: u64, len: u64) -> Option<Self> {
        let page_bytes = len.checked_div(planes.checked_mul(pages)?)?;
        (page_bytes > 0 && planes * pages * page_bytes == len).then_some(Self {
            planes,
            pages,
            page_bytes,
        })
    }

    fn of(pinned: &Pinned, index: usize, axis: isize) -> PyResult<Self> {
        let dimensions = &pinned.shape;
        let at = if axis < 0 { axis + dimensions.len() as isize } else { axis } as usize;
        let fault = |fault| invalid(format!("layers[{index}], of shape {dimensions:?}, {fault}"));
        let pages = *dimensions.get(at).ok_or_else(|| fault(format!("has no axis {axis}")))?;
        Self::new(dimensions[..at].iter().product(), pages, pinned.len)
            .ok_or_else(|| fault("has no pages of whole bytes".into()))
    }
}

struct Layout(Vec<Shape>);

impl Layout {
    fn pages(&self) -> u64 {
        self.0.iter().map(|shape| shape.pages).min().unwrap_or(0)
    }

    fn bytes_per_id(&self) -> u64 {
        self.0.iter().map(|shape| shape.planes * shape.page_bytes).sum()
    }

    fn plane_count(&self) -> u64 {
        self.0.iter().map(|shape| shape.planes).sum()
    }

    fn planes(&self) -> impl Iterator<Item = Plane> {
        self.0.iter().enumerate().flat_map(|(array, &Shape { planes, pages, page_bytes })| {
            (0..planes).map(move |n| Plane { array, start: n * pages * page_bytes, page_bytes })
        })
    }

    fn ids(&self, ids: &Bound<'_, PyAny>, what: &str) -> PyResult<Vec<u64>> {
        let (ids, pages) = (Column::new(ids, what)?.into_vec(), self.pages());
        match ids.iter().position(|&id| id >= pages) {
            None => Ok(ids),
            Some(at) => Err(invalid(format!(
                "{what}[{at}] is {}, but the cache has {pages} pages",
                ids[at]
            ))),
        }
    }
}

/// A paged KV cache of this process. It stays registered until it is closed.
#[pyclass(frozen, module = "ferrywire")]
pub struct Pages {
    /// The name by which peers ask for it.
    #[pyo3(get)]
    name: String,
    layout: Layout,
    /// One for each array, and last an empty one that holds the name.
    regions: Vec<Region>,
}

impl Pages {
    pub fn register(
        engine: &Bound<'_, Engine>,
        name: String,
        layers: &Bound<'_, PyAny>,
        axis: isize,
        writable: bool,
    ) -> PyResult<Self> {
        let py = engine.py();
        let arrays = if layers.is_instance_of::<PyList>() || layers.is_instance_of::<PyTuple>() {
            layers.try_iter()?.map(|array| Pinned::new(&array?)).collect::<PyResult<_>>()?
        } else {
            vec![Pinned::new(layers)?]
        };
        let count = arrays.len();
        if count == 0 {
            return Err(invalid("layers is empty"));
        }
        let shapes = arrays.iter().enumerate().map(|(index, array)| Shape::of(array, index, axis));
        let layout = Layout(shapes.collect::<PyResult<_>>()?);
        let inner = &engine.get().inner;
        let holder = waiting::detached(py, || inner.register(&name, Vec::new(), access(false)))?;
        let mut cache = Self { name, layout, regions: vec![Region::new(engine, holder, false)] };
        for (index, array) in arrays.into_iter().enumerate() {
            let Shape { planes, pages, .. } = cache.layout.0[index];
            let name = format!("{}#{index}/{count}:{planes}x{pages}", cache.name);
            match Engine::register_pinned(engine, &name, array, writable) {
                Ok(region) => cache.regions.insert(index, region),
                Err(error) => return cache.close(py).and(Err(error)),
            }
        }
        Ok(cache)
    }
}

#[pymethods]
impl Pages {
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

    /// Whether it, or its engine, has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.regions.iter().all(Region::closed)
    }

    /// Withdraws every layer. Once this returns, no peer's byte lands in them.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.regions.iter().try_for_each(|region| region.close(py))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        let (name, count, bytes) = (&self.name, self.count(), self.block_nbytes());
        format!("<ferrywire.Pages {name:?}, {count} blocks of {bytes} bytes>")
    }
}

/// A peer's paged KV cache, for transfers with that peer.
#[pyclass(frozen, module = "ferrywire")]
pub struct RemotePages {
    /// The name that its owner gave it.
    #[pyo3(get)]
    name: String,
    layout: Layout,
    regions: Vec<ferrywire::RemoteRegion>,
}

/// The index, the number of arrays, the planes and the pages in the name of one of `cache`'s regions.
fn parse_name(region: &str, cache: &str) -> Option<[u64; 4]> {
    let fields = region.strip_prefix(cache)?.strip_prefix('#')?.split(['/', ':', 'x']);
    fields.map(|field| field.parse().ok()).collect::<Option<Vec<u64>>>()?.try_into().ok()
}

impl RemotePages {
    pub fn look_up(py: Python<'_>, peer: &Peer, name: &str) -> PyResult<Self> {
        let names = peer.region_names(py)?.into_iter();
        let mut arrays: Vec<_> =
            names.filter_map(|region| Some((parse_name(&region, name)?, region))).collect();
        arrays.sort();
        let (fields, names): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();
        let regions = peer.look_up(py, &names)?.into_iter().collect::<Option<Vec<_>>>();
        // A cache that is still being registered, or is being closed, lacks some arrays.
        let whole = regions.filter(|regions| !regions.is_empty()).and_then(|regions| {
            let shapes = fields.iter().zip(&regions).map(|(&[_, count, planes, pages], region)| {
                Shape::new(planes, pages, region.len()).filter(|_| count == regions.len() as u64)
            });
            Some(Self {
                name: name.into(),
                layout: Layout(shapes.collect::<Option<_>>()?),
                regions,
            })
        });
        whole.ok_or_else(|| {
            let address = peer.inner.address();
            exception(ErrorKind::NotFound, format!("{address} has no paged cache called {name:?}"))
        })
    }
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

pub fn plan(
    peer: &Peer,
    local: &Pages,
    local_ids: &Bound<'_, PyAny>,
    remote: &RemotePages,
    remote_ids: &Bound<'_, PyAny>,
) -> PyResult<Plan> {
    let py = local_ids.py();
    let local_ids = local.layout.ids(local_ids, "local_ids")?;
    let remote_ids = remote.layout.ids(remote_ids, "remote_ids")?;
    if local_ids.len() != remote_ids.len() {
        let (here, there) = (local_ids.len(), remote_ids.len());
        return Err(invalid(format!("local_ids has {here} items, but remote_ids has {there}")));
    }
    let mismatch = |what: &str, here: u64, there: u64| {
        let message = format!("the local cache has {here} {what}, but the peer's has {there}");
        if here == there { Ok(()) } else { Err(ferrywire::Error::new(ErrorKind::Invalid, message)) }
    };
    mismatch("pages for each block id", local.layout.plane_count(), remote.layout.plane_count())
        .or_raise()?;
    let regions: Vec<_> = local.regions.iter().map(Region::inner).collect::<PyResult<_>>()?;
    let planes = local.layout.planes().zip(remote.layout.planes());
    let builder = py.detach(|| {
        let mut builder = Builder::default();
        for (here, there) in planes {
            mismatch("bytes in a page", here.page_bytes, there.page_bytes)?;
            let (local, remote) = (&regions[here.array], &remote.regions[there.array]);
            let len = here.page_bytes;
            for (from, to) in local_ids.iter().zip(&remote_ids) {
                let block = Block::new(here.start + from * len, there.start + to * len, len);
                builder.push((here.array, local), (there.array, remote), block)?;
            }
        }
        Ok(builder)
    });
    Ok(builder.or_raise()?.finish(py, peer))
}
