//! The frames that travel over a rail's byte stream. All numbers are little-endian.
//!
//! A frame is a header, `inline` bytes that are read whole before anything is done, and `bulk`
//! bytes that go straight to their place. Each request is answered on its own rail, in order.

use ferrywire_transport::Slices;
use serde::{Deserialize, Serialize};

use crate::atomic::{Atomic, AtomicOp};
use crate::limits::MAX_NOTIFICATION;

/// An offset and a length within a region.
pub type Piece = (u64, u64);

pub const HEADER: usize = 16;
pub const MAX_INLINE: usize = MAX_NOTIFICATION + (128 << 10);
pub const MAX_BULK: u64 = 16 << 20;
pub const MAX_PIECES: usize = 4096;
/// The size of one entry in a [`Table`].
pub const ENTRY: usize = 12;
/// The same in a strided table, which has this bit in its count.
const STRIDED_ENTRY: usize = 24;
const STRIDED: u32 = 1 << 31;
/// In `code` of an ordered frame: a table and its payload come first, and are applied first.
pub const AFTER_WRITE: u8 = 1;
/// In `code` of an ordered frame: nobody waits for its answer, which may go with later ones.
pub const DELAYED_ACK: u8 = 2;

/// The credit that a notification or message of `len` bytes takes.
#[inline]
pub fn charge(len: usize) -> u64 {
    len as u64 + 128
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Nothing but the header's `acks`.
    Ack = 1,
    /// Answers a request with the [`Refusal`] in `code`.
    Refuse = 2,
    /// Answers an atomic with the old value.
    Value = 3,
    /// Answers a read with its payload.
    Data = 4,
    /// The last frame of a connection; never answered.
    Goodbye = 5,
    Ping = 6,
    /// A table and its payload.
    Write = 7,
    /// A table.
    Read = 8,
    // The rest are ordered: numbered by `sequence`, and applied once, on whichever rail.
    Notify = 9,
    Atomic = 10,
    /// A tag and a payload.
    Message = 11,
    Control = 12,
    /// A [`Repacking`]: the receiver copies the tables' pieces, end to end, into the buffer.
    Pack = 13,
    /// The reverse.
    Unpack = 14,
}

impl Kind {
    #[inline]
    pub fn is_ordered(self) -> bool {
        self as u8 >= Self::Notify as u8
    }

    #[inline]
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        let all = [
            Ack, Refuse, Value, Data, Goodbye, Ping, Write, Read, Notify, Atomic, Message, Control,
            Pack, Unpack,
        ];
        all.get(usize::from(byte).wrapping_sub(1)).copied()
    }
}

/// Why an owner would not serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Refusal {
    Closed = 1,
    OutOfRange = 2,
    ReadOnly = 3,
    CopyFailed = 4,
}

impl Refusal {
    /// In answer to a notification. A sender checks its own ranges, so the code is free there.
    pub const INBOX_FULL: Self = Self::OutOfRange;

    pub fn from_byte(byte: u8) -> Option<Self> {
        let all = [Self::Closed, Self::OutOfRange, Self::ReadOnly, Self::CopyFailed];
        all.get(usize::from(byte).wrapping_sub(1)).copied()
    }
}

/// An owner's answer to a request, other than data.
pub type Verdict = Result<u64, Refusal>;

/// What a peer did that the protocol forbids.
pub type Violation = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub code: u8,
    /// How many requests were served, with nothing to report, before this frame.
    pub acks: u16,
    pub inline: u32,
    pub bulk: u32,
    pub sequence: u32,
}

impl Header {
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self { kind, code: 0, acks: 0, inline: 0, bulk: 0, sequence: 0 }
    }

    #[inline]
    pub fn encode(&self) -> [u8; HEADER] {
        let packed = self.kind as u128
            | u128::from(self.code) << 8
            | u128::from(self.acks) << 16
            | u128::from(self.inline) << 32
            | u128::from(self.bulk) << 64
            | u128::from(self.sequence) << 96;
        packed.to_le_bytes()
    }

    #[inline(always)]
    pub fn decode(bytes: &[u8; HEADER]) -> Result<Self, Violation> {
        let packed = u128::from_le_bytes(*bytes);
        let header = Self {
            kind: Kind::from_byte(packed as u8).ok_or("a frame of an unknown kind")?,
            code: (packed >> 8) as u8,
            acks: (packed >> 16) as u16,
            inline: (packed >> 32) as u32,
            bulk: (packed >> 64) as u32,
            sequence: (packed >> 96) as u32,
        };
        let most_bulk = if matches!(header.kind, Kind::Write | Kind::Data) { MAX_BULK } else { 0 };
        if header.inline as usize > MAX_INLINE || u64::from(header.bulk) > most_bulk {
            return Err("an oversized frame");
        }
        Ok(header)
    }
}

