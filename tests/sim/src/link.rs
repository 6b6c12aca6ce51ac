//! A reliable link: a socket, or a queue pair with native remote access.

use std::any::Any;
use std::collections::VecDeque;

use ferrywire_transport::{
    Capabilities, Direction, Error, ErrorKind, Grant, Link, Local, Memory, Post, RemoteKey, Result,
    Sleep, Slices, Span, Standing, Window,
};

use super::network::{Call, Condition, Limits, Packet, PathId, Run, Shared, gather, scatter};
use super::provider::Registered;

/// One end of a cable.
pub struct Plug {
    pub network: Shared,
    pub cable: u64,
    pub side: usize,
}

impl Plug {
    pub fn capabilities(&self, stream: bool, rma: bool) -> Capabilities {
        let limits = self.network.lock().limits;
        Capabilities {
            stream,
            rma,
            atomics: rma,
            inline: 32,
            chunk: limits.chunk,
            window: limits.window,
            copy_below: 64,
        }
    }

    /// Panics if this call has been chosen to.
    fn note(&self, call: Call) {
        let mut network = self.network.lock();
        let panics = &mut network.end(self.cable, self.side).panics;
        match *panics {
            Some((chosen, 0)) if chosen == call => panic!("a simulated bug in {call:?}"),
            Some((chosen, left)) if chosen == call => *panics = Some((call, left - 1)),
            _ => {}
        }
    }

    fn path(&self) -> PathId {
        self.network.lock().cables[&self.cable].path
    }

    /// The port at this end, and the one at the other.
    fn ports(&self) -> (usize, usize) {
        let PathId::Ports(dialler, listener) = self.path() else { panic!("a socket has no ports") };
        if self.side == 0 { (dialler, listener) } else { (listener, dialler) }
    }

    pub fn describe(&self) -> String {
        match self.path() {
            PathId::Socket(index) => format!("socket {index}"),
            PathId::Ports(dialler, listener) => format!("port {dialler} to {listener}"),
        }
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.network.lock().unplug(self.cable, self.side);
    }
}

/// The first `most` bytes of `head` and `body`.
///
/// # Safety
/// As for [`Link::send`].
pub unsafe fn take_prefix(head: &[u8], body: &[Span], mut most: usize) -> Vec<u8> {
    let runs = [(head.as_ptr().expose_provenance(), head.len())].into_iter().chain(runs(body));
    let cut = |(address, len): Run| {
        let len = len.min(most);
        most -= len;
        (address, len)
    };
    // SAFETY: the caller's contract.
    unsafe { gather(&runs.map(cut).collect::<Vec<_>>()) }
}

/// Moves up to `most` bytes that have arrived into `body`, then `spill`.
///
/// # Safety
/// As for [`Link::receive`].
pub unsafe fn hand_over(
    arrived: &mut VecDeque<u8>,
    body: &[Span],
    spill: &mut [u8],
    most: usize,
) -> usize {
    if arrived.is_empty() {
        return 0;
    }
    let runs: Vec<_> =
        runs(body).chain([(spill.as_mut_ptr().expose_provenance(), spill.len())]).collect();
    let count =
        runs.iter().map(|run| run.1).sum::<usize>().min(most).min(arrived.as_slices().0.len());
    // SAFETY: the caller's contract.
    unsafe { scatter(&arrived.as_slices().0[..count], &runs) };
    arrived.drain(..count);
    count
}

fn runs(spans: &[Span]) -> impl Iterator<Item = Run> {
    spans.iter().map(|span| (span.address.expose_provenance(), span.len))
}

pub struct ReliableLink {
    plug: Plug,
    can: Capabilities,
    /// How many blocks each unreported post has.
    posts: VecDeque<usize>,
    mapper: Option<Box<dyn Link>>,
}

impl ReliableLink {
    pub fn boxed(plug: Plug, stream: bool, rma: bool) -> Box<dyn Link> {
        let can = plug.capabilities(stream, rma);
        Box::new(Self { can, plug, posts: VecDeque::new(), mapper: None })
    }

