//! A failed rail's chunks are sent again only once both ends have dropped it.

use ferrywire_transport::{Error, ErrorKind};

use super::fixtures::*;
use crate::session::action::{Action, Actions, Disposal};
use crate::session::failover::Failover;
use crate::session::ids::RailIndex;
use crate::session::ordered::{OnAnswer, Ordered};
use crate::session::rails::{Fault, RailInfo, Request};
use crate::wire::control::{Control, RailId};

#[derive(Default)]
struct Bed {
    failover: Failover,
    ordered: Ordered,
    actions: Actions,
}

impl Bed {
    /// Fails a rail that has a probe and a chunk of each of these operations posted. Gives the
    /// operation that is to blame.
    fn fail(&mut self, info: RailInfo, operations: &[usize], fault: Fault) -> Option<usize> {
        let index = RailIndex(0);
        let mut rail = rails_up("tcp", [info]).remove(index).unwrap();
        rail.posts.push_back(Request::Probe);
        rail.posts.extend(operations.iter().map(|&operation| Request::Chunk(chunk(operation))));
        let Self { failover, ordered, actions } = self;
        let culprit = failover.rail_failed((index, &rail), &fault, PEER, ordered, actions);
        culprit.map(|chunk| chunk.operation.0)
    }

    /// The operations whose chunks go again, and whether a failover is reported.
    fn fenced(&mut self, rail: RailId) -> (Vec<usize>, bool) {
        let (chunks, report) = self.failover.fenced(rail);
        (chunks.iter().map(|chunk| chunk.operation.0).collect(), report.is_some())
    }
}

#[test]
fn a_fence_gives_back_the_chunks_of_its_own_rail_once() {
    let mut bed = Bed::default();
    bed.fail(queue_pair(1, 0), &[10, 11], Fault::new("cut"));
    bed.fail(queue_pair(2, 1), &[20], Fault::new("cut"));
    assert!(matches!(
        told(&mut bed.ordered)[..],
        [Control::Fence { rail: 1, blameless: false }, Control::Fence { rail: 2, .. }]
    ));
    assert!(matches!(bed.ordered.answered(), Some((_, OnAnswer::Fenced(1)))));
    assert_eq!(bed.fenced(1), (vec![10, 11], true));
    assert_eq!(bed.fenced(1), (vec![], false));
    assert_eq!(bed.fenced(2), (vec![20], true));
    assert_eq!(bed.failover.first_fault.unwrap(), "the rc rail queue pair 1 failed: cut");
}

#[test]
fn the_fence_waits_until_the_copy_from_its_rail_has_ended() {
    let mut bed = Bed::default();
    bed.failover.copy_started(1);
    bed.failover.copy_started(2);
    bed.fail(socket(1), &[], Fault::new("cut"));
    bed.failover.copy_ended(2, &mut bed.ordered);
    assert!(told(&mut bed.ordered).is_empty());
    bed.failover.copy_ended(1, &mut bed.ordered);
    assert!(matches!(told(&mut bed.ordered)[..], [Control::Fence { rail: 1, .. }]));
    assert!(!bed.failover.has_copies());
}

#[test]
fn a_refused_key_blames_one_operation_and_is_no_failover() {
    let mut bed = Bed::default();
    let refused = Error::new(ErrorKind::Refused { post: 2 }, "bad key");
    assert_eq!(bed.fail(queue_pair(1, 0), &[10, 11, 12], refused.into()), Some(11));
    assert_eq!(bed.fenced(1), (vec![10, 11, 12], false));
    assert_eq!(bed.failover.first_fault, None);
}

#[test]
fn a_failed_socket_stays_open_so_that_the_peer_does_not_take_it_for_an_exit() {
    for (info, kind, expected) in [
        (socket(1), ErrorKind::Failed, Disposal::Park),
        (socket(1), ErrorKind::HungUp, Disposal::Close),
        (queue_pair(1, 0), ErrorKind::Failed, Disposal::Close),
    ] {
        let mut bed = Bed::default();
        bed.fail(info, &[], Error::new(kind, "").into());
        assert!(matches!(bed.actions[0], Action::DropRail(_, disposal) if disposal == expected));
    }
}
