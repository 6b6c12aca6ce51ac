//! The sending end of a connection.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire::{
    Access, Atomic, AtomicOp, Block, Lookup, Peer, Region, RemoteRegion, Then, Transfer,
};

use super::advert::{self, Advert, Streams};
use super::{EAGER_LIMIT, Located, MAX_MESSAGE, MAX_SENDS, Message, Protocol, Request};
use crate::connect::{Connection, Greeted};
use crate::domain::{Domain, region_name};
use crate::failure::{Failure, Result};
use crate::lock;
use crate::pool::Pool;

/// How long large messages wait for an advertisement before the engine's own rendezvous takes
/// them. None ever comes for a small buffer, or from a host that posts all its sends first.
const PATIENCE: Duration = Duration::from_millis(100);

/// How long closing waits for the last buffered message's acknowledgement. A socket that is closed
/// with input unread is reset, and then retransmits nothing.
const LINGER: Duration = Duration::from_millis(100);

struct Posting {
    requests: Pool<Request>,
    /// Unless the protocol is [`Protocol::SendRecv`].
    writer: Option<Writer>,
    /// The last message that was reported as done before the peer acknowledged it.
    unconfirmed: Option<Transfer>,
}

pub struct SendComm {
    connection: Connection,
    posting: Mutex<Posting>,
    /// An eager message is done once the link has it, as with NCCL's sockets. Where a CPU has to
    /// acknowledge, that takes as long as the message, and no reply comes this way to carry it.
    is_buffered: bool,
    pub domain: Arc<Domain>,
}

impl SendComm {
    pub fn new(domain: Arc<Domain>, greeted: Greeted) -> Result<Self> {
        let Greeted { connection, protocol, .. } = greeted;
        let (peer, transport) = (connection.address(), connection.transport());
        tracing::info!("sending to {peer} over {transport} with protocol {protocol}");
        let writer = match protocol {
            Protocol::SendRecv => None,
            Protocol::Rdma | Protocol::GpuRdma => {
                Some(Writer::new(&domain, &connection, protocol)?)
            }
        };
        let posting =
            Mutex::new(Posting { requests: Pool::new(MAX_SENDS), writer, unconfirmed: None });
        Ok(Self { is_buffered: !connection.has_rma(), connection, posting, domain })
    }

    /// Posts `message`, unless there is no room or its buffer is yet to be advertised.
    #[inline]
    pub fn send(&self, message: Message<'_>) -> Result<Option<*mut c_void>> {
        if message.len > MAX_MESSAGE {
            let len = message.len;
            let message = format_args!("a message has at most {MAX_MESSAGE} bytes, not {len}");
            return Err(Failure::argument(message));
        }
        let message = Located::new(&self.domain, message)?;
        let Located { tag, region, offset, len, .. } = message;
        let peer = &self.connection;
        let Posting { requests, writer, unconfirmed } = &mut *lock(&self.posting);
        let Some(slot) = requests.vacant() else { return Ok(None) };
        let way = match writer {
            None => Ok(Way::Send(u64::from(tag as u32))),
            Some(writer) => writer.choose(peer, message),
        };
        let started = match way {
            Ok(Way::Wait) => return Ok(None),
            Ok(Way::Written(transfer)) => Ok((transfer, false)),
            Ok(Way::Send(tag)) if self.is_buffered => peer.send_buffered(tag, region, offset, len),
            Ok(Way::Send(tag)) => peer.send(tag, region, offset, len).map(|it| (it, false)),
            Err(error) => Err(error),
        };
        match started {
            Ok((transfer, true)) => {
                *unconfirmed = Some(transfer);
                slot.occupy().add_done(tag, len);
            }
            started => slot.occupy().add(tag, len, None, started.map(|(transfer, _)| transfer)),
        }
        // A host that tests its sends late would leave their acknowledgements to the engine's
        // thread, which would then spin beside it. This shows that the connection is being driven.
        peer.progress();
        if let Some(writer) = writer {
            // Last, to stay off the message's path. A lost peer fails the next send.
            let _ = writer.read_adverts(peer);
        }
        Ok(Some(slot.as_ptr()))
    }
}

impl Drop for SendComm {
    fn drop(&mut self) {
        if let Some(transfer) = lock(&self.posting).unconfirmed.take() {
            let _ = transfer.wait_timeout(LINGER);
        }
    }
}

/// How a message goes.
enum Way {
    Wait,
    /// As the engine's own message, with this tag.
    Send(u64),
    Written(Transfer),
}