/// Takes the first `N` bytes off the front.
#[inline(always)]
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Violation> {
    let (first, rest) = bytes.split_first_chunk().ok_or("a truncated frame")?;
    *bytes = rest;
    Ok(*first)
}

#[inline]
pub fn take_u64(bytes: &mut &[u8]) -> Result<u64, Violation> {
    take(bytes).map(u64::from_le_bytes)
}

/// Pieces of one region: its id, their count (32 bits), then each offset and length (32 bits).
///
/// In a strided table each entry goes on with a count of rows (32 bits) and their stride. Only
/// transfers of tensors send those, so the peer has that feature.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub region: u64,
    pieces: Pieces<'a>,
    pub total: u64,
    /// The end of the piece that reaches furthest.
    pub extent: u64,
}

impl<'a> Table<'a> {
    /// Appends a table, and returns the count of its pieces and their bytes in all.
    #[inline]
    pub fn encode(
        region: u64,
        pieces: impl Iterator<Item = Piece>,
        to: &mut Vec<u8>,
    ) -> (usize, u64) {
        to.extend_from_slice(&region.to_le_bytes());
        let count_at = to.len();
        to.extend_from_slice(&[0; 4]);
        let (mut count, mut total) = (0, 0);
        for (offset, len) in pieces {
            let entry = (u128::from(offset) | u128::from(len) << 64).to_le_bytes();
            to.extend_from_slice(&entry[..ENTRY]);
            count += 1;
            total += len;
        }
        to[count_at..count_at + 4].copy_from_slice(&(count as u32).to_le_bytes());
        (count, total)
    }

    /// As [`Self::encode`], for the remote side of as many slices as a table holds.
    #[inline]
    pub fn of_slices(region: u64, slices: &mut Slices<'_>, to: &mut Vec<u8>) -> (usize, u64) {
        let is_strided = slices.is_strided();
        let pieces = slices.take(MAX_PIECES).map(|block| (block.remote, block.len));
        if is_strided {
            Self::encode_strided(region, pieces, to)
        } else {
            Self::encode(region, pieces, to)
        }
    }

    /// As [`Self::encode`], with one entry for all evenly spaced pieces of one length.
    pub fn encode_strided(
        region: u64,
        pieces: impl Iterator<Item = Piece>,
        to: &mut Vec<u8>,
    ) -> (usize, u64) {
        to.extend_from_slice(&region.to_le_bytes());
        let count_at = to.len();
        to.extend_from_slice(&[0; 4]);
        let (mut entries, mut count, mut total) = (0, 0, 0);
        let mut pieces = pieces.peekable();
        while let Some((offset, len)) = pieces.next() {
            let stride = pieces.peek().map_or(0, |next| next.0.wrapping_sub(offset));
            let (mut rows, mut last) = (1u32, offset);
            while pieces.next_if_eq(&(last.wrapping_add(stride), len)).is_some() {
                last = last.wrapping_add(stride);
                rows += 1;
            }
            to.extend_from_slice(&offset.to_le_bytes());
            to.extend_from_slice(&(len as u32).to_le_bytes());
            to.extend_from_slice(&rows.to_le_bytes());
            to.extend_from_slice(&stride.to_le_bytes());
            entries += 1;
            count += rows as usize;
            total += u64::from(rows) * len;
        }
        to[count_at..count_at + 4].copy_from_slice(&(entries | STRIDED).to_le_bytes());
        (count, total)
    }

