//! Two ends of a link, driven by hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use ferrywire_test_support::Random;
use ferrywire_transport::{
    Block, Direction, Link, Local, Memory, Options, PortPair, Position, Post, Registration,
    RemoteKey, Result, Sleep, Slices, Span, Transport,
};

use crate::model::Lab;

pub const PATIENCE: Duration = Duration::from_secs(60);

/// Where two providers come from.
pub trait Site {
    fn provider(&self, name: &str, side: usize, options: &Options) -> Arc<dyn Transport>;

    fn ends(&self, name: &str, options: &Options) -> Ends {
        Ends::new(self.provider(name, 0, options), self.provider(name, 1, options), 0)
    }
}

impl Site for Lab {
    fn provider(&self, name: &str, side: usize, options: &Options) -> Arc<dyn Transport> {
        self.open(name, side, options).unwrap()
    }
}

/// The virtual machine's first rail.
pub struct SoftRoce;

impl Site for SoftRoce {
    fn provider(&self, name: &str, side: usize, options: &Options) -> Arc<dyn Transport> {
        let options = Options { devices: Some(format!("rxe{side}")), ..options.clone() };
        ferrywire_transport::open(name, &options).unwrap()
    }
}

pub struct Ends {
    pub near: Box<dyn Link>,
    pub far: Box<dyn Link>,
    pub near_side: Arc<dyn Transport>,
    pub far_side: Arc<dyn Transport>,
}

/// Between the first ports' best addresses.
pub fn route(from: &dyn Transport, to: &dyn Transport, lane: u8) -> PortPair {
    PortPair { lane, ..route_between(from, 0, to, 0) }
}

pub fn route_between(
    from: &dyn Transport,
    local_port: usize,
    to: &dyn Transport,
    remote_port: usize,
) -> PortPair {
    let best = |side: &dyn Transport, port: usize| side.ports()[port].addresses[0].clone();
    let (local, remote) = (best(from, local_port), best(to, remote_port));
    PortPair { local_port, local, remote_port, remote, lane: 0 }
}

pub fn reversed(route: &PortPair) -> PortPair {
    let PortPair { local_port, local, remote_port, remote, lane } = route.clone();
    PortPair {
        local_port: remote_port,
        local: remote,
        remote_port: local_port,
        remote: local,
        lane,
    }
}

impl Ends {
    pub fn new(near_side: Arc<dyn Transport>, far_side: Arc<dyn Transport>, lane: u8) -> Self {
        let route = route(&*near_side, &*far_side, lane);
        Self::along(near_side, far_side, &route)
    }

    pub fn along(
        near_side: Arc<dyn Transport>,
        far_side: Arc<dyn Transport>,
        route: &PortPair,
    ) -> Self {
        let (offered, offer) = near_side.offer(route).unwrap();
        let (far, answer) = far_side.answer(&reversed(route), &offer).unwrap();
        Self { near: offered.complete(&answer).unwrap(), far, near_side, far_side }
    }

    /// Another link between the same providers.
    pub fn again(&self, lane: u8) -> Self {
        Self::new(self.near_side.clone(), self.far_side.clone(), lane)
    }

    pub fn key(&mut self, remote: &Buffer) -> RemoteKey {
        self.near.import_key(&remote.registration.key()).unwrap()
    }

    /// Posts once, and returns whether the link took anything.
    pub fn start(&mut self, post: Post<'_>, slices: &mut Slices<'_>) -> bool {
        let before = Slices::position(slices);
        // SAFETY: tests keep their buffers until the post is reported.
        unsafe { self.near.post(post, slices) }.unwrap();
        Slices::position(slices) != before
    }

    /// Posts all the blocks, and waits until they are reported.
    pub fn run(&mut self, post: Post<'_>, blocks: &[Block]) -> Result<()> {
        let mut slices = Slices::new(blocks, Position::default(), u64::MAX);
        let started = Instant::now();
        let mut outstanding = 0;
        while slices.peek().is_some() || outstanding > 0 {
            assert!(started.elapsed() < PATIENCE, "the posts did not complete");
            let posted = self.start(post, &mut slices);
            let reported = self.near.poll()?;
            outstanding = outstanding + usize::from(posted) - reported;
            if !posted && reported == 0 && outstanding > 0 {
                doze(&mut [(&mut *self.near, false)]);
            }
        }
        Ok(())
    }

    pub fn transfer(
        &mut self,
        direction: Direction,
        local: &Buffer,
        remote: &Buffer,
        blocks: &[Block],
    ) -> Result<()> {
        let key = self.key(remote);
        self.run(local.post(direction, &key), blocks)
    }

