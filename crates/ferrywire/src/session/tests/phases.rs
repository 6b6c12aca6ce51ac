//! A whole session, from connecting to its end.

use std::sync::Arc;

use ferrywire_transport::{self as transport, Block, Standing};

use super::driver::{Driver, FIRST};
use super::fixtures::*;
use crate::atomic::{Atomic, AtomicOp};
use crate::error::Cause;
use crate::error::ErrorKind::{Cancelled, Closed, PeerLost};
use crate::session::state::Phase;
use crate::session::{Action, Disposal, Fault, FollowUp, RailIndex, Step};
use crate::wire::control::{self, CLOSED_BY_CHOICE, Control, Goodbye};
use crate::wire::frame::{Header, Kind, Refusal, Table, Word};

const SECOND: RailIndex = RailIndex(1);
const WORD: [Block; 1] = [Block::new(0, 0, 8)];

fn cause(driver: &Driver) -> Option<Cause> {
    driver.session.error()?.cause()
}

fn notify() -> Option<FollowUp> {
    Some(FollowUp::Notify(b"done".into()))
}

#[test]
fn a_listener_is_connecting_until_the_dialler_selects_a_transport() {
    let mut driver = Driver::new(vec![rc(), tcp()], None);
    assert!(matches!(driver.session.phase, Phase::Connecting));
    driver.hear(&Control::Selected { transport: "tcp".into() });
    assert!(matches!(driver.session.phase, Phase::Open));
    assert!(matches!(driver.actions[..], [Action::Established("tcp")]));
}

#[test]
fn selecting_a_transport_that_is_not_shared_or_selecting_twice_is_a_violation() {
    let selected = |name: &str| Control::Selected { transport: name.into() };
    assert!(Driver::new(vec![tcp()], None).session.control_arrived(selected("rc")).is_err());
    assert!(Driver::open(1).session.control_arrived(selected("tcp")).is_err());
}

#[test]
fn connecting_ends_after_the_timeout_even_if_the_peer_answers_heartbeats() {
    let mut driver = Driver::new(vec![tcp()], None);
    let waited = driver.tick_until(|driver| {
        driver.answer_all();
        driver.session.error().is_some()
    });
    assert_eq!((waited, cause(&driver)), (TIMEOUT + TICK, Some(Cause::NoPath)));
}

#[test]
fn a_notification_leaves_only_once_every_rail_has_delivered_its_data() {
    let mut driver = Driver::open(2);
    let ticket = driver.write(&[Block::new(0, 0, WINDOW)], notify());
    while driver.answer(FIRST) {}
    assert!(driver.notifications.is_empty());
    while driver.answer(SECOND) {}
    assert_eq!(driver.notifications, [b"done"]);
    assert_eq!(outcome(&ticket), None);
    driver.answer_all();
    assert_eq!(outcome(&ticket), Some(Ok(WINDOW)));
}

#[test]
fn a_notification_that_comes_again_on_another_rail_is_delivered_once() {
    let mut session = Driver::open(2).session;
    let header = Header { sequence: session.ordered.expected, ..Header::new(Kind::Notify) };
    assert!(matches!(session.handle_frame(FIRST, header, b"done"), Ok(Step::Notify(b"done"))));
    assert_eq!(session.handle_notified(4, Ok(0)), Ok(0));
    assert!(matches!(session.handle_frame(SECOND, header, b"done"), Ok(Step::Reply(Ok(0)))));
}

#[test]
fn a_write_cancelled_on_a_failed_rail_ends_only_once_the_peer_has_fenced_that_rail() {
    let mut driver = Driver::open(2);
    let ticket = driver.write(&WORD, None);
    driver.session.handle_rail_failed(FIRST, Fault::new("cut"));
    driver.session.cancel(ticket.0);
    driver.run();
    assert!(matches!(driver.told[..], [Control::Fence { rail: 0, .. }]));
    assert_eq!(outcome(&ticket), None);
    driver.answer_all();
    assert_eq!(outcome(&ticket), Some(Err(Cancelled)));
    assert_eq!(driver.landed, []);
    assert_eq!(driver.session.counters().failovers, 1);
}

#[test]
fn after_a_goodbye_what_the_peer_had_done_succeeds_and_the_rest_fails() {
    let mut driver = Driver::open(2);
    let [acknowledged, lost] = [(); 2].map(|()| driver.write(&WORD, None));
    let region = remote(description(2));
    let add = Atomic::u64(AtomicOp::Add(1));
    let [applied, refused, unseen] =
        [(); 3].map(|()| driver.session.atomic(&region, 0, add).unwrap());
    driver.run();

    let goodbye = control::encode(&Goodbye {
        reason: CLOSED_BY_CHOICE.into(),
        expected: 2,
        verdicts: vec![(0, Ok(41)), (1, Err(Refusal::Closed))],
        received: Vec::new(),
    });
    assert!(driver.session.handle_frame(SECOND, Header::new(Kind::Goodbye), &goodbye).is_ok());
    assert!(matches!(driver.session.phase, Phase::Draining(_)));
    assert!(driver.session.is_peer_leaving() && driver.session.error().is_none());

    driver.answer(FIRST);
    assert_eq!(cause(&driver), Some(Cause::PeerClosed));
    assert_eq!(
        [&acknowledged, &lost, &applied, &refused, &unseen].map(outcome),
        [Ok(8), Err(PeerLost), Ok(41), Err(Closed), Err(PeerLost)].map(Some)
    );
}

