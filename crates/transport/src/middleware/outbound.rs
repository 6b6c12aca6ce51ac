//! The sending half of the byte stream.
//!
//! Heads and short spans are copied into numbered messages. A long span goes as a message of its
//! own (a piece) straight from its memory, announced by the numbered message before it.

use std::ptr;

use super::cursor::Cursor;
use super::wire::{self, Credit, HEADER, Header, MAX_PIECE, OVERHEAD, Tags};
use super::{Endpoint, Limits, PIECES, SEND_SLOTS, Started, Token, TokenKind, WINDOW};
use crate::{Result, Span};

/// Shorter spans cost less to copy than the library's rendezvous does.
pub const MIN_PIECE: usize = 32 << 10;

pub struct Outbound {
    tags: Tags,
    limits: Limits,
    /// The next message's number.
    sequence: u32,
    /// The highest credit received from the peer.
    credit: Credit,
    /// The last credit sent to the peer.
    announced: Credit,
    free: Vec<usize>,
    /// A slot and its length, built while the library had no room.
    stalled: Option<(usize, usize)>,
    /// The last message's pieces. Nothing follows them until all have gone and been reported.
    pieces: Vec<Span>,
    started: usize,
    finished: usize,
    piece_number: u32,
}

impl Outbound {
    pub fn new(tags: Tags, limits: Limits, first: u32) -> Self {
        Self {
            tags,
            limits,
            sequence: first,
            credit: Credit { read: first, asked: first },
            announced: Credit { read: first, asked: first },
            free: (0..SEND_SLOTS).rev().collect(),
            stalled: None,
            pieces: Vec::with_capacity(PIECES),
            started: 0,
            finished: 0,
            piece_number: first,
        }
    }

    pub fn borrows(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Whether `send` would get further now.
    pub fn is_ready(&self) -> bool {
        if self.borrows() { self.finished == self.pieces.len() } else { self.has_room() }
    }

    /// Whether a send waits for room in the library, which raises no event when it has some.
    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some() || self.next_piece().is_some()
    }

    fn next_piece(&self) -> Option<Span> {
        let asked_ahead = self.credit.asked.wrapping_sub(self.piece_number).cast_signed();
        let is_keeping_up = asked_ahead >= -(self.started as i32);
        let may_go =
            !self.limits.eager || asked_ahead > 0 || self.limits.runs_ahead && is_keeping_up;
        self.pieces.get(self.started).copied().filter(|_| may_go)
    }

    fn has_room(&self) -> bool {
        self.stalled.is_none()
            && !self.free.is_empty()
            && (self.sequence.wrapping_sub(self.credit.read) as usize) < WINDOW
    }

    pub fn slot_sent(&mut self, slot: usize) {
        self.free.push(slot);
    }

    pub fn piece_sent(&mut self) {
        self.finished += 1;
    }

    pub fn take_credit(&mut self, credit: Credit) -> Result<()> {
        // Ignore a lower count: it came in a message that was overtaken.
        let gain = credit.read.wrapping_sub(self.credit.read);
        if gain.cast_signed() > 0 {
            if gain > self.sequence.wrapping_sub(self.credit.read) {
                return Err(wire::malformed("credit for what was never sent"));
            }
            self.credit.read = credit.read;
        }
        if credit.asked.wrapping_sub(self.credit.asked).cast_signed() > 0 {
            self.credit.asked = credit.asked;
        }
        Ok(())
    }

    /// As [`crate::Link::send`]. `credit` is this end's, for the peer.
    pub unsafe fn send(
        &mut self,
        endpoint: &mut impl Endpoint,
        credit: Credit,
        mut head: &[u8],
        body: &[Span],
    ) -> Result<usize> {
        let mut body = Cursor::new(body);
        let mut total = 0;
        while self.is_ready() {
            if self.borrows() {
                let len = self.pieces.drain(..).map(|piece| piece.len).sum();
                self.started = 0;
                self.finished = 0;
                body.advance(len);
                total += len;
            } else if head.is_empty() && body.peek().is_none() {
                break;
            } else {
                // SAFETY: the caller vouches for `body`.
                total += unsafe { self.build(endpoint, credit, &mut head, &mut body) };
                self.start(endpoint)?;
            }
        }
        Ok(total)
    }

