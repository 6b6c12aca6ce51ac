//! A transport within one process, whose links are slow enough to keep a thread busy.

use std::any::Any;
use std::collections::VecDeque;
use std::io::Read;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{
    Address, Capabilities, Error, Link, Local, Memory, Offer, Port, PortPair, Post, Registration,
    RemoteKey, Result, Sleep, Slices, Span, Transport,
};

pub const PORTS: usize = 4;
pub const WINDOW: u64 = 1 << 20;
/// The blocks that a link takes before it is polled. A chunk has more.
const DEPTH: usize = 12;
const STREAM_ROOM: usize = 256 << 10;
/// How long a call that moves bulk stays in its link, unless enough workers meet there.
const CALL: Duration = Duration::from_micros(500);

/// What a test sees of one host's links, and does to them.
#[derive(Default)]
pub struct State {
    /// The workers that are inside links now, the most that have been, and how many are hoped for.
    inside: usize,
    pub most_inside: usize,
    pub awaited_inside: usize,
    /// The bulk that has left by each port.
    pub sent: [u64; PORTS],
    /// This port sends nothing, and completes nothing.
    pub stalled: Option<usize>,
    /// This port's link fails, once.
    pub failing: Option<usize>,
    pub holds_drops: bool,
    pub held_drops: usize,
}

#[derive(Default)]
pub struct Controls {
    state: Mutex<State>,
    changed: Condvar,
}

impl Controls {
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let value = change(&mut lock(&self.state));
        self.changed.notify_all();
        value
    }

    pub fn look<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&lock(&self.state))
    }

    fn linger(&self) {
        if !thread::current().name().is_some_and(|name| name.starts_with("ferrywire")) {
            return;
        }
        self.change(|state| {
            state.inside += 1;
            state.most_inside = state.most_inside.max(state.inside);
        });
        let is_short = |state: &mut State| state.most_inside < state.awaited_inside;
        self.changed.wait_timeout_while(lock(&self.state), CALL, is_short).unwrap().0.inside -= 1;
    }
}

type Pipe = Arc<Mutex<VecDeque<u8>>>;

/// The pipes of every offer so far, by its number.
static OFFERS: Mutex<Vec<[Pipe; 2]>> = Mutex::new(Vec::new());

pub struct Nics {
    pub controls: Arc<Controls>,
    pub has_rma: bool,
}

impl Nics {
    fn link(&self, route: &PortPair, [outgoing, incoming]: [Pipe; 2]) -> Box<TestLink> {
        let (controls, has_rma, port) = (self.controls.clone(), self.has_rma, route.local_port);
        Box::new(TestLink { controls, has_rma, port, outgoing, incoming, posts: 0, blocks: 0 })
    }
}

impl Transport for Nics {
    fn ports(&self) -> Vec<Port> {
        let port = |number: u8| {
            let bytes = std::net::Ipv4Addr::new(10, 0, number, 1).to_ipv6_mapped().octets();
            let addresses = vec![Address { bytes, prefix: 120, class: "test".into() }];
            Port { name: format!("nic{number}"), speed: 0, addresses }
        };
        (0..PORTS as u8).map(port).collect()
    }

    fn register(&self, memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        Ok(self.has_rma.then(|| Box::new(Registered(memory.address)) as _))
    }

    fn offer(&self, route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        let (mut offers, pipes) = (lock(&OFFERS), <[Pipe; 2]>::default());
        offers.push(pipes.clone());
        Ok((self.link(route, pipes), (offers.len() - 1).to_le_bytes().to_vec()))
    }

    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let [theirs, ours] = std::mem::take(&mut lock(&OFFERS)[number(offer)]);
        Ok((self.link(route, [ours, theirs]), Vec::new()))
    }
}

fn number(bytes: &[u8]) -> usize {
    usize::from_le_bytes(bytes.try_into().unwrap())
}

/// An address, which is also the key.
struct Registered(usize);

impl Registration for Registered {
    fn key(&self) -> Vec<u8> {
        self.0.to_le_bytes().to_vec()
    }
}

