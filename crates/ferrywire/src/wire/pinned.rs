//! The exact bytes of every message. Released engines send and expect these, so they never change.
//!
//! A new variant does not compile until it has an arm here, and fails until it has a sample too.

use std::time::Duration;

use ferrywire_transport::{Address, Port, PortPair};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::control::{
    self, Bypass, Control, Declined, Description, FIRST_ALIAS, Goodbye, OperationId, UNCOVERED,
    WiderKey,
};
use super::frame::{self, Header, Kind, Refusal, Table, Word};
use super::hello::{self, Appendix, Features, Hello, Introduction, Welcome};
use crate::atomic::{Atomic, AtomicOp};

const ID: OperationId = OperationId { index: 5, serial: 300 };

/// Reads words that are pairs of hex digits, or `'text'` in ASCII. `*N` repeats a word.
pub(super) fn bytes(words: &str) -> Vec<u8> {
    let read = |word: &str| {
        let (word, count) = word.split_once('*').unwrap_or((word, "1"));
        let pair = |at| u8::from_str_radix(&word[at..at + 2], 16).unwrap();
        let once: Vec<u8> = match word.strip_prefix('\'') {
            Some(text) => text.trim_end_matches('\'').into(),
            None => (0..word.len()).step_by(2).map(pair).collect(),
        };
        once.repeat(count.parse().unwrap())
    };
    words.split_whitespace().flat_map(read).collect()
}

/// No two values have the same bytes, so one that encodes alike after decoding is the same value.
#[track_caller]
fn assert_pinned<T: Serialize + DeserializeOwned>(value: &T, words: &str) {
    let pinned = bytes(words);
    assert_eq!(control::encode(value), pinned, "encoding {words}");
    let decoded: T = control::decode(&pinned).expect(words);
    assert_eq!(control::encode(&decoded), pinned, "decoding {words}");
}

/// Also checks that the samples, which are in the order of their variants, leave none out.
#[track_caller]
fn assert_all_pinned<T: Serialize + DeserializeOwned>(samples: &[T], words: fn(&T) -> String) {
    samples.iter().for_each(|sample| assert_pinned(sample, &words(sample)));
    let mut tags: Vec<_> = samples.iter().map(|sample| control::encode(sample)[0]).collect();
    tags.dedup();
    let exists = |tag: &u8| control::decode::<T>(&bytes(&format!("{tag:02x} 00*99"))).is_ok();
    assert_eq!(tags, (0..128).filter(exists).collect::<Vec<_>>(), "a variant has no sample");
}

fn address(byte: u8) -> Address {
    Address { bytes: [byte; 16], prefix: 64, class: "ib".into() }
}

const PORT: &str = "04 'rxe0' a08d06 01 aa*16 40 02 'ib'";

fn port() -> Port {
    Port { name: "rxe0".into(), speed: 100_000, addresses: vec![address(0xaa)] }
}

#[test]
fn every_kind_of_frame_keeps_its_header() {
    use Kind::*;
    let pinned = |kind| match kind {
        Ack => "01",
        Refuse => "02",
        Value => "03",
        Data => "04",
        Goodbye => "05",
        Ping => "06",
        Write => "07",
        Read => "08",
        Notify => "09",
        Atomic => "0a",
        Message => "0b",
        Control => "0c",
        Pack => "0d",
        Unpack => "0e",
    };
    let kinds = [
        Ack, Refuse, Value, Data, Goodbye, Ping, Write, Read, Notify, Atomic, Message, Control,
        Pack, Unpack,
    ];
    for kind in kinds {
        let (bulk, bulk_words) =
            if matches!(kind, Write | Data) { (0x09_0807, "07080900") } else { (0, "00000000") };
        let header =
            Header { kind, code: 1, acks: 0x0302, inline: 0x06_0504, bulk, sequence: 0x0d0c_0b0a };
        let pinned = bytes(&format!("{} 01 0203 04050600 {bulk_words} 0a0b0c0d", pinned(kind)));
        assert_eq!(header.encode()[..], pinned);
        assert_eq!(Header::decode(&pinned.try_into().unwrap()), Ok(header));
        assert_eq!(
            kind.is_ordered(),
            matches!(kind, Notify | Atomic | Message | Control | Pack | Unpack)
        );
    }
    let decode = |first| Header::decode(&u128::to_le_bytes(first)).ok().map(|header| header.kind);
    assert_eq!((0..256).filter_map(decode).collect::<Vec<_>>(), kinds);
}

