//! Encrypted links over a stream that the test controls, byte by byte.

use std::collections::VecDeque;
use std::sync::Mutex;

use ferrywire_transport::tcp::{MAX_PAYLOAD, record_len};
use ferrywire_transport::{Capabilities, Error, Result, Span};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const BLANK: u8 = 0xff;

#[derive(Default)]
struct Stream {
    bytes: VecDeque<u8>,
    /// How much more it takes.
    room: usize,
    is_closed: bool,
}

struct End(Arc<Mutex<Stream>>);

// SAFETY: it reports what it has moved, and is given no spans.
unsafe impl Link for End {
    fn capabilities(&self) -> Capabilities {
        unimplemented!()
    }

    fn describe(&self) -> String {
        unimplemented!()
    }

    unsafe fn send(&mut self, head: &[u8], _: &[Span]) -> Result<usize> {
        let mut stream = self.0.lock().unwrap();
        let count = head.len().min(stream.room);
        stream.bytes.extend(&head[..count]);
        stream.room -= count;
        Ok(count)
    }

    unsafe fn receive(&mut self, _: &[Span], spill: &mut [u8]) -> Result<usize> {
        let mut stream = self.0.lock().unwrap();
        if stream.is_closed && stream.bytes.is_empty() {
            return Err(Error::new(ErrorKind::HungUp, "closed"));
        }
        stream.bytes.make_contiguous();
        Ok(std::io::Read::read(&mut stream.bytes, spill).unwrap())
    }

    fn prepare_sleep(&mut self, _: bool, _: &mut Sleep) -> Result<()> {
        Ok(())
    }
}

/// A sender and a receiver, and the stream between them.
fn joined() -> (Pair, Arc<Mutex<Stream>>) {
    let stream = Arc::<Mutex<Stream>>::default();
    let end = || Box::new(End(stream.clone()));
    (encrypted((end(), end())), stream)
}

/// It holds no blank.
fn payload(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn wants_to_sleep(link: &mut dyn Link) -> bool {
    let mut sleep = Sleep::default();
    link.prepare_sleep(false, &mut sleep).unwrap();
    sleep.limit.is_none()
}

/// Receives into `target` until nothing more comes, and gives the count and any error.
fn drain(link: &mut dyn Link, target: &mut [u8], step: usize) -> (usize, Option<Error>) {
    let mut done = 0;
    loop {
        let len = (target.len() - done).min(3 * step);
        let (body, spill) = target[done..][..len].split_at_mut(len - len / 3);
        // SAFETY: the spans lie in `target`.
        match unsafe { link.receive(&spans(body, step), spill) } {
            Ok(0) => return (done, None),
            Ok(count) => done += count,
            Err(error) => return (done, Some(error)),
        }
    }
}

/// What something on the path does to one record.
#[derive(Clone, Copy, Debug)]
enum Damage {
    Flip(usize, u8),
    Repeat,
    Drop,
    Swap,
    Shorten(usize),
}

fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        (prop_oneof![0..4usize, any::<usize>()], 0..8u8)
            .prop_map(|(at, bit)| Damage::Flip(at, bit)),
        Just(Damage::Repeat),
        Just(Damage::Drop),
        Just(Damage::Swap),
        any::<usize>().prop_map(Damage::Shorten),
    ]
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![1..100usize, MAX_PAYLOAD - 30..MAX_PAYLOAD + 30, 1..600_000usize]
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 128,
        ..Config::default()
    })]

    #[test]
    fn what_is_reported_as_sent_is_exactly_what_can_be_received(
        len in size(),
        turns in vec((size(), size(), size()), 1..8),
    ) {
        let ((mut sender, mut receiver), stream) = joined();
        let (mut source, mut target) = (payload(len), vec![BLANK; len + 1]);
        let mut done = 0;
        for (room, send_step, receive_step) in turns.into_iter().cycle() {
            stream.lock().unwrap().room = room.max(len / 50);
            let (head, body) = source[done..].split_at_mut((len - done).min(21));
            // SAFETY: the spans lie in `source`.
            let sent = unsafe { sender.send(head, &spans(body, send_step.max(256))) }.unwrap();
            let (received, error) = drain(&mut *receiver, &mut target[done..], receive_step);
            prop_assert!(received == sent && error.is_none() && wants_to_sleep(&mut *receiver));
            done += sent;
            if done == len {
                break;
            }
        }
        prop_assert!(target[..len] == source);
    }

    #[test]
    fn damage_ends_the_link_after_the_last_good_record_and_lands_no_byte(
        lens in vec(size().prop_map(|len| len.min(MAX_PAYLOAD)), 1..6),
        victim: prop::sample::Index,
        damage in damage(),
        step in size(),
    ) {
        let ((mut sender, mut receiver), stream) = joined();
        let victim = victim.index(lens.len());
        // A full record comes last, so that no damage leaves the receiver waiting.
        let lens = [&lens[..], &[MAX_PAYLOAD]].concat();
        let source = payload(lens.iter().sum());
        let mut rest = &source[..];
        let mut records = Vec::new();
        for &len in &lens {
            stream.lock().unwrap().room = usize::MAX;
            send(&mut *sender, rest.split_off(..len).unwrap()).unwrap();
            records.push(Vec::from(std::mem::take(&mut stream.lock().unwrap().bytes)));
        }
        let len = records[victim].len();
        let mut good = victim;
        match damage {
            Damage::Flip(at, bit) => records[victim][at % len] ^= 1 << bit,
            Damage::Repeat => {
                records.insert(victim, records[victim].clone());
                good += 1;
            }
            Damage::Drop => drop(records.remove(victim)),
            Damage::Swap => records.swap(victim, victim + 1),
            Damage::Shorten(keep) => records[victim].truncate(keep % len),
        }
        stream.lock().unwrap().bytes = records.concat().into();

        let mut target = vec![BLANK; source.len()];
        let (count, error) = drain(&mut *receiver, &mut target, step);
        prop_assert_eq!(count, lens[..good].iter().sum::<usize>());
        prop_assert!(target[..count] == source[..count]);
        prop_assert!(target[count..].iter().all(|&byte| byte == BLANK));
        prop_assert!(error.unwrap().to_string().contains("failed verification"));
        prop_assert!(drain(&mut *receiver, &mut target, step).1.is_some());
    }
}

