//! Ordered frames: once each and in order, within the reader's credit.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::fixtures::*;
use crate::session::ids::{OperationIndex, RailIndex};
use crate::session::ordered::{CREDIT, Class, Entry, OnAnswer, Ordered};
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{Kind, Refusal, Verdict};

fn on_a_rail() -> Ordered {
    let mut ordered = Ordered::default();
    ordered.move_to(Some(RailIndex(0)));
    ordered
}

/// A frame that is known by its number.
fn entry(number: usize, charge: u64) -> Entry {
    let on_answer = OnAnswer::Resolve(OperationIndex(number));
    Entry { kind: Kind::Notify, code: 0, body: number.to_le_bytes().into(), charge, on_answer }
}

fn number(body: &[u8]) -> usize {
    usize::from_le_bytes(*body.first_chunk().unwrap())
}

fn send_all(ordered: &mut Ordered) -> Vec<usize> {
    std::iter::from_fn(|| Some(number(ordered.poll_send()?.body))).collect()
}

#[test]
fn control_goes_first_and_the_other_classes_take_turns() {
    let mut ordered = on_a_rail();
    for (number, class) in
        [Class::Atomics, Class::Notifications, Class::Messages].iter().enumerate()
    {
        for _ in 0..4 {
            ordered.enqueue(*class, entry(number, 0));
        }
    }
    ordered.enqueue(Class::Control, entry(9, 0));
    let mut sent = send_all(&mut ordered);
    assert_eq!(sent.remove(0), 9);
    sent.chunks_mut(3).for_each(|round| round.sort_unstable());
    assert_eq!(sent, [0, 1, 2].repeat(4));
}

#[test]
fn a_frame_that_lacks_credit_holds_up_its_own_class_and_no_other() {
    let mut ordered = on_a_rail();
    for (number, charge) in [CREDIT - 1, 2, 1].into_iter().enumerate() {
        ordered.enqueue(Class::Notifications, entry(number, charge));
    }
    assert_eq!(send_all(&mut ordered), [0]);
    ordered.enqueue(Class::Messages, entry(9, CREDIT));
    assert_eq!(send_all(&mut ordered), [9]);
    ordered.add_credit(Class::Notifications, 2);
    assert_eq!(send_all(&mut ordered), [1, 2]);
}

#[test]
fn a_peer_may_use_its_credit_and_what_is_returned_and_no_more() {
    let mut ordered = Ordered::default();
    assert_eq!(ordered.use_credit(Class::Notifications, 16 << 20), Ok(()));
    ordered.return_credit(Class::Notifications, 5);
    assert!(matches!(told(&mut ordered)[..], [Control::Credit { notifications: 5, messages: 0 }]));
    assert_eq!(ordered.use_credit(Class::Notifications, 5), Ok(()));
    assert!(ordered.use_credit(Class::Notifications, 1).is_err());
}

#[test]
fn a_withdrawn_frame_is_never_sent_and_leaves_no_gap_in_the_numbers() {
    let mut ordered = on_a_rail();
    let keys = [0, 1, 2].map(|number| ordered.enqueue(Class::Atomics, entry(number, 0)));
    ordered.withdraw(Class::Atomics, keys[1]);
    for expected in [(0, 0), (1, 2)] {
        let frame = ordered.poll_send().unwrap();
        assert_eq!((frame.header.sequence, number(frame.body)), expected);
    }
    assert!(ordered.is_all_on_rail());
}

#[test]
fn only_so_many_frames_and_bytes_may_be_unanswered() {
    for (len, most) in [(8, 256), (1 << 20, 2)] {
        let mut ordered = on_a_rail();
        for _ in 0..most + 2 {
            ordered.enqueue(Class::Atomics, Entry { body: vec![0; len], ..entry(0, 0) });
        }
        assert_eq!(send_all(&mut ordered).len(), most);
        ordered.answered();
        assert_eq!(send_all(&mut ordered).len(), 1);
    }
}

#[test]
fn frames_move_to_a_better_rail_only_once_the_old_one_has_drained() {
    let mut ordered = on_a_rail();
    let better = RailIndex(1);
    ordered.enqueue(Class::Atomics, entry(0, 0));
    send_all(&mut ordered);
    ordered.enqueue(Class::Atomics, entry(1, 0));
    assert!(!ordered.move_to(Some(better)));
    assert!(ordered.poll_send().is_none());
    ordered.answered();
    assert!(ordered.move_to(Some(better)));
    assert_eq!(ordered.poll_send().unwrap().rail, better);
}