#[test]
fn the_numbers_that_both_ends_assume_stay_the_same() {
    assert_eq!([frame::AFTER_WRITE, frame::DELAYED_ACK], [1, 2]);
    assert_eq!([frame::MAX_INLINE, frame::MAX_PIECES], [1152 << 10, 4096]);
    assert_eq!([frame::MAX_BULK, frame::charge(1)], [16 << 20, 129]);
    assert_eq!(control::CLOSED_BY_CHOICE, "it closed the connection");
}

#[test]
fn a_refusal_counts_from_one_in_a_header_and_from_zero_in_a_goodbye() {
    let pinned = |refusal: &Refusal| match refusal {
        Refusal::Closed => (1, "00"),
        Refusal::OutOfRange => (2, "01"),
        Refusal::ReadOnly => (3, "02"),
        Refusal::CopyFailed => (4, "03"),
    };
    let all = [Refusal::Closed, Refusal::OutOfRange, Refusal::ReadOnly, Refusal::CopyFailed];
    for refusal in all {
        let (code, words) = pinned(&refusal);
        assert_eq!((refusal as u8, Refusal::from_byte(code)), (code, Some(refusal)));
        assert_pinned(&refusal, words);
    }
    assert_eq!((0..=255).filter_map(Refusal::from_byte).collect::<Vec<_>>(), all);
    assert_eq!(Refusal::INBOX_FULL as u8, 2);
}

#[test]
fn a_table_keeps_its_bytes() {
    let pieces = [(0x01_0000_0002, 0x0403), (5, 6)];
    let pinned =
        bytes("0102030405060708 02000000 0200000001000000 03040000 0500000000000000 06000000");
    let mut encoded = Vec::new();
    Table::encode(0x0807_0605_0403_0201, pieces.into_iter(), &mut encoded);
    assert_eq!(encoded, pinned);

    let frame = [&pinned[..], b"payload"].concat();
    let mut rest = &frame[..];
    let table = Table::take(&mut rest).unwrap();
    assert_eq!(table.region, 0x0807_0605_0403_0201);
    assert_eq!(table.pieces().collect::<Vec<_>>(), pieces);
    assert_eq!(rest, b"payload");
}

#[test]
fn every_atomic_keeps_its_bytes() {
    use AtomicOp::*;
    let pinned = |op| match op {
        Load => ("00", "00*8"),
        Swap(_) => ("01", "03 00*7"),
        Add(_) => ("02", "03 00*7"),
        And(_) => ("03", "03 00*7"),
        Or(_) => ("04", "03 00*7"),
        Xor(_) => ("05", "03 00*7"),
        CompareSwap { .. } => ("06", "03 00*7 04 00*7"),
    };
    let all = [Load, Swap(3), Add(3), And(3), Or(3), Xor(3), CompareSwap { new: 3, expected: 4 }];
    for op in all {
        for (atomic, width) in [(Atomic::u32(op), "04"), (Atomic::u64(op), "08")] {
            let (code, operands) = pinned(op);
            let pinned = bytes(&format!("{code} {width} 01 00*7 02 00*7 {operands}"));
            let word = Word { region: 1, offset: 2, atomic };
            let mut encoded = Vec::new();
            word.encode(&mut encoded);
            assert_eq!(encoded, pinned);
            assert_eq!(Word::decode(&pinned), Ok(word));
        }
    }
    let exists = |code: &u8| Word::decode(&bytes(&format!("{code:02x} 08 00*32"))).is_ok();
    assert_eq!((0..=255).filter(exists).count(), all.len(), "an atomic has no sample");
}

