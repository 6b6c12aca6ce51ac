//! This process's caches.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::layout::{Array, Format, Layout};
use super::names::{self, ArrayName};
use crate::api::{Access, Engine, RawMemory, Region};
use crate::error::{Error, Result};
use crate::limits::MAX_NAME;

/// One C-contiguous array of a paged cache, for [`Engine::register_pages`].
///
/// Block ids index the dimension `axis` of `shape`. The dimensions after it make up a page; those
/// before it, such as K and V, each have a page for every id. `dtype` is only compared with the
/// peer's. Use NumPy's and PyTorch's names, such as `"bfloat16"`, to match a Python peer.
#[must_use]
pub struct PageArray {
    memory: RawMemory,
    dtype: String,
    shape: Vec<u64>,
    axis: usize,
}

impl PageArray {
    /// An array in a range of bytes of a region. The cache keeps the memory alive, and is closed
    /// separately from the region.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if the range is not within the region, or the region
    /// does not own its memory, as it does after
    /// [`Engine::allocate`] or [`Engine::register`]. Use [`from_raw`](Self::from_raw) then.
    pub fn in_region(
        region: &Region,
        bytes: Range<u64>,
        dtype: &str,
        shape: &[u64],
        axis: usize,
    ) -> Result<Self> {
        let memory = RawMemory::of_region(region, bytes, "PageArray::from_raw")?;
        // SAFETY: the range is within the region, whose core owns the memory and is now held.
        Ok(unsafe { Self::from_raw(memory, dtype, shape, axis) })
    }

    /// An array in host or GPU memory that is given by address.
    ///
    /// # Safety
    /// As for [`Engine::register_raw`]: the memory stays valid until the cache is closed or, if it
    /// has an owner, while that lives.
    pub unsafe fn from_raw(memory: RawMemory, dtype: &str, shape: &[u64], axis: usize) -> Self {
        Self { memory, dtype: dtype.into(), shape: shape.into(), axis }
    }

    fn dimensions(&self, index: usize) -> Result<Dimensions> {
        let Self { shape, axis, .. } = self;
        let Some(&pages) = shape.get(*axis) else {
            return Err(wrong_shape(index, shape, &format!("has no axis {axis}")));
        };
        let (outer, page) = (&shape[..*axis], &shape[axis + 1..]);
        let Some(planes) = outer.iter().try_fold(1, |all: u64, &size| all.checked_mul(size)) else {
            return Err(wrong_shape(index, shape, NO_WHOLE_PAGES));
        };
        let without_ones =
            |sizes: &[u64]| sizes.iter().copied().filter(|&size| size != 1).collect();
        let format = Format {
            dtype: names::short_dtype(&self.dtype),
            outer: without_ones(outer),
            page: without_ones(page),
        };
        Ok(Dimensions { planes, pages, format })
    }
}

/// What an array's shape says. The size of a page follows from the size of its region.
struct Dimensions {
    planes: u64,
    pages: u64,
    format: Format,
}

const NO_WHOLE_PAGES: &str = "has no pages of whole bytes";

fn wrong_shape(index: usize, shape: &[u64], fault: &str) -> Error {
    Error::invalid(format!("layers[{index}], of shape {shape:?}, {fault}"))
}

impl fmt::Debug for PageArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageArray")
            .field("dtype", &self.dtype)
            .field("shape", &self.shape)
            .field("axis", &self.axis)
            .finish_non_exhaustive()
    }
}

/// A paged KV cache of this process: arrays whose pages move by block id, across all layers.
///
/// It stays registered until [`close`](Self::close) or the engine's end, whatever handles are
/// dropped, unless it is [`Access::Local`].
///
/// Two caches can exchange pages if they agree on the dtype, the shape of a page, the
/// number of pages for each id, and the order of the dimensions before the ids. They may differ in
/// their number of ids, and in how they group layers into arrays.
///
/// ```
/// use ferrywire::{Access, Engine, PageArray, Pages, Settings, Then};
///
/// // Four layers of [K and V, 64 blocks, 16 tokens, 8 channels], in one allocation.
/// fn cache(engine: &Engine) -> ferrywire::Result<Pages> {
///     let (shape, size) = ([2, 64, 16, 8], 2 * 64 * 16 * 8 * 2);
///     let pool = engine.allocate("pool", 4 * size, Access::ReadWrite)?;
///     let layer = |n| PageArray::in_region(&pool, n * size..(n + 1) * size, "float16", &shape, 1);
///     let layers = (0..4).map(layer).collect::<Result<Vec<_>, _>>()?;
///     engine.register_pages("kv", layers, Access::ReadWrite)
/// }
///
/// let (prefill, decode) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// let (local, _) = (cache(&prefill)?, cache(&decode)?);
/// let peer = prefill.connect(decode.address())?;
/// let remote = peer.pages("kv")?;
/// let transfer = peer.write_pages(&local, &[3, 17], &remote, &[40, 9], Then::notify(b"req-7"))?;
/// assert_eq!(transfer.wait()?, 2 * local.block_bytes());
/// # Ok::<(), ferrywire::Error>(())
/// ```
#[derive(Clone)]
pub struct Pages(Arc<Cache>);

