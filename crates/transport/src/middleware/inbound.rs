//! The receiving half of the byte stream: puts messages back in order, and lands each piece in
//! its final place where the reader has named one.

use std::slice;

use super::cursor::Cursor;
use super::wire::{self, Credit, HEADER, Header, MAX_PIECE, Tags};
use super::{Endpoint, Pool, RECEIVE_SLOTS, Started, Token, TokenKind, WINDOW};
use crate::{Error, Result, Span};

/// A shorter body is cheaper to copy twice than to leave for another `receive` call.
const WORTH_STOPPING: usize = 1024;

#[derive(Clone, Copy)]
struct Message {
    slot: usize,
    head: usize,
    len: usize,
    pieces: usize,
}

#[derive(Clone, Copy)]
struct Piece {
    into: Span,
    /// It lands in `Inbound::bounce`, not in the reader's memory.
    bounced: bool,
    arrived: bool,
}

pub struct Inbound {
    tags: Tags,
    takes_pieces: bool,
    /// The number of the message being read.
    sequence: u32,
    /// By number, modulo the window.
    arrived: [Option<Message>; WINDOW],
    /// Slots to hand back to the library.
    unposted: Vec<usize>,
    /// How many of the current message's bytes have been read.
    offset: usize,
    /// Its pieces that have a receive posted. The first `pieces_read` are finished.
    pieces: Vec<Piece>,
    pieces_read: usize,
    /// How much of a bounced piece has been read.
    piece_offset: usize,
    piece_number: u32,
    piece_stalled: bool,
    bounce: Vec<u8>,
}

/// Where one call puts its bytes.
struct Reader<'a> {
    body: Cursor<'a>,
    spill: &'a mut [u8],
    spilled: usize,
    total: usize,
}

impl Reader<'_> {
    /// Copies what it can of `bytes`, which the peer sent as body or as head.
    unsafe fn take(&mut self, bytes: &[u8], is_body: bool) -> usize {
        // SAFETY: the caller vouches for the body.
        let mut len = unsafe { self.body.fill(bytes) };
        let rest = &bytes[len..];
        if !is_body || rest.len() < WORTH_STOPPING || self.total + len == 0 {
            let step = rest.len().min(self.spill.len() - self.spilled);
            self.spill[self.spilled..][..step].copy_from_slice(&rest[..step]);
            self.spilled += step;
            len += step;
        }
        self.total += len;
        len
    }
}

impl Inbound {
    pub fn new(tags: Tags, takes_pieces: bool, first: u32) -> Self {
        Self {
            tags,
            takes_pieces,
            sequence: first,
            arrived: [None; WINDOW],
            unposted: (0..RECEIVE_SLOTS).collect(),
            offset: 0,
            pieces: Vec::new(),
            pieces_read: 0,
            piece_offset: 0,
            piece_number: first,
            piece_stalled: false,
            bounce: Vec::new(),
        }
    }

    pub fn credit(&self) -> Credit {
        Credit { read: self.sequence, asked: self.piece_number }
    }

    pub fn borrows(&self) -> bool {
        self.pieces[self.pieces_read..].iter().any(|piece| !piece.bounced)
    }

    fn current(&self) -> Option<Message> {
        self.arrived[self.sequence as usize % WINDOW]
    }

    /// Whether `receive` has bytes to give.
    pub fn has_bytes(&self) -> bool {
        self.current().is_some_and(|message| self.offset < message.len)
            || self.pieces.get(self.pieces_read).is_some_and(|piece| piece.arrived)
    }

    /// Whether `receive` has bytes to give or a piece to ask for.
    pub fn is_ready(&self) -> bool {
        let unasked = self.current().is_some() && self.pieces.len() == self.pieces_read;
        self.has_bytes() || unasked && !self.piece_stalled
    }

    pub fn is_stalled(&self) -> bool {
        self.piece_stalled || !self.unposted.is_empty()
    }

