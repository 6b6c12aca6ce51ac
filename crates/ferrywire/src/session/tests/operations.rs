//! Operations from start to end, their table, and flushes.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::Index;

use super::fixtures::*;
use crate::budget::Budget;
use crate::error::ErrorKind::{self, Cancelled, Closed, PeerLost, QueueFull, Truncated};
use crate::session::ids::OperationIndex;
use crate::session::operations::{Event, FollowUp, Operations, RegionId, Role, Ticket};
use crate::session::ordered::Class;
use crate::wire::control::OperationId;

/// A transfer of 8 bytes that waits for so many answers.
fn start(operations: &mut Operations, outstanding: usize) -> (OperationIndex, Ticket) {
    let (index, ticket) = operations.begin(Role::Transfer, 0).unwrap();
    operations[index].outstanding = outstanding;
    operations[index].value = 8;
    (index, ticket)
}

fn published(operations: &mut Operations, ticket: &Ticket) -> Option<Result<u64, ErrorKind>> {
    operations.drain_ended(publish);
    outcome(ticket)
}

#[test]
fn a_failed_operation_waits_for_all_that_it_started_and_keeps_its_first_error() {
    let mut operations = operations();
    let (index, ticket) = start(&mut operations, 3);
    operations.resolve(index, Some(error(Closed)));
    operations.resolve(index, Some(error(PeerLost)));
    assert_eq!(published(&mut operations, &ticket), None);
    operations.resolve(index, None);
    assert_eq!(published(&mut operations, &ticket), Some(Err(Closed)));
}

#[test]
fn the_local_region_is_let_go_before_the_outcome_is_shown() {
    let mut operations = operations();
    let region = local(1, true);
    let (index, _) = start(&mut operations, 1);
    operations[index].local = Some(region.clone());
    operations.resolve(index, None);
    assert_eq!(Arc::strong_count(&region), 2);
    assert!(operations.drain_ended(|_| assert_eq!(Arc::strong_count(&region), 1)));
    assert!(!operations.drain_ended(publish));
}

#[test]
fn a_notification_goes_once_all_its_data_has_landed_and_success_waits_for_it() {
    let mut operations = operations();
    let (index, ticket) = start(&mut operations, 2);
    operations[index].follow_up = Some(FollowUp::Notify(vec![7]));
    operations.resolve(index, None);
    assert!(operations.events.is_empty());
    operations.resolve(index, None);
    assert!(
        matches!(operations.events.pop_front(), Some(Event::FollowUp(id, _)) if id == ticket.0)
    );
    assert_eq!(published(&mut operations, &ticket), None);
    operations.resolve(index, None);
    assert_eq!(published(&mut operations, &ticket), Some(Ok(8)));
    assert!(operations.events.is_empty());
}

#[test]
fn no_notification_follows_data_that_failed_or_was_cancelled() {
    let mut operations = operations();
    for (failure, expected) in [(Some(error(Closed)), Closed), (None, Cancelled)] {
        let (index, ticket) = start(&mut operations, 1);
        operations[index].follow_up = Some(FollowUp::Notify(vec![7]));
        if failure.is_none() {
            operations.stop(ticket.0, &error(Cancelled));
        }
        operations.resolve(index, failure);
        assert_eq!(published(&mut operations, &ticket), Some(Err(expected)));
        assert!(operations.events.is_empty());
    }
}

#[test]
fn a_cancel_waits_for_started_work_and_fails_the_operation_only_if_some_was_left() {
    let mut operations = operations();
    for (left, expected) in [(8, Err(Cancelled)), (0, Ok(8))] {
        let (index, ticket) = start(&mut operations, 1);
        operations[index].data = Some(data(remote(description(2)), left));
        operations.stop(ticket.0, &error(Cancelled));
        assert!(!operations[index].may_send());
        assert_eq!(published(&mut operations, &ticket), None);
        operations.resolve(index, None);
        assert_eq!(published(&mut operations, &ticket), Some(expected));
    }
}