#[test]
fn every_control_message_keeps_its_bytes() {
    use Control::*;

    use super::control::{FileFault, FileShape};
    let bare = || Description {
        id: 7,
        name: "kv".into(),
        len: 4096,
        writable: true,
        misalignment: 4,
        key: None,
        distances: Vec::new(),
        ticket: None,
        gpu: None,
        ..Description::default()
    };
    let route = PortPair {
        local_port: 1,
        local: address(0xaa),
        remote_port: 2,
        remote: address(0xbb),
        lane: 3,
    };
    let samples = [
        Region(bare()),
        Region(Description {
            key: Some(vec![0xaa]),
            distances: vec![2, 3],
            ticket: Some((9, vec![0xbb])),
            ..bare()
        }),
        Revoke { region: 7 },
        Released { region: 7 },
        Lookup { query: ID, name: "kv".into() },
        Found { query: ID, region: None },
        Found { query: ID, region: Some(7) },
        List { query: ID, after: "kv".into() },
        Names { query: ID, names: vec!["a".into(), "bc".into()] },
        Announce { send: ID, tag: u64::MAX, region: 7, offset: 8, len: 4096 },
        Retract { send: ID },
        Finish { send: ID, received: true },
        Credit { notifications: 1, messages: 4 << 20 },
        Offer { rail: 9, transport: "rc".into(), route, offer: vec![0xcc] },
        Answer { rail: 9, answer: Ok(vec![0xcc]) },
        Answer { rail: 9, answer: Err(Declined { is_expected: true, reason: "no".into() }) },
        Joined { rail: 9, path: 300 },
        Fence { rail: 9, blameless: true },
        Selected { transport: "rc".into() },
        AskPorts,
        Ports(vec![port()]),
        DeviceRegion { description: bare(), gpu: 5 },
        NicAtomicRegion { description: bare(), gpu: Some(5), ports: vec![2, 3] },
        AskBuffer {
            query: crate::wire::control::OperationId { index: 1, serial: 2 },
            beside: 7,
            len: 4096,
        },
        ReturnBuffer { region: 7 },
        AskFlows { count: 16 },
        AskPair { ports: (2, 300) },
        Widen { region: 7 },
        Widened {
            region: 7,
            key: Some(WiderKey { key: vec![0xaa], distances: vec![0, UNCOVERED] }),
        },
        Claim {
            claim: FIRST_ALIAS,
            lease: [0xaa; 16],
            regions: vec![7, 8],
            bypass: Bypass { by_nic: true, by_mapping: false },
        },
        Grant { claim: 300 },
        Recall { claim: 300 },
        Settle { claim: 300, moved: Some(4096) },
        ClaimTurn(control::TurnClaim {
            claim: 300,
            lease: Some([0xaa; 16]),
            set: 7,
            aliases: 2,
            bypass: Bypass { by_nic: true, by_mapping: false },
            write: Some(control::Delivery { version: 9, is_whole: true }),
        }),
        Turn { claim: 300, version: Ok(9) },
        Turn { claim: 300, version: Err(control::NoTurn::Busy) },
        Confirm { rail: 9, confirmation: vec![0xcc] },
        Retired { paths: vec![1, 300] },
        FileRegion { description: bare(), file: FileShape { disk: 300, alignment: 512 } },
        AskDisk { query: ID, writes: true, buffer: 8, region: 7, pieces: vec![(4096, 512)] },
        DiskAnswer { query: ID, fault: Some(FileFault::Refused(Refusal::ReadOnly)) },
        DiskAnswer {
            query: ID,
            fault: Some(FileFault::Failed { errno: Some(28), reason: "no".into() }),
        },
    ];
    assert_all_pinned(&samples, |message| {
        let words = match message {
            Region(Description { key: None, .. }) => "00 07 02 'kv' 8020 01 04 00 00 00",
            Region(_) => "00 07 02 'kv' 8020 01 04 0101aa 020203 010901bb",
            Revoke { .. } => "01 07",
            Released { .. } => "02 07",
            Lookup { .. } => "03 05ac02 02 'kv'",
            Found { region: None, .. } => "04 05ac02 00",
            Found { .. } => "04 05ac02 01 07",
            List { .. } => "05 05ac02 02 'kv'",
            Names { .. } => "06 05ac02 02 01 'a' 02 'bc'",
            Announce { .. } => "07 05ac02 ff*9 01 07 08 8020",
            Retract { .. } => "08 05ac02",
            Finish { .. } => "09 05ac02 01",
            Credit { .. } => "0a 01 80808002",
            Offer { .. } => "0b 09 02 'rc' 01 aa*16 40 02 'ib' 02 bb*16 40 02 'ib' 03 01cc",
            Answer { answer: Ok(_), .. } => "0c 09 00 01cc",
            Answer { .. } => "0c 09 01 01 02 'no'",
            Joined { .. } => "0d 09 ac02",
            Fence { .. } => "0e 09 01",
            Selected { .. } => "0f 02 'rc'",
            AskPorts => "10",
            Ports(_) => &format!("11 01 {PORT}"),
            DeviceRegion { .. } => "12 07 02 'kv' 8020 01 04 00 00 00 05",
            NicAtomicRegion { .. } => "13 07 02 'kv' 8020 01 04 00 00 00 0105 020203",
            AskBuffer { .. } => "14 01 02 07 8020",
            ReturnBuffer { .. } => "15 07",
            AskFlows { .. } => "16 10",
            AskPair { .. } => "17 02 ac02",
            Widen { .. } => "18 07",
            Claim { .. } => "1a 80*9 01 aa*16 020708 01 00",
            Grant { .. } => "1b ac02",
            Recall { .. } => "1c ac02",
            Settle { .. } => "1d ac02 01 8020",
            ClaimTurn(_) => "1e ac02 01 aa*16 07 02 0100 01 09 01",
            Turn { version: Ok(_), .. } => "1f ac02 00 09",
            Turn { .. } => "1f ac02 01 01",
            Confirm { .. } => "20 09 01cc",
            Retired { .. } => "21 02 01 ac02",
            FileRegion { .. } => "22 07 02 'kv' 8020 01 04 00 00 00 ac02 8004",
            AskDisk { .. } => "23 05ac02 01 08 07 01 8020 8004",
            DiskAnswer { fault: Some(FileFault::Refused(_)), .. } => "24 05ac02 01 00 02",
            DiskAnswer { .. } => "24 05ac02 01 01 0138 02 'no'",
            Widened { .. } => "19 07 01 01aa 0200ff",
        };
        words.to_owned()
    });
}

