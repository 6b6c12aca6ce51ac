//! Matching messages with receives, within the limits on unmatched ones.

use super::fixtures::*;
use crate::budget::Budget;
use crate::session::ids::OperationIndex;
use crate::session::messages::{Announcement, Early, Messages, is_eager};
use crate::session::ordered::{CREDIT, CREDIT_STEP, Class, Entry, OnAnswer, Ordered};
use crate::session::route::EAGER_BYTES;
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{Violation, charge};

struct Bed {
    messages: Messages,
    ordered: Ordered,
}

fn send(serial: u64) -> OperationId {
    OperationId { index: 0, serial }
}

impl Bed {
    fn new(limit: usize) -> Self {
        Self { messages: Messages::new(&Budget::new(limit)), ordered: Ordered::default() }
    }

    fn arrive(&mut self, tag: u64, bytes: &[u8]) -> Result<Option<OperationIndex>, Violation> {
        self.messages.arrived((tag, bytes.len()), || Early::Whole(bytes.into()), &mut self.ordered)
    }

    fn announce(&mut self, tag: u64, serial: u64) {
        let announcement = Announcement { send: send(serial), region: 1, offset: 0, len: 1 << 20 };
        let early = || Early::Announced(announcement);
        assert_eq!(self.messages.arrived((tag, 0), early, &mut self.ordered), Ok(None));
    }

    /// Takes every waiting message with this tag, as its length or its announcement's serial.
    fn take_all(&mut self, tag: u64) -> Vec<u64> {
        let all = std::iter::from_fn(|| self.messages.take_early(tag, &mut self.ordered));
        all.map(|early| match early {
            Early::Whole(bytes) => bytes.len() as u64,
            Early::Announced(announcement) => announcement.send.serial,
        })
        .collect()
    }
}

#[test]
fn a_message_goes_to_the_oldest_receive_with_its_tag() {
    let mut bed = Bed::new(1 << 20);
    for (receive, tag) in [7, 8, 7].into_iter().enumerate() {
        bed.messages.posted.push(tag, OperationIndex(receive));
    }
    let matched = [7, 7, 7, 8].map(|tag| bed.arrive(tag, b"a").unwrap().map(|index| index.0));
    assert_eq!(matched, [Some(0), Some(2), None, Some(1)]);
    assert_eq!(bed.take_all(7), [1]);
}

#[test]
fn small_and_large_messages_with_one_tag_keep_their_order() {
    let mut bed = Bed::new(1 << 20);
    bed.arrive(7, b"a").unwrap();
    bed.announce(7, 100);
    bed.announce(8, 200);
    bed.arrive(7, b"bc").unwrap();
    assert_eq!(bed.take_all(7), [1, 100, 2]);
    assert_eq!(bed.take_all(8), [200]);
}

#[test]
fn an_announcement_can_be_retracted_until_a_receive_takes_it() {
    let mut bed = Bed::new(1 << 20);
    bed.announce(7, 100);
    bed.announce(7, 200);
    assert!(bed.messages.retract(send(200), &mut bed.ordered));
    assert_eq!(bed.take_all(7), [100]);
    assert!(!bed.messages.retract(send(100), &mut bed.ordered));
}

#[test]
fn credit_returns_in_steps_as_messages_are_taken() {
    let mut bed = Bed::new(64 << 20);
    let half_a_step = vec![0; (CREDIT_STEP / 2 - charge(0)) as usize];
    bed.arrive(7, &half_a_step).unwrap();
    bed.messages.posted.push(8, OperationIndex(0));
    bed.arrive(8, &half_a_step).unwrap();
    assert!(told(&mut bed.ordered).is_empty());
    bed.take_all(7);
    assert!(matches!(
        told(&mut bed.ordered)[..],
        [Control::Credit { notifications: 0, messages: CREDIT_STEP }]
    ));
}

#[test]
fn an_unmatched_message_past_the_peers_credit_or_the_engines_limit_is_a_violation() {
    let quarter = vec![0; (CREDIT / 4 - charge(0)) as usize];
    let mut bed = Bed::new(64 << 20);
    (0..4).for_each(|_| assert_eq!(bed.arrive(7, &quarter), Ok(None)));
    assert_eq!(bed.arrive(7, b""), Err("more than its credit"));

    let mut bed = Bed::new(6 << 20);
    assert_eq!(bed.arrive(7, &quarter), Ok(None));
    bed.take_all(7);
    assert_eq!(bed.arrive(7, &quarter), Ok(None));
    assert!(bed.arrive(7, &quarter).unwrap_err().contains("no room"));
}

#[test]
fn only_messages_that_came_whole_outlast_the_connection() {
    let mut bed = Bed::new(1 << 20);
    bed.announce(7, 100);
    bed.arrive(7, b"a").unwrap();
    bed.ordered.close();
    bed.messages.close(&mut bed.ordered);
    assert_eq!(bed.take_all(7), [1]);
}

#[test]
fn eager_messages_leave_credit_for_announcements() {
    let mut ordered = Ordered::default();
    assert!(is_eager(EAGER_BYTES, &ordered) && !is_eager(EAGER_BYTES + 1, &ordered));
    let half = Entry::control(&Control::AskPorts, CREDIT / 2, OnAnswer::Nothing);
    ordered.enqueue(Class::Messages, half);
    told(&mut ordered);
    assert!(is_eager(64, &ordered) && !is_eager(65, &ordered));
}
