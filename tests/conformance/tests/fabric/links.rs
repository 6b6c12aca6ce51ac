//! The contract of `Link`, on every library.

use std::time::Duration;

use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::role;
use ferrywire_transport::{Block, Direction, ErrorKind, Local, Options, Sleep, Span, Transport};
use ferrywire_verify::Pattern;

use crate::pair::{Pair, is_readable, memory, rest, route, span, spin_until};
use crate::setup::{Library, named, open};

fn is_emulated() -> bool {
    std::path::Path::new("/sys/class/infiniband/rxe0").exists()
}

fn cut(bytes: &mut [u8], step: usize) -> Vec<Span> {
    // Reversed, so that no two are adjacent.
    let len = bytes.len() / step * step;
    let (whole, tail) = bytes.split_at_mut(len);
    whole.chunks_mut(step).rev().chain([tail]).map(span).collect()
}

fn gather(spans: &[Span]) -> Vec<u8> {
    // SAFETY: the spans are of a live vector, and nothing borrows them.
    spans
        .iter()
        .map(|span| unsafe { std::slice::from_raw_parts(span.address, span.len) })
        .collect::<Vec<_>>()
        .concat()
}

fn frames_of_every_shape_arrive_whole(pair: &mut Pair) {
    const M: usize = 1 << 20;
    let small = [
        (1, 0, 1, 1),
        (9, 1, 1, 1),
        (0, 5000, 7, 4096),
        (70_000, 100, 1, 100),
        (40, 200_000, 65_536, 200_000),
    ];
    let large = [
        (40, 3 * M, 3 * M, 4096),
        (40, 3 * M, 40_000, 40_000),
        (0, 9 * M, 9 * M, 9 * M),
        (40, 3 * M, 4096, M),
    ];
    let shapes = small.into_iter().chain(large.into_iter().filter(|_| !is_emulated()));
    let many = (0..100).map(|n| (1 + n, 3 * n, 64, 64));
    for (round, (head, body, from_step, into_step)) in shapes.chain(many).enumerate() {
        let pattern = Pattern::new(round as u64);
        let head = pattern.bytes(1 << 30, head as u64);
        let mut source = pattern.bytes(0, body as u64);
        let mut target = vec![0; body];
        let (from, into) = (cut(&mut source, from_step), cut(&mut target, into_step));
        assert!(pair.carry(&head, &from, &into) == head, "head {round}");
        assert!(gather(&from) == gather(&into), "body {round}");
        if round < 10 {
            pair.swap();
        }
    }
}

fn a_full_stream_pushes_back_and_keeps_its_order(pair: &mut Pair) {
    let bytes = Pattern::new(3).bytes(0, 3000);
    let mut heard = Vec::<u8>::new();
    let mut sent = 0;
    spin_until(|| {
        pair.near.poll().unwrap();
        pair.far.poll().unwrap();
        let mut spill = [0; 7];
        // SAFETY: there are no bodies.
        unsafe {
            while sent < bytes.len() && pair.near.send(&bytes[sent..sent + 1], &[]).unwrap() == 1 {
                sent += 1;
            }
            assert!(sent <= heard.len() + 32);
            let len = pair.far.receive(&[], &mut spill).unwrap();
            heard.extend(&spill[..len]);
        }
        heard.len() == bytes.len()
    });
    assert!(heard == bytes);
}

fn an_idle_link_sleeps_and_a_message_wakes_it(pair: &mut Pair) {
    let mut sleep = Sleep::default();
    spin_until(|| {
        pair.near.poll().unwrap();
        pair.far.poll().unwrap();
        sleep = Sleep::default();
        pair.far.prepare_sleep(false, &mut sleep).unwrap();
        sleep.limit.is_none_or(|limit| limit >= Duration::from_micros(100)) && !is_readable(&sleep)
    });
    // SAFETY: there is no body.
    assert_eq!(unsafe { pair.near.send(b"!", &[]) }.unwrap(), 1);
    spin_until(|| pair.near.poll().is_ok() && (sleep.limit.is_some() || is_readable(&sleep)));
    spin_until(|| {
        pair.near.poll().unwrap();
        pair.far.poll().unwrap();
        // SAFETY: there is no body.
        unsafe { pair.far.receive(&[], &mut [0]) }.unwrap() == 1
    });
}

