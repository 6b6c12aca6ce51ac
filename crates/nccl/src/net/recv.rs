//! The receiving end of a connection.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::advert::{self, Advert, Streams};
use super::{EAGER_LIMIT, Located, MAX_GROUP, MAX_MESSAGE, MAX_RECEIVES, MAX_SENDS};
use super::{Message, Protocol, Request};
use crate::connect::{Connection, Greeted};
use crate::domain::Domain;
use crate::failure::{Failure, Result};
use crate::lock;
use crate::pool::Pool;
use crate::registration::{Buffer, BufferKind, Published};

/// A word for each buffer that can be waiting. The sender sets it to its message's length, plus 1.
pub(super) struct Mailbox {
    // Before `words`, so that it is closed before they are freed.
    published: Published,
    words: Vec<AtomicU64>,
}

impl Mailbox {
    fn new(domain: &Domain) -> Result<Self> {
        let words: Vec<_> = (0..MAX_SENDS).map(|_| AtomicU64::new(0)).collect();
        let address = words.as_ptr() as usize;
        let len = size_of_val(&words[..]) as u64;
        // SAFETY: the words outlive the region, and are only used as atomics.
        let buffer = unsafe { Buffer::new(address, len, BufferKind::Host) }?;
        Ok(Self { published: Published::new(domain, &buffer)?, words })
    }

    /// The length that `word` tells of, if any. The word is then ready for its next buffer.
    #[inline]
    pub fn take(&self, word: usize) -> Option<u64> {
        let len = self.words[word].load(Ordering::Acquire).checked_sub(1)?;
        self.words[word].store(0, Ordering::Relaxed);
        Some(len)
    }
}

struct Posting {
    requests: Pool<Request>,
    streams: Streams,
}

pub struct RecvComm {
    // First, so that nothing lands once the rest is gone.
    connection: Connection,
    posting: Mutex<Posting>,
    /// Under [`Protocol::Rdma`].
    mailbox: Option<Arc<Mailbox>>,
    /// NCCL's RDMA transport cuts a message to its receive, and its sockets refuse one that is
    /// longer. Each transport does as the one that it stands in for.
    may_truncate: bool,
    pub domain: Arc<Domain>,
}

impl RecvComm {
    pub fn new(domain: Arc<Domain>, greeted: Greeted) -> Result<Self> {
        let mailbox = match greeted.protocol {
            Protocol::SendRecv => None,
            Protocol::Rdma => Some(Arc::new(Mailbox::new(&domain)?)),
        };
        let posting = Posting { requests: Pool::new(MAX_RECEIVES), streams: Streams::default() };
        let connection = greeted.connection;
        let may_truncate = !matches!(connection.transport(), "shm" | "tcp");
        Ok(Self { connection, posting: Mutex::new(posting), mailbox, may_truncate, domain })
    }

    /// Posts all of `messages` as one request, or none of them if there is no room.
    #[inline]
    pub fn receive<'a>(
        &'a self,
        messages: impl ExactSizeIterator<Item = Result<Message<'a>>>,
    ) -> Result<Option<*mut c_void>> {
        let count = messages.len();
        if !(1..=MAX_GROUP).contains(&count) {
            let message = format_args!("a receive has 1 to {MAX_GROUP} buffers, not {count}");
            return Err(Failure::misuse(message));
        }
        let mut buffers = [Located::empty(&self.domain, 0); MAX_GROUP];
        for (buffer, message) in buffers.iter_mut().zip(messages) {
            *buffer = Located::new(&self.domain, message?)?;
            buffer.len = buffer.len.min(MAX_MESSAGE);
        }
        let buffers = &buffers[..count];

        let Posting { requests, streams } = &mut *lock(&self.posting);
        let Some(slot) = requests.vacant() else { return Ok(None) };
        let mut request = slot.occupy();
        request.may_truncate = self.may_truncate;
        if let Some(mailbox) = &self.mailbox {
            request.mailbox.get_or_insert_with(|| Arc::clone(mailbox));
            self.advertise(buffers, streams, &mut request, mailbox, slot.index * MAX_GROUP);
        } else {
            for &Located { tag, region, offset, len, .. } in buffers {
                let posted = self.connection.receive(u64::from(tag as u32), region, offset, len);
                request.add(tag, len, None, posted);
            }
        }
        Ok(Some(slot.as_ptr()))
    }

    fn advertise(
        &self,
        buffers: &[Located<'_>],
        streams: &mut Streams,
        request: &mut Request,
        mailbox: &Mailbox,
        first_word: usize,
    ) {
        let mut batch = [0; advert::MAX_BATCH];
        let mut filled = 0;
        for (word, buffer) in (first_word..).zip(buffers) {
            let Located { tag, region, number, offset, len, is_on_gpu } = *buffer;
            let id = streams.advance(tag);
            let is_advertised = len > EAGER_LIMIT || is_on_gpu;
            let posted = self.connection.receive(id.0, region, offset, len);
            request.add(tag, len, is_advertised.then_some(word), posted);
            if is_advertised {
                let len = len as u32;
                let mailbox = mailbox.published.number;
                let word = word as u16;
                Advert { id, region: number, offset, len, is_on_gpu, mailbox, word }
                    .encode(&mut batch[filled..]);
                filled += advert::SIZE;
            }
        }
        if filled > 0 {
            // Only a lost peer refuses this, and then the receives end by themselves.
            let _ = self.connection.send_bytes(advert::TAG, &batch[..filled]);
        }
    }
}