#[test]
fn part_of_a_record_is_a_sign_of_life_and_its_end_is_a_hang_up() {
    let ((mut sender, mut receiver), stream) = joined();
    let mut target = [BLANK; 1000];
    for _ in 0..2 {
        stream.lock().unwrap().room = 300;
        assert_eq!(send(&mut *sender, &payload(1000)).unwrap(), 0);
        assert!(matches!(drain(&mut *receiver, &mut target, 100), (0, None)));
        assert_eq!([(); 2].map(|()| receiver.take_held_back()), [300, 0]);
    }
    stream.lock().unwrap().is_closed = true;
    let error = drain(&mut *receiver, &mut target, 100).1.unwrap();
    assert_eq!(error.kind(), ErrorKind::HungUp);
    assert!(error.to_string().contains("in the middle of an encrypted record"), "{error}");
    assert_eq!(target, [BLANK; 1000]);
}

#[test]
fn a_link_does_not_sleep_on_bytes_that_it_has_taken_from_the_socket() {
    let ((mut sender, mut receiver), stream) = joined();
    stream.lock().unwrap().room = usize::MAX;
    (0..2).for_each(|_| assert_eq!(send(&mut *sender, b"ab").unwrap(), 2));
    for left in (0..4).rev() {
        // SAFETY: there is no body.
        assert_eq!(unsafe { receiver.receive(&[], &mut [0]) }.unwrap(), 1);
        assert_eq!(wants_to_sleep(&mut *receiver), left == 0);
    }
}

#[test]
fn a_record_does_not_open_at_the_end_that_sent_it() {
    let ((mut sender, _), stream) = joined();
    stream.lock().unwrap().room = usize::MAX;
    send(&mut *sender, b"echo").unwrap();
    assert!(matches!(drain(&mut *sender, &mut [0; 4], 4), (0, Some(_))));
}

#[test]
fn a_length_past_the_limit_is_refused_at_once() {
    let header = |len: u16| (u32::from(len) | u32::from(!len) << 16).to_le_bytes();
    assert_eq!(record_len(header(MAX_PAYLOAD as u16)).unwrap(), 64 << 10);
    assert!(record_len(header(MAX_PAYLOAD as u16 + 1)).is_err());
}

#[test]
fn both_ends_change_keys_at_the_same_record() {
    let ((mut sender, mut receiver), stream) = joined();
    stream.lock().unwrap().room = usize::MAX;
    let source = payload(140_000);
    source.chunks(1).for_each(|byte| assert_eq!(send(&mut *sender, byte).unwrap(), 1));
    let mut target = vec![BLANK; source.len()];
    drain(&mut *receiver, &mut target, 4096);
    assert!(target == source);
}
