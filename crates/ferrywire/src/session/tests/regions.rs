//! What a peer can reach, and how a region is taken back.

use std::sync::atomic::Ordering::Acquire;

use super::fixtures::*;
use crate::session::action::{Action, Actions};
use crate::session::ordered::Ordered;
use crate::session::regions::Regions;
use crate::wire::control::{Control, Description};
use crate::wire::frame::Refusal;

fn parts() -> (Regions, Ordered, Actions) {
    Default::default()
}

/// Takes in a peer's region, as a driver does.
fn learn(regions: &mut Regions, description: Description) -> bool {
    let mut actions = Actions::new();
    let is_taken = regions.described(description, &mut actions).is_ok();
    if let Some(Action::Map(description)) = actions.pop_front() {
        regions.mapped(remote(description));
    }
    is_taken
}

#[test]
fn a_peer_reaches_only_what_it_was_told_of_within_bounds_and_rights() {
    let (mut regions, mut ordered, _) = parts();
    regions.serve(local(1, true), description(1), &mut ordered);
    regions.serve(local(2, false), description(2), &mut ordered);
    for (id, extent, writes, expected) in [
        (1, REGION_LEN, true, Ok(1)),
        (1, REGION_LEN + 1, true, Err(Refusal::OutOfRange)),
        (2, REGION_LEN, false, Ok(2)),
        (2, u64::MAX, false, Err(Refusal::OutOfRange)),
        (2, 0, true, Err(Refusal::ReadOnly)),
        (3, 0, false, Err(Refusal::Closed)),
    ] {
        assert_eq!(regions.admit(id, extent, writes).map(|region| region.id), expected);
    }
}

#[test]
fn a_withdrawn_region_is_refused_at_once_though_its_key_may_still_be_in_use() {
    let (mut regions, mut ordered, mut actions) = parts();
    regions.serve(
        local(1, true),
        Description { key: Some(vec![1]), ..description(1) },
        &mut ordered,
    );
    (0..2).for_each(|_| regions.stop_serving(1, &mut ordered, &mut actions));
    assert_eq!(regions.admit(1, 0, false).err(), Some(Refusal::Closed));
    assert!(matches!(told(&mut ordered)[..], [Control::Region(_), Control::Revoke { region: 1 }]));
    assert!(matches!(actions[0], Action::Withdraw(1)));
    assert!(regions.keyed.contains(&1));
}

#[test]
fn a_revoked_key_is_released_only_once_no_post_uses_it() {
    let (mut regions, mut ordered, mut actions) = parts();
    learn(&mut regions, Description { key: Some(vec![1]), ..description(1) });
    assert!(regions.revoked(1, &mut actions).unwrap().closed.load(Acquire));
    assert!(regions.remote(1).is_none());
    regions.release_keys(|_| true, &mut ordered, &mut actions);
    assert!(told(&mut ordered).is_empty() && actions.is_empty());
    regions.release_keys(|_| false, &mut ordered, &mut actions);
    assert!(matches!(told(&mut ordered)[..], [Control::Released { region: 1 }]));
    assert!(matches!(actions[0], Action::ForgetKey(1)));
    assert!(!regions.has_draining_keys());
}

#[test]
fn revoking_an_unknown_region_or_that_of_a_message_stops_no_transfer() {
    let (mut regions, _, mut actions) = parts();
    learn(&mut regions, Description { name: String::new(), ..description(1) });
    assert!(regions.revoked(1, &mut actions).is_none() && regions.remote(1).is_none());
    assert!(regions.revoked(2, &mut actions).is_none());
}

#[test]
fn a_peers_descriptions_are_bounded_and_revoked_ones_do_not_count() {
    let (mut regions, _, mut actions) = parts();
    let heavy = |id| Description { distances: vec![0; 50 << 20], ..description(id) };
    assert!(learn(&mut regions, heavy(1)) && learn(&mut regions, heavy(2)));
    regions.revoked(1, &mut actions);
    assert!(learn(&mut regions, heavy(3)));
    assert!(!learn(&mut regions, heavy(4)));
}

#[test]
fn the_end_of_the_connection_closes_the_regions_of_both_ends() {
    let (mut regions, mut ordered, mut actions) = parts();
    regions.serve(local(1, true), description(1), &mut ordered);
    learn(&mut regions, description(2));
    let theirs = regions.remote(2).unwrap();
    regions.close(&mut actions);
    assert!(theirs.closed.load(Acquire));
    assert_eq!(regions.admit(1, 0, false).err(), Some(Refusal::Closed));
}
