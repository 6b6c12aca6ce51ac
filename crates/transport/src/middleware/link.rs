//! The [`Link`] over one endpoint.

use std::time::Duration;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::posts::Posts;
use super::wire::Tags;
use super::{Completion, Endpoint, INLINE, Limits, TokenKind};
use crate::{Capabilities, Error, Link, PortPair, Post, RemoteKey, Result, Sleep, Slices, Span};

/// How soon to try again where a library has no room; it gives no notice when it has.
const RETRY: Duration = Duration::from_micros(200);

pub struct TaggedLink<E: Endpoint> {
    // Dropped in this order: keys, then the endpoint, then the memory that it may be filling.
    posts: Posts<E>,
    endpoint: E,
    inbound: Inbound,
    outbound: Outbound,
    limits: Limits,
    completions: Vec<Completion>,
    /// Held back until what arrived before it has been handed over.
    failure: Option<Error>,
}

impl<E: Endpoint> TaggedLink<E> {
    pub fn new(mut endpoint: E, limits: Limits, name: u32, route: &PortPair) -> Result<Self> {
        // Numbers start just below their wrap, so that every link soon crosses it.
        let tags = Tags(name);
        let first = u32::MAX - 7;
        let mut inbound = Inbound::new(tags, limits.direct, first);
        inbound.post_slots(&mut endpoint)?;
        Ok(Self {
            posts: Posts::new(limits, endpoint.pool().depth(), route.local_port, route.remote_port),
            endpoint,
            inbound,
            outbound: Outbound::new(tags, limits, first),
            limits,
            completions: Vec::new(),
            failure: None,
        })
    }

    fn turn(&mut self) -> Result<()> {
        self.inbound.post_slots(&mut self.endpoint)?;
        let polled = self.endpoint.poll(&mut self.completions);
        for Completion { token, len } in self.completions.drain(..) {
            match token.purpose() {
                TokenKind::ReceiveSlot(slot) => {
                    let credit = self.inbound.slot_arrived(self.endpoint.pool(), slot, len)?;
                    self.outbound.take_credit(credit)?;
                }
                TokenKind::SendSlot(slot) => self.outbound.slot_sent(slot),
                TokenKind::ReceivePiece(index) => self.inbound.piece_arrived(index, len)?,
                TokenKind::SendPiece(_) => self.outbound.piece_sent(),
                TokenKind::Transfer(operation) => self.posts.transferred(operation),
                TokenKind::Confirmation => self.posts.proved(),
                TokenKind::Doorbell => {}
            }
        }
        polled?;
        self.outbound.drive(&mut self.endpoint, self.inbound.credit())?;
        self.posts.prove(&mut self.endpoint)
    }

    fn advance(&mut self) {
        if self.failure.is_none() {
            self.failure = self.turn().err();
        }
    }

    fn health(&self) -> Result<()> {
        match &self.failure {
            Some(error) if !self.inbound.has_bytes() && !self.posts.has_complete() => {
                Err(self.posts.blame(error))
            }
            _ => Ok(()),
        }
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl<E: Endpoint> Link for TaggedLink<E> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stream: true,
            rma: self.limits.rma,
            atomics: false,
            inline: if self.limits.rma { INLINE } else { 0 },
            chunk: if self.limits.direct { 4 << 20 } else { 1 << 20 },
            window: if self.limits.direct { 16 << 20 } else { 4 << 20 },
            copy_below: 64,
        }
    }

    fn describe(&self) -> String {
        self.endpoint.describe()
    }

    fn confirmation(&self) -> Option<Vec<u8>> {
        self.endpoint.confirmation()
    }

    fn confirm(&mut self, confirmation: &[u8]) {
        self.endpoint.confirm(confirmation);
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        if self.failure.is_some() {
            return self.health().map(|()| 0);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.outbound.send(&mut self.endpoint, self.inbound.credit(), head, body) }
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        self.health()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.inbound.receive(&mut self.endpoint, body, spill) }
    }

    fn borrows(&self) -> bool {
        self.outbound.borrows() || self.inbound.borrows()
    }

    fn import_key(&mut self, key: &[u8]) -> Result<RemoteKey> {
        if !self.limits.rma {
            return Err(Error::failed("this link has no native remote memory access"));
        }
        self.posts.import(&mut self.endpoint, key)
    }

    unsafe fn post(&mut self, post: Post<'_>, slices: &mut Slices<'_>) -> Result<()> {
        if self.failure.is_some() {
            return self.health();
        }
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { self.posts.post(&mut self.endpoint, post, slices) };
        // Operations started before a failure belong to no post, so polling must stop here.
        self.failure = outcome.as_ref().err().cloned();
        outcome
    }

    fn poll(&mut self) -> Result<usize> {
        self.advance();
        self.health()?;
        Ok(self.posts.take_complete())
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        // The library can be armed only when it is idle, so poll it first. Any completion may make
        // room for a post, so the engine must not sleep after one.
        let before = self.posts.room();
        self.advance();
        if self.failure.is_some()
            || self.inbound.is_ready()
            || self.posts.has_complete()
            || self.posts.room() > before
            || sending && self.outbound.is_ready()
        {
            sleep.at_most(Duration::ZERO);
            return Ok(());
        }
        self.inbound.post_slots(&mut self.endpoint)?;
        if self.posts.take_stalled() || self.outbound.is_stalled() || self.inbound.is_stalled() {
            sleep.at_most(RETRY);
        }
        self.endpoint.prepare_sleep(sleep)
    }

    fn closes_slowly(&self) -> bool {
        // Only a NIC needs its memory registered, and only a NIC's queues are slow to close.
        self.limits.rma || !self.limits.direct
    }
}

impl<E: Endpoint> Drop for TaggedLink<E> {
    fn drop(&mut self) {
        self.endpoint.abort();
    }
}
