//! A send or a grouped receive, until the host has seen it end.

use std::sync::Arc;

use ferrywire::{ErrorKind, Transfer};

use super::detour::Detour;
use super::recv::Mailbox;
use crate::failure::{Failure, Result};

/// One buffer of a request.
struct Part {
    tag: i32,
    capacity: u64,
    /// The mailbox word that tells of a write, if the buffer was advertised.
    word: Option<usize>,
    /// Until the part ends.
    transfer: Option<Transfer>,
    len: u64,
}

#[derive(Default)]
pub struct Request {
    /// Kept from one use to the next, so that posting does not allocate.
    parts: Vec<Part>,
    pub(super) mailbox: Option<Arc<Mailbox>>,
    /// Whether a message that is longer than its buffer is cut short. If not, it is an error.
    pub(super) may_truncate: bool,
    /// Only for a receive of one buffer.
    pub(super) detour: Option<Detour>,
    failure: Option<Failure>,
}

impl Request {
    /// Adds a buffer. A lost peer is left for `test` to report: a host may post to one that has
    /// closed, and then close without testing.
    #[inline]
    pub(super) fn add(
        &mut self,
        tag: i32,
        capacity: u64,
        word: Option<usize>,
        started: ferrywire::Result<Transfer>,
    ) {
        match started {
            Ok(transfer) => {
                self.parts.push(Part { tag, capacity, word, transfer: Some(transfer), len: 0 });
            }
            Err(error) => self.failure = Some(failed(tag, capacity, error)),
        }
    }

    /// Adds a buffer that is done already.
    #[inline]
    pub(super) fn add_done(&mut self, tag: i32, len: u64) {
        self.parts.push(Part { tag, capacity: len, word: None, transfer: None, len });
    }

    /// Whether every buffer is done. If so, `report` is given each one's index and length.
    #[inline]
    pub fn poll(&mut self, mut report: impl FnMut(usize, i32)) -> Result<bool> {
        if self.failure.is_none() {
            match self.advance() {
                Ok(false) => return Ok(false),
                Ok(true) => {}
                Err(failure) => self.failure = Some(failure),
            }
        }
        if let Some(failure) = &mut self.failure {
            return Err(failure.report());
        }
        self.parts.drain(..).enumerate().for_each(|(index, part)| report(index, part.len as i32));
        Ok(true)
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        let mut is_done = true;
        for part in &mut self.parts {
            let Some(transfer) = &part.transfer else { continue };
            // One round of progress serves all the parts, but any of them may have failed.
            let outcome = if is_done { transfer.try_wait() } else { transfer.outcome() };
            // Read after the outcome, so that a peer that wrote and then left is no failure.
            let written = part.word.and_then(|word| self.mailbox.as_ref()?.take(word));
            let len = match (written, outcome) {
                (Some(len), _) if len > part.capacity && !self.may_truncate => {
                    let capacity = part.capacity;
                    let cause = format_args!("{len} bytes were sent to a receive of {capacity}");
                    return Err(truncated(part.tag, cause));
                }
                (Some(len), _) => {
                    transfer.unpost();
                    len
                }
                (None, None) => {
                    is_done = false;
                    continue;
                }
                (None, Some(Ok(len))) => len,
                (None, Some(Err(error))) => match error.kind() {
                    ErrorKind::Truncated if self.may_truncate => part.capacity,
                    ErrorKind::Truncated => return Err(truncated(part.tag, error)),
                    _ => return Err(failed(part.tag, part.capacity, error)),
                },
            };
            part.len = len.min(part.capacity);
            part.transfer = None;
        }
        if is_done && let Some(detour) = self.detour.take() {
            detour.finish(self.parts[0].len)?;
        }
        Ok(is_done)
    }
}

#[cold]
fn failed(tag: i32, len: u64, error: ferrywire::Error) -> Failure {
    Failure::from(error).during(format_args!("a message of {len} bytes with tag {tag}"))
}

#[cold]
fn truncated(tag: i32, cause: impl std::fmt::Display) -> Failure {
    Failure::usage(format_args!(
        "message truncated, with tag {tag}: {cause}; give every rank the same counts, types, \
         NCCL_PROTO and NCCL_ALGO"
    ))
}