#[test]
fn a_goodbye_keeps_its_bytes() {
    let verdicts = vec![(3, Ok(9)), (4, Err(Refusal::ReadOnly))];
    let goodbye = Goodbye { reason: "bye".into(), expected: 300, verdicts, received: vec![ID] };
    assert_pinned(&goodbye, "03 'bye' ac02 02 030009 040102 01 05ac02");
}

fn introduction() -> Introduction {
    Introduction {
        address: "h:7".into(),
        takes_notifications: true,
        transports: vec![("rc".into(), vec![port()])],
        unusable: vec![("uc".into(), "no".into())],
        sockets: vec!["192.0.2.1:7".parse().unwrap(), "[2001:db8::1]:300".parse().unwrap()],
    }
}

fn introduction_words() -> String {
    let sockets = "02 00 c0000201 07 01 20010db8 00*11 01 ac02";
    format!("03 'h:7' 01 01 02 'rc' 01 {PORT} 01 02 'uc' 02 'no' {sockets}")
}

fn hellos() -> [Hello; 2] {
    [
        Hello::New { introduction: introduction(), label: b"job".to_vec() },
        Hello::Join { connection: 1 << 127, rail: 9 },
    ]
}

fn hello_words(hello: &Hello) -> String {
    match hello {
        Hello::New { .. } => format!("00 {} 03 'job'", introduction_words()),
        Hello::Join { .. } => "01 80*18 02 09".to_owned(),
    }
}