    /// A stream whose ends map each other's memory. `mapper` is one end of a real `shm` link, which
    /// carries the mappings and no bytes.
    pub fn mapping(plug: Plug, mapper: Option<Box<dyn Link>>) -> Box<dyn Link> {
        Box::new(Self { can: plug.capabilities(true, false), plug, posts: VecDeque::new(), mapper })
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl Link for ReliableLink {
    fn capabilities(&self) -> Capabilities {
        self.can
    }

    fn describe(&self) -> String {
        self.plug.describe()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        assert!(self.can.stream, "a frame was sent on a link with no stream");
        self.plug.note(Call::Send);
        let (mut network, Plug { cable, side, .. }) = (self.plug.network.lock(), &self.plug);
        let room = network.limits.stream_buffer - network.end(*cable, *side).unread;
        if room == 0 || network.end(*cable, *side).error.is_some() {
            return Ok(0);
        }
        // SAFETY: the caller's contract.
        let bytes = unsafe { take_prefix(head, body, room) };
        let count = bytes.len();
        network.end(*cable, *side).unread += count;
        network.transmit(*cable, *side, Packet::Bytes(bytes));
        Ok(count)
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        self.plug.note(Call::Receive);
        let (mut network, Plug { cable, side, .. }) = (self.plug.network.lock(), &self.plug);
        let end = network.end(*cable, *side);
        if end.arrived.is_empty() {
            return if end.has_hung_up {
                Err(Error::new(ErrorKind::HungUp, "end of file"))
            } else {
                Ok(0)
            };
        }
        // Frames are cut at every kind of place.
        let most = if network.random.percent(10) {
            network.random.within(1..40) as usize
        } else {
            usize::MAX
        };
        // SAFETY: the caller's contract.
        let count =
            unsafe { hand_over(&mut network.end(*cable, *side).arrived, body, spill, most) };
        network.end(*cable, 1 - *side).unread -= count;
        Ok(count)
    }

    fn import_key(&mut self, key: &[u8]) -> Result<RemoteKey> {
        let (memory, uncovered) = key.split_first_chunk().expect("a key of 8 bytes");
        let port = self.plug.ports().1 as u8;
        assert!(!uncovered.contains(&port), "a key was used on a port that it does not cover");
        Ok(Box::new(u64::from_le_bytes(*memory)))
    }

    fn stream_follows_writes(&self) -> bool {
        self.can.rma && self.can.stream && self.plug.network.lock().limits.stream_follows_writes
    }

    fn crosses_network(&self) -> bool {
        matches!(self.plug.path(), PathId::Socket(_))
            && self.plug.network.lock().limits.crosses_network
    }

    unsafe fn post(&mut self, post: Post<'_>, slices: &mut Slices<'_>) -> Result<()> {
        self.plug.note(Call::Post);
        let base = match post.local {
            Local::Inline(bytes) => bytes.as_ptr().expose_provenance(),
            Local::Registered(local) => {
                assert!(local.covers(self.plug.ports().0), "a port has not registered the source");
                (local as &dyn Any).downcast_ref::<Registered>().expect("its own kind").address
            }
        };
        let mut network = self.plug.network.lock();
        let Limits { queue_depth, read_depth, .. } = network.limits;
        let posted = self.posts.iter().sum();
        let room = match post.direction {
            // A NIC starts its next read as soon as one ends, which only posts of one block show.
            Direction::Read if read_depth < queue_depth => usize::from(posted < read_depth),
            _ => queue_depth.saturating_sub(posted),
        };
        let both = |block: ferrywire::Block| {
            (
                (base + block.local as usize, block.len as usize),
                (block.remote as usize, block.len as usize),
            )
        };
        let (into, runs): (Vec<_>, Vec<_>) = slices.take(room).map(both).unzip();
        if runs.is_empty() {
            return Ok(());
        }
        self.posts.push_back(runs.len());
        runs.iter().for_each(|run| network.request_offsets |= run.0 as u64);
        let key = *post.remote.downcast_ref().expect("its own kind");
        let packet = match post.direction {
            // SAFETY: the caller's contract.
            Direction::Write => Packet::Write { key, runs, bytes: unsafe { gather(&into) } },
            Direction::Read => Packet::Read { key, runs, into },
        };
        network.transmit(self.plug.cable, self.plug.side, packet);
        Ok(())
    }

    fn fetch_add(&mut self, remote: &RemoteKey, offset: u64, value: u64) -> Result<bool> {
        let mut network = self.plug.network.lock();
        if self.posts.iter().sum::<usize>() >= network.limits.queue_depth {
            return Ok(false);
        }
        self.posts.push_back(1);
        let key = *remote.downcast_ref().expect("its own kind");
        let packet = Packet::Add { key, offset: offset as usize, value };
        network.transmit(self.plug.cable, self.plug.side, packet);
        Ok(true)
    }

    fn take_fetched(&mut self) -> u64 {
        let mut network = self.plug.network.lock();
        let fetched = network.end(self.plug.cable, self.plug.side).fetched.pop_front();
        fetched.expect("an addition has been reported")
    }

    fn probe(&mut self) -> Result<bool> {
        self.posts.push_back(0);
        let nothing = Packet::Write { key: 0, runs: Vec::new(), bytes: Vec::new() };
        self.plug.network.lock().transmit(self.plug.cable, self.plug.side, nothing);
        Ok(true)
    }

    fn poll(&mut self) -> Result<usize> {
        self.plug.note(Call::Poll);
        let mut network = self.plug.network.lock();
        let end = network.end(self.plug.cable, self.plug.side);
        let completed = std::mem::take(&mut end.completed);
        self.posts.drain(..completed);
        end.error.clone().filter(|_| completed == 0).map_or(Ok(completed), Err)
    }

    fn standing(&self) -> Option<Standing> {
        let network = self.plug.network.lock();
        let cable = &network.cables[&self.plug.cable];
        let PathId::Socket(_) = cable.path else { return None };
        let (here, there) = (&cable.ends[self.plug.side], &cable.ends[1 - self.plug.side]);
        let is_up = network.paths[&cable.path].condition == Condition::Up;
        Some(if here.has_hung_up || here.error.is_some() || (is_up && there.is_dropped) {
            Standing::HungUp
        } else if is_up {
            Standing::Open
        } else {
            Standing::Acknowledged(0)
        })
    }

    fn share(&mut self, memory: &Memory) -> Result<Option<(Vec<u8>, Grant)>> {
        self.mapper.as_mut().map_or(Ok(None), |mapper| mapper.share(memory))
    }

    fn map(&mut self, ticket: &[u8]) -> Result<Window> {
        self.mapper.as_mut().expect("only a link that shares gives tickets").map(ticket)
    }

    fn prepare_sleep(&mut self, _sending: bool, _sleep: &mut Sleep) -> Result<()> {
        Ok(())
    }
}
