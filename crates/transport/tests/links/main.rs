//! The `shm` and `tcp` links, below the engine.

mod forks;
mod records;
mod setup;
mod socket_files;
mod streams;
mod windows;

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use ferrywire_sys::Fd;
use ferrywire_transport::shm::{Grant, Segment, Window};
use ferrywire_transport::tcp::{EncryptedLink, KeyExchange, TcpLink};
use ferrywire_transport::{ErrorKind, Link, Memory, Options, PortPair, Sleep, Span, Transport};

type Pair = (Box<dyn Link>, Box<dyn Link>);

fn shm() -> (Arc<dyn Transport>, PortPair) {
    let transport = ferrywire_transport::open("shm", &Options::default()).unwrap();
    let address = transport.ports()[0].addresses[0].clone();
    let route = PortPair {
        local_port: 0,
        local: address.clone(),
        remote_port: 0,
        remote: address,
        lane: 0,
    };
    (transport, route)
}

fn shm_pair() -> Pair {
    let (transport, route) = shm();
    let (half, offer) = transport.offer(&route).unwrap();
    let (other, answer) = transport.answer(&route, &offer).unwrap();
    (half.complete(&answer).unwrap(), other)
}

fn tcp_pair() -> Pair {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let link = |socket: Fd| Box::new(TcpLink::new(socket).unwrap());
    let dialled = Fd::open(|| Ok(TcpStream::connect(listener.local_addr()?)?.into())).unwrap();
    (link(dialled), link(Fd::open(|| Ok(listener.accept()?.0.into())).unwrap()))
}

fn encrypted((dialled, accepted): Pair) -> Pair {
    let start = |is_dialler| KeyExchange::new(is_dialler, &[1; 32], b"", [is_dialler.into(); 32]);
    let mut ends = [true, false].map(|is_dialler| start(is_dialler).unwrap());
    for from in 0..2 {
        let mut share = Vec::new();
        ends[from].send_share(&mut share).unwrap();
        ends[1 - from].receive_share(&share).unwrap();
    }
    let [ours, theirs] = ends.map(|end| end.finish().unwrap());
    (Box::new(EncryptedLink::new(dialled, ours)), Box::new(EncryptedLink::new(accepted, theirs)))
}

/// Up to 3,000 spans of `step` bytes: more than one system call takes.
fn spans(bytes: &mut [u8], step: usize) -> Vec<Span> {
    let span = |part: &mut [u8]| Span { address: part.as_mut_ptr(), len: part.len() };
    bytes.chunks_mut(step).take(3000).map(span).collect()
}

fn allocated(len: u64, writable: bool) -> Memory {
    let segment = Arc::new(Segment::allocate(len, writable).unwrap());
    let address = segment.address() as usize;
    Memory {
        address,
        len,
        writable,
        locally_writable: true,
        nic_atomics: false,
        segment: Some(segment),
        device: None,
    }
}

fn share(owner: &mut dyn Link, peer: &mut dyn Link, memory: &Memory) -> (Grant, Window) {
    let (ticket, grant) = owner.share(memory).unwrap().unwrap();
    (grant, peer.map(&ticket).unwrap())
}

/// Sleeps as the engine does, and fails if the wake-up never comes.
fn sleep(link: &mut dyn Link, sending: bool) -> ferrywire_transport::Result<()> {
    let mut sleep = Sleep::default();
    link.prepare_sleep(sending, &mut sleep)?;
    if sleep.limit.is_none() {
        let watch = |events| move |&fd: &i32| libc::pollfd { fd, events, revents: 0 };
        let mut watched: Vec<_> = sleep.readable.iter().map(watch(libc::POLLIN)).collect();
        watched.extend(sleep.writable.iter().map(watch(libc::POLLOUT)));
        // SAFETY: the pointer and the count are the vector's.
        let ready = unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, 60_000) };
        assert_ne!(ready, 0, "no wake-up came");
    }
    link.check()
}

/// Everything that arrives before the peer hangs up.
fn read_to_end(link: &mut dyn Link) -> Vec<u8> {
    let mut all = Vec::new();
    let mut spill = [0; 100];
    loop {
        // SAFETY: there is no body.
        let step = sleep(link, false).and_then(|()| unsafe { link.receive(&[], &mut spill) });
        match step {
            Ok(count) => all.extend(&spill[..count]),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::HungUp, "{error}");
                return all;
            }
        }
    }
}

fn send(link: &mut dyn Link, bytes: &[u8]) -> ferrywire_transport::Result<usize> {
    // SAFETY: there is no body.
    unsafe { link.send(bytes, &[]) }
}