    pub fn post_slots(&mut self, endpoint: &mut impl Endpoint) -> Result<()> {
        while let Some(&slot) = self.unposted.last() {
            let into = endpoint.pool().receive_slot(slot);
            let token = TokenKind::ReceiveSlot(slot);
            // SAFETY: the slot is not read again until its completion.
            if unsafe { endpoint.receive(self.tags.slot(), into, Token::of(token)) }?
                == Started::Busy
            {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// Stores a message, and returns the credit in it.
    pub fn slot_arrived(&mut self, pool: &Pool, slot: usize, len: usize) -> Result<Credit> {
        let span = pool.receive_slot(slot);
        if len > span.len {
            return Err(wire::malformed("more bytes than a slot holds"));
        }
        // SAFETY: the library is done with the slot.
        let bytes = unsafe { slice::from_raw_parts(span.address, len) };
        let (header, len) = Header::decode(bytes, self.tags)?;
        if len == 0 && header.pieces == 0 {
            self.unposted.push(slot);
            return Ok(header.credit);
        }
        let place = &mut self.arrived[header.sequence as usize % WINDOW];
        if header.sequence.wrapping_sub(self.sequence) as usize >= WINDOW || place.is_some() {
            return Err(wire::malformed("a number that is repeated or beyond its credit"));
        }
        if header.pieces > 0 && !self.takes_pieces {
            return Err(wire::malformed("pieces, which this link does not take"));
        }
        *place =
            Some(Message { slot, head: header.head.into(), len, pieces: header.pieces.into() });
        Ok(header.credit)
    }

    pub fn piece_arrived(&mut self, index: usize, len: usize) -> Result<()> {
        let piece = self.pieces.get_mut(index).filter(|piece| piece.into.len == len);
        piece.ok_or_else(|| wire::malformed("another length than it announced"))?.arrived = true;
        Ok(())
    }

    /// As [`crate::Link::receive`].
    pub unsafe fn receive(
        &mut self,
        endpoint: &mut impl Endpoint,
        body: &[Span],
        spill: &mut [u8],
    ) -> Result<usize> {
        let mut reader = Reader { body: Cursor::new(body), spill, spilled: 0, total: 0 };
        while let Some(message) = self.current() {
            let start = endpoint.pool().receive_slot(message.slot).address.wrapping_add(HEADER);
            // SAFETY: `slot_arrived` checked these lengths, and the slot is not posted.
            let contents =
                unsafe { slice::from_raw_parts(start, message.len + 4 * message.pieces) };
            let (bytes, lengths) = contents.split_at(message.len);
            for (end, is_body) in [(message.head, false), (message.len, true)] {
                if self.offset < end {
                    // SAFETY: the caller vouches for `body`.
                    self.offset += unsafe { reader.take(&bytes[self.offset..end], is_body) };
                    if self.offset < end {
                        return Ok(reader.total);
                    }
                }
            }
            if message.pieces > 0 {
                // SAFETY: as above, and `borrows` holds while a piece is posted into it.
                unsafe {
                    self.read_pieces(&mut reader)?;
                    self.post_pieces(endpoint, lengths.as_chunks().0, &reader)?;
                }
                if self.pieces_read < message.pieces {
                    break;
                }
                self.pieces.clear();
                self.pieces_read = 0;
            }
            self.arrived[self.sequence as usize % WINDOW] = None;
            self.sequence = self.sequence.wrapping_add(1);
            self.offset = 0;
            self.unposted.push(message.slot);
        }
        Ok(reader.total)
    }

    unsafe fn read_pieces(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        while let Some(piece) = self.pieces.get(self.pieces_read).filter(|piece| piece.arrived) {
            if piece.bounced {
                let rest = &self.bounce[self.piece_offset..piece.into.len];
                // SAFETY: the caller vouches for the body.
                self.piece_offset += unsafe { reader.take(rest, true) };
                if self.piece_offset < piece.into.len {
                    break;
                }
                self.piece_offset = 0;
            } else if reader.body.peek().is_some_and(|span| span.address == piece.into.address) {
                reader.body.advance(piece.into.len);
                reader.total += piece.into.len;
            } else {
                return Err(Error::failed("a body's destination moved while it was being filled"));
            }
            self.pieces_read += 1;
        }
        Ok(())
    }

    unsafe fn post_pieces(
        &mut self,
        endpoint: &mut impl Endpoint,
        lengths: &[[u8; 4]],
        reader: &Reader<'_>,
    ) -> Result<()> {
        self.piece_stalled = false;
        let mut body = reader.body.clone();
        let waiting: usize = self.pieces[self.pieces_read..].iter().map(|p| p.into.len).sum();
        body.advance(waiting - self.piece_offset);
        while let Some(&length) = lengths.get(self.pieces.len()) {
            let len = u32::from_le_bytes(length) as usize;
            if !(1..=MAX_PIECE).contains(&len) {
                return Err(wire::malformed("a piece of impossible length"));
            }
            let is_next = self.pieces.len() == self.pieces_read;
            let (into, bounced) = match body.contiguous(len) {
                Some(into) => (into, false),
                // Bytes just delivered may name this piece's destination, so bounce only if none were.
                None if is_next && reader.total == 0 => {
                    if self.bounce.len() < len {
                        self.bounce = vec![0; len];
                    }
                    (Span { address: self.bounce.as_mut_ptr(), len }, true)
                }
                None => break,
            };
            let token = Token::of(TokenKind::ReceivePiece(self.pieces.len()));
            // SAFETY: the caller vouches for the body; `bounce` is left alone until this arrives.
            if unsafe { endpoint.receive(self.tags.piece(self.piece_number), into, token) }?
                == Started::Busy
            {
                self.piece_stalled = true;
                break;
            }
            self.pieces.push(Piece { into, bounced, arrived: false });
            self.piece_number = self.piece_number.wrapping_add(1);
            body.advance(len);
        }
        Ok(())
    }
}
