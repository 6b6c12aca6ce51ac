//! How transfers are cut into chunks, and which rail takes each.

use ferrywire_transport::{Block, Position};
use proptest::prelude::*;

use super::driver::Driver;
use super::fixtures::*;
use crate::error::ErrorKind;
use crate::session::ids::{OperationIndex, RailIndex};
use crate::session::operations::{Operations, Role};
use crate::session::pace::Pace;
use crate::session::rails::{Fault, Rails};
use crate::session::route::Route;
use crate::session::scheduler::{Assignment, SMALL, Scheduler, Ways};
use crate::wire::control::Description;

const LARGE: u64 = 64 << 20;

struct Bed {
    scheduler: Scheduler,
    operations: Operations,
    rails: Rails,
}

impl Bed {
    fn new(rails: Rails) -> Self {
        Self { scheduler: Scheduler::default(), operations: operations(), rails }
    }

    fn sockets(count: u32) -> Self {
        Self::new(rails_up("tcp", (0..count).map(socket)))
    }

    fn write(&mut self, total: u64) -> OperationIndex {
        self.write_to(description(2), total)
    }

    /// From a region that the NICs have registered.
    fn write_to(&mut self, region: Description, total: u64) -> OperationIndex {
        let (index, _) = self.operations.begin(Role::Transfer, 0).unwrap();
        let source = local(1, true);
        source.coverage.get_or_init(|| vec![Some(Default::default())]);
        self.operations[index].local = Some(source);
        self.operations[index].data = Some(data(remote(region), total));
        self.scheduler.push(&mut self.operations, index);
        index
    }

    /// Starts the next chunk.
    fn start(&mut self) -> Option<Assignment> {
        let ways =
            Ways { rails: &self.rails, transport: &rc(), ordered: None, is_behind_ordered: false };
        let assignment = self.scheduler.next(&mut self.operations, ways)?;
        let Assignment { operation, rail, at, budget, .. } = assignment;
        let operation = &mut self.operations[operation];
        operation.outstanding += 1;
        let next = Position { offset: at.offset + budget, ..at };
        operation.data.as_mut().unwrap().advance(budget, next);
        self.rails[rail].backlog += budget;
        self.scheduler.started(&mut self.operations, &assignment, budget);
        Some(assignment)
    }

    /// Starts the next chunk on rails that have just drained.
    fn start_drained(&mut self) -> Assignment {
        self.rails.iter_mut().for_each(|rail| rail.backlog = 0);
        self.start().unwrap()
    }

    /// Starts all that it can, and gives each rail's backlog.
    fn fill(&mut self) -> Vec<u64> {
        while self.start().is_some() {}
        self.rails.iter().map(|rail| rail.backlog).collect()
    }
}

#[test]
fn a_large_transfer_stops_at_the_window_and_a_small_one_still_passes() {
    let mut bed = Bed::sockets(1);
    bed.write(LARGE);
    assert_eq!(bed.fill(), [WINDOW]);
    bed.write(SMALL);
    assert_eq!(bed.fill(), [WINDOW + SMALL]);
}

#[test]
fn a_congested_rail_takes_only_small_transfers() {
    let mut bed = Bed::sockets(1);
    bed.rails[RailIndex(0)].is_congested = true;
    bed.write(SMALL + 1);
    bed.write(8);
    assert_eq!(bed.fill(), [8]);
}

#[test]
fn small_and_large_transfers_take_turns() {
    let mut bed = Bed::sockets(1);
    for total in [LARGE, 8, 8, 8] {
        bed.write(total);
    }
    let turns = [(); 6].map(|()| bed.start_drained().is_small);
    assert_eq!(turns, [true, false, true, false, true, false]);
}

#[test]
fn large_transfers_take_turns_of_two_mebibytes() {
    let mut bed = Bed::sockets(1);
    let [first, second] = [(); 2].map(|()| bed.write(LARGE));
    for expected in [first, second, first] {
        let turn: Vec<_> = (0..(2 << 20) / CHUNK).map(|_| bed.start_drained().operation).collect();
        assert!(turn.iter().all(|&operation| operation == expected), "{turn:?}");
    }
}

#[test]
fn large_transfers_take_turns_while_small_ones_keep_coming() {
    let mut bed = Bed::sockets(1);
    let [_, second] = [(); 2].map(|()| bed.write(LARGE));
    let has_had_a_turn = (0..100).any(|_| {
        bed.write(8);
        bed.start_drained().operation == second
    });
    assert!(has_had_a_turn);
}

#[test]
fn chunks_are_quartered_for_a_while_after_a_small_transfer_has_met_a_large_one() {
    let mut bed = Bed::sockets(1);
    bed.write(LARGE);
    bed.scheduler.note_small();
    assert_eq!(bed.start_drained().budget, CHUNK / 4);
    (0..10).for_each(|_| bed.scheduler.tick(&mut bed.rails));
    assert_eq!(bed.start_drained().budget, CHUNK);
}