/// Drops one end at each stage of a long frame, and lets the other run on.
fn a_dropped_end_moves_no_more_bytes(near: &dyn Transport, far: &dyn Transport) {
    let (len, stages) = if is_emulated() { (1 << 20, 3) } else { (4 << 20, 9) };
    let original = Pattern::new(4).bytes(0, len as u64);
    for (turns, drop_receiver) in (0..stages).flat_map(|turns| [(turns, true), (turns, false)]) {
        let mut source = original.clone();
        let mut target = vec![0; len];
        let (from, into) = ([span(&mut source)], [span(&mut target)]);
        let mut pair = Pair::new(near, far);
        // The first few are dropped while the library is still connecting.
        if turns > stages / 4 {
            pair.carry(b"hello", &[], &[]);
        }
        let mut sender = Some(pair.near);
        let mut receiver = Some(pair.far);
        let mut sent = 0;
        let mut received = 0;
        for turn in 0..turns + 200 {
            if turn == turns && drop_receiver {
                receiver = None;
                target.fill(0xaa);
            } else if turn == turns {
                sender = None;
                source.fill(0xaa);
            }
            // SAFETY: both vectors outlive both links.
            unsafe {
                receiver.take_if(|link| {
                    let step =
                        link.poll().and_then(|_| link.receive(&rest(&into, received), &mut []));
                    step.map(|len| received += len).is_err()
                });
                sender.take_if(|link| {
                    link.poll()
                        .and_then(|_| link.send(&[], &rest(&from, sent)))
                        .map(|len| sent += len)
                        .is_err()
                });
            }
        }
        drop((sender, receiver));
        if drop_receiver {
            assert!(target == vec![0xaa; len], "bytes landed after {turns} turns and a drop");
        } else {
            assert!(received < len || target == original, "a frame of reused memory arrived");
        }
    }
}

fn nonsense_from_a_peer_is_an_error(transport: &dyn Transport) {
    let route = route(transport, 0);
    let (half, offer) = transport.offer(&route).unwrap();
    for offer in [&[][..], &[0; 40], &[0xff; 40], &offer[..offer.len() - 1]] {
        assert!(transport.answer(&route, offer).is_err());
    }
    let elsewhere = ferrywire_transport::PortPair { local_port: 99, ..route };
    assert!(transport.answer(&elsewhere, &offer).is_err());
    assert!(half.complete(b"nonsense").is_err());
}

fn links_leave_nothing_behind(near: &dyn Transport, far: &dyn Transport) {
    let census = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().filter(|line| line.contains(" rw-s ")).count();
        (
            shared,
            ["/proc/self/fd", "/proc/self/task"]
                .map(|path| std::fs::read_dir(path).unwrap().count()),
        )
    };
    let before = census();
    for _ in 0..3 {
        Pair::new(near, far).carry(b"hello", &[], &[]);
        drop(near.offer(&route(near, 0)).unwrap());
    }
    spin_until(|| census() <= before);
}

fn native_transfers_cross_every_seam(pair: &mut Pair, near: &dyn Transport, far: &dyn Transport) {
    const LEN: usize = 400_000;
    let mut source = Pattern::new(5).bytes(0, LEN as u64);
    let mut target = vec![0; LEN + 9];
    let mut back = vec![0; LEN];
    let register =
        |on: &dyn Transport, bytes: &mut [u8]| on.register(&memory(bytes, true)).unwrap().unwrap();
    let from = register(near, &mut source);
    let to = register(far, &mut target);
    let into = register(near, &mut back);
    let key = pair.near.import_key(&to.key()).unwrap();
    let mut blocks: Vec<_> =
        (0..300).rev().map(|n| Block::new(n * 100, n * 100 + 9, 100)).collect();
    blocks.push(Block::new(30_000, 30_009, LEN as u64 - 30_000));
    pair.transfer(Direction::Write, Local::Registered(&*from), &key, &blocks).unwrap();
    assert!(target[9..] == source && target[..9] == [0; 9]);
    pair.transfer(Direction::Read, Local::Registered(&*into), &key, &blocks).unwrap();
    assert!(back == source);
    pair.transfer(Direction::Write, Local::Inline(b"inline"), &key, &[Block::new(0, 1, 6)])
        .unwrap();
    assert_eq!(&target[..8], b"\0inline\0");
}