struct TestLink {
    controls: Arc<Controls>,
    has_rma: bool,
    port: usize,
    outgoing: Pipe,
    incoming: Pipe,
    /// What has been posted, and not yet reported.
    posts: usize,
    blocks: usize,
}

impl TestLink {
    fn is_stalled(&self) -> bool {
        self.controls.look(|state| state.stalled == Some(self.port))
    }

    fn sent_bulk(&self, bytes: u64) {
        self.controls.change(|state| state.sent[self.port] += bytes);
        self.controls.linger();
    }
}

impl Offer for TestLink {
    fn complete(self: Box<Self>, _answer: &[u8]) -> Result<Box<dyn Link>> {
        Ok(self)
    }
}

// SAFETY: it reports only what it has moved, and touches memory only inside its calls.
unsafe impl Link for TestLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stream: true,
            rma: self.has_rma,
            atomics: false,
            inline: 0,
            chunk: WINDOW / 4,
            window: WINDOW,
            copy_below: 0,
        }
    }

    fn describe(&self) -> String {
        format!("nic{}", self.port)
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        let mut pipe = lock(&self.outgoing);
        let before = pipe.len();
        if before >= STREAM_ROOM || self.is_stalled() {
            return Ok(0);
        }
        pipe.extend(head);
        for span in body {
            // SAFETY: the caller's contract.
            pipe.extend(unsafe { std::slice::from_raw_parts(span.address, span.len) });
        }
        let count = pipe.len() - before;
        drop(pipe);
        if !body.is_empty() {
            self.sent_bulk((count - head.len()) as u64);
        }
        Ok(count)
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        // SAFETY: the caller's contract.
        let slice = |span: &Span| unsafe { std::slice::from_raw_parts_mut(span.address, span.len) };
        let mut count = 0;
        let mut pipe = lock(&self.incoming);
        for place in body.iter().map(slice).chain([spill]) {
            let len = place.len().min(pipe.len());
            pipe.read_exact(&mut place[..len]).unwrap();
            count += len;
        }
        drop(pipe);
        if count > 0 && !body.is_empty() {
            self.controls.linger();
        }
        Ok(count)
    }

    fn import_key(&mut self, key: &[u8]) -> Result<RemoteKey> {
        Ok(Box::new(number(key)))
    }

    /// Only writes. A stalled port takes them, and moves nothing.
    unsafe fn post(&mut self, post: Post<'_>, slices: &mut Slices<'_>) -> Result<()> {
        let Local::Registered(local) = post.local else { unreachable!("it takes nothing inline") };
        let from = (local as &dyn Any).downcast_ref::<Registered>().unwrap().0;
        let to: usize = *post.remote.downcast_ref().unwrap();
        let (is_stalled, mut bytes) = (self.is_stalled(), 0);
        for block in slices.take(DEPTH - self.blocks) {
            self.blocks += 1;
            bytes += block.len;
            let from = std::ptr::with_exposed_provenance::<u8>(from + block.local as usize);
            let to = std::ptr::with_exposed_provenance_mut(to + block.remote as usize);
            if !is_stalled {
                // SAFETY: the caller's contract, and no test closes a region that is written to.
                unsafe { from.copy_to(to, block.len as usize) };
            }
        }
        if bytes > 0 {
            self.posts += 1;
            self.sent_bulk(bytes);
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<usize> {
        if lock(&self.controls.state).failing.take_if(|port| *port == self.port).is_some() {
            return Err(Error::failed("the test has failed it"));
        }
        if self.is_stalled() {
            return Ok(0);
        }
        self.blocks = 0;
        Ok(std::mem::take(&mut self.posts))
    }

    fn prepare_sleep(&mut self, _sending: bool, sleep: &mut Sleep) -> Result<()> {
        sleep.at_most(Duration::from_millis(3));
        Ok(())
    }
}

impl Drop for TestLink {
    fn drop(&mut self) {
        let mut state = lock(&self.controls.state);
        state.held_drops += 1;
        self.controls.changed.wait_while(state, |state| state.holds_drops).unwrap().held_drops -= 1;
    }
}
