//! Which layers and heads of each page a transfer moves.

use std::ops::{Bound, Range, RangeBounds};

use super::layout::{Array, Format, Layout};

/// Part of each page: some layers, some heads, or both.
///
/// ```
/// use ferrywire::PagePart;
///
/// // Pages of [heads, tokens, channels]. Layers 8 to 15 of all the local heads pair up with the
/// // second half of the peer's eight.
/// let part = PagePart::whole().layers(8..16).heads(-3, .., 4..8);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PagePart {
    layers: Option<Span>,
    remote_layers: Option<Span>,
    heads: Option<Heads>,
}

#[derive(Clone, Copy, Debug)]
struct Heads {
    axis: isize,
    local: Span,
    remote: Span,
}

/// A range that may run to the end.
#[derive(Clone, Copy, Debug, Default)]
struct Span(u64, Option<u64>);

impl Span {
    fn of(range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => Some(last.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        Self(start, end)
    }

    fn within(self, count: u64, what: &str) -> Result<Range<u64>, String> {
        let range = self.0..self.1.unwrap_or(count);
        if range.start > range.end || range.end > count {
            return Err(format!("{what} {range:?} are out of range, as there are {count}"));
        }
        Ok(range)
    }
}

/// Where the chosen bytes lie in one page of each side.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub count: u64,
    pub len: u64,
    /// The first run's offset, and the distance to the next: here, and at the peer.
    pub local: (u64, u64),
    pub remote: (u64, u64),
}

impl PagePart {
    /// Every layer and every head.
    pub fn whole() -> Self {
        Self::default()
    }

    /// Only these of the arrays that were given to
    /// [`register_pages`](crate::Engine::register_pages), and the same layers of the peer's.
    pub fn layers(self, layers: impl RangeBounds<u64>) -> Self {
        Self { layers: Some(Span::of(layers)), ..self }
    }

    /// The peer's layers are these instead, as between stages of unequal pipelines.
    pub fn remote_layers(self, layers: impl RangeBounds<u64>) -> Self {
        Self { remote_layers: Some(Span::of(layers)), ..self }
    }

    /// Only these heads of each side, which may have different counts of them. `axis` is the
    /// dimension of the local arrays that heads index. It comes after the ids, and counts from the
    /// last if it is negative.
    pub fn heads(
        self,
        axis: isize,
        local: impl RangeBounds<u64>,
        remote: impl RangeBounds<u64>,
    ) -> Self {
        let heads = Heads { axis, local: Span::of(local), remote: Span::of(remote) };
        Self { heads: Some(heads), ..self }
    }

    /// The planes of each side.
    pub(super) fn planes(
        &self,
        local: &Layout,
        remote: &Layout,
    ) -> Result<[Range<u64>; 2], String> {
        let layers = self.layers.unwrap_or_default().within(local.0.len() as u64, "the layers")?;
        let before = |layer: u64| local.0[..layer as usize].iter().map(|it| it.planes).sum::<u64>();
        let here = before(layers.start)..before(layers.end);
        let Some(span) = self.remote_layers else {
            local.check_plane_count(remote)?;
            return Ok([here.clone(), here]);
        };
        let each = local.0[0].planes;
        if local.0.iter().any(|array| array.planes != each) {
            return Err(
                "remote_layers needs local layers with equally many pages for each id".into()
            );
        }
        let there = span.within(remote.plane_count() / each, "the peer's layers")?;
        check_equal(&layers, &there, "layers")?;
        Ok([here, there.start * each..there.end * each])
    }

    /// `shape` is the local array's, and `axis` that of its ids. Also gives the array as it would be
    /// with the peer's count of heads, to be compared with `there`.
    pub(super) fn runs(
        &self,
        here: &Array,
        (shape, axis): (&[u64], usize),
        there: &Array,
    ) -> Result<(Runs, Array), String> {
        let Some(heads) = self.heads else {
            let len = here.page_bytes;
            return Ok((Runs { count: 1, len, local: (0, len), remote: (0, len) }, here.clone()));
        };
        let origin = if heads.axis < 0 { shape.len() } else { 0 };
        let at = origin.checked_add_signed(heads.axis).filter(|&at| at > axis && at < shape.len());
        let at = at.ok_or_else(|| {
            format!(
                "the heads' axis {} is not one after the ids' axis {axis} in {shape:?}",
                heads.axis
            )
        })?;
        let count = shape[axis + 1..at].iter().fold(1, |all: u64, &size| all.saturating_mul(size));
        let head_bytes = here.page_bytes.checked_div(count.saturating_mul(shape[at])).unwrap_or(0);
        if head_bytes == 0 || head_bytes * count * shape[at] != here.page_bytes {
            return Err(format!("the heads of {shape:?} are not whole bytes"));
        }
        let remote_heads = (there.page_bytes / (count * head_bytes)).max(1);
        let local = heads.local.within(shape[at], "the heads")?;
        let remote = heads.remote.within(remote_heads, "the peer's heads")?;
        check_equal(&local, &remote, "heads")?;

        let sizes =
            (axis + 1..shape.len()).map(|it| if it == at { remote_heads } else { shape[it] });
        let page = sizes.filter(|&size| size != 1).collect();
        let format = here.format.clone().map(|format| Format { page, ..format });
        let alike = Array { page_bytes: count * remote_heads * head_bytes, format, ..*here };
        let runs = Runs {
            count,
            len: (local.end - local.start) * head_bytes,
            local: (local.start * head_bytes, shape[at] * head_bytes),
            remote: (remote.start * head_bytes, remote_heads * head_bytes),
        };
        Ok((runs, alike))
    }
}

fn check_equal(here: &Range<u64>, there: &Range<u64>, what: &str) -> Result<(), String> {
    if here.end - here.start == there.end - there.start {
        return Ok(());
    }
    Err(format!("the local {what} {here:?} are not as many as the peer's {there:?}"))
}
