//! Sets of tensors: the part that both sides hold, and one whole version or an error.

use ferrywire::{Access, ErrorKind, Region, Shard, Tensor, Tensors, Then};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::{Landing, Pattern, blank};

use super::assert_stays_blank;
use crate::{Bed, Pair, Side, finish, kind_of, next_notification};

/// A region's bytes as the one tensor of a set called "weights".
pub fn flat_set(side: &Side, region: &Region) -> Tensors {
    let tensor = Tensor::in_region(region, 0, "uint8", 1, &[region.len()]).unwrap();
    side.engine.register_tensors("weights", [("w", tensor)], Access::ReadWrite).unwrap()
}

fn bytes_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len() as usize];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

pub fn strided_shards_are_read_and_written_in_either_order_of_rows(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    let (rows, wide) = (bed.budget.blocks / 10, 300);
    let (matrix, columns) = (b.painted(Pattern::new(1), rows * wide), a.blank(rows * 70));
    let _theirs = b.engine.register_tensors(
        "weights",
        [("w", Tensor::in_region(&matrix, 0, "uint8", 1, &[rows, wide]).unwrap())],
        Access::ReadWrite,
    );
    let upside_down =
        Tensor::in_region(&columns, (rows - 1) * 70, "uint8", 1, &[rows, 70]).unwrap();
    let shard = upside_down.strides(&[-70, 1]).shard(Shard::new(&[rows, wide], &[0, 100]));
    let local = a.engine.register_tensors("weights", [("w", shard)], Access::Local).unwrap();
    let remote = ab.tensors("weights").unwrap();

    let mut expected = bytes_of(&matrix);
    assert_eq!(finish(ab.read_tensors(&local, &remote, Then::nothing())), rows * 70);
    let held = expected.chunks(wide as usize).rev().map(|row| &row[100..170]);
    assert!(bytes_of(&columns).chunks(70).eq(held));

    Pattern::new(2).paint(&columns).unwrap();
    for (row, new) in expected.chunks_mut(wide as usize).rev().zip(bytes_of(&columns).chunks(70)) {
        row[100..170].copy_from_slice(new);
    }
    let write = ab.write_tensors(&local, &remote, Then::notify(b"written"));
    assert_eq!(next_notification(&b).data(), b"written");
    assert!(bytes_of(&matrix) == expected);
    finish(write);
}

pub fn a_transfer_that_races_an_update_moves_one_version_or_fails(bed: &Bed) {
    let Pair { a, b, ab, ba } = bed.pair();
    let len = bed.budget.bytes / 8;
    let (source, copy) = (a.blank(len), b.blank(len));
    let (weights, landed) = (flat_set(&a, &source), flat_set(&b, &copy));
    let (to_write, to_read) = (ab.tensors("weights").unwrap(), ba.tensors("weights").unwrap());
    let publish = |version, patience| {
        let update = weights.update(Some(version), Some(patience)).unwrap();
        Pattern::new(version).paint(&source).unwrap();
        update.publish().unwrap();
    };
    publish(1, PATIENCE);
    for round in 2..10 {
        let transfer = match round % 2 {
            0 => ab.write_tensors(&weights, &to_write, Then::nothing()).unwrap(),
            _ => ba.read_tensors(&landed, &to_read, Then::nothing()).unwrap(),
        };
        let is_patient = round >= 6;
        publish(round, PATIENCE * is_patient.into());
        match transfer.wait_timeout(PATIENCE) {
            Ok(_) => {
                let version = transfer.version().unwrap();
                assert!(version == round || version == round - 1);
                Landing::new(Pattern::new(version), 0, 0, len).check(&copy).unwrap();
            }
            Err(error) => assert!(!is_patient && error.kind() == ErrorKind::Closed, "{error}"),
        }
    }
    assert!(matches!(landed.version(), Some(8 | 9)));

    drop(weights.update(None, None).unwrap());
    assert_eq!(kind_of(ba.read_tensors(&landed, &to_read, Then::nothing())), ErrorKind::Closed);
    assert!(landed.version().is_some() && weights.version().is_none());
}

pub fn an_update_outlasts_a_frozen_reader_or_writer_which_then_fails(bed: &Bed) {
    let (side, mut actor) = (bed.first(&[]), bed.actor(&[]));
    let (memory, other) = (side.blank(bed.budget.bytes / 8), side.blank(4096));
    let weights = flat_set(&side, &memory);
    assert_eq!(actor.connect(side.engine.address()), bed.transport());
    for call in ["read", "write"] {
        // The actor is given its turn only once it is frozen.
        let update = weights.update(None, None).unwrap();
        actor.order(&["start-tensors", call, &memory.len().to_string()]);
        actor.round_trip(other.name());
        actor.process.stop();
        update.publish().unwrap();

        let update = weights.update(None, Some(std::time::Duration::from_millis(20))).unwrap();
        blank(&memory).unwrap();
        actor.process.resume();
        let error = actor.flood_error();
        assert!(error.starts_with("Closed"), "{error}");
        actor.round_trip(other.name());
        assert_stays_blank(bed, &memory);
        update.publish().unwrap();
    }
}
