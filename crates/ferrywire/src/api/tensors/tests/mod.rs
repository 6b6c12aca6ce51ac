//! Descriptions, plans and versions, with no engine. NumPy checks the plans in the Python tests.

use ferrywire_transport::Direction::{Read, Write};
use proptest::prelude::*;

use super::contents::Contents;
use super::layout::{Axis, Entry, Layout};
use super::moves::Moves;
use crate::memory::fits;
use crate::wire::control::Delivery;

fn entry(name: &str, offset: u64, axes: &[(u64, u64, u64, i64)]) -> Entry {
    let axes = axes.iter().map(|&(whole, start, len, stride)| Axis { whole, start, len, stride });
    let (name, dtype) = (name.into(), "int16".into());
    Entry { name, dtype, item_bytes: 2, region: 0, offset, axes: axes.collect() }
}

fn layout(size: u64, tensors: Vec<Entry>) -> Layout {
    Layout { serial: 7, regions: vec![size], tensors }
}

#[test]
fn a_description_keeps_its_bytes() {
    let sample = layout(300, vec![entry("w", 8, &[(9, 1, 3, -4)])]);
    let bytes = b"\x07\x01\xac\x02\x01\x01w\x05int16\x02\x00\x08\x01\x09\x01\x03\x07";
    assert_eq!(sample.encode().unwrap(), bytes);
    assert_eq!(Layout::decode(bytes).unwrap(), sample);
    assert!((0..bytes.len()).all(|cut| Layout::decode(&bytes[..cut]).is_err()));
}

#[test]
fn a_plan_has_an_entry_for_each_run_and_not_for_each_row() {
    let matrix = |strides: (i64, i64), start, len| {
        layout(
            2 << 20,
            vec![entry("w", 0, &[(1024, 0, 1024, strides.0), (1024, start, len, strides.1)])],
        )
    };
    let (whole, transposed) = (matrix((2048, 2), 0, 1024), matrix((2, 2048), 0, 1024));
    let size = |local: &Layout, remote: &Layout| {
        let runs = &Moves::between(local, remote, Read).unwrap().parts[0].runs;
        (runs.first_rows().len(), runs.rows())
    };
    assert_eq!(size(&matrix((512, 2), 256, 256), &whole), (1, 1024));
    assert_eq!(size(&whole, &whole), (1, 1));
    assert_eq!(size(&transposed, &transposed), (1, 1));
    assert_eq!(size(&whole, &transposed), (1024, 1 << 20));
}

#[test]
fn views_of_a_large_fused_weight_may_be_transposed_against_their_source() {
    const SIDE: u64 = 8192;
    let view = |name, offset, (down, across): (u64, u64)| {
        entry(name, offset, &[(SIDE, 0, SIDE, down as i64), (SIDE, 0, SIDE, across as i64)])
    };
    let (bytes, transposed, columns) = (2 * SIDE * SIDE, (2, 2 * SIDE), (4 * SIDE, 2));
    let source = layout(2 * bytes, vec![view("q", 0, transposed), view("k", bytes, transposed)]);
    let plan = |k| {
        let fused = layout(2 * bytes, vec![view("q", 0, columns), view("k", k, columns)]);
        Moves::between(&fused, &source, Read)
    };
    assert_eq!(plan(2 * SIDE).unwrap().parts[0].runs.bytes(), 2 * bytes);
    assert!(plan(2 * SIDE - 2).is_err());
}

#[test]
fn a_transfer_is_whole_if_it_fills_each_destination_or_its_tie() {
    let of = |tensors: &[(&str, u64, u64)]| {
        layout(
            64,
            tensors.iter().map(|&(name, at, len)| entry(name, at, &[(4, 0, len, 2)])).collect(),
        )
    };
    let source = of(&[("a", 0, 4)]);
    let fills = |destination| Moves::between(&source, &of(destination), Write).unwrap().is_whole;
    assert!(fills(&[("a", 0, 3), ("empty", 0, 0)]));
    assert!(fills(&[("a", 8, 4), ("tied", 8, 4)]));
    assert!(!fills(&[("a", 8, 4), ("other", 0, 4)]));
    assert!(!Moves::between(&source, &of(&[("a", 0, 3)]), Read).unwrap().is_whole);
}

#[test]
fn transfers_leave_a_version_only_where_no_mixture_is_possible() {
    let (whole, part) = (
        |version| Some(Delivery { version, is_whole: true }),
        |version| Some(Delivery { version, is_whole: false }),
    );
    for (before, together, after) in [
        (Some(3), vec![whole(4)], Some(4)),
        (None, vec![part(4), whole(4)], Some(4)),
        (Some(3), vec![part(3)], Some(3)),
        (Some(3), vec![part(4), part(4)], None),
        (None, vec![part(3)], None),
        (Some(3), vec![whole(4), whole(5), whole(4)], None),
        (Some(3), vec![None, whole(3)], None),
    ] {
        let mut contents = Contents::new();
        contents.set(before);
        together.iter().for_each(|&delivery| contents.land(delivery));
        contents.settle();
        assert_eq!(contents.version(), after, "{before:?}, then {together:?}");
    }
}

/// Mostly small, and else at the edges of what it can hold.
fn size() -> impl Strategy<Value = u64> {
    let edges = prop::sample::select(vec![1 << 31, 1 << 55, 1 << 62, 1 << 63, u64::MAX]);
    prop_oneof![8 => 0..5u64, 1 => edges]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..crate::seeded() })]

    #[test]
    fn whatever_a_peer_describes_a_plan_stays_within_both_regions(
        (region, offset, len) in (0..2u32, prop_oneof![0..99u64, size()], prop_oneof![0..400u64, size()]),
        axes in prop::collection::vec((size(), size(), size(), any::<bool>()), 2),
        direction in prop::sample::select(vec![Read, Write]),
    ) {
        let axis = |&(start, len, stride, is_negative): &(u64, u64, u64, bool)| {
            let stride = stride.wrapping_mul(2) as i64;
            (6, start, len, if is_negative { stride.wrapping_neg() } else { stride })
        };
        let theirs = Entry { region, ..entry("w", offset, &Vec::from_iter(axes.iter().map(axis))) };
        let ours = layout(72, vec![entry("w", 0, &[(6, 0, 6, 12), (6, 0, 6, 2)])]);
        let planned = Layout::decode(&layout(len, vec![theirs]).encode().unwrap())
            .and_then(|remote| Moves::between(&ours, &remote, direction));
        for part in planned.iter().flat_map(|moves| &moves.parts) {
            prop_assert_eq!((part.local, part.remote), (0, 0));
            for row in part.runs.blocks() {
                prop_assert!(fits(row.local, row.len, 72) && fits(row.remote, row.len, len));
            }
        }
    }
}