    #[inline(always)]
    pub fn take(bytes: &mut &'a [u8]) -> Result<Self, Violation> {
        let region = take_u64(bytes)?;
        let word = u32::from_le_bytes(take(bytes)?);
        let (is_strided, mut count) = (word & STRIDED != 0, (word & !STRIDED) as usize);
        let size = count * if is_strided { STRIDED_ENTRY } else { ENTRY };
        let (entries, rest) = bytes.split_at_checked(size).ok_or("a truncated table")?;
        *bytes = rest;
        if is_strided {
            count = count_rows(entries)?;
        }
        if count > MAX_PIECES {
            return Err("too many blocks in one frame");
        }
        let pieces = Pieces { entries, is_strided, left: count, row: 0 };
        let (total, extent) = pieces.fold((0, 0), |(total, extent), (offset, len)| {
            (total + len, offset.saturating_add(len).max(extent))
        });
        if total > MAX_BULK {
            return Err("an oversized request");
        }
        Ok(Self { region, pieces, total, extent })
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.pieces.left
    }

    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<'a> {
        self.pieces
    }
}

fn count_rows(entries: &[u8]) -> Result<usize, Violation> {
    entries.as_chunks::<STRIDED_ENTRY>().0.iter().try_fold(0, |count, entry| {
        match u32::from_le_bytes(take(&mut &entry[ENTRY..])?) {
            0 => Err("a run of no rows"),
            rows => Ok(count + rows as usize),
        }
    })
}

/// The rest of a table.
#[derive(Clone, Copy)]
struct Pieces<'a> {
    entries: &'a [u8],
    is_strided: bool,
    left: usize,
    /// How many rows of the first entry have been given.
    row: u32,
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        let mut rest = self.entries;
        let mut offset = take_u64(&mut rest).ok()?;
        let len = u32::from_le_bytes(take(&mut rest).ok()?);
        if self.is_strided {
            let rows = u32::from_le_bytes(take(&mut rest).ok()?);
            let stride = take_u64(&mut rest).ok()?;
            offset = offset.wrapping_add(stride.wrapping_mul(self.row.into()));
            self.row = if self.row + 1 < rows { self.row + 1 } else { 0 };
        }
        if self.row == 0 {
            self.entries = rest;
        }
        self.left -= 1;
        Some((offset, len.into()))
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

/// The id of a buffer that the receiver has lent, and then any number of tables.
#[derive(Clone, Copy)]
pub struct Repacking<'a> {
    pub buffer: u64,
    tables: &'a [u8],
}

impl<'a> Repacking<'a> {
    pub fn decode(mut bytes: &'a [u8]) -> Result<Self, Violation> {
        let request = Self { buffer: take_u64(&mut bytes)?, tables: bytes };
        while !bytes.is_empty() {
            Table::take(&mut bytes)?;
        }
        Ok(request)
    }

    pub fn tables(&self) -> impl Iterator<Item = Table<'a>> + use<'a> {
        let mut rest = self.tables;
        std::iter::from_fn(move || Table::take(&mut rest).ok())
    }
}

/// An atomic on one word of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word {
    pub region: u64,
    pub offset: u64,
    pub atomic: Atomic,
}

