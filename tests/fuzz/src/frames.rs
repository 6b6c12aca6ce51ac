//! Any bytes on the rails of a connection.

use ferrywire_test_support::Random;

use crate::memory::LEN;
use crate::script::{ALL_STEPS, Script, Step, header, kind, play};
use crate::{control, encode, number};

const AFTER_WRITE: u8 = 1;
const DELAYED_ACK: u8 = 2;

pub fn run(input: &[u8]) -> bool {
    play(input, ALL_STEPS)
}

pub fn generate(random: &mut Random) -> Vec<u8> {
    Script::generate(random, send)
}

fn send(script: &mut Script, random: &mut Random, cable: u8) {
    let (table, payload) = table(random);
    let write = [&table[..], &payload].concat();
    let delayed = random.pick(&[0, DELAYED_ACK]);
    let (kind, code, inline) = match random.below(50) {
        0..8 => {
            let head = header(kind::WRITE, 0, 0, table.len(), payload.len(), 0);
            let frame = [head, write].concat();
            let (first, second) = frame.split_at(random.below(frame.len()));
            script.push(Step::Bytes, cable, first);
            let event =
                [Step::Collect, Step::CloseRegion, Step::CloseLease, Step::HoldCopies, Step::Tick];
            script.push(random.pick(&event), 0, &[]);
            return script.push(Step::Bytes, cable, second);
        }
        8..14 => (kind::WRITE, 0, write),
        14..22 => (kind::READ, 0, table),
        22..25 => (kind::NOTIFY, delayed, payload),
        25..28 => (kind::NOTIFY, delayed | AFTER_WRITE, [write, payload].concat()),
        28..34 => (kind::ATOMIC, delayed, atomic(random)),
        34..37 => (kind::ATOMIC, delayed | AFTER_WRITE, [write, atomic(random)].concat()),
        37..42 => (kind::MESSAGE, delayed, [&number(random, 3).to_le_bytes(), &*payload].concat()),
        42..44 => (kind::PING, 0, Vec::new()),
        44 => {
            let verdicts = vec![(number(random, 16) as u32, Err::<u64, u8>(1))];
            let received = vec![(number(random, 16), number(random, 16))];
            (kind::GOODBYE, 0, encode(("bye", number(random, 16) as u32, verdicts, received)))
        }
        _ => return control::send(script, random, cable),
    };
    let acks = random.percent(3).into();
    script.push(Step::Frame, cable, &[&[kind, code, acks], &inline[..]].concat());
}

/// The scene's regions have the ids 1 to 4, and the first is the writable one.
fn region(random: &mut Random) -> [u8; 8] {
    match random.below(10) {
        0..4 => 1,
        4..6 => control::FIRST_ALIAS + random.pick(&[0, 0, 1, 4]),
        _ => number(random, 8),
    }
    .to_le_bytes()
}

fn table(random: &mut Random) -> (Vec<u8>, Vec<u8>) {
    let count = random.below(4) as u32;
    let mut table = [&region(random)[..], &count.to_le_bytes()].concat();
    let mut total = 0;
    for _ in 0..count {
        let len = random.size(160);
        let at_the_end = (LEN - len + random.below(2)) as u64;
        let offset = if random.percent(15) { at_the_end } else { number(random, LEN as u64) };
        table.extend(offset.to_le_bytes());
        table.extend((len as u32).to_le_bytes());
        total += len;
    }
    (table, vec![0x11; total])
}

fn atomic(random: &mut Random) -> Vec<u8> {
    let offset = number(random, LEN as u64) & random.pick(&[!7, !7, !3, !0]);
    let operands = [region(random), offset.to_le_bytes(), [1; 8], [0x3c; 8]];
    [&[random.below(7) as u8, random.pick(&[4, 8])], operands.as_flattened()].concat()
}