fn welcomes() -> [Welcome; 3] {
    [
        Welcome::New { introduction: introduction(), connection: 1 << 127 },
        Welcome::Joined,
        Welcome::Refused("no".into()),
    ]
}

fn welcome_words(welcome: &Welcome) -> String {
    match welcome {
        Welcome::New { .. } => format!("00 {} 80*18 02", introduction_words()),
        Welcome::Joined => "01".to_owned(),
        Welcome::Refused(_) => "02 02 'no'".to_owned(),
    }
}

#[test]
fn every_hello_and_welcome_keeps_its_bytes() {
    assert_all_pinned(&hellos(), hello_words);
    assert_all_pinned(&welcomes(), welcome_words);
}

const TIMEOUT: Duration = Duration::new(10, 300);

#[test]
fn the_appendix_and_each_feature_bit_keep_their_bytes() {
    assert_pinned(&Features::PARTIAL_MAPPINGS, "01");
    assert_pinned(&Features::ADDRESS_UPDATES, "02");
    assert_pinned(&Features::DEVICE_REGIONS, "04");
    assert_pinned(&Features::NIC_ATOMICS, "08");
    assert_pinned(&Features::RAIL_REQUESTS, "10");
    assert_pinned(&Features::PARTIAL_KEYS, "20");
    assert_pinned(&Features::LEASES, "40");
    assert_pinned(&Features::FILES, "8002");
    assert_pinned(&Appendix { timeout: TIMEOUT, features: Features::NIC_ATOMICS }, "0a ac02 08");
}

/// What is read from each hello and welcome when `tail` follows it.
fn appendices(tail: &str) -> Vec<Option<(Duration, Features)>> {
    fn read<T: Serialize + DeserializeOwned>(words: &str, tail: &str) -> Option<Appendix> {
        let (message, appendix) = hello::decode::<T>(&bytes(&format!("{words} {tail}"))).unwrap();
        assert_eq!(control::encode(&message), bytes(words));
        appendix
    }
    let hellos = hellos().map(|hello| read::<Hello>(&hello_words(&hello), tail));
    let welcomes = welcomes().map(|welcome| read::<Welcome>(&welcome_words(&welcome), tail));
    let all = hellos.into_iter().chain(welcomes);
    all.map(|appendix| appendix.map(|it| (it.timeout, it.features))).collect()
}

#[test]
fn a_message_of_the_first_release_has_no_appendix() {
    assert_eq!(appendices(""), [None; 5]);
}

#[test]
fn bytes_after_the_known_appendix_are_ignored() {
    for tail in ["0a ac02 ff03", "0a ac02 ff03 ff*40"] {
        assert_eq!(appendices(tail), [Some((TIMEOUT, Features::OURS)); 5]);
    }
}

#[test]
fn unknown_feature_bits_are_ignored() {
    // The second bit, and all from the fifteenth on.
    for appendix in appendices("0a ac02 82 80 ff*7 01") {
        let shared = Features::OURS.shared_with(appendix.unwrap().1);
        assert_eq!(shared, Features::ADDRESS_UPDATES);
        assert!(shared.has(Features::ADDRESS_UPDATES) && !shared.has(Features::PARTIAL_MAPPINGS));
    }
}

#[test]
fn the_first_release_reads_a_hello_and_skips_its_appendix() {
    let [hello, _] = hellos();
    let sent = control::encode(&(&hello, Appendix { timeout: TIMEOUT, features: Features::OURS }));
    let read: Hello = postcard::from_bytes(&sent).unwrap();
    assert_eq!(control::encode(&read), bytes(&hello_words(&hello)));
}
