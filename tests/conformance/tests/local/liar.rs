//! An initiator that lies: a relay on loopback rewrites an honest engine's frames on their way.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use ferrywire::{
    Access, Atomic, AtomicOp, ErrorKind, Peer, Region, RemoteRegion, Result, Then, Transfer,
};
use ferrywire_conformance::{Side, all_blank, finish, kind_of, remote, stage, whole};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::Pattern;

use crate::{PATHS, bed, side};

// The wire format of version 1, restated here so that a change to it shows.
const HEADER: usize = 16;
const OPENING: usize = 48;
const PROOF: usize = 32;
const WRITE: u8 = 7;
const ATOMIC: u8 = 10;
const AFTER_WRITE: u8 = 1;

/// A request to touch a region: its header, inline bytes and bulk.
struct Frame(Vec<u8>);

impl Frame {
    /// Where the region's id and the first offset are.
    fn fields(&self) -> (usize, usize) {
        let is_bare_atomic = self.0[0] == ATOMIC && self.0[1] & AFTER_WRITE == 0;
        if is_bare_atomic { (HEADER + 2, HEADER + 10) } else { (HEADER, HEADER + 12) }
    }

    fn region(&self) -> u64 {
        u64::from_le_bytes(*self.0[self.fields().0..].first_chunk().unwrap())
    }

    fn aim(&mut self, region: u64, offset: u64) {
        let (region_at, offset_at) = self.fields();
        self.put(region_at, &region.to_le_bytes());
        self.put(offset_at, &offset.to_le_bytes());
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
    }
}

/// Gives false to hang up after sending the frame.
type Lie = Box<dyn FnOnce(&mut Frame) -> bool + Send>;

struct Liar {
    peer: Peer,
    lies: Sender<Lie>,
}

impl Liar {
    fn connect(side: &Side, owner: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (lies, queue) = mpsc::channel();
        let to = TcpStream::connect(owner).unwrap();
        thread::spawn(move || {
            let from = listener.accept().unwrap().0;
            thread::scope(|scope| {
                scope.spawn(|| {
                    let _ = io::copy(&mut &to, &mut &from);
                    from.shutdown(Shutdown::Both)
                });
                let _ = relay(&from, &to, &queue);
                to.shutdown(Shutdown::Write)
            })
        });
        Self { peer: side.engine.connect(&address.to_string()).unwrap(), lies }
    }

    /// Rewrites the next request that touches a region.
    fn tell(&self, lie: impl FnOnce(&mut Frame) -> bool + Send + 'static) {
        self.lies.send(Box::new(lie)).unwrap();
    }

