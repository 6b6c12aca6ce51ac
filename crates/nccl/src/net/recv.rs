//! The receiving end of a connection.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::advert::{self, Advert, Streams};
use super::detour::{Detour, Spares};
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
    spares: Spares,
}

pub struct RecvComm {
    // First, so that nothing lands once the rest is gone.
    connection: Connection,
    posting: Mutex<Posting>,
    /// Unless the protocol is [`Protocol::SendRecv`].
    mailbox: Option<Arc<Mailbox>>,
    /// Under [`Protocol::GpuRdma`].
    advertises_all: bool,
    /// Long messages land in no order: on a stream, or by the writes of a NIC such as EFA.
    is_unordered: bool,
    /// NCCL's RDMA transport cuts a message to its receive, and its sockets refuse one that is
    /// longer. Each transport does as the one that it stands in for.
    may_truncate: bool,
    pub domain: Arc<Domain>,
}

impl RecvComm {
    pub fn new(domain: Arc<Domain>, greeted: Greeted) -> Result<Self> {
        let mailbox = match greeted.protocol {
            Protocol::SendRecv => None,
            Protocol::Rdma | Protocol::GpuRdma => Some(Arc::new(Mailbox::new(&domain)?)),
        };
        let requests = Pool::new(MAX_RECEIVES);
        let posting = Posting { requests, streams: Streams::default(), spares: Spares::default() };
        let connection = greeted.connection;
        Ok(Self {
            posting: Mutex::new(posting),
            mailbox,
            advertises_all: greeted.protocol == Protocol::GpuRdma,
            is_unordered: !connection.has_rma()
                || connection.transport() == "libfabric" && !domain.gpu_path.is_nic_only(),
            may_truncate: !matches!(connection.transport(), "shm" | "tcp"),
            connection,
            domain,
        })
    }

    /// Posts all of `messages` as one request, or none of them if there is no room. `is_polled`
    /// says that a kernel reads the buffer as it fills.
    #[inline]
    pub fn receive<'a>(
        &'a self,
        messages: impl ExactSizeIterator<Item = Result<Message<'a>>>,
        is_polled: bool,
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

        let Posting { requests, streams, spares } = &mut *lock(&self.posting);
        let Some(slot) = requests.vacant() else { return Ok(None) };
        // The engine lands an eager message in order by itself.
        let Located { len, is_on_gpu, .. } = buffers[0];
        let spare =
            (is_polled && self.is_unordered && count == 1 && len > EAGER_LIMIT && !is_on_gpu)
                .then(|| spares.for_request(slot.index, &self.domain, len))
                .transpose()?;
        let mut request = slot.occupy();
        request.detour = spare.as_ref().map(|spare| Detour::new(&mut buffers[0], spare));
        let buffers = &buffers[..count];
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
            let is_advertised = self.advertises_all || len > EAGER_LIMIT || is_on_gpu;
            let posted = if self.advertises_all {
                // Only an empty message comes this way, and even that would stage for a GPU.
                self.connection.receive(id.0, &self.domain.nothing, 0, 0)
            } else {
                self.connection.receive(id.0, region, offset, len)
            };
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
