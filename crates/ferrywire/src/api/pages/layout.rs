//! How a cache's pages lie in its arrays, and whether two caches can exchange them.

use std::ops::Range;

/// One array of a cache. A plane is one run of pages, such as one layer's keys.
#[derive(Clone)]
pub struct Array {
    pub planes: u64,
    pub pages: u64,
    pub page_bytes: u64,
    /// Engines of the first release do not tell it.
    pub format: Option<Format>,
}

/// What an array's pages hold. Dimensions of size 1 are left out, as they move no byte.
#[derive(Clone, PartialEq)]
pub struct Format {
    pub dtype: String,
    /// The dimensions before the one that ids index.
    pub outer: Vec<u64>,
    /// The dimensions after it.
    pub page: Vec<u64>,
}

pub struct Plane {
    pub array: usize,
    pub start: u64,
    pub page_bytes: u64,
}

impl Array {
    /// `None` unless `len` bytes make that many whole pages.
    pub fn new(planes: u64, pages: u64, len: u64, format: Option<Format>) -> Option<Self> {
        let page_bytes = len.checked_div(planes.checked_mul(pages)?)?;
        let is_whole = page_bytes > 0 && planes * pages * page_bytes == len;
        is_whole.then_some(Self { planes, pages, page_bytes, format })
    }
}

impl Format {
    /// Whether the planes of both arrays can be in one order, as `[layer, K or V]` and
    /// `[K or V, layer]` are not. The first dimension only groups planes into arrays.
    fn has_order_of(&self, other: &Self) -> bool {
        match (&self.outer[..], &other.outer[..]) {
            ([], _) | (_, []) | ([_], [_]) => true,
            ([flat], [_, .., last]) | ([_, .., last], [flat]) => flat.is_multiple_of(*last),
            ([_, one @ ..], [_, other @ ..]) => one.ends_with(other) || other.ends_with(one),
        }
    }

    /// Such as `[2, ids, 16, 128]`.
    fn shape(&self) -> String {
        let outer = self.outer.iter().map(u64::to_string);
        let page = self.page.iter().map(u64::to_string);
        let dimensions: Vec<_> = outer.chain(["ids".into()]).chain(page).collect();
        format!("[{}]", dimensions.join(", "))
    }
}

/// The arrays of a cache, of which there is at least one.
pub struct Layout(pub Vec<Array>);

impl Layout {
    pub fn pages(&self) -> u64 {
        self.0.iter().map(|array| array.pages).min().unwrap_or(0)
    }

    pub fn bytes_per_id(&self) -> u64 {
        self.0.iter().map(|array| array.planes * array.page_bytes).fold(0, u64::saturating_add)
    }

    pub fn plane_count(&self) -> u64 {
        self.0.iter().map(|array| array.planes).fold(0, u64::saturating_add)
    }

    /// Those of this range, in order.
    pub fn planes(&self, range: Range<u64>) -> impl Iterator<Item = Plane> {
        let mut first = 0u64;
        self.0.iter().enumerate().flat_map(
            move |(array, &Array { planes, pages, page_bytes, .. })| {
                let within = |plane: u64| plane.saturating_sub(first).min(planes);
                let own = within(range.start)..within(range.end);
                first = first.saturating_add(planes);
                own.map(move |n| Plane { array, start: n * pages * page_bytes, page_bytes })
            },
        )
    }

    /// The dimensions before the ids, for each array. Empty where they are not known.
    fn outers(&self) -> impl Iterator<Item = &[u64]> {
        self.0.iter().map(|array| array.format.as_ref().map_or(&[][..], |format| &format.outer))
    }

    /// Whether this is a stack of keys and one of values, and `other` has both in each layer.
    fn is_transpose_of(&self, other: &Self) -> bool {
        let is_stack = |outer: &[u64]| outer.last().is_some_and(|&layers| layers != 2);
        let is_two_stacks = match self.outers().collect::<Vec<_>>()[..] {
            [[2, outer @ ..]] => is_stack(outer),
            [keys, values] => keys == values && is_stack(keys),
            _ => false,
        };
        is_two_stacks && other.outers().all(|outer| outer.ends_with(&[2]))
    }

    pub fn check_plane_count(&self, remote: &Self) -> Result<(), String> {
        let (planes, remote_planes) = (self.plane_count(), remote.plane_count());
        if planes == remote_planes {
            return Ok(());
        }
        let fault = format!(
            "the local cache has {planes} pages for each block id, but the peer's has {remote_planes}"
        );
        Err(self.refusal(remote, &fault, (0, 0)))
    }

    pub fn check_order(&self, remote: &Self) -> Result<(), String> {
        match self.is_transpose_of(remote) || remote.is_transpose_of(self) {
            true => Err(self.refusal(remote, OTHER_ORDER, (0, 0))),
            false => Ok(()),
        }
    }

    /// Says why a local array and one of a peer's cannot exchange pages.
    pub fn refusal(&self, remote: &Self, fault: &str, (here, there): (usize, usize)) -> String {
        format!(
            "{fault}: this side has {}, and the peer has {}. Register both caches with one dtype \
             and layout, through a view or a reshape if their bytes do agree",
            self.describe(&self.0[here]),
            remote.describe(&remote.0[there]),
        )
    }

    fn describe(&self, array: &Array) -> String {
        let count = match self.0.len() {
            1 => "1 array".into(),
            count => format!("{count} arrays"),
        };
        match &array.format {
            Some(format) => format!("{count} of {} {}", format.dtype, format.shape()),
            None => format!("{count} of [{}, ids, {} bytes]", array.planes, array.page_bytes),
        }
    }
}

const OTHER_ORDER: &str = "the caches have the dimensions before the ids in different orders";

pub fn difference(here: &Array, there: &Array) -> Option<String> {
    if here.page_bytes != there.page_bytes {
        return Some(format!(
            "the local cache has {} bytes in a page, but the peer's has {}",
            here.page_bytes, there.page_bytes
        ));
    }
    let (local, remote) = (here.format.as_ref()?, there.format.as_ref()?);
    if !is_same_dtype(&local.dtype, &remote.dtype) {
        Some("the caches have different dtypes".into())
    } else if local.page != remote.page {
        Some(format!(
            "the caches' pages have different shapes, {:?} and {:?}",
            local.page, remote.page
        ))
    } else if !local.has_order_of(remote) {
        Some(OTHER_ORDER.into())
    } else {
        None
    }
}

/// Whether two names can mean one type. `__cuda_array_interface__` calls bfloat16 and fp8 `void`.
fn is_same_dtype(one: &str, other: &str) -> bool {
    let stands_for = |void: &str, name: &str| match void {
        "void16" => name == "bfloat16",
        "void8" => name.starts_with("float8_"),
        _ => false,
    };
    one == other || stands_for(one, other) || stands_for(other, one)
}
