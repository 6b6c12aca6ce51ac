//! Links made of two queues, and a transport that offers them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use ferrywire_transport::{
    Address, Capabilities, Error, ErrorKind, Link, Memory, Offer, Port, PortPair, Post,
    Registration, RemoteKey, Result, Sleep, Slices, Span, Transport,
};

/// The side of the engine under test.
pub const OURS: usize = 0;
pub const THEIRS: usize = 1;

#[derive(Default)]
pub struct Cable {
    /// What each side has yet to read.
    pub unread: [VecDeque<u8>; 2],
    /// It takes no bytes and completes no posts.
    pub is_stalled: bool,
    pub has_hung_up: bool,
    /// The most that one read gives, unless it is 0.
    pub read_size: usize,
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<Vec<Cable>>>);

impl Network {
    pub fn cables(&self) -> MutexGuard<'_, Vec<Cable>> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn lay(&self) -> usize {
        let mut cables = self.cables();
        cables.push(Cable::default());
        cables.len() - 1
    }

    /// Our end, and theirs.
    pub fn socket(&self) -> [Box<dyn Link>; 2] {
        let cable = self.lay();
        [OURS, THEIRS].map(|side| self.end(cable, side, false))
    }

    fn end(&self, cable: usize, side: usize, rma: bool) -> Box<dyn Link> {
        Box::new(End { network: self.clone(), cable, side, rma, posts: 0 })
    }
}

struct End {
    network: Network,
    cable: usize,
    side: usize,
    rma: bool,
    posts: usize,
}

// SAFETY: it keeps no address past a call. Its posts move nothing.
unsafe impl Link for End {
    fn capabilities(&self) -> Capabilities {
        let rma = self.rma;
        Capabilities {
            stream: true,
            rma,
            atomics: false,
            inline: 32,
            chunk: 1024,
            window: 8192,
            copy_below: 64,
        }
    }

    fn describe(&self) -> String {
        format!("cable {}", self.cable)
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        let cable = &mut self.network.cables()[self.cable];
        if cable.is_stalled {
            return Ok(0);
        }
        let queue = &mut cable.unread[1 - self.side];
        let before = queue.len();
        queue.extend(head);
        for span in body {
            // SAFETY: the caller's contract.
            queue.extend(unsafe { std::slice::from_raw_parts(span.address, span.len) });
        }
        Ok(queue.len() - before)
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        let cable = &mut self.network.cables()[self.cable];
        let queue = &mut cable.unread[self.side];
        if queue.is_empty() && cable.has_hung_up {
            return Err(Error::new(ErrorKind::HungUp, "end of file"));
        }
        let mut waiting = queue.as_slices().0;
        if cable.read_size > 0 {
            waiting = &waiting[..cable.read_size.min(waiting.len())];
        }
        let spill = Span { address: spill.as_mut_ptr(), len: spill.len() };
        let mut count = 0;
        for span in body.iter().chain([&spill]) {
            let len = span.len.min(waiting.len() - count);
            // SAFETY: the caller's contract.
            unsafe { std::ptr::copy_nonoverlapping(waiting[count..].as_ptr(), span.address, len) };
            count += len;
        }
        queue.drain(..count);
        Ok(count)
    }

    fn import_key(&mut self, key: &[u8]) -> Result<RemoteKey> {
        if key == KEY { Ok(Box::new(())) } else { Err(Error::failed("a malformed key")) }
    }

    unsafe fn post(&mut self, _post: Post<'_>, slices: &mut Slices<'_>) -> Result<()> {
        self.posts += usize::from(slices.count() > 0);
        Ok(())
    }

    fn poll(&mut self) -> Result<usize> {
        let is_stalled = self.network.cables()[self.cable].is_stalled;
        Ok(if is_stalled { 0 } else { std::mem::take(&mut self.posts) })
    }

    fn prepare_sleep(&mut self, _sending: bool, _sleep: &mut Sleep) -> Result<()> {
        Ok(())
    }
}

pub const KEY: &[u8] = b"key";

pub fn address(side: usize, port: usize) -> Address {
    let ip = std::net::Ipv4Addr::new(10, 0, port as u8, side as u8 + 1);
    Address { bytes: ip.to_ipv6_mapped().octets(), prefix: 120, class: "v2".into() }
}

pub fn ports(side: usize) -> Vec<Port> {
    let port = |port| Port {
        name: format!("nic{port}"),
        speed: 100_000,
        addresses: vec![address(side, port)],
    };
    (0..2).map(port).collect()
}

pub struct Nics {
    pub network: Network,
    pub side: usize,
}

struct Half(Box<dyn Link>);

struct Registered;

impl Transport for Nics {
    fn ports(&self) -> Vec<Port> {
        ports(self.side)
    }

    fn may_block(&self) -> bool {
        false
    }

    fn register(&self, memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        Ok(memory.device.is_none().then(|| Box::new(Registered) as _))
    }

    fn offer(&self, _route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        let cable = self.network.lay();
        Ok((Box::new(Half(self.network.end(cable, self.side, true))), vec![cable as u8]))
    }

    /// An offer names its cable, or is empty if nobody is at the other end.
    fn answer(&self, _route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let cable = match *offer {
            [] => self.network.lay(),
            [cable] if usize::from(cable) < self.network.cables().len() => cable.into(),
            _ => return Err(Error::failed("a malformed offer")),
        };
        Ok((self.network.end(cable, self.side, true), Vec::new()))
    }
}

impl Offer for Half {
    fn complete(self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>> {
        if answer.is_empty() { Ok(self.0) } else { Err(Error::failed("a malformed answer")) }
    }
}

impl Registration for Registered {
    fn key(&self) -> Vec<u8> {
        KEY.to_vec()
    }
}