    /// Starts what is stalled, and returns credit if no message is about to.
    pub fn drive(&mut self, endpoint: &mut impl Endpoint, credit: Credit) -> Result<()> {
        self.start(endpoint)?;
        let is_due = credit.read.wrapping_sub(self.announced.read) as usize >= WINDOW / 2
            || self.limits.eager && credit.asked != self.announced.asked;
        if is_due
            && self.stalled.is_none()
            && let Some(slot) = self.free.pop()
        {
            let header = self.header(credit, 0, 0).encode();
            // SAFETY: the slot is free, and longer than a header.
            unsafe { endpoint.pool().send_slot(slot).address.cast::<[u8; HEADER]>().write(header) };
            self.stalled = Some((slot, HEADER));
            self.start(endpoint)?;
        }
        Ok(())
    }

    fn header(&mut self, credit: Credit, head: usize, pieces: usize) -> Header {
        self.announced = credit;
        let (head, pieces) = (head as u16, pieces as u16);
        Header { link: self.tags.0, sequence: self.sequence, credit, head, pieces }
    }

    /// Fills a slot, and returns how many stream bytes it took. `body` stays before the pieces.
    unsafe fn build(
        &mut self,
        endpoint: &impl Endpoint,
        credit: Credit,
        head: &mut &[u8],
        body: &mut Cursor<'_>,
    ) -> usize {
        let Some(slot) = self.free.pop() else { return 0 };
        let start = endpoint.pool().send_slot(slot).address;
        let bytes = start.wrapping_add(HEADER);
        let room = self.limits.slot - OVERHEAD;

        let (taken, rest) = head.split_at(head.len().min(room));
        *head = rest;
        // SAFETY: the slot is free, and has `room` bytes here.
        unsafe { ptr::copy_nonoverlapping(taken.as_ptr(), bytes, taken.len()) };
        let mut len = taken.len();
        while len < room
            && let Some(span) = body.peek().filter(|span| !self.goes_uncopied(*span))
        {
            let step = span.len.min(room - len);
            // SAFETY: as above; the caller vouches for the span.
            unsafe { ferrywire_sys::copy::copy(span.address, bytes.add(len), step) };
            body.advance(step);
            len += step;
        }
        if head.is_empty() {
            self.choose_pieces(body.clone());
        }

        let header = self.header(credit, taken.len(), self.pieces.len()).encode();
        // SAFETY: `OVERHEAD` leaves room for the header and for every length.
        unsafe {
            start.cast::<[u8; HEADER]>().write(header);
            for (index, piece) in self.pieces.iter().enumerate() {
                bytes.add(len).cast::<[u8; 4]>().add(index).write((piece.len as u32).to_le_bytes());
            }
        }
        self.sequence = self.sequence.wrapping_add(1);
        self.stalled = Some((slot, HEADER + len + 4 * self.pieces.len()));
        len
    }

    fn goes_uncopied(&self, span: Span) -> bool {
        self.limits.direct && span.len.min(self.limits.message) >= MIN_PIECE
    }

    fn choose_pieces(&mut self, mut body: Cursor<'_>) {
        while self.pieces.len() < PIECES
            && let Some(span) = body.peek().filter(|span| self.goes_uncopied(*span))
        {
            let len = span.len.min(MAX_PIECE).min(self.limits.message);
            self.pieces.push(Span { len, ..span });
            body.advance(len);
        }
        // A peer that reads after this end has closed may find the memory reused. So the last byte
        // goes later, in a message that is sent only if the pieces were taken in time.
        if self.limits.reads_after_close
            && let Some(last) = self.pieces.last_mut()
        {
            last.len -= 1;
        }
    }

    fn start(&mut self, endpoint: &mut impl Endpoint) -> Result<()> {
        if let Some((slot, len)) = self.stalled {
            let from = Span { len, ..endpoint.pool().send_slot(slot) };
            // SAFETY: the slot is off the free list until its completion.
            match unsafe {
                endpoint.send(self.tags.slot(), from, Token::of(TokenKind::SendSlot(slot)))
            }? {
                Started::Busy => return Ok(()),
                Started::Pending => {}
                Started::Done => self.free.push(slot),
            }
            self.stalled = None;
        }
        while let Some(piece) = self.next_piece() {
            let token = Token::of(TokenKind::SendPiece(self.started));
            // SAFETY: `borrows` holds until the piece has completed.
            match unsafe { endpoint.send(self.tags.piece(self.piece_number), piece, token) }? {
                Started::Busy => break,
                Started::Pending => {}
                Started::Done => self.finished += 1,
            }
            self.started += 1;
            self.piece_number = self.piece_number.wrapping_add(1);
        }
        Ok(())
    }
}
