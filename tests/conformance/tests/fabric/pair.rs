//! Both ends of a link in one process, driven by hand.

use std::mem::ManuallyDrop;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::FromRawFd;
use std::time::Instant;

use ferrywire_test_support::process::PATIENCE;
use ferrywire_transport::{
    Block, Direction, Link, Local, Memory, PortPair, Position, Post, RemoteKey, Result, Sleep,
    Slices, Span, Transport,
};

pub fn route(transport: &dyn Transport, port: usize) -> PortPair {
    let address = transport.ports()[port].addresses[0].clone();
    PortPair {
        local_port: port,
        local: address.clone(),
        remote_port: port,
        remote: address,
        lane: 0,
    }
}

pub fn span(bytes: &mut [u8]) -> Span {
    Span { address: bytes.as_mut_ptr(), len: bytes.len() }
}

pub fn memory(bytes: &mut [u8], writable: bool) -> Memory {
    let address = bytes.as_mut_ptr().addr();
    let len = bytes.len() as u64;
    Memory {
        address,
        len,
        writable,
        locally_writable: true,
        nic_atomics: false,
        segment: None,
        device: None,
    }
}

/// What is left of `spans` after `done` bytes.
pub fn rest(spans: &[Span], mut done: usize) -> Vec<Span> {
    let cut = |span: &Span| {
        let skip = done.min(span.len);
        done -= skip;
        (skip < span.len)
            .then(|| Span { address: span.address.wrapping_add(skip), len: span.len - skip })
    };
    spans.iter().filter_map(cut).collect()
}

/// The addresses on which this process listens.
pub fn listeners() -> Vec<SocketAddr> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let address_of = |fd: i32| {
        let (mut listens, mut len) = (0, 4);
        let (level, option) = (libc::SOL_SOCKET, libc::SO_ACCEPTCONN);
        // SAFETY: the option is an `int`. The listener only borrows the descriptor.
        unsafe {
            libc::getsockopt(fd, level, option, (&raw mut listens).cast(), &mut len);
            (listens == 1)
                .then(|| ManuallyDrop::new(TcpListener::from_raw_fd(fd)))?
                .local_addr()
                .ok()
        }
    };
    descriptors.filter_map(|fd| address_of(fd.file_name().to_str()?.parse().ok()?)).collect()
}

pub fn is_readable(sleep: &Sleep) -> bool {
    sleep.readable.iter().any(|&fd| {
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) > 0 }
    })
}

#[track_caller]
pub fn spin_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "the link makes no progress");
    }
}

pub struct Pair {
    pub near: Box<dyn Link>,
    pub far: Box<dyn Link>,
}

impl Pair {
    pub fn new(near: &dyn Transport, far: &dyn Transport) -> Self {
        Self::on_port(near, far, near.ports().len() - 1)
    }

    pub fn on_port(near: &dyn Transport, far: &dyn Transport, port: usize) -> Self {
        let route = route(near, port);
        let (half, offer) = near.offer(&route).unwrap();
        let (mut far, answer) = far.answer(&route, &offer).unwrap();
        let near = half.complete(&answer).unwrap();
        far.confirm(&near.confirmation().unwrap_or_default());
        Self { near, far }
    }

    pub fn swap(&mut self) {
        std::mem::swap(&mut self.near, &mut self.far);
    }

    /// Sends one frame from `near` as the engine does, and gives its head as `far` read it.
    pub fn carry(&mut self, head: &[u8], from: &[Span], into: &[Span]) -> Vec<u8> {
        let whole = head.len() + from.iter().map(|span| span.len).sum::<usize>();
        let mut sent = 0usize;
        let mut received = 0usize;
        let mut heard = vec![0; head.len()];
        spin_until(|| {
            self.near.poll().unwrap();
            self.far.poll().unwrap();
            let body = rest(from, sent.saturating_sub(head.len()));
            // SAFETY: the caller's spans outlive this call, which ends with nothing borrowed.
            unsafe {
                sent += self.near.send(&head[sent.min(head.len())..], &body).unwrap();
                received += match received.checked_sub(head.len()) {
                    None => self.far.receive(&[], &mut heard[received..]),
                    Some(done) => self.far.receive(&rest(into, done), &mut [0; 64]),
                }
                .unwrap();
            }
            sent >= whole && received >= whole
        });
        assert_eq!((sent, received), (whole, whole));
        assert!(!self.near.borrows() && !self.far.borrows());
        heard
    }

    /// Posts `blocks` from `near`, and waits until they are complete.
    pub fn transfer(
        &mut self,
        direction: Direction,
        local: Local<'_>,
        remote: &RemoteKey,
        blocks: &[Block],
    ) -> Result<()> {
        let mut slices = Slices::new(blocks, Position::default(), u64::MAX);
        let mut open = 0;
        let start = Instant::now();
        while open > 0 || slices.peek().is_some() {
            assert!(start.elapsed() < PATIENCE, "the link makes no progress");
            let before = slices.position();
            // SAFETY: the caller's registration outlives this call, or the link has failed.
            unsafe { self.near.post(Post { direction, local, remote }, &mut slices) }?;
            open += usize::from(slices.position() != before);
            let _ = self.far.poll();
            open -= self.near.poll()?;
        }
        Ok(())
    }
}
