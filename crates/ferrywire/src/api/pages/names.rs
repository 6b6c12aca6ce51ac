//! The region names by which a cache tells peers its layout.
//!
//! | Name | Region |
//! | --- | --- |
//! | `NAME` | Empty. It reserves the name. |
//! | `NAME#INDEX/ARRAYS:PLANESxPAGES` | One array. |
//! | `NAME#INDEX=OUTER;PAGE;DTYPE` | Empty. The format of the arrays from that index on. |
//!
//! The first release knows only the first two, and ignores the third.

use super::layout::Format;

/// These leave a format's name room for any shape that fits in memory.
const MAX_STEM: usize = 96;
const MAX_DTYPE: usize = 40;

/// The numbers in the name of an array.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ArrayName {
    pub index: u64,
    pub arrays: u64,
    pub planes: u64,
    pub pages: u64,
}

impl ArrayName {
    pub fn within(self, cache: &str) -> String {
        let Self { index, arrays, planes, pages } = self;
        format!("{cache}#{index}/{arrays}:{planes}x{pages}")
    }

    /// Reads what follows [`array_prefix`].
    pub fn parse(text: &str) -> Option<Self> {
        let (index, text) = text.split_once('/')?;
        let (arrays, text) = text.split_once(':')?;
        let (planes, pages) = text.split_once('x')?;
        Some(Self {
            index: index.parse().ok()?,
            arrays: arrays.parse().ok()?,
            planes: planes.parse().ok()?,
            pages: pages.parse().ok()?,
        })
    }
}

pub fn array_prefix(cache: &str) -> String {
    format!("{cache}#")
}

/// The same as [`array_prefix`], unless the name is long.
pub fn format_prefix(cache: &str) -> String {
    array_prefix(&shorten(cache, MAX_STEM))
}

pub fn of_format(cache: &str, index: usize, format: &Format) -> String {
    let list = |sizes: &[u64]| sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let Format { dtype, outer, page } = format;
    format!("{}{index}={};{};{dtype}", format_prefix(cache), list(outer), list(page))
}

/// Reads what follows [`format_prefix`].
pub fn parse_format(text: &str) -> Option<(u64, Format)> {
    let list = |sizes: &str| -> Option<Vec<u64>> {
        sizes.split_terminator(',').map(|size| size.parse().ok()).collect()
    };
    let (index, text) = text.split_once('=')?;
    let (outer, text) = text.split_once(';')?;
    let (page, dtype) = text.split_once(';')?;
    let format = Format { dtype: dtype.into(), outer: list(outer)?, page: list(page)? };
    Some((index.parse().ok()?, format))
}

/// A dtype as it travels. Only that of a record can be too long.
pub fn short_dtype(dtype: &str) -> String {
    shorten(dtype, MAX_DTYPE)
}

/// Replaces the end of a text that has more than `limit` bytes with a hash of the whole.
fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.into();
    }
    // FNV-1a, as both ends must get the same number and std's hashers promise no such thing.
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let tail = format!("~{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step));
    format!("{}{tail}", &text[..text.floor_char_boundary(limit - tail.len())])
}