#[test]
fn rails_share_a_transfer_by_their_speed() {
    let mut bed = Bed::sockets(2);
    bed.write(WINDOW);
    assert_eq!(bed.fill(), [WINDOW / 2, WINDOW / 2]);

    let mut bed = Bed::sockets(2);
    bed.rails[RailIndex(0)].pace = Pace::new(10_000);
    bed.rails[RailIndex(1)].pace = Pace::new(40_000);
    bed.write(WINDOW);
    let shares = bed.fill();
    assert!(shares[0] > 0 && shares[1] >= 3 * shares[0], "{shares:?}");
}

#[test]
fn a_rail_that_has_failed_or_is_unproven_gets_nothing() {
    let mut bed = Bed::sockets(2);
    bed.rails.fail(RailIndex(0), Fault::new("cut"));
    bed.rails.add(socket(2), 0);
    bed.write(LARGE);
    assert_eq!(bed.fill(), [0, WINDOW, 0]);
}

#[test]
fn the_nearest_nic_moves_a_region_with_a_key_and_its_stream_moves_one_without() {
    let mut bed = Bed::new(rails_up("rc", [socket(0), queue_pair(1, 0), queue_pair(2, 1)]));
    bed.write_to(Description { key: Some(vec![1]), distances: vec![3, 1], ..description(2) }, 8);
    let keyed = bed.start().unwrap();
    assert_eq!((keyed.route, keyed.rail), (Route::Native, RailIndex(2)));
    bed.write(8);
    let plain = bed.start().unwrap();
    assert_eq!((plain.route, plain.rail), (Route::Stream, RailIndex(1)));
}

#[test]
fn a_cancelled_transfer_starts_nothing_more_and_the_next_one_goes_on() {
    let mut bed = Bed::sockets(1);
    let [cancelled, other] = [LARGE, CHUNK].map(|total| bed.write(total));
    assert_eq!(bed.start().unwrap().operation, cancelled);
    bed.operations.stop(bed.operations.id(cancelled), &error(ErrorKind::Cancelled));
    assert_eq!(bed.start().unwrap().operation, other);
    assert!(bed.scheduler.is_idle());
}

/// The same bytes in the fewest blocks. Blocks that overlap stay apart.
fn joined(mut blocks: Vec<Block>) -> Vec<Block> {
    blocks.sort_by_key(|block| block.local);
    blocks.dedup_by(|next, last| {
        let follows = (last.local + last.len, last.remote + last.len) == (next.local, next.remote);
        last.len += if follows { next.len } else { 0 };
        follows
    });
    blocks
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_byte_lands_exactly_once_before_its_transfer_succeeds_whichever_rails_fail(
        transfers in prop::collection::vec(
            prop::collection::vec(prop_oneof![1..100u64, 1..3 * CHUNK], 1..6), 1..5,
        ),
        steps in prop::collection::vec((0..8u8, 0..4usize), 0..80),
    ) {
        let mut driver = Driver::open(4);
        // So that a chunk of one rail may have to be cut up to go again on another.
        for (rail, chunk) in driver.session.rails.iter_mut().zip([CHUNK, 50_000, CHUNK, 20_000]) {
            rail.info.can.chunk = chunk;
        }
        let mut offsets = (0..).map(|number| number * WINDOW);
        let mut writes = Vec::new();
        for lens in transfers {
            let block = |(&len, offset)| Block::new(offset, offset + 7, len);
            let blocks: Vec<_> = lens.iter().zip(&mut offsets).map(block).collect();
            writes.push((driver.write(&blocks, None), blocks));
        }
        for (action, rail) in steps {
            if action == 0 && driver.session.rails.data_rails() > 1 {
                driver.session.handle_rail_failed(RailIndex(rail), Fault::new("cut"));
                driver.run();
            } else {
                driver.answer(RailIndex(rail));
            }
            let landed = joined(driver.landed.clone());
            for (ticket, blocks) in &writes {
                let has_landed = blocks.iter().all(|block| landed.contains(block));
                prop_assert_eq!(outcome(ticket).is_some(), has_landed);
            }
        }
        driver.answer_all();
        for (ticket, blocks) in &writes {
            prop_assert_eq!(outcome(ticket), Some(Ok(blocks.iter().map(|block| block.len).sum())));
        }
        prop_assert!(driver.session.rails.iter().all(|rail| rail.backlog == 0));
        let all: Vec<_> = writes.into_iter().flat_map(|(_, blocks)| blocks).collect();
        prop_assert_eq!(joined(driver.landed), all);
    }
}