    /// Sends each end's bytes to the other at once, in pieces of many sizes, and checks them.
    pub fn exchange(&mut self, lens: [usize; 2], seed: u64) {
        let data = [pattern(lens[0], seed), pattern(lens[1], seed + 1)];
        let mut sent = [0; 2];
        let mut got = [Vec::<u8>::new(), Vec::new()];
        let mut random = Random(seed);
        let started = Instant::now();
        let (mut body, mut spill) = (vec![0; 20_000], vec![0; 9000]);
        while got[0].len() < lens[1] || got[1].len() < lens[0] {
            assert!(started.elapsed() < PATIENCE, "the stream stalled");
            let mut moved = 0;
            for (side, link) in [&mut self.near, &mut self.far].into_iter().enumerate() {
                link.poll().unwrap();
                let body_len = random.size(body.len()) - 1;
                let spill_len = random.size(spill.len());
                let spans = halves(body.as_mut_ptr(), body_len);
                // SAFETY: the spans lie in `body`.
                let count = unsafe { link.receive(&spans, &mut spill[..spill_len]) }.unwrap();
                got[side].extend(&body[..count.min(body_len)]);
                got[side].extend(&spill[..count.saturating_sub(body_len)]);

                let rest = &data[side][sent[side]..];
                let (head, rest) = rest.split_at(rest.len().min(random.size(6000)));
                let spans =
                    halves(rest.as_ptr().cast_mut(), rest.len().min(random.size(60_000) - 1));
                // SAFETY: the spans lie in `data`.
                let taken = unsafe { link.send(head, &spans) }.unwrap();
                sent[side] += taken;
                moved += count + taken;
            }
            if moved == 0 {
                doze(&mut [
                    (&mut *self.near, sent[0] < lens[0]),
                    (&mut *self.far, sent[1] < lens[1]),
                ]);
            }
        }
        assert!(got[0] == data[1] && got[1] == data[0], "the bytes differ (seed {seed})");
    }
}

fn halves(address: *mut u8, len: usize) -> [Span; 3] {
    let rest = Span { address: address.wrapping_add(len / 2), len: len - len / 2 };
    [Span { address, len: len / 2 }, Span { address, len: 0 }, rest]
}

/// Sleeps as the links ask, each with whether it waits to send. A lost wake-up fails the test.
pub fn doze(links: &mut [(&mut dyn Link, bool)]) {
    let mut sleep = Sleep::default();
    for (link, sending) in links.iter_mut() {
        link.prepare_sleep(*sending, &mut sleep).unwrap();
    }
    assert!(
        wait(&sleep, sleep.limit.unwrap_or(PATIENCE)) || sleep.limit.is_some(),
        "no wake-up came"
    );
    links.iter_mut().for_each(|(link, _)| link.check().unwrap());
}

/// Whether a descriptor became readable.
pub fn wait(sleep: &Sleep, limit: Duration) -> bool {
    let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut watched: Vec<_> = sleep.readable.iter().map(watch).collect();
    let milliseconds = limit.as_micros().div_ceil(1000) as i32;
    // SAFETY: the array is as long as stated.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, milliseconds) > 0 }
}

/// Drives a link until it fails.
pub fn failure_of(link: &mut dyn Link) -> ferrywire_transport::Error {
    let started = Instant::now();
    loop {
        if let Err(error) = link.check().and_then(|()| link.poll()) {
            return error;
        }
        assert!(started.elapsed() < PATIENCE, "the link did not fail");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn assert_mentions(error: &ferrywire_transport::Error, parts: &[&str]) {
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}

pub fn memory(address: *const u8, len: usize) -> Memory {
    let (address, len) = (address as usize, len as u64);
    Memory {
        address,
        len,
        writable: true,
        locally_writable: true,
        nic_atomics: false,
        segment: None,
        device: None,
    }
}

/// Registered memory.
pub struct Buffer {
    pub registration: Box<dyn Registration>,
    pub bytes: Vec<u8>,
}

impl Buffer {
    pub fn new(side: &Arc<dyn Transport>, bytes: Vec<u8>) -> Self {
        Self {
            registration: side.register(&memory(bytes.as_ptr(), bytes.len())).unwrap().unwrap(),
            bytes,
        }
    }

    pub fn post<'a>(&'a self, direction: Direction, remote: &'a RemoteKey) -> Post<'a> {
        Post { direction, local: Local::Registered(&*self.registration), remote }
    }
}

pub fn whole(len: usize) -> [Block; 1] {
    [Block::new(0, 0, len as u64)]
}

/// Bytes that are never zero.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut random = Random(seed);
    let words = std::iter::repeat_with(|| (random.number() | 0x0101_0101_0101_0101).to_le_bytes());
    words.flatten().take(len).collect()
}

/// Blocks that cover `len` remote bytes in order, from shuffled local places, and the reverse.
pub fn scattered(random: &mut Random, len: usize, longest: usize) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut at = 0;
    while at < len {
        let size = random.size(longest).min(len - at);
        blocks.push(Block::new((len - at - size) as u64, at as u64, size as u64));
        at += size;
    }
    for _ in 0..blocks.len() / 4 {
        let (a, b) = (random.below(blocks.len()), random.below(blocks.len()));
        blocks.swap(a, b);
    }
    blocks
}

/// An offer or answer as the first release sends it, which is also how that reads one.
pub fn as_first_release(hello: &[u8]) -> &[u8] {
    type Hello = (String, u16, u32, u32, u16, bool, u32, u64, u32, u32, u8, u32);
    let (_, appended) = postcard::take_from_bytes::<Hello>(hello).unwrap();
    &hello[..hello.len() - appended.len()]
}

/// A key as the first release reads it: each device's base, shift and keys, and whether to flush.
pub type FirstKey = Vec<((u64, u8, Vec<u32>), bool)>;
