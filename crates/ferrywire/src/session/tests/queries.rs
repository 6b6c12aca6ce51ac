//! Look-ups end with their answer, or at their deadline.

use std::time::Duration;

use super::fixtures::*;
use crate::completion::Answer;
use crate::error::ErrorKind::PeerLost;
use crate::session::operations::{Operations, Role, Ticket};
use crate::session::ordered::Class;
use crate::session::queries::Queries;

fn ask(queries: &mut Queries, operations: &mut Operations) -> Ticket {
    let (index, ticket) = operations.begin(Role::Query, 0).unwrap();
    operations[index].outstanding = 1;
    queries.asked(ticket.0);
    ticket
}

fn expire(queries: &mut Queries, operations: &mut Operations) {
    queries.expire(operations, TIMEOUT, PEER);
    operations.drain_ended(publish);
}

fn wait(queries: &mut Queries, operations: &mut Operations, time: Duration) {
    queries.advance(time, None, false);
    expire(queries, operations);
}

#[test]
fn the_first_answer_ends_a_query_and_reaches_its_caller() {
    let (mut queries, mut operations) = (Queries::default(), operations());
    let ticket = ask(&mut queries, &mut operations);
    for name in ["first", "second"] {
        queries.answered(&mut operations, ticket.0, Some(Answer::Names(vec![name.into()])));
    }
    wait(&mut queries, &mut operations, 2 * TIMEOUT);
    assert_eq!(outcome(&ticket), Some(Ok(0)));
    assert!(
        matches!(&**ticket.1.answer.get().unwrap(), Answer::Names(names) if names == &["first"])
    );
}

#[test]
fn an_answer_ends_neither_a_transfer_nor_a_query_that_was_never_sent() {
    let (mut queries, mut operations) = (Queries::default(), operations());
    let (index, transfer) = operations.begin(Role::Transfer, 0).unwrap();
    operations[index].outstanding = 1;
    let unsent = ask(&mut queries, &mut operations);
    let index = operations.find(unsent.0).unwrap();
    operations[index].unsent = Some((Class::Control, 1));
    queries.answered(&mut operations, transfer.0, None);
    queries.answered(&mut operations, unsent.0, None);
    assert!(!operations.drain_ended(publish));
}

#[test]
fn each_unanswered_query_fails_after_its_own_timeout() {
    let (mut queries, mut operations) = (Queries::default(), operations());
    let first = ask(&mut queries, &mut operations);
    wait(&mut queries, &mut operations, TIMEOUT);
    let second = ask(&mut queries, &mut operations);
    assert_eq!(outcome(&first), None);
    wait(&mut queries, &mut operations, TICK);
    assert_eq!([outcome(&first), outcome(&second)], [Some(Err(PeerLost)), None]);
    wait(&mut queries, &mut operations, TIMEOUT);
    assert_eq!(outcome(&second), Some(Err(PeerLost)));
}

#[test]
fn time_counts_only_while_ordered_frames_are_getting_through() {
    let (mut queries, mut operations) = (Queries::default(), operations());
    let ticket = ask(&mut queries, &mut operations);
    queries.advance(2 * TIMEOUT, None, true);
    queries.advance(TICK, Some(5), false);
    queries.advance(2 * TIMEOUT, Some(5), false);
    expire(&mut queries, &mut operations);
    assert_eq!(outcome(&ticket), None);
    queries.advance(TIMEOUT, Some(6), false);
    expire(&mut queries, &mut operations);
    assert_eq!(outcome(&ticket), Some(Err(PeerLost)));
}
