mod pinned;

use proptest::prelude::*;

use super::*;

const BETWEEN_HOSTS: Privacy = Privacy { encrypts: true, place: None };
const IN_CLEAR: Privacy = Privacy { encrypts: false, place: None };
const TOKEN: Option<&str> = Some("secret");
const HELLO: &[u8] = b"what only the two ends may know";

/// An end whose socket seems to stay within a host.
fn within(host: u8) -> Privacy {
    Privacy { encrypts: true, place: Some(Place([host; 16])) }
}

fn fresh(side: Side) -> Fresh {
    match side {
        Side::Dialler => Fresh { nonce: [0x11; 32], secret: [0x33; 32] },
        Side::Listener => Fresh { nonce: [0x22; 32], secret: [0x44; 32] },
    }
}

fn end(side: Side, token: Option<&str>, privacy: Privacy) -> Handshake {
    Handshake::new(side, token.map(str::to_owned), VERSIONS, privacy, fresh(side))
}

fn ends(token: Option<&str>, [dialler, listener]: [Privacy; 2]) -> [Handshake; 2] {
    [end(Side::Dialler, token, dialler), end(Side::Listener, token, listener)]
}

fn speaking(side: Side, versions: RangeInclusive<u16>) -> Handshake {
    Handshake::new(side, None, versions, IN_CLEAR, fresh(side))
}

struct Meeting {
    /// The message that each end got, if it has not failed.
    heard: [Result<Option<Vec<u8>>>; 2],
    traffic: Vec<u8>,
}

impl Meeting {
    /// Runs two ends, `step` bytes at a time. `tamper` gets each byte, with its place in the traffic.
    fn of(
        mut ends: [Handshake; 2],
        message: &[u8],
        step: usize,
        tamper: impl Fn(usize, &mut u8),
    ) -> Self {
        let (mut heard, mut traffic) = ([Ok(None), Ok(None)], Vec::new());
        while let Some(from) =
            (0..2).find(|&from| !ends[from].output.is_empty() && ends[1 - from].wanted() > 0)
        {
            let to = 1 - from;
            let count = ends[from].output.len().min(ends[to].wanted()).min(step);
            let start = traffic.len();
            traffic.extend(ends[from].output.drain(..count));
            (start..).zip(&mut traffic[start..]).for_each(|(at, byte)| tamper(at, byte));
            match ends[to].feed(&traffic[start..]) {
                Ok(Some(Event::Trusted)) => ends[to].send(message),
                Ok(Some(Event::Message(message))) => heard[to] = Ok(Some(message)),
                Err(error) => heard[to] = Err(error),
                Ok(_) => {}
            }
        }
        Self { heard, traffic }
    }

    fn plain(ends: [Handshake; 2]) -> Self {
        Self::of(ends, HELLO, 99, |_, _| ())
    }

    fn delivered(&self, message: &[u8]) -> bool {
        self.heard.iter().all(|heard| matches!(heard, Ok(Some(heard)) if heard == message))
    }

    fn shows(&self, secret: &[u8]) -> bool {
        self.traffic.windows(secret.len()).any(|window| window == secret)
    }
}

#[test]
fn unequal_tokens_are_refused_at_both_ends() {
    for (dialler, listener) in [(Some("a"), Some("b")), (None, Some("b")), (Some("a"), None)] {
        for privacy in [BETWEEN_HOSTS, IN_CLEAR] {
            let ends =
                [end(Side::Dialler, dialler, privacy), end(Side::Listener, listener, privacy)];
            for outcome in Meeting::plain(ends).heard {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::AccessDenied);
            }
        }
    }
}

#[test]
fn versions_meet_where_ranges_overlap_and_are_named_where_not() {
    let ends = |theirs| [speaking(Side::Dialler, 1..=2), speaking(Side::Listener, theirs)];
    assert!(Meeting::plain(ends(2..=5)).delivered(HELLO));
    for outcome in Meeting::plain(ends(3..=5)).heard {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("1 to 2") && error.contains("3 to 5"), "{error}");
    }
}

#[test]
fn the_newest_version_in_common_is_kept() {
    let mut listener = speaking(Side::Listener, 1..=3);
    let opening = speaking(Side::Dialler, 2..=5).output;
    listener.feed(&opening[..8]).unwrap();
    listener.feed(&opening[8..]).unwrap();
    assert_eq!(listener.version, 3);
}