    /// The id by which the wire names a region.
    fn id_of(&self, region: &RemoteRegion, local: &Region) -> u64 {
        let (sender, id) = mpsc::channel();
        self.tell(move |frame| sender.send(frame.region()).is_ok());
        finish(self.peer.read(local, region, &whole(1)));
        id.recv_timeout(PATIENCE).unwrap()
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, lies: &Receiver<Lie>) -> io::Result<()> {
    from.set_nodelay(true)?;
    to.set_nodelay(true)?;
    let mut take = |len: usize| {
        let mut bytes = vec![0; len];
        from.read_exact(&mut bytes).map(|()| bytes)
    };
    let number = |bytes: &[u8]| u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    to.write_all(&take(OPENING)?)?;
    to.write_all(&take(PROOF)?)?;
    let hello_len = take(4)?;
    to.write_all(&[&hello_len[..], &take(number(&hello_len))?].concat())?;
    loop {
        let header = take(HEADER)?;
        let mut frame =
            Frame([&header[..], &take(number(&header[4..]) + number(&header[8..]))?].concat());
        let lie = (WRITE..=ATOMIC).contains(&header[0]).then(|| lies.try_recv().ok()).flatten();
        let goes_on = lie.is_none_or(|lie| lie(&mut frame));
        to.write_all(&frame.0)?;
        if !goes_on {
            return Ok(());
        }
    }
}

#[test]
fn the_owner_checks_the_key_range_and_rights_of_every_request() {
    const LEN: u64 = 100_000;
    let near = side(&[("transports", "tcp")]);
    let owner = side(&[]);
    let open = owner.blank(LEN);
    let sealed = owner.named("sealed", LEN, Access::ReadOnly);
    let liar = Liar::connect(&near, owner.engine.address());
    let peer = &liar.peer;
    let source = near.painted(Pattern::new(1), LEN);
    let back = near.blank(LEN);
    let target = remote(peer, &open);
    let [open_id, sealed_id] =
        [&open, &sealed].map(|region| liar.id_of(&remote(peer, region), &back));

    let requests: [(&str, &dyn Fn() -> Result<Transfer>); 6] = [
        ("small write", &|| peer.write(&source, &target, &whole(8))),
        ("bulk write", &|| peer.write(&source, &target, &whole(60_000))),
        ("write and notify", &|| peer.put_then(&[1; 8], &target, 0, Then::notify(b"landed"))),
        ("atomic", &|| peer.atomic(&target, 0, Atomic::u64(AtomicOp::Swap(1)))),
        ("small read", &|| peer.read(&back, &target, &whole(8))),
        ("bulk read", &|| peer.read(&back, &target, &whole(60_000))),
    ];
    let outside = [LEN - 7, LEN, 1 << 32, 1 << 63, u64::MAX - 7, u64::MAX].map(|at| (open_id, at));
    let unknown = [0, u64::MAX, sealed_id + 1].map(|id| (id, 0));
    for (name, request) in requests {
        let forbidden = (!name.ends_with("read")).then_some((sealed_id, 0));
        let misaligned = (name == "atomic").then_some((open_id, 4));
        for (region, offset) in
            outside.into_iter().chain(unknown).chain(forbidden).chain(misaligned)
        {
            liar.tell(move |frame| {
                frame.aim(region, offset);
                true
            });
            let kind = kind_of(request());
            let is_refusal =
                matches!(kind, ErrorKind::AccessDenied | ErrorKind::Closed | ErrorKind::Invalid);
            // In answer to a notification, the code for a bad range says that the inbox is full.
            let is_refusal =
                is_refusal || (name.contains("notify") && kind == ErrorKind::QueueFull);
            assert!(is_refusal, "{name} at {offset} of region {region}: {kind:?}");
        }
    }
    assert!([&open, &sealed, &back].into_iter().all(all_blank));
    assert!(owner.engine.try_notification().unwrap().is_none());
    finish(peer.write(&source, &target, &whole(LEN)));
}

#[test]
fn a_malformed_frame_ends_only_its_own_connection() {
    let stage = stage!(a_malformed_frame_ends_only_its_own_connection);
    let bed = bed(stage, PATHS[2]);
    let (mut owner, near) = (bed.actor(&[]), bed.first(&[]));
    owner.blank("kv", 4096);
    let honest = bed.connect(&near, &owner.address);
    let before = owner.census();
    // Each is a place in a write of 64 bytes, and what to put there.
    let spoilt: [(usize, &[u8]); 8] = [
        (0, &[0]),
        (0, &[200]),
        (0, &[4]),
        (2, &[9, 9]),
        (4, &[0xFF; 4]),
        (8, &[0xFF; 4]),
        (HEADER + 8, &[0xFF; 4]),
        (HEADER + 20, &[0xFF; 4]),
    ];
    let spoilt = spoilt.map(|(at, bytes)| -> Lie {
        Box::new(move |frame| {
            frame.put(at, bytes);
            true
        })
    });
    let truncated = [3, HEADER, HEADER + 30].map(|len| -> Lie {
        Box::new(move |frame| {
            frame.0.truncate(len);
            false
        })
    });
    let garbage = (0..40).map(|seed| -> Lie {
        Box::new(move |frame| {
            // Half keep a plausible header, so that the noise reaches each kind's parser.
            let keep = if seed % 2 == 0 { 0 } else { HEADER };
            Pattern::new(seed).fill(0, &mut frame.0[keep..]);
            frame.put(0, &[1 + (seed / 2 % 12) as u8]);
            false
        })
    });
    let attempts: Vec<_> = (spoilt.into_iter().chain(truncated).chain(garbage))
        .map(|lie| {
            let liar = Liar::connect(&near, &owner.address);
            let target = liar.peer.region("kv").unwrap();
            liar.lies.send(lie).unwrap();
            liar.peer.put(&[1; 64], &target, 0).unwrap();
            liar
        })
        .collect();
    for (index, liar) in attempts.iter().enumerate() {
        eventually(&format!("connection {index} is dropped"), || liar.peer.is_closed());
    }
    eventually("only the honest peer is left", || owner.peers() == 1);
    assert!(owner.is_blank("kv"));
    before.assert_returns(owner.process.id());
    assert!(owner.census().resident_bytes < before.resident_bytes + (32 << 20));
    finish(honest.put(&Pattern::new(1).bytes(0, 4096), &honest.region("kv").unwrap(), 0));
    owner.check("kv", 1);
}