/// Takes in advertisements, and chooses how each message goes.
struct Writer {
    streams: Streams,
    inbox: Region,
    /// The receive that waits for the next advertisements, until the connection ends.
    listening: ferrywire::Result<Transfer>,
    regions: RemoteRegions,
    /// Under [`Protocol::GpuRdma`]: a message waits for its advertisement, however long.
    writes_all: bool,
    /// The last buffer advertised was on a GPU, where a write beats an eager message's copy.
    target_is_gpu: bool,
    /// When a message first waited, if no advertisement has come since.
    waiting_since: Option<Instant>,
    /// How many messages were written to an advertised buffer, and how many were not.
    written: u64,
    sent: u64,
}

impl Writer {
    fn new(domain: &Domain, peer: &Peer, protocol: Protocol) -> Result<Self> {
        let name = region_name(domain.fresh_number());
        let inbox = domain.engine.register(&name, vec![0; advert::MAX_BATCH], Access::ReadOnly)?;
        Ok(Self {
            streams: Streams::default(),
            listening: peer.receive(advert::TAG, &inbox, 0, inbox.len()),
            inbox,
            regions: RemoteRegions::default(),
            writes_all: protocol == Protocol::GpuRdma,
            target_is_gpu: false,
            waiting_since: None,
            written: 0,
            sent: 0,
        })
    }

    #[inline]
    fn choose(&mut self, peer: &Peer, message: Located<'_>) -> ferrywire::Result<Way> {
        let is_large = message.len > EAGER_LIMIT;
        let prefers_write = self.writes_all || is_large || message.is_on_gpu || self.target_is_gpu;
        if message.len > 0 && prefers_write {
            self.read_adverts(peer)?;
            if self.streams.upcoming(message.tag).is_none() && peer.progress() {
                self.read_adverts(peer)?;
            }
            if let Some(advert) = self.streams.upcoming(message.tag) {
                return self.write(peer, message, advert);
            }
            let mut waited = || self.waiting_since.get_or_insert_with(Instant::now).elapsed();
            if self.writes_all || (is_large && waited() < PATIENCE) {
                return Ok(Way::Wait);
            }
        }
        self.sent += 1;
        Ok(Way::Send(self.streams.advance(message.tag).0))
    }

    fn write(
        &mut self,
        peer: &Peer,
        message: Located<'_>,
        advert: Advert,
    ) -> ferrywire::Result<Way> {
        let mailbox = self.regions.find(peer, advert.mailbox)?;
        // An empty receive has no region.
        let buffer = if advert.len == 0 {
            mailbox.clone()
        } else {
            self.regions.find(peer, advert.region)?
        };
        let (Some(buffer), Some(mailbox)) = (buffer, mailbox) else { return Ok(Way::Wait) };
        self.streams.advance(message.tag);
        self.written += 1;
        let block = Block::new(message.offset, advert.offset, message.len.min(advert.len.into()));
        // The whole length, so that the receiver knows if the message did not fit.
        let length = Atomic::u64(AtomicOp::Swap(message.len + 1));
        let signal = Then::signal(&mailbox, u64::from(advert.word) * 8, length);
        peer.write_then(message.region, &buffer, &[block], signal).map(Way::Written)
    }

    #[inline]
    fn read_adverts(&mut self, peer: &Peer) -> ferrywire::Result<()> {
        while let Some(len) = self.listening.as_ref().map_err(Clone::clone)?.outcome() {
            let batch = &mut [0; advert::MAX_BATCH][..len? as usize];
            self.inbox.read_at(0, batch)?;
            for advert in batch.chunks(advert::SIZE).filter_map(Advert::decode) {
                self.target_is_gpu = advert.is_on_gpu;
                self.streams.note(advert);
            }
            self.waiting_since = None;
            self.listening = peer.receive(advert::TAG, &self.inbox, 0, self.inbox.len());
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        tracing::debug!(written = self.written, sent = self.sent, "closing a connection:");
        // It fails only when the engine is closed, and the region with it.
        let _ = self.inbox.close();
    }
}

enum Known {
    Asked(Lookup),
    Found(RemoteRegion),
}

/// The receiver's regions by number, each looked up when it is first advertised.
#[derive(Default)]
struct RemoteRegions(HashMap<u64, Known>);

impl RemoteRegions {
    fn find(&mut self, peer: &Peer, number: u64) -> ferrywire::Result<Option<RemoteRegion>> {
        // Forgetting closed regions only when the table is full keeps the cost constant.
        if self.0.len() == self.0.capacity() && !self.0.contains_key(&number) {
            self.0.retain(|_, known| !matches!(known, Known::Found(it) if it.is_closed()));
        }
        let known = match self.0.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Known::Asked(peer.start_lookup(&region_name(number))?))
            }
        };
        match known {
            Known::Found(region) => Ok(Some(region.clone())),
            Known::Asked(lookup) => {
                peer.progress();
                let found = lookup.try_wait().transpose()?;
                Ok(found.inspect(|region| *known = Known::Found(region.clone())))
            }
        }
    }
}