#[test]
fn only_one_host_or_the_word_of_both_ends_leaves_a_socket_in_clear() {
    let off = |privacy| Privacy { encrypts: false, ..privacy };
    for (privacy, is_clear) in [
        ([BETWEEN_HOSTS; 2], false),
        // Forwarded ports, at one end and at both.
        ([within(1), BETWEEN_HOSTS], false),
        ([BETWEEN_HOSTS, within(1)], false),
        ([within(1), within(2)], false),
        ([within(1); 2], true),
        ([within(1), off(within(1))], true),
        ([IN_CLEAR; 2], true),
        ([off(within(1)), off(within(2))], true),
    ] {
        for token in [TOKEN, None] {
            let meeting = Meeting::plain(ends(token, privacy));
            assert!(meeting.delivered(HELLO));
            assert_eq!(meeting.shows(HELLO), is_clear);
        }
    }
}

#[test]
fn ends_that_disagree_both_say_which_has_encryption_off() {
    for off in 0..2 {
        let mut privacy = [within(1), within(2)];
        privacy[off].encrypts = false;
        let meeting = Meeting::plain(ends(TOKEN, privacy));
        assert!(!meeting.shows(HELLO));
        for (end, outcome) in meeting.heard.into_iter().enumerate() {
            let error = outcome.unwrap_err();
            let who = if end == off { "this engine" } else { "it" };
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(&format!("{who} has encryption turned off")));
        }
    }
}

#[test]
fn changed_openings_neither_turn_encryption_off_nor_advise_that() {
    const FLAGS: usize = 12;
    let as_off = |at, byte: &mut u8| *byte &= if at % OPENING == FLAGS { !4 } else { !0 };
    let as_first_release = |at, byte: &mut u8| *byte &= if at % OPENING == FLAGS { 1 } else { !0 };
    let as_one_host = |at, byte: &mut u8| {
        if at % OPENING >= PLACE {
            *byte = if at < OPENING { 2 } else { 1 };
        }
    };
    for tamper in [as_off, as_first_release, as_one_host] {
        let tamper = |at, byte: &mut u8| _ = (at < 2 * OPENING).then(|| tamper(at, byte));
        let meeting = Meeting::of(ends(TOKEN, [within(1), within(2)]), HELLO, 99, tamper);
        assert!(!meeting.shows(HELLO));
        for outcome in meeting.heard {
            assert_eq!(outcome.unwrap_err().to_string(), "the tokens differ");
        }
    }
}

#[test]
fn a_message_has_the_same_limit_in_records_as_in_clear() {
    for privacy in [BETWEEN_HOSTS, IN_CLEAR] {
        for len in [0, 1, MAX_PAYLOAD, MAX_PAYLOAD + 1, MAX_MESSAGE, MAX_MESSAGE + 1] {
            let message = vec![7; len];
            let meeting = Meeting::of(ends(TOKEN, [privacy; 2]), &message, 4096, |_, _| ());
            assert_eq!(meeting.delivered(&message), (1..=MAX_MESSAGE).contains(&len), "{len}");
        }
    }
}

#[test]
fn no_changed_byte_of_an_encrypted_handshake_goes_unnoticed() {
    let pair = || ends(TOKEN, [BETWEEN_HOSTS; 2]);
    for flip in 0..Meeting::plain(pair()).traffic.len() {
        let meeting = Meeting::of(pair(), HELLO, 99, |at, byte| *byte ^= u8::from(at == flip));
        assert!(meeting.heard.iter().any(|heard| !matches!(heard, Ok(Some(_)))), "{flip}");
        assert!(meeting.heard.iter().flatten().flatten().all(|heard| heard == HELLO), "{flip}");
    }
}

#[test]
fn the_dialler_never_trusts_a_tampered_exchange_in_clear() {
    for flip in 0..2 * (OPENING + PROOF) + 1 {
        let tamper = |at, byte: &mut u8| *byte ^= u8::from(at == flip);
        let [dialler, _] = Meeting::of(ends(TOKEN, [IN_CLEAR; 2]), HELLO, 99, tamper).heard;
        assert!(!matches!(dialler, Ok(Some(_))), "{flip}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn equal_tokens_meet_however_bytes_are_split_and_are_never_sent(
        step in 1..90usize,
        token in "[a-z]{8,80}",
        encrypts: bool,
    ) {
        let ends = ends(Some(&token), [Privacy { encrypts, place: None }; 2]);
        let meeting = Meeting::of(ends, HELLO, step, |_, _| ());
        prop_assert!(meeting.delivered(HELLO) && !meeting.shows(token.as_bytes()));
    }
}