fn a_key_opens_only_its_own_open_region(near: &dyn Transport, far: &dyn Transport) {
    let mut target = vec![0; 4096];
    let refuses = |key: &[u8]| {
        let mut pair = Pair::new(near, far);
        let key = pair.near.import_key(key).unwrap();
        let error = pair
            .transfer(Direction::Write, Local::Inline(b"x"), &key, &[Block::new(0, 0, 1)])
            .unwrap_err();
        let is_ucx = error.to_string().starts_with("UCX");
        assert_eq!(
            error.kind(),
            if is_ucx { ErrorKind::Failed } else { ErrorKind::Refused { post: 0 } },
            "{error}"
        );
    };
    if let Some(read_only) = far.register(&memory(&mut target, false)).unwrap() {
        refuses(&read_only.key());
    }
    let mut register = || far.register(&memory(&mut target, true)).unwrap().unwrap();
    let stale = register().key();
    for _ in 0..8 {
        assert_ne!(register().key(), stale);
    }
    let _successor = register();
    refuses(&stale);
    assert_eq!(target[0], 0);
}

role!(CHECKS, |parent| {
    let on = |device: &str| Options { devices: is_emulated().then(|| device.into()), ..named() };
    let near = open(Options { max_registration: Some(150_000), ..on("rxe0") }).unwrap();
    let far = open(Options { max_registration: Some(131_072), ..on("rxe1") }).unwrap();
    let (near, far) = (&*near, &*far);
    let mut pair = Pair::new(near, far);
    parent.say(format!("{} rma={}", pair.near.describe(), pair.near.capabilities().rma));
    assert_eq!(pair.near.capabilities().rma, pair.far.capabilities().rma);
    frames_of_every_shape_arrive_whole(&mut pair);
    a_full_stream_pushes_back_and_keeps_its_order(&mut pair);
    an_idle_link_sleeps_and_a_message_wakes_it(&mut pair);
    if pair.near.capabilities().rma {
        native_transfers_cross_every_seam(&mut pair, near, far);
        a_key_opens_only_its_own_open_region(near, far);
    }
    a_dropped_end_moves_no_more_bytes(near, far);
    nonsense_from_a_peer_is_an_error(near);
    links_leave_nothing_behind(near, far);
});

fn check(library: Library) {
    let (name, rma) = match library {
        Library::Libfabric(provider) => (provider, provider == "verbs"),
        Library::Ucx("sm") => ("/memory", false),
        Library::Ucx(transport) => (transport, transport == "rc_verbs"),
        Library::Simulated("cxi") => ("cxi1", true),
        Library::Simulated(profile) => {
            ("simulated1", ["efa", "efa-2.1", "offsets"].contains(&profile))
        }
    };
    let mut child = Child::spawn(library.command(CHECKS));
    let link = child.hear();
    assert!(link.contains(name) && link.ends_with(&format!("rma={rma}")), "{link}");
    assert!(child.wait(2 * PATIENCE).success());
}

crate::on_real_libraries!(check);
crate::on_each! { check:
    simulated_with_addresses_and_provider_keys Simulated("efa"),
    simulated_with_a_slow_close_and_no_descriptor Simulated("efa-2.1"),
    simulated_with_offsets_and_chosen_keys Simulated("offsets"),
    simulated_with_emulated_rma Simulated("emulated"),
    simulated_with_a_registration_cache Simulated("cached"),
    simulated_with_endpoint_bound_memory Simulated("bound"),
    simulated_with_a_key_for_each_link Simulated("cxi"),
    simulated_without_local_registration Simulated("unregistered"),
    #[ignore = "needs the RDMA virtual machine"] libfabric_verbs_in_vm Libfabric("verbs"),
    #[ignore = "needs the RDMA virtual machine"] ucx_rc_verbs_in_vm Ucx("rc_verbs"),
}
