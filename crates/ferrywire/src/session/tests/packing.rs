//! What a peer may ask of a lent buffer, and what may pass a copy.

use proptest::prelude::*;

use super::driver::{Driver, FIRST};
use super::fixtures::*;
use crate::session::{Action, Step};
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{Header, Kind, Piece, Refusal, Repacking, Table};

const QUERY: OperationId = OperationId { index: 0, serial: 1 };
const BUFFER: u64 = 5;
const WRITABLE: u64 = 6;
const READ_ONLY: u64 = 7;

fn lender() -> Driver {
    let mut driver = Driver::open(1);
    for id in [BUFFER, WRITABLE, READ_ONLY] {
        driver.session.handle_described(local(id, id != READ_ONLY), description(id));
    }
    driver.session.handle_buffer_made(QUERY, Some(BUFFER));
    driver.run();
    driver
}

fn request(buffer: u64, tables: &[(u64, Piece)]) -> Vec<u8> {
    let mut bytes = buffer.to_le_bytes().to_vec();
    for &(region, piece) in tables {
        Table::encode(region, [piece].into_iter(), &mut bytes);
    }
    bytes
}

fn refusal(driver: &mut Driver, request: &[u8], writes: bool) -> Option<Refusal> {
    driver.session.admit_repacking(&Repacking::decode(request).unwrap(), writes).err()
}

#[test]
fn a_request_stays_within_its_regions_its_rights_and_its_buffer() {
    let driver = &mut lender();
    let both = request(BUFFER, &[(WRITABLE, (0, 8)), (READ_ONLY, (REGION_LEN - 8, 8))]);
    assert_eq!(refusal(driver, &both, false), None);
    assert_eq!(refusal(driver, &both, true), Some(Refusal::ReadOnly));
    let beyond = request(BUFFER, &[(WRITABLE, (REGION_LEN - 7, 8))]);
    assert_eq!(refusal(driver, &beyond, true), Some(Refusal::OutOfRange));
    let too_much = vec![(WRITABLE, (0, 4096)); REGION_LEN as usize / 4096 + 1];
    assert_eq!(refusal(driver, &request(BUFFER, &too_much), true), Some(Refusal::OutOfRange));
    assert_eq!(refusal(driver, &request(BUFFER, &[(99, (0, 8))]), false), Some(Refusal::Closed));
    assert_eq!(refusal(driver, &request(WRITABLE, &[]), false), Some(Refusal::Closed));
}

#[test]
fn a_peer_gives_back_only_its_buffer_and_gets_none_beside_host_memory() {
    let driver = &mut lender();
    for region in [WRITABLE, BUFFER] {
        driver.hear(&Control::ReturnBuffer { region });
    }
    assert!(driver.session.serves(WRITABLE) && !driver.session.serves(BUFFER));
    assert!(matches!(driver.actions.last(), Some(Action::TakeBufferBack(BUFFER))));
    assert_eq!(refusal(driver, &request(BUFFER, &[]), false), Some(Refusal::Closed));

    driver.hear(&Control::AskBuffer { query: QUERY, beside: WRITABLE, len: 4096 });
    assert!(matches!(driver.told.last(), Some(Control::Found { region: None, .. })));
}

#[test]
fn only_frames_whose_answers_can_queue_pass_a_rails_copies() {
    let session = &mut lender().session;
    let read = &request(0, &[(WRITABLE, (0, 8))])[8..];
    let write = &[read, &[0; 8]].concat()[..];
    (0..2).for_each(|_| session.handle_copy_started(0));
    for copies_left in [2, 1, 0] {
        let mut waits = |kind, inline| {
            matches!(session.handle_frame(FIRST, Header::new(kind), inline), Ok(Step::Wait))
        };
        assert!(!waits(Kind::Write, write) && !waits(Kind::Ack, &[]));
        assert_eq!([waits(Kind::Read, read), waits(Kind::Ping, &[])], [copies_left > 0; 2]);
        session.handle_copy_ended(0);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_a_damaged_request_is_admitted_to_lies_in_range(
        pieces in prop::collection::vec((0..REGION_LEN, 0..4096u64), 0..4),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
    ) {
        let tables: Vec<_> = pieces.into_iter().map(|piece| (WRITABLE, piece)).collect();
        let mut bytes = request(BUFFER, &tables);
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        let Ok(decoded) = Repacking::decode(&bytes) else { return Ok(()) };
        let Ok((buffer, parts)) = lender().session.admit_repacking(&decoded, true) else { return Ok(()) };
        let pieces = || parts.iter().flat_map(|(_, pieces)| pieces);
        prop_assert!(buffer.id == BUFFER && parts.iter().all(|(region, _)| region.id != READ_ONLY));
        prop_assert!(pieces().all(|(offset, len)| offset + len <= REGION_LEN));
        prop_assert!(pieces().map(|piece| piece.1).sum::<u64>() <= buffer.memory.len);
    }
}