#[test]
fn repeats_and_early_frames_are_told_apart_where_the_numbers_wrap() {
    let mut ordered = Ordered::default();
    ordered.expected = u32::MAX;
    assert!(ordered.recall(0).is_err());
    ordered.applied(Ok(7));
    assert_eq!(ordered.recall(u32::MAX), Ok(Some(Ok(7))));
    assert_eq!(ordered.recall(0), Ok(None));
    assert!(ordered.recall(1).is_err());
}

#[test]
fn a_verdict_is_kept_for_as_long_as_its_frame_can_come_again() {
    let mut ordered = Ordered::default();
    (1..=1000).for_each(|value| ordered.applied(Ok(value)));
    assert_eq!(ordered.recall(1000 - 256), Ok(Some(Ok(1001 - 256))));
    assert_eq!(ordered.verdicts.len(), 256);
}

#[test]
fn a_received_message_is_owed_to_the_peer_until_it_has_acknowledged_that() {
    let mut ordered = on_a_rail();
    let send = OperationId { index: 1, serial: 2 };
    ordered.tell_then(&Control::Finish { send, received: true }, OnAnswer::Received(send));
    assert_eq!(ordered.received_messages(), [send]);
    told(&mut ordered);
    assert_eq!(ordered.received_messages(), [send]);
    ordered.answered();
    assert_eq!(ordered.received_messages(), []);
}

#[test]
fn nothing_is_sent_after_the_close() {
    let mut ordered = on_a_rail();
    ordered.tell(&Control::AskPorts);
    ordered.close();
    ordered.tell(&Control::AskPorts);
    ordered.return_credit(Class::Messages, 1);
    assert!(told(&mut ordered).is_empty());
}

fn verdict_on(number: usize) -> Verdict {
    [Ok(0), Ok(number as u64), Err(Refusal::Closed)][number % 3]
}

/// Two ends, and what is on its way between them.
#[derive(Default)]
struct Exchange {
    sender: Ordered,
    receiver: Ordered,
    frames: VecDeque<(u32, usize)>,
    answers: VecDeque<Verdict>,
    applied: Vec<usize>,
    first_sent: Vec<usize>,
    resolved: Vec<(usize, Verdict)>,
}

impl Exchange {
    fn send(&mut self) -> Option<()> {
        let frame = self.sender.poll_send()?;
        self.first_sent.extend(frame.first_sending_of.map(|index| index.0));
        self.frames.push_back((frame.header.sequence, number(frame.body)));
        Some(())
    }

    fn deliver(&mut self) -> Option<()> {
        let (sequence, number) = self.frames.pop_front()?;
        let verdict = self.receiver.recall(sequence).unwrap().unwrap_or_else(|| {
            self.applied.push(number);
            self.receiver.applied(verdict_on(number));
            verdict_on(number)
        });
        self.answers.push_back(verdict);
        Some(())
    }

    fn answer(&mut self) -> Option<()> {
        let verdict = self.answers.pop_front()?;
        let Some((_, OnAnswer::Resolve(index))) = self.sender.answered() else {
            panic!("an answer to nothing");
        };
        self.resolved.push((index.0, verdict));
        Some(())
    }

    fn fail_over(&mut self) {
        let rail = self.sender.rail.unwrap();
        self.frames.clear();
        self.answers.clear();
        self.sender.rail_lost(rail);
        assert!(self.sender.move_to(Some(RailIndex(rail.0 + 1))));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn frames_are_applied_once_and_in_order_and_keep_their_verdicts_through_failovers(
        count in 0..700usize, steps in prop::collection::vec((0..4u8, 1..300usize), 0..40),
    ) {
        let mut exchange = Exchange { sender: on_a_rail(), ..Exchange::default() };
        for number in 0..count {
            // The credit is just enough, so a frame that is sent again must not pay again.
            exchange.sender.enqueue(Class::Notifications, entry(number, CREDIT / count as u64));
        }
        for (action, times) in steps {
            match action {
                0 => _ = (0..times).try_for_each(|_| exchange.send()),
                1 => _ = (0..times).try_for_each(|_| exchange.deliver()),
                2 => _ = (0..times).try_for_each(|_| exchange.answer()),
                _ => exchange.fail_over(),
            }
        }
        while exchange.send().or(exchange.deliver()).or(exchange.answer()).is_some() {}
        let all: Vec<_> = (0..count).collect();
        prop_assert_eq!(&exchange.applied, &all);
        prop_assert_eq!(&exchange.first_sent, &all);
        let verdicts: Vec<_> = (0..count).map(|number| (number, verdict_on(number))).collect();
        prop_assert_eq!(exchange.resolved, verdicts);
    }
}
