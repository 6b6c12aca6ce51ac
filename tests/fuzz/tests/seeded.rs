//! Each target on well-formed inputs, and on seeded mutations of them.

use std::panic::catch_unwind;

use ferrywire_test_fuzz::control::{FIRST_ALIAS, settlement};
use ferrywire_test_fuzz::script::{Script, Step, header, kind, setup};
use ferrywire_test_fuzz::{CONTROL, FRAMES, HANDSHAKE, Target};
use ferrywire_test_support::Random;

fn mutate(input: &mut Vec<u8>, random: &mut Random) {
    let at = random.below(input.len());
    let end = input.len().min(at + random.size(32));
    match random.below(8) {
        0..3 => input[at] ^= 1 << random.below(8),
        3 => input[at] = random.number() as u8,
        4 => input[at] = input[at].wrapping_add(random.pick(&[1, 255])),
        5 => input[at..end].fill(random.pick(&[0, 0x7f, 0xff])),
        6 => drop(input.drain(at + 1..end)),
        _ => drop(input.splice(at..at, input[at..end].to_vec())),
    }
}

fn fuzz(target: Target, seeds: u64) {
    let mut open = 0;
    for seed in 0..seeds {
        let random = &mut Random(seed);
        let run = |input: &[u8]| {
            catch_unwind(|| (target.run)(input))
                .unwrap_or_else(|_| panic!("seed {seed} fails with the input {input:?}"))
        };
        let mut input = (target.generate)(random);
        open += u64::from(run(&input));
        for _ in 0..3 {
            mutate(&mut input, random);
            run(&input);
        }
    }
    println!("{open} of {seeds} well-formed inputs leave an open connection");
    assert!(open > seeds / 2, "the inputs no longer get deep");
}

#[test]
fn handshake() {
    fuzz(HANDSHAKE, 1000);
}

#[test]
fn frames() {
    fuzz(FRAMES, 500);
}

#[test]
fn control() {
    fuzz(CONTROL, 500);
}

#[test]
fn closing_the_engine_ends_a_staged_receive_from_a_lost_peer() {
    let mut script = Script(vec![setup::STAGED]);
    // The scene's own receive takes the first.
    for _ in 0..2 {
        script.push(Step::Frame, 0, &[&[kind::MESSAGE, 0, 0], &[0; 8][..], b"early"].concat());
    }
    script.push(Step::Bytes, 0, &[0; 16]);
    script.push(Step::HoldCopies, 0, &[]);
    script.push(Step::Start, 0, &[]);
    assert!(!(FRAMES.run)(&script.0));
}

#[test]
fn nothing_is_read_past_a_violation_that_follows_a_goodbye() {
    let goodbye = [header(kind::GOODBYE, 0, 0, 4, 0, 0), vec![0; 4]].concat();
    let [truncated, ping] = [kind::VALUE, kind::PING].map(|kind| header(kind, 0, 0, 0, 0, 0));
    let mut script = Script(vec![0]);
    script.push(Step::ReadSize, 0, &[goodbye.len() as u8]);
    script.push(Step::Bytes, 0, &[goodbye, truncated, ping].concat());
    assert!(!(FRAMES.run)(&script.0));
}

#[test]
fn a_write_that_outlasts_its_settled_lease_stops_when_its_region_closes() {
    const LEN: usize = 100;
    let block = [&0u64.to_le_bytes()[..], &(LEN as u32).to_le_bytes()].concat();
    let table = [&FIRST_ALIAS.to_le_bytes()[..], &1u32.to_le_bytes(), &block].concat();
    let head = [header(kind::WRITE, 0, 0, table.len(), LEN, 0), table].concat();
    let mut script = Script(vec![setup::RDMA]);
    script.claim_the_writable_region(false);
    script.push(Step::Bytes, 0, &head);
    script.push(Step::Control, 1, &settlement(FIRST_ALIAS, Some(LEN as u64)));
    script.push(Step::CloseRegion, 0, &[]);
    script.push(Step::Bytes, 0, &[0x11; LEN]);
    assert!((FRAMES.run)(&script.0));
}