impl Word {
    pub fn encode(&self, to: &mut Vec<u8>) {
        let (code, operand, expected) = match self.atomic.op {
            AtomicOp::Load => (0, 0, None),
            AtomicOp::Swap(value) => (1, value, None),
            AtomicOp::Add(value) => (2, value, None),
            AtomicOp::And(value) => (3, value, None),
            AtomicOp::Or(value) => (4, value, None),
            AtomicOp::Xor(value) => (5, value, None),
            AtomicOp::CompareSwap { expected, new } => (6, new, Some(expected)),
        };
        to.extend_from_slice(&[code, self.atomic.width]);
        for number in [self.region, self.offset, operand].into_iter().chain(expected) {
            to.extend_from_slice(&number.to_le_bytes());
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, Violation> {
        let bytes = &mut bytes;
        let [code, width] = take(bytes)?;
        let (region, offset, value) = (take_u64(bytes)?, take_u64(bytes)?, take_u64(bytes)?);
        let op = match code {
            0 => AtomicOp::Load,
            1 => AtomicOp::Swap(value),
            2 => AtomicOp::Add(value),
            3 => AtomicOp::And(value),
            4 => AtomicOp::Or(value),
            5 => AtomicOp::Xor(value),
            6 => AtomicOp::CompareSwap { expected: take_u64(bytes)?, new: value },
            _ => return Err("an unknown atomic"),
        };
        if !matches!(width, 4 | 8) {
            return Err("an atomic of an unknown width");
        }
        Ok(Self { region, offset, atomic: Atomic { op, width } })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_header_layout_is_fixed() {
        let header =
            Header { kind: Kind::Write, code: 2, acks: 3, inline: 4, bulk: 5, sequence: 6 };
        assert_eq!(header.encode(), [7, 2, 3, 0, 4, 0, 0, 0, 5, 0, 0, 0, 6, 0, 0, 0]);
        assert_eq!(Header::decode(&header.encode()), Ok(header));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_header_is_within_the_limits(
            kind in 0..14u8, code: u8, inline in 0..1u32 << 22, bulk in prop_oneof![Just(0), 0..1u32 << 26],
        ) {
            let mut bytes = Header { code, inline, bulk, ..Header::new(Kind::Ack) }.encode();
            bytes[0] = kind;
            if let Ok(header) = Header::decode(&bytes) {
                prop_assert_eq!(header.encode(), bytes);
                prop_assert!(inline as usize <= MAX_INLINE && u64::from(bulk) <= MAX_BULK);
            }
        }

        #[test]
        fn tables_round_trip_and_no_prefix_parses(
            region: u64, pieces in prop::collection::vec((any::<u64>(), 0..99_999u64), 0..20),
        ) {
            let mut bytes = Vec::new();
            let (_, total) = Table::encode(region, pieces.iter().copied(), &mut bytes);
            let table = Table::take(&mut &bytes[..]).unwrap();
            prop_assert_eq!((table.region, table.total), (region, total));
            prop_assert_eq!(table.pieces().collect::<Vec<_>>(), pieces);
            prop_assert!(table.pieces().all(|(at, len)| at.saturating_add(len) <= table.extent));
            prop_assert!((0..bytes.len()).all(|cut| Table::take(&mut &bytes[..cut]).is_err()));
        }

        #[test]
        fn strided_tables_round_trip_with_an_entry_for_each_run(
            runs in prop::collection::vec((any::<u64>(), 1..9u64, 1..200u64, -99..99i64), 0..9),
        ) {
            let rows = |&(at, len, count, stride): &(u64, u64, u64, i64)| {
                (0..count).map(move |row| (at.wrapping_add_signed(row as i64 * stride), len))
            };
            let pieces: Vec<_> = runs.iter().flat_map(rows).collect();
            let mut bytes = Vec::new();
            let size = Table::encode_strided(7, pieces.iter().copied(), &mut bytes);
            let table = Table::take(&mut &bytes[..]).unwrap();
            prop_assert!(bytes.len() <= 12 + runs.len() * STRIDED_ENTRY);
            prop_assert_eq!((table.count(), table.total), size);
            prop_assert_eq!(table.pieces().collect::<Vec<_>>(), pieces);
            prop_assert!(table.pieces().all(|(at, len)| at.saturating_add(len) <= table.extent));
            prop_assert!((0..bytes.len()).all(|cut| Table::take(&mut &bytes[..cut]).is_err()));
        }

        #[test]
        fn a_run_has_rows_and_no_more_than_a_frame_holds(
            rows in prop_oneof![0..3u32, 4095..4098u32, any::<u32>()],
        ) {
            let mut bytes = Vec::new();
            Table::encode_strided(7, [(0, 1)].into_iter(), &mut bytes);
            bytes[24..28].copy_from_slice(&rows.to_le_bytes());
            let count = Table::take(&mut &bytes[..]).ok().map(|table| table.pieces().count());
            prop_assert_eq!(count, Some(rows as usize).filter(|it| (1..=MAX_PIECES).contains(it)));
        }

        #[test]
        fn an_accepted_atomic_round_trips(code in 0..8u8, width in 3..9u8, rest: [u8; 32]) {
            if let Ok(word) = Word::decode(&[&[code, width][..], &rest].concat()) {
                let mut bytes = Vec::new();
                word.encode(&mut bytes);
                prop_assert_eq!(Word::decode(&bytes), Ok(word));
            }
        }
    }
}