#[test]
fn a_cancel_takes_an_unsent_frame_back_at_once() {
    let mut operations = operations();
    let (index, ticket) = start(&mut operations, 1);
    operations[index].unsent = Some((Class::Atomics, 5));
    operations.stop(ticket.0, &error(Cancelled));
    assert!(matches!(operations.events.pop_front(), Some(Event::Unqueue(Class::Atomics, 5))));
    assert_eq!(published(&mut operations, &ticket), Some(Err(Cancelled)));
}

#[test]
fn the_end_of_the_connection_ends_an_operation_only_once_its_copies_have_stopped() {
    let mut operations = operations();
    let (_, plain) = start(&mut operations, 2);
    let (index, copying) = start(&mut operations, 2);
    operations[index].copies = 1;
    let flush = operations.flush().unwrap();
    operations.close(&error(PeerLost));
    assert!(
        matches!(operations.events.pop_front(), Some(Event::StopCopy(id, _)) if id == copying.0)
    );
    assert_eq!(published(&mut operations, &plain), Some(Err(PeerLost)));
    assert_eq!([outcome(&copying), outcome(&flush)], [None, None]);

    operations.resolve_copy(index, None);
    assert_eq!(published(&mut operations, &copying), Some(Err(PeerLost)));
    assert_eq!(outcome(&flush), Some(Err(PeerLost)));
    assert_eq!(operations.begin(Role::Transfer, 0).err().unwrap().kind(), PeerLost);
}

#[test]
fn a_transfer_in_parts_adds_them_up_and_fails_if_any_does() {
    for (failure, expected) in [(None, Ok(16)), (Some(error(Closed)), Err(Closed))] {
        let mut operations = operations();
        let (whole, ticket) = operations.begin(Role::Whole(Vec::new()), 0).unwrap();
        operations[whole].outstanding = 2;
        let [first, second] = [(); 2].map(|()| operations.begin_uncharged(Role::Part).0);
        operations[first].parent = Some(whole);
        operations[second].parent = Some(whole);
        operations.finish(first, failure.map_or(Ok(7), Err));
        assert_eq!(published(&mut operations, &ticket), None);
        operations.finish(second, Ok(9));
        assert_eq!(published(&mut operations, &ticket), Some(expected));
        assert_eq!(operations.counters.transfers + operations.counters.failures, 1);
    }
}

#[test]
fn a_message_longer_than_its_receive_fails_the_receive_but_not_the_send() {
    let mut operations = operations();
    let send = OperationId { index: 0, serial: 1 };
    for (len, expected) in [(8, Ok(8)), (9, Err(Truncated))] {
        let (index, ticket) = operations.begin(Role::Fetching { send, capacity: 8 }, 0).unwrap();
        operations.finish(index, Ok(len));
        assert_eq!(published(&mut operations, &ticket), Some(expected));
        let event = operations.events.pop_front();
        assert!(matches!(event, Some(Event::FetchEnded { received: true, .. })));
    }
}

#[test]
fn a_flush_waits_for_earlier_transfers_and_not_for_receives_or_later_ones() {
    let mut operations = operations();
    operations.begin(Role::Posted { tag: 0, key: 0, offset: 0, len: 8 }, 0).unwrap();
    let idle = operations.flush().unwrap();
    assert_eq!(published(&mut operations, &idle), Some(Ok(0)));

    let (earlier, _) = start(&mut operations, 1);
    let flush = operations.flush().unwrap();
    let (failing, _) = start(&mut operations, 1);
    start(&mut operations, 1);
    operations.resolve(failing, Some(error(Closed)));
    assert_eq!(published(&mut operations, &flush), None);
    operations.resolve(earlier, None);
    assert_eq!(published(&mut operations, &flush), Some(Ok(0)));
}

#[test]
fn a_cancelled_flush_leaves_the_next_one_waiting_for_the_same_transfers() {
    let mut operations = operations();
    let (index, _) = start(&mut operations, 1);
    let [first, second] = [(); 2].map(|()| operations.flush().unwrap());
    operations.stop(first.0, &error(Cancelled));
    assert_eq!(published(&mut operations, &first), Some(Err(Cancelled)));
    assert_eq!(outcome(&second), None);
    operations.resolve(index, Some(error(Closed)));
    assert_eq!(published(&mut operations, &second), Some(Err(Closed)));
}

