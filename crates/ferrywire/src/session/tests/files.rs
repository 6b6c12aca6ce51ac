//! What a peer may ask of a file.

use std::sync::Arc;

use proptest::prelude::*;

use super::driver::Driver;
use super::fixtures::*;
use crate::limits::FILE_BUFFER;
use crate::memory::{Owner, RegionCore, RegionFile};
use crate::session::Action;
use crate::wire::control::{Control, FileFault, FileShape, OperationId};
use crate::wire::frame::{Piece, Refusal, Table};

const QUERY: OperationId = OperationId { index: 0, serial: 1 };
const BUFFER: u64 = 5;
const WRITABLE: u64 = 6;
const READ_ONLY: u64 = 7;
const MEMORY: u64 = 8;

fn owner() -> Driver {
    let mut driver = Driver::open(1);
    for id in [BUFFER, WRITABLE, READ_ONLY, MEMORY] {
        let memory = local(id, id != READ_ONLY).memory.clone();
        let mut region = RegionCore::new(id, "here", memory, Owner::Caller);
        let file = RegionFile { shape: FileShape::default(), open: None.into() };
        region.file = [WRITABLE, READ_ONLY].contains(&id).then(|| file.into());
        driver.session.handle_described(Arc::new(region), description(id));
    }
    driver.session.handle_buffer_made(QUERY, Some(BUFFER));
    driver.run();
    driver
}

fn refusal(writes: bool, buffer: u64, region: u64, pieces: &[Piece]) -> Option<Refusal> {
    let mut driver = owner();
    driver.hear(&Control::AskDisk {
        query: QUERY,
        writes,
        buffer,
        region,
        pieces: pieces.to_vec(),
    });
    match (driver.told.last(), driver.actions.last()) {
        (Some(Control::DiskAnswer { fault: Some(FileFault::Refused(why)), .. }), _) => Some(*why),
        (_, Some(Action::ServeFile(_))) => None,
        _ => panic!("it was neither refused nor served"),
    }
}

#[test]
fn a_request_needs_a_lent_buffer_a_file_and_the_right() {
    assert_eq!(refusal(false, BUFFER, READ_ONLY, &[(0, 8)]), None);
    assert_eq!(refusal(true, BUFFER, READ_ONLY, &[(0, 8)]), Some(Refusal::ReadOnly));
    assert_eq!(refusal(false, MEMORY, WRITABLE, &[(0, 8)]), Some(Refusal::Closed));
    assert_eq!(refusal(false, BUFFER, 99, &[(0, 8)]), Some(Refusal::Closed));
    assert_eq!(refusal(false, BUFFER, MEMORY, &[(0, 8)]), Some(Refusal::OutOfRange));
}

#[test]
fn no_frame_reaches_a_file() {
    let mut bytes = Vec::new();
    Table::encode(WRITABLE, [(0, 8)].into_iter(), &mut bytes);
    let table = Table::take(&mut &bytes[..]).unwrap();
    assert_eq!(owner().session.admit(&table, false).err(), Some(Refusal::OutOfRange));
}

#[test]
fn a_peer_that_floods_the_disk_is_dropped() {
    let mut driver = owner();
    let (buffer, region) = (BUFFER, WRITABLE);
    let ask = |driver: &mut Driver| driver.session.disk_asked(QUERY, true, (buffer, region), &[]);
    assert_eq!((0..1000).take_while(|_| ask(&mut driver).is_ok()).count(), 128);
    driver.session.handle_file_served(QUERY, None);
    assert!(ask(&mut driver).is_ok());
}

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![0..FILE_BUFFER, REGION_LEN - FILE_BUFFER..REGION_LEN + 9, u64::MAX - 9..]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_request_is_served_only_within_its_file_and_its_buffer(
        pieces in prop::collection::vec((number(), prop_oneof![4 => 0..FILE_BUFFER, 1 => number()]), 0..4),
    ) {
        let wide = || pieces.iter().map(|&(offset, len)| (u128::from(offset), u128::from(len)));
        let is_within = wide().all(|(offset, len)| offset + len <= REGION_LEN.into())
            && wide().map(|piece| piece.1).sum::<u128>() <= FILE_BUFFER.into();
        prop_assert_eq!(refusal(true, BUFFER, WRITABLE, &pieces).is_none(), is_within);
    }
}