#[test]
fn a_close_says_goodbye_on_the_first_socket_last_and_discards_unfinished_writes() {
    let mut driver = Driver::open(2);
    let ticket = driver.write(&WORD, None);
    assert_eq!(driver.session.close(error(Closed)), 0);
    driver.run();
    assert!(matches!(
        driver.actions[..],
        [
            Action::SendGoodbye(SECOND, _),
            Action::SendGoodbye(FIRST, _),
            Action::Ended(_),
            Action::DropRail(FIRST, Disposal::Discard),
            Action::DropRail(SECOND, Disposal::Close),
        ]
    ));
    assert_eq!(outcome(&ticket), Some(Err(Closed)));
    assert_eq!(Arc::strong_count(&driver.source), 1);
}

#[test]
fn an_ended_session_keeps_its_first_error_and_takes_nothing_new() {
    let mut driver = Driver::open(1);
    driver.session.handle_rail_failed(
        FIRST,
        transport::Error::new(transport::ErrorKind::HungUp, "reset").into(),
    );
    driver.run();
    driver.actions.clear();
    driver.session.close(error(Closed));
    driver.session.handle_violation("nonsense");
    driver.tick();
    assert!(driver.actions.is_empty());
    assert_eq!(driver.session.handle_rail_added(socket(1)), None);
    let error = driver.session.lookup("kv").err().unwrap();
    assert_eq!((error.cause(), error.peer()), (Some(Cause::HungUp), Some(PEER)));
    assert!(error.to_string().contains("socket 0"), "{error}");
}

#[test]
fn a_frame_that_answers_nothing_ends_the_session() {
    for (header, inline) in [
        (Header { acks: 1, ..Header::new(Kind::Ack) }, &[][..]),
        (Header::new(Kind::Value), &[0; 8]),
        (Header::new(Kind::Data), &[0; 8]),
    ] {
        let mut driver = Driver::open(1);
        let violation = driver.session.handle_frame(FIRST, header, inline).err().unwrap();
        driver.session.handle_violation(violation);
        assert_eq!(cause(&driver), Some(Cause::Protocol));
    }
}

#[test]
fn closing_a_region_stops_its_transfers_and_leaves_the_session_open() {
    let mut driver = Driver::open(1);
    let ticket = driver.write(&[Block::new(0, 0, 8 * WINDOW)], notify());
    driver.session.withdraw_region(&driver.source);
    driver.answer_all();
    assert_eq!(outcome(&ticket), Some(Err(Closed)));
    assert_eq!(driver.landed.iter().map(|block| block.len).sum::<u64>(), WINDOW);
    assert!(driver.notifications.is_empty() && driver.session.error().is_none());
}

#[test]
fn nothing_lands_from_a_peer_that_left_while_this_process_was_paused() {
    let mut session = Driver::open(1).session;
    session.handle_described(local(1, true), description(1));
    let mut bytes = Vec::new();
    Table::encode(1, [(0, 8)].into_iter(), &mut bytes);
    let table = Table::take(&mut &bytes[..]).unwrap();
    assert!(session.admit(&table, true).is_ok());

    session.handle_pause(TIMEOUT, vec![(0, Standing::Acknowledged(5))]);
    assert!(session.is_holding());
    session.handle_standings(vec![(0, Standing::HungUp)]);
    assert_eq!(session.admit(&table, true).err(), Some(Refusal::Closed));
    let header = Header { sequence: session.ordered.expected, ..Header::new(Kind::Notify) };
    let step = session.handle_frame(FIRST, header, b"late");
    assert!(matches!(step, Ok(Step::Reply(Err(Refusal::Closed)))));
}

#[test]
fn after_a_panic_every_running_operation_is_handed_to_the_driver() {
    let mut driver = Driver::open(1);
    let (_, completion) = driver.write(&WORD, None);
    let abandoned = driver.session.handle_panic(&error(PeerLost).because(Cause::Bug));
    assert!(matches!(&abandoned[..], [(only, _)] if Arc::ptr_eq(only, &completion)));
    assert_eq!(cause(&driver), Some(Cause::Bug));
    assert_eq!(Arc::strong_count(&driver.source), 1);
}

#[test]
fn a_peer_that_knows_nothing_of_nic_atomics_can_only_load_such_a_word() {
    let mut session = Driver::open(1).session;
    let mut region = local(1, true);
    Arc::get_mut(&mut region).unwrap().memory.nic_atomics = true;
    session.handle_described(region, description(1));
    let word = |op| Word { region: 1, offset: 8, atomic: Atomic::u64(op) };
    assert_eq!(session.admit_word(&word(AtomicOp::Add(1))).err(), Some(Refusal::ReadOnly));
    assert!(session.admit_word(&word(AtomicOp::Load)).is_ok());
}
