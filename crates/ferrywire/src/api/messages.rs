//! Tagged messages.

use std::sync::Arc;

use super::{Peer, Region, Transfer};
use crate::error::{Error, Result};
use crate::memory::RegionCore;
use crate::session::{EAGER_BYTES, Session, Ticket};
use crate::wire::frame::DELAYED_ACK;

impl Peer {
    /// Sends part of a region to the peer's oldest [`receive`](Self::receive) with this tag.
    ///
    /// Up to 16 KiB go at once, and the send succeeds when the peer's engine holds them. More waits
    /// for the receive, and then moves with no copy.
    #[inline]
    pub fn send(&self, tag: u64, local: &Region, offset: u64, len: u64) -> Result<Transfer> {
        Ok(self.send_range(tag, local, (offset, len), 0)?.0)
    }

    /// As [`send`](Self::send), for a caller that only needs its buffer back. The flag says that
    /// the message has left already; the transfer may end a millisecond or two later.
    #[inline]
    pub fn send_buffered(
        &self,
        tag: u64,
        local: &Region,
        offset: u64,
        len: u64,
    ) -> Result<(Transfer, bool)> {
        self.send_range(tag, local, (offset, len), DELAYED_ACK)
    }

    /// As [`send`](Self::send), from bytes that are copied before this returns.
    pub fn send_bytes(&self, tag: u64, bytes: &[u8]) -> Result<Transfer> {
        self.check_open()?;
        self.connection.expect_send();
        let len = bytes.len() as u64;
        let copy = || RegionCore::copy_of(self.connection.node.next_id(), bytes);
        let large = (len > EAGER_BYTES).then(copy).transpose()?;
        self.submit(|session| match large {
            Some(large) => session.announce(tag, large, 0, len),
            None if session.is_eager(len) => send_eager(session, tag, bytes, 0),
            None => session.announce(tag, copy()?, 0, len),
        })
    }

    /// Receives the peer's next message with this tag, of at most `len` bytes, and yields its length.
    #[inline]
    pub fn receive(&self, tag: u64, local: &Region, offset: u64, len: u64) -> Result<Transfer> {
        self.connection.node.check_process()?;
        self.check_local(local)?.check((offset, len), true)?;
        local.check_no_file("messages")?;
        self.await_stream(&local.core)?;
        self.submit(|session| session.receive(tag, &local.core, offset, len))
    }

    #[inline(always)]
    fn send_range(
        &self,
        tag: u64,
        local: &Region,
        (offset, len): (u64, u64),
        code: u8,
    ) -> Result<(Transfer, bool)> {
        self.check_open()?;
        self.check_local(local)?.check((offset, len), false)?;
        local.check_no_file("messages")?;
        self.await_stream(&local.core)?;
        self.connection.expect_send();
        let region = &local.core;
        // This may wait for a GPU, so it comes before the session is locked.
        let mut fetched = None;
        if region.needs_staging() && len <= EAGER_BYTES {
            local.read_at(offset, fetched.insert(vec![0; len as usize]))?;
        }
        let mut is_eager = false;
        let (transfer, has_left) = self.submit_and_tell(|session| {
            session.check_open(Some(region), None)?;
            is_eager = session.is_eager(len);
            match &fetched {
                _ if !is_eager => self.announce(session, tag, region, (offset, len)),
                Some(bytes) => send_eager(session, tag, bytes, code),
                None => {
                    let mut body = session.new_body(8 + len as usize);
                    body.extend_from_slice(&tag.to_le_bytes());
                    // SAFETY: the range is checked, and the region is open under the session's lock.
                    unsafe { region.append([(offset, len)].into_iter(), len, &mut body) }
                        .map_err(|cause| Error::system("cannot read the local region", cause))?;
                    session.send_eager(body, code)
                }
            }
        })?;
        Ok((transfer, is_eager && has_left))
    }

    /// Memory that peers cannot find is shown only as far as the message reaches.
    fn announce(
        &self,
        session: &mut Session,
        tag: u64,
        region: &Arc<RegionCore>,
        (offset, len): (u64, u64),
    ) -> Result<Ticket> {
        if region.is_published {
            return session.announce(tag, region.clone(), offset, len);
        }
        session.announce(tag, region.view(self.connection.node.next_id(), offset, len), 0, len)
    }
}

#[inline]
fn send_eager(session: &mut Session, tag: u64, bytes: &[u8], code: u8) -> Result<Ticket> {
    let mut body = session.new_body(8 + bytes.len());
    body.extend_from_slice(&tag.to_le_bytes());
    body.extend_from_slice(bytes);
    session.send_eager(body, code)
}
