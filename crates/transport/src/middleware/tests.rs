//! The stream against a peer that breaks its rules. Well-behaved peers, real and simulated, are
//! in the conformance crate.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::link::TaggedLink;
use super::wire::{Credit, HEADER, Header, MAX_PIECE};
use super::*;
use crate::{Address, Link, PortPair};

const NAME: u32 = 77;
const FIRST: u32 = u32::MAX - 7;

/// Delivers scripted messages to whichever receive was posted last, and swallows sends.
struct Scripted {
    pool: Pool,
    script: VecDeque<Vec<u8>>,
    posted: Vec<(Span, Token)>,
}

impl Endpoint for Scripted {
    type Registered = ();
    type Key = ();

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn describe(&self) -> String {
        "scripted".into()
    }

    fn address(&self) -> &[u8] {
        &[]
    }

    fn connect(&mut self, _: &[u8], _: Step) -> Result<()> {
        Ok(())
    }

    unsafe fn send(&mut self, _: u64, _: Span, _: Token) -> Result<Started> {
        Ok(Started::Done)
    }

    unsafe fn receive(&mut self, _: u64, into: Span, token: Token) -> Result<Started> {
        self.posted.push((into, token));
        Ok(Started::Pending)
    }

    fn import(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn import_own(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn transfer(&mut self, _: Transfer<'_, Self>, _: Token) -> Result<Started> {
        Ok(Started::Done)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        if let Some(message) = self.script.pop_front()
            && let Some((into, token)) = self.posted.pop()
        {
            let len = message.len().min(into.len);
            // SAFETY: the link posted this much.
            unsafe { into.address.copy_from(message.as_ptr(), len) };
            completions.push(Completion { token, len });
        }
        Ok(())
    }

    fn prepare_sleep(&mut self, _: &mut Sleep) -> Result<()> {
        Ok(())
    }
}

const LIMITS: Limits = Limits {
    slot: 1024,
    message: 1 << 20,
    direct: true,
    eager: false,
    runs_ahead: false,
    reads_after_close: false,
    rma: true,
    needs_flush: false,
};

fn link(script: Vec<Vec<u8>>) -> TaggedLink<Scripted> {
    link_with(LIMITS, script)
}

fn link_with(limits: Limits, script: Vec<Vec<u8>>) -> TaggedLink<Scripted> {
    let endpoint = Scripted {
        pool: Pool::new(limits.slot, 8).unwrap(),
        script: script.into(),
        posted: Vec::new(),
    };
    let address = Address { bytes: [0; 16], prefix: 0, class: String::new() };
    let route = PortPair {
        local_port: 0,
        local: address.clone(),
        remote_port: 0,
        remote: address,
        lane: 0,
    };
    TaggedLink::new(endpoint, limits, NAME, &route).unwrap()
}

fn read_all(script: Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let turns = script.len() + 1;
    let mut link = link(script);
    let mut read = Vec::new();
    for _ in 0..turns {
        link.poll()?;
        let mut spill = [0; 4096];
        // SAFETY: there is no body.
        let len = unsafe { link.receive(&[], &mut spill) }?;
        read.extend(&spill[..len]);
    }
    Ok(read)
}

fn read(count: u32) -> Credit {
    Credit { read: FIRST + count, asked: FIRST }
}

fn header(number: u32) -> Header {
    Header { link: NAME, sequence: FIRST.wrapping_add(number), credit: read(0), head: 0, pieces: 0 }
}

fn message(header: Header, rest: &[u8]) -> Vec<u8> {
    [&header.encode(), rest].concat()
}

#[test]
fn each_broken_rule_ends_the_link_with_its_name() {
    let piece =
        |len: usize| message(Header { pieces: 1, ..header(0) }, &(len as u32).to_le_bytes());
    for (script, fault) in [
        (vec![vec![0; 15]], "no header"),
        (vec![message(Header { link: 78, ..header(0) }, b"x")], "another link's name"),
        (vec![message(Header { head: 2, ..header(0) }, b"x")], "lengths that do not fit"),
        (vec![message(Header { pieces: 33, ..header(0) }, &[1; 132])], "lengths that do not fit"),
        (vec![message(header(WINDOW as u32), b"x")], "beyond its credit"),
        (vec![message(header(1), b"x"); 2], "repeated"),
        (vec![message(header(0), b"x"); 2], "repeated"),
        (vec![message(Header { credit: read(1), ..header(0) }, b"")], "never sent"),
        (vec![piece(0)], "impossible length"),
        (vec![piece(MAX_PIECE + 1)], "impossible length"),
        (vec![piece(100), vec![0; 99]], "another length than it announced"),
    ] {
        let error = read_all(script).unwrap_err().to_string();
        assert!(error.contains(fault), "{error:?} does not say {fault:?}");
    }
}

#[test]
fn a_sender_stops_at_its_credit_and_goes_on_with_more() {
    let mut link = link(vec![message(Header { credit: read(3), ..header(0) }, b"")]);
    let fill = |link: &mut TaggedLink<_>| {
        // SAFETY: there is no body.
        (0..99).map(|_| unsafe { link.send(b"x", &[]) }.unwrap()).sum::<usize>()
    };
    assert_eq!(fill(&mut link), WINDOW);
    link.poll().unwrap();
    assert_eq!(fill(&mut link), 3);
}

#[test]
fn an_eager_library_gets_at_most_one_message_of_unasked_pieces() {
    let mut bytes = vec![0; 2 * LIMITS.message];
    let two_pieces = [Span { address: bytes.as_mut_ptr(), len: bytes.len() }];
    let asked = |pieces: u32| {
        let credit = Credit { read: FIRST, asked: FIRST + pieces };
        message(Header { credit, ..header(0) }, b"")
    };
    for (runs_ahead, expected) in [(false, [0, 0, 1]), (true, [1, 0, 1])] {
        let limits = Limits { eager: true, runs_ahead, ..LIMITS };
        let mut link = link_with(limits, vec![asked(1), asked(2)]);
        let messages = [(); 3].map(|()| {
            // SAFETY: the bytes outlive the link.
            let sent: usize = (0..5).map(|_| unsafe { link.send(&[], &two_pieces) }.unwrap()).sum();
            link.poll().unwrap();
            sent / bytes.len()
        });
        assert_eq!(messages, expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: proptest::test_runner::RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_order_of_a_window_reads_in_order(order in Just((0..WINDOW as u8).collect::<Vec<_>>()).prop_shuffle()) {
        let script = order.iter().map(|&n| message(header(n.into()), &[n])).collect();
        prop_assert_eq!(read_all(script).unwrap(), (0..WINDOW as u8).collect::<Vec<_>>());
    }

    #[test]
    fn garbage_yields_no_more_than_was_sent(
        script in prop::collection::vec((0..4u32, 0..9u16, 0..3u16, prop::collection::vec(0..3u8, 0..24)), 0..8),
        key in prop::collection::vec(0..4u8, 0..12),
    ) {
        let sent: usize = script.iter().map(|(.., rest)| HEADER + rest.len()).sum();
        let script = script.iter().map(|(n, head, pieces, rest)| message(Header { head: *head, pieces: *pieces, ..header(*n) }, rest));
        prop_assert!(read_all(script.collect()).map_or(0, |read| read.len()) <= sent);
        if let Err(error) = link(Vec::new()).import_key(&key) {
            prop_assert!(error.to_string().starts_with("the peer"));
        }
    }
}
