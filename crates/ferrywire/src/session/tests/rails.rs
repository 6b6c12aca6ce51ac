//! Which rails carry data and ordered frames, and what is counted of them.

use ferrywire_transport::{Capabilities, Error, ErrorKind};

use super::fixtures::*;
use crate::session::ids::RailIndex;
use crate::session::rails::{Fault, MAX_WINDOW, RailInfo, RailState, Rails};
use crate::wire::frame::MAX_BULK;

fn carrying(rails: &Rails) -> (&'static str, Vec<RailIndex>) {
    let indices = rails.indices(RailState::works_for_data);
    assert_eq!(indices.len(), rails.data_rails());
    (rails.active, indices)
}

#[test]
fn sockets_carry_the_data_only_while_the_selected_transport_has_no_proven_rail() {
    let mut rails = rails_up("rc", [socket(0), queue_pair(1, 0)]);
    assert_eq!(carrying(&rails), ("rc", vec![RailIndex(1)]));
    rails.remove(RailIndex(1));
    let replacement = rails.add(queue_pair(2, 0), 0);
    assert_eq!(carrying(&rails), ("tcp", vec![RailIndex(0)]));
    rails.bring_up(replacement, 1, PEER);
    assert_eq!(carrying(&rails), ("rc", vec![replacement]));
}

#[test]
fn sockets_carry_no_data_unless_both_ends_allow_it() {
    let mut rails = rails_up("rc", [socket(0)]);
    rails.select("rc", None);
    assert_eq!(carrying(&rails), ("rc", vec![]));
    assert_eq!(rails.best_stream(None), Some(RailIndex(0)));
}

#[test]
fn ordered_frames_prefer_a_data_rail_and_then_stay_where_they_are() {
    let mut rails = rails_up("rc", [socket(0), queue_pair(1, 0), queue_pair(2, 1)]);
    assert_eq!(rails.best_stream(Some(RailIndex(0))), Some(RailIndex(1)));
    assert_eq!(rails.best_stream(Some(RailIndex(2))), Some(RailIndex(2)));
    rails.fail(RailIndex(2), Fault::new("cut"));
    rails[RailIndex(1)].info.can.stream = false;
    assert_eq!(rails.best_stream(Some(RailIndex(2))), Some(RailIndex(0)));
}

#[test]
fn each_failed_rail_is_given_once_with_its_first_fault() {
    let mut rails = rails_up("tcp", [socket(0), socket(1), socket(2)]);
    for (index, cause) in [(2, "first"), (2, "second"), (0, "other"), (9, "no such rail")] {
        rails.fail(RailIndex(index), Fault::new(cause));
    }
    assert!(rails.has_faults());
    let next = || rails.next_faulty().and_then(|index| rails.remove(index)?.fault);
    let causes: Vec<_> = std::iter::from_fn(next).map(|fault| fault.cause.to_string()).collect();
    assert_eq!(causes, ["other", "first"]);
    assert!(!rails.has_faults());
}

#[test]
fn a_path_keeps_its_counts_when_its_rail_is_replaced() {
    let mut rails = rails_up("tcp", [socket(0)]);
    let counts = |rails: &Rails| -> Vec<_> {
        let paths = rails.stats(|_, _| Default::default());
        paths.iter().map(|path| (path.up, path.bytes, path.failures)).collect()
    };
    rails[RailIndex(0)].bytes = 5;
    rails.fail(RailIndex(0), Fault::new("cut"));
    rails.remove(RailIndex(0));
    assert_eq!(counts(&rails), [(false, 5, 1)]);

    let replacement = rails.add(socket(1), 0);
    rails.bring_up(replacement, 0, PEER);
    rails[replacement].bytes = 2;
    assert_eq!(counts(&rails), [(true, 7, 1)]);
    assert_eq!([rails.find(0), rails.find(1)], [None, Some(replacement)]);
}

#[test]
fn what_a_link_asks_for_is_held_within_the_limits() {
    for (asked, expected) in [(0, (1, 1)), (u64::MAX, (MAX_BULK, MAX_WINDOW))] {
        let can = Capabilities { chunk: asked, window: asked, ..socket(0).can };
        let rails = rails_up("tcp", [RailInfo { can, ..socket(0) }]);
        let can = rails[RailIndex(0)].info.can;
        assert_eq!((can.chunk, can.window), expected);
    }
}

#[test]
fn a_refused_key_is_no_fault_of_the_path() {
    let is_blameless = |kind| Fault::from(Error::new(kind, "")).blameless;
    assert!(is_blameless(ErrorKind::Refused { post: 0 }));
    assert!(!is_blameless(ErrorKind::HungUp) && !is_blameless(ErrorKind::Failed));
}
