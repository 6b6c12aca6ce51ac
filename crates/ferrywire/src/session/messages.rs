//! Matching tagged messages with receives. A small message travels in its frame; a large one is
//! announced, and then read.

use std::collections::HashMap;
use std::sync::Arc;

use super::by_tag::ByTag;
use super::ids::OperationIndex;
use super::ordered::{CREDIT_STEP, Class, Ordered};
use super::route::EAGER_BYTES;
use crate::budget::{Account, Budget};
use crate::wire::control::OperationId;
use crate::wire::frame::{Violation, charge};

/// Credit that eager messages leave for announcements, so that a receiver who wants a later
/// message first can still be told of it.
const ANNOUNCEMENT_RESERVE: u64 = 2 * CREDIT_STEP;
/// An announcement would be no smaller.
const ALWAYS_EAGER: u64 = 64;

pub struct Announcement {
    pub send: OperationId,
    pub region: u64,
    pub offset: u64,
    pub len: u64,
}

/// A message that came before its receive.
pub enum Early {
    Whole(Vec<u8>),
    Announced(Announcement),
}

impl Early {
    /// The bytes that it holds here.
    fn len(&self) -> usize {
        if let Self::Whole(bytes) = self { bytes.len() } else { 0 }
    }
}

pub struct Messages {
    /// Receives that wait for a message.
    pub posted: ByTag<OperationIndex>,
    early: ByTag<Early>,
    /// The tag and the key of each announced one among those.
    announced: HashMap<OperationId, (u64, u64)>,
    /// The memory that they take.
    account: Account,
    /// Credit freed and not yet reported.
    freed: u64,
}

/// Whether a message is to travel in its frame.
#[inline]
pub fn is_eager(len: u64, ordered: &Ordered) -> bool {
    let has_credit =
        || ordered.has_credit(Class::Messages, charge(len as usize) + ANNOUNCEMENT_RESERVE);
    len <= ALWAYS_EAGER || (len <= EAGER_BYTES && has_credit())
}

impl Messages {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            posted: ByTag::default(),
            early: ByTag::default(),
            announced: HashMap::new(),
            account: Account::new(budget),
            freed: 0,
        }
    }

    /// A message has come with `len` bytes in its frame. Gives its receive, or else keeps `early`.
    #[inline]
    pub fn arrived(
        &mut self,
        (tag, len): (u64, usize),
        early: impl FnOnce() -> Early,
        ordered: &mut Ordered,
    ) -> Result<Option<OperationIndex>, Violation> {
        ordered.use_credit(Class::Messages, charge(len))?;
        let receive = self.posted.pop(tag);
        match receive {
            Some(_) => self.free_credit(len, ordered),
            None => self.keep(tag, early())?,
        }
        Ok(receive)
    }

    /// Refusing one message would pair every later one with the wrong receive, so at the limit the
    /// connection ends.
    fn keep(&mut self, tag: u64, early: Early) -> Result<(), Violation> {
        let refusal = "a message when this engine had no room left for unmatched ones";
        self.account.charge(charge(early.len()) as usize).or(Err(refusal))?;
        let send = if let Early::Announced(known) = &early { Some(known.send) } else { None };
        let key = self.early.push(tag, early);
        self.announced.extend(send.map(|send| (send, (tag, key))));
        Ok(())
    }

    /// The oldest message with this tag that waits for a receive.
    #[inline]
    pub fn take_early(&mut self, tag: u64, ordered: &mut Ordered) -> Option<Early> {
        let early = self.early.pop(tag)?;
        if let Early::Announced(known) = &early {
            self.announced.remove(&known.send);
        }
        self.release(&early, ordered);
        Some(early)
    }

    /// Forgets an announced message. False if a receive has taken it.
    pub fn retract(&mut self, send: OperationId, ordered: &mut Ordered) -> bool {
        let early = self.announced.remove(&send).and_then(|(tag, key)| self.early.remove(tag, key));
        early.inspect(|early| self.release(early, ordered)).is_some()
    }

    #[inline]
    fn release(&mut self, early: &Early, ordered: &mut Ordered) {
        self.account.release(charge(early.len()) as usize);
        self.free_credit(early.len(), ordered);
    }

    #[inline]
    fn free_credit(&mut self, len: usize, ordered: &mut Ordered) {
        self.freed += charge(len);
        if self.freed >= CREDIT_STEP {
            ordered.return_credit(Class::Messages, std::mem::take(&mut self.freed));
        }
    }

    /// What has come whole can still be received after the connection's end.
    pub fn close(&mut self, ordered: &mut Ordered) {
        self.posted = ByTag::default();
        for send in self.announced.keys().copied().collect::<Vec<_>>() {
            self.retract(send, ordered);
        }
        self.announced = HashMap::new();
        self.account.trim();
    }
}
