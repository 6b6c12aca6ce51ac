//! Tags, and the layout of a copied message: a header, stream bytes, then the lengths of the
//! uncopied pieces that follow those bytes in the stream.

use super::PIECES;
use crate::{Error, Result};

pub const HEADER: usize = 20;
/// What a slot holds besides stream bytes, at most.
pub const OVERHEAD: usize = HEADER + 4 * PIECES;
pub const MAX_PIECE: usize = 4 << 20;

/// The tags of one link. Its random name keeps out what was sent to an earlier holder of the same
/// address. They fit 47 bits, as Slingshot has only 48.
#[derive(Clone, Copy)]
pub struct Tags(pub u32);

impl Tags {
    pub fn slot(self) -> u64 {
        u64::from(self.0) << 15
    }

    /// Far fewer than 2^14 pieces fit in the window, so no two under way share a tag.
    pub fn piece(self, number: u32) -> u64 {
        self.slot() | 1 << 14 | u64::from(number) & 0x3fff
    }
}

/// How far one end has come with what the other sends. Both counts wrap.
#[derive(Clone, Copy, Debug)]
pub struct Credit {
    /// Numbered messages read to their end.
    pub read: u32,
    /// Pieces for which a receive has been posted.
    pub asked: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub link: u32,
    /// Unused by a message that has neither bytes nor pieces, and so only returns credit.
    pub sequence: u32,
    pub credit: Credit,
    /// How many of the stream bytes were given as `head`.
    pub head: u16,
    pub pieces: u16,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER] {
        let lengths = u32::from(self.head) | u32::from(self.pieces) << 16;
        let words = [self.link, self.sequence, self.credit.read, self.credit.asked, lengths];
        let mut bytes = [0; HEADER];
        bytes.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        bytes
    }

    /// Also gives the number of stream bytes.
    pub fn decode(message: &[u8], tags: Tags) -> Result<(Self, usize)> {
        let (bytes, rest) =
            message.split_first_chunk::<HEADER>().ok_or_else(|| malformed("no header"))?;
        let [link, sequence, read, asked, lengths] =
            std::array::from_fn(|n| u32::from_le_bytes(bytes.as_chunks().0[n]));
        let credit = Credit { read, asked };
        let head = lengths as u16;
        let pieces = (lengths >> 16) as u16;
        let header = Self { link, sequence, credit, head, pieces };
        if header.link != tags.0 {
            return Err(malformed("another link's name"));
        }
        let pieces = usize::from(header.pieces);
        match rest.len().checked_sub(4 * pieces) {
            Some(len) if pieces <= PIECES && usize::from(header.head) <= len => Ok((header, len)),
            _ => Err(malformed("lengths that do not fit it")),
        }
    }
}

pub fn malformed(fault: &str) -> Error {
    Error::failed(format!("the peer sent a message with {fault}"))
}