struct Cache {
    name: String,
    layout: Layout,
    arrays: Vec<Region>,
    /// Each array's, with the axis of its ids.
    shapes: Vec<(Vec<u64>, usize)>,
    /// The empty regions that hold the name and tell the formats. They are opened before the
    /// arrays and closed after them, so that no peer finds arrays without their formats.
    labels: Vec<Region>,
}

impl Engine {
    /// Offers a paged KV cache to peers, whole or not at all. See [`Pages`] for an example.
    ///
    /// The cache takes the region name `name`, and names that start with `name#`.
    pub fn register_pages(
        &self,
        name: &str,
        layers: impl IntoIterator<Item = PageArray>,
        access: Access,
    ) -> Result<Pages> {
        let layers: Vec<_> = layers.into_iter().collect();
        if layers.is_empty() {
            return Err(Error::invalid("layers is empty"));
        }
        let layout = Layout(Vec::new());
        let shapes = layers.iter().map(|layer| (layer.shape.clone(), layer.axis)).collect();
        let mut cache =
            Cache { name: name.into(), layout, shapes, arrays: Vec::new(), labels: Vec::new() };
        match cache.publish(self, layers, access) {
            Ok(()) => Ok(Pages(Arc::new(cache))),
            Err(error) => cache.close().and(Err(error)),
        }
    }
}

impl Cache {
    fn publish(&mut self, engine: &Engine, layers: Vec<PageArray>, access: Access) -> Result<()> {
        let dimensions = layers.iter().enumerate().map(|(index, layer)| layer.dimensions(index));
        let dimensions = dimensions.collect::<Result<Vec<_>>>()?;
        let label_access = if access == Access::Local { access } else { Access::ReadOnly };
        let label = |name: &str| engine.register(name, Vec::new(), label_access);
        self.labels.push(label(&self.name)?);
        for (index, Dimensions { format, .. }) in dimensions.iter().enumerate() {
            if index == 0 || *format != dimensions[index - 1].format {
                self.labels.push(label(&names::of_format(&self.name, index, format))?);
            }
        }
        let arrays = layers.len() as u64;
        for (index, (layer, dimensions)) in layers.into_iter().zip(dimensions).enumerate() {
            let Dimensions { planes, pages, format } = dimensions;
            let name = ArrayName { index: index as u64, arrays, planes, pages }.within(&self.name);
            if name.len() > MAX_NAME {
                let excess = name.len() - MAX_NAME;
                let message = format!("the cache's name is {excess} or more bytes too long");
                return Err(Error::invalid(message));
            }
            // SAFETY: `PageArray::from_raw` has the same contract.
            let region = unsafe { engine.register_raw(&name, layer.memory, access) }?;
            let array = Array::new(planes, pages, region.len(), Some(format));
            self.arrays.push(region);
            let array = array.ok_or_else(|| wrong_shape(index, &layer.shape, NO_WHOLE_PAGES))?;
            self.layout.0.push(array);
        }
        Ok(())
    }

    fn regions(&self) -> impl Iterator<Item = &Region> {
        // The name is freed last, as whoever takes it next needs the other names too.
        self.arrays.iter().chain(self.labels.iter().rev())
    }

    fn close(&self) -> Result<()> {
        let mut outcome = Ok(());
        for region in self.regions() {
            outcome = outcome.and(region.close());
        }
        outcome
    }
}

impl Pages {
    /// The name by which peers find it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How many block ids it has.
    pub fn count(&self) -> u64 {
        self.0.layout.pages()
    }

    /// The bytes that one block id stands for, over all layers.
    pub fn block_bytes(&self) -> u64 {
        self.0.layout.bytes_per_id()
    }

    /// The region of each array, in the order of registration.
    pub fn arrays(&self) -> &[Region] {
        &self.0.arrays
    }

    /// As [`Engine::drain`], for the transfers that use this cache.
    pub fn drain(&self, limit: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        let left = || limit.map(|limit| limit.saturating_sub(start.elapsed()));
        self.0.arrays.iter().try_for_each(|array| array.drain(left()))
    }

    /// Withdraws every layer: once this returns `Ok`, nothing more lands in them.
    ///
    /// # Errors
    /// The first error of [`Region::close`], after every layer has been tried.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    /// Whether `close` has been called on it or on its engine.
    pub fn is_closed(&self) -> bool {
        self.0.regions().all(Region::is_closed)
    }

    pub(super) fn shape(&self, array: usize) -> (&[u64], usize) {
        let (shape, axis) = &self.0.shapes[array];
        (shape, *axis)
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.0.layout
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("name", &self.name()).field("count", &self.count()).finish()
    }
}
