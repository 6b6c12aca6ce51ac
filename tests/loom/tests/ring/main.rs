//! The shared-memory ring at its real size: bytes change hands in order, and no wake-up is lost.

// The ring's `ferrywire_sys::copy` is then this crate's.
extern crate ferrywire_sys as sys;
extern crate self as ferrywire_sys;

mod copy;
#[path = "../../../../crates/transport/src/shm/ring/mod.rs"]
mod ring;

use std::cell::Cell;
use std::rc::Rc;

use ferrywire_test_loom::{atomic, model};
use loom::thread;
use sys::{Error, Move, Result, Span};

use ring::{Reader, Ring, Writer};

/// More than the ring has.
const WORDS: usize = 260;
/// Lengths that go in a slot, and through the bulk ring.
const SHORT: usize = 8;
const LONG: usize = 1000;
/// A whole step of the bulk ring.
const STEP: usize = 64 << 10;

struct End<T> {
    ring: Rc<Ring>,
    state: T,
    woke_the_other: Cell<bool>,
}

fn ends() -> (End<Writer>, End<Reader>) {
    // SAFETY: all zeroes is an empty ring.
    let ring = unsafe { Rc::<Ring>::new_zeroed().assume_init() };
    let start = Rc::as_ptr(&ring).addr();
    copy::track(start..start + size_of::<Ring>());
    (End::new(ring.clone()), End::new(ring))
}

impl<T: Default> End<T> {
    fn new(ring: Rc<Ring>) -> Self {
        Self { ring, state: T::default(), woke_the_other: Cell::new(false) }
    }
}

impl End<Writer> {
    /// Whether there was room.
    fn write(&mut self, byte: u8, len: usize) -> bool {
        let mut bytes = vec![byte; len];
        let span = [Span { address: bytes.as_mut_ptr(), len }];
        let (head, body) = if len == SHORT { (&bytes[..], &[][..]) } else { (&[][..], &span[..]) };
        let wake = || self.woke_the_other.set(true);
        // SAFETY: the span is the vector.
        let sent = unsafe { self.state.write(&self.ring, head, body, wake) }.unwrap();
        assert!(sent == 0 || sent == len);
        sent == len
    }

    fn fill(&mut self, len: usize) {
        while self.write(1, len) {}
    }
}

impl End<Reader> {
    /// Whether there was a message, which must be `len` times `byte`.
    fn read(&mut self, byte: u8, len: usize) -> bool {
        let mut bytes = vec![0; len];
        let body = [Span { address: bytes.as_mut_ptr(), len }];
        let wake = || self.woke_the_other.set(true);
        // SAFETY: the span is the vector.
        let count = unsafe { self.state.read(&self.ring, &body, &mut [], wake) }.unwrap();
        assert!(count == 0 || bytes == vec![byte; len]);
        count > 0
    }
}

#[test]
fn the_reader_sees_whole_messages_in_order() {
    model(WORDS, || {
        let messages = [(1, SHORT), (2, LONG), (3, SHORT)];
        let (mut writer, mut reader) = ends();
        let writing = thread::spawn(move || messages.map(|(byte, len)| writer.write(byte, len)));
        let early = messages.iter().take_while(|&&(byte, len)| reader.read(byte, len)).count();
        assert_eq!(writing.join().unwrap(), [true; 3]);
        assert!(messages[early..].iter().all(|&(byte, len)| reader.read(byte, len)));
    });
}

#[test]
fn a_reader_that_goes_to_sleep_is_woken() {
    for len in [SHORT, 100, LONG] {
        model(WORDS, move || {
            let (mut writer, reader) = ends();
            let writing =
                thread::spawn(move || writer.write(1, len) && writer.woke_the_other.get());
            let has_bytes = reader.state.prepare_sleep(&reader.ring);
            let is_woken = writing.join().unwrap();
            assert!(has_bytes || is_woken);
        });
    }
}

/// A full ring, of which the reader's next read gives back a part.
fn full(len: usize) -> (End<Writer>, End<Reader>) {
    let (mut writer, mut reader) = ends();
    writer.fill(len);
    // Slots are given back 64 at a time.
    for _ in 0..if len == SHORT { 63 } else { 0 } {
        assert!(reader.read(1, len));
    }
    assert!(!writer.write(2, len));
    (writer, reader)
}

#[test]
fn the_writer_reuses_only_what_the_reader_has_finished_with() {
    for len in [SHORT, STEP] {
        model(WORDS, move || {
            let (mut writer, mut reader) = full(len);
            let reading = thread::spawn(move || reader.read(1, len));
            let had_room = writer.write(2, len);
            assert!(reading.join().unwrap());
            assert!(had_room || writer.write(2, len));
        });
    }
}

#[test]
fn a_writer_that_goes_to_sleep_is_woken() {
    for len in [SHORT, STEP] {
        model(WORDS, move || {
            let (mut writer, mut reader) = full(len);
            let reading = thread::spawn(move || reader.read(1, len) && reader.woke_the_other.get());
            let has_room = writer.state.prepare_sleep(&writer.ring).unwrap();
            let is_woken = reading.join().unwrap();
            assert!(has_room || is_woken);
        });
    }
}