#[test]
fn a_full_queue_refuses_work_and_says_when_it_has_room_again() {
    let mut operations = operations();
    let (index, _) = operations.begin(Role::Transfer, 600 << 10).unwrap();
    assert_eq!(operations.begin(Role::Transfer, 600 << 10).err().unwrap().kind(), QueueFull);
    let [cancelled, ready] = [(); 2].map(|()| operations.ready());
    operations.stop(cancelled.0, &error(Cancelled));
    assert_eq!(published(&mut operations, &cancelled), Some(Err(Cancelled)));
    let dropped = operations.ready().0;
    assert_eq!(operations.ready().0, dropped);
    assert_eq!(published(&mut operations, &ready), None);
    operations.finish(index, Ok(0));
    assert_eq!(published(&mut operations, &ready), Some(Ok(0)));
    assert!(operations.begin(Role::Transfer, 600 << 10).is_ok());
}

#[test]
fn an_id_finds_nothing_once_its_record_is_reused_or_if_a_peer_made_it_up() {
    let mut operations = operations();
    let (index, (old, _)) = start(&mut operations, 1);
    operations.resolve(index, None);
    operations.drain_ended(publish);
    assert_eq!(operations.find(OperationId { serial: 0, ..old }), None);
    let (reused, (new, _)) = start(&mut operations, 1);
    assert_eq!((reused, operations.find(new)), (index, Some(index)));
    assert_eq!(operations.find(old), None);
    assert_eq!(operations.find(OperationId { index: usize::MAX, ..new }), None);
}

/// What a running operation should come to.
struct Model {
    index: OperationIndex,
    ticket: Ticket,
    outstanding: usize,
    region: u64,
    expected: Result<u64, ErrorKind>,
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_operation_ends_once_and_the_table_knows_the_users_of_each_region(
        steps in prop::collection::vec((0..8u8, any::<Index>(), 0..3u64), 0..120),
    ) {
        let budget = Budget::new(1 << 20);
        let mut operations = Operations::new(&budget, PEER);
        let mut running: Vec<Model> = Vec::new();
        let mut ended = Vec::new();
        let mut shown = 0;
        for (action, choice, region) in steps {
            match action {
                0 | 1 => {
                    let outstanding = 1 + choice.index(3);
                    let (index, ticket) = start(&mut operations, outstanding);
                    operations[index].local = Some(local(region, true));
                    operations[index].data = Some(data(remote(description(region + 1)), 0));
                    running.push(Model { index, ticket, outstanding, region, expected: Ok(8) });
                }
                2..=5 if !running.is_empty() => {
                    let place = choice.index(running.len());
                    let model = &mut running[place];
                    let failure = (action == 5).then_some(Closed);
                    operations.resolve(model.index, failure.map(error));
                    model.expected = failure.map_or(model.expected, Err);
                    model.outstanding -= 1;
                    if model.outstanding == 0 {
                        ended.push(running.remove(place));
                    }
                }
                6 => {
                    let users = running.iter().filter(|model| model.region == region);
                    let users: Vec<_> = users.map(|model| model.ticket.0).collect();
                    prop_assert_eq!(&operations.table.users_of(RegionId::Local(region)), &users);
                    prop_assert_eq!(operations.table.users_of(RegionId::Remote(region + 1)), users);
                }
                _ => {
                    operations.drain_ended(|ended| { shown += 1; publish(ended) });
                }
            }
            prop_assert_eq!(operations.table.running(), running.len() as u64);
            prop_assert!(running.iter().all(|model| outcome(&model.ticket).is_none()));
            prop_assert!(ended.iter().all(|model| operations.find(model.ticket.0).is_none()));
        }
        operations.close(&error(PeerLost));
        operations.drain_ended(|ended| { shown += 1; publish(ended) });
        prop_assert_eq!(shown, running.len() + ended.len());
        prop_assert!(ended.iter().all(|model| outcome(&model.ticket) == Some(model.expected)));
        prop_assert!(running.iter().all(|model| outcome(&model.ticket) == Some(Err(PeerLost))));
        prop_assert_eq!((operations.table.len(), operations.counters.in_flight), (0, 0));
        prop_assert_eq!(budget.take(1 << 20, 0), Ok(()), "some of the budget was kept");
    }
}
