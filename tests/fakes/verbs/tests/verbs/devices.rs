//! Devices that Soft-RoCE cannot stand for: their limits, quirks and failures.

use ferrywire_transport::Direction::{Read, Write};
use ferrywire_transport::verbs::sys;
use ferrywire_transport::{Block, ErrorKind, Options, Position, Slices};

use crate::harness::*;
use crate::links::round_trip;
use crate::model::{Lab, Traits};

fn usual() -> Options {
    Options::default()
}

/// Everything that a link does, from each end.
fn exercise(lab: &Lab, options: &Options, seed: u64) {
    let mut ends = lab.ends("rc", options);
    round_trip(&mut ends, 150_000, 40_000, seed);
    ends.exchange([60_000, 90_000], seed);
    let Ends { near, far, near_side, far_side } = ends;
    assert_eq!(format!("{:?}", near.capabilities()), format!("{:?}", far.capabilities()));
    round_trip(
        &mut Ends { near: far, far: near, near_side: far_side, far_side: near_side },
        9000,
        900,
        seed,
    );
    lab.ends("uc", options).exchange([40_000, 20_000], seed);
}

#[test]
fn any_two_devices_keep_within_each_others_limits() {
    for seed in 0..40 {
        let mut random = Random(seed);
        let mut pick = |values: &[u32]| values[random.below(values.len())];
        let infiniband = pick(&[0, 1]) == 1;
        let mut traits = || Traits {
            infiniband,
            driver: [None, Some("ionic"), Some("ib_qib")][pick(&[0, 1, 2]) as usize],
            mtu: pick(&[1, 2, 3, 4, 5]),
            max_message: pick(&[100, 4097, 1 << 31]),
            max_mr_size: pick(&[1 << 20, 3 << 20]).into(),
            max_qp_wr: pick(&[8, 9, 16, 100, 4096]) as i32,
            max_cqe: pick(&[16, 33, 65536]) as i32,
            max_sge: pick(&[1, 2, 13]) as i32,
            max_sge_rd: pick(&[0, 1, 2]) as i32,
            reads: pick(&[1, 6, 126, 1000]) as i32,
            inline: pick(&[0, 32, 101, 512]),
            rejected: pick(&[8, 8 | sys::ACCESS_RELAXED_ORDERING]),
            ..Traits::default()
        };
        let lab = Lab::new(&[traits(), traits()]);
        let max_registration = Some(pick(&[4096, 50_000, 1 << 30]).into());
        exercise(
            &lab,
            &Options { queue_depth: Some(pick(&[1, 5, 1000])), max_registration, ..usual() },
            seed,
        );
    }
}

#[test]
fn ports_with_different_mtus_use_the_smaller() {
    let lab = Lab::new(&[Traits::default(), Traits { mtu: 3, ..Traits::default() }]);
    let mut ends = lab.ends("rc", &usual());
    round_trip(&mut ends, 1 << 20, 1 << 20, 1);
    assert!(lab.fabric().pairs.values().all(|pair| pair.attributes.path_mtu == 3));
}

#[test]
fn a_region_above_the_devices_limit_is_registered_in_chunks_or_not_at_all() {
    let lab = Lab::pair(Traits { max_mr_size: 1 << 20, lockable: 12 << 20, ..Traits::default() });
    let mut ends = lab.ends("rc", &usual());
    round_trip(&mut ends, (3 << 20) + 1, 2 << 20, 2);

    let bytes = vec![0; 13 << 20];
    let locked = lab.fabric().nics[0].locked;
    let error = ends.near_side.register(&memory(bytes.as_ptr(), bytes.len())).err().unwrap();
    assert_mentions(&error, &["13631488 bytes", &lab.name(0), "memlock limit"]);
    assert_eq!(lab.fabric().nics[0].locked, locked);
}

#[test]
fn blocks_above_the_message_limit_and_above_32_bits_are_split() {
    let lab = Lab::pair(Traits { driver: None, max_message: 1 << 31, ..Traits::default() });
    let mut ends = lab.ends("rc", &usual());
    // The model touches no byte of these.
    lab.fabric().dry = true;
    let huge = memory(4096 as *const u8, 5 << 30);
    let [local, remote] = [&ends.near_side, &ends.far_side].map(|side| Buffer {
        registration: side.register(&huge).unwrap().unwrap(),
        bytes: Vec::new(),
    });
    for (len, requests) in [(1 << 31, 1), ((1 << 31) + 1, 2), ((1 << 32) + 1, 3)] {
        for direction in [Write, Read] {
            lab.fabric().counts.requests = 0;
            ends.transfer(direction, &local, &remote, &whole(len)).unwrap();
            assert_eq!(lab.fabric().counts.requests, requests);
        }
    }
}

#[test]
fn a_hundred_thousand_slices_pass_through_a_queue_of_sixteen() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options { queue_depth: Some(16), ..usual() });
    assert!(lab.fabric().pairs.values().all(|pair| pair.capacity.max_send_wr == 16));
    let source = Buffer::new(&ends.near_side, pattern(100_000, 3));
    let target = Buffer::new(&ends.far_side, vec![0; 100_000]);
    let blocks: Vec<_> = (0..100_000).map(|at| Block::new(at, 99_999 - at, 1)).collect();
    ends.transfer(Write, &source, &target, &blocks).unwrap();
    assert!(target.bytes.iter().rev().eq(&source.bytes));
}

#[test]
fn posts_are_chained_gathered_and_seldom_signalled_and_leave_room_for_messages() {
    let lab = Lab::pair(Traits { driver: None, ..Traits::default() });
    let mut ends = lab.ends("rc", &usual());
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 1 << 20]));
    let blocks: Vec<_> = (0..4000).map(|at| Block::new((3999 - at) * 256, at * 256, 256)).collect();
    let key = ends.key(&target);
    let mut slices = Slices::new(&blocks, Position::default(), u64::MAX);
    lab.fabric().paused = true;
    assert!(ends.start(source.post(Write, &key), &mut slices));
    assert!(!ends.start(source.post(Write, &key), &mut slices), "a full queue pushes back");
    let counts = lab.fabric().counts;
    assert_eq!((slices.position().block, counts.requests), (480 * 4, 480));
    assert_eq!((counts.doorbells, counts.signalled), (8, 8));
    // SAFETY: there is no body.
    assert_eq!(unsafe { ends.near.send(b"heartbeat", &[]) }.unwrap(), 9);
    assert_eq!(lab.fabric().counts.inline, 1);
    assert_eq!(ends.near.poll().unwrap(), 0);
    lab.fabric().resume();
    assert_eq!(ends.near.poll().unwrap(), 1);
}

#[test]
fn no_receive_is_posted_when_either_end_has_notifications_off() {
    let lab = Lab::pair(Traits::default());
    let quiet = lab.provider("rc", 0, &Options { notifications: false, ..usual() });
    let other = lab.provider("rc", 1, &usual());
    let _links = [Ends::new(quiet.clone(), other.clone(), 0), Ends::new(other, quiet, 0)];
    assert_eq!(lab.fabric().counts.receives, 0);
}

#[test]
fn settings_reach_the_queue_pair() {
    let lab = Lab::pair(Traits::default());
    let options = Options {
        service_level: 5,
        traffic_class: 104,
        partition_key: Some(0x12),
        ack_timeout: 19,
        retry_count: 3,
        queue_pairs: Some(6),
        gid_index: Some(4),
        ..usual()
    };
    let side = lab.provider("rc", 1, &options);
    assert_eq!(side.lanes(), 6);
    let _ends = Ends::new(side.clone(), side, 0);
    let set = lab.fabric().pair(17).attributes;
    assert_eq!(
        (set.ah_attr.sl, set.ah_attr.grh.traffic_class, set.ah_attr.grh.sgid_index),
        (5, 104, 4)
    );
    assert_eq!((set.pkey_index, set.timeout, set.retry_cnt), (3, 19, 3));
}

#[test]
fn a_setting_that_contradicts_the_host_is_named() {
    let lab = Lab::pair(Traits::default());
    for (options, words) in [
        (Options { partition_key: Some(0x34), ..usual() }, "not in partition 0x0034"),
        (Options { partition_key: Some(0x8000), ..usual() }, "partition_key"),
        (Options { gid_index: Some(9), ..usual() }, "gid_index"),
        (Options { devices: Some("mlx5_0".into()), ..usual() }, "mlx5_0"),
    ] {
        let error = lab.open_all("rc", &options).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Setting, "{error}");
        assert_mentions(&error, &[words]);
    }
}

#[test]
fn a_host_without_usable_devices_says_which_part_is_missing() {
    let why = |nics: &[Traits]| Lab::new(nics).open_all("rc", &usual()).err().unwrap();
    assert_eq!(why(&[]).kind(), ErrorKind::Absent);
    let datagrams_only = why(&[Traits { connects: false, ..Traits::default() }]);
    assert_eq!(datagrams_only.kind(), ErrorKind::Absent);
    assert_mentions(&datagrams_only, &["no RC queue pairs"]);
    let no_provider = why(&[Traits { has_provider: false, ..Traits::default() }]);
    assert_eq!(no_provider.kind(), ErrorKind::Failed);
    assert_mentions(&no_provider, &["install ibverbs-providers"]);
    assert_mentions(&why(&[Traits { lockable: 0, ..Traits::default() }]), &["memlock limit"]);
}

#[test]
fn a_device_that_cannot_be_opened_is_left_out_unless_it_is_named() {
    let lab = Lab::new(&[Traits { has_provider: false, ..Traits::default() }, Traits::default()]);
    let ports = lab.open_all("rc", &usual()).unwrap().ports();
    assert_eq!(
        ports.iter().map(|port| &port.name).collect::<Vec<_>>(),
        [&format!("{}:1", lab.name(1))]
    );
    let both = Options { devices: Some(format!("{},{}", lab.name(0), lab.name(1))), ..usual() };
    assert_mentions(&lab.open_all("rc", &both).err().unwrap(), &[&lab.name(0)]);
}

#[test]
fn a_port_that_is_down_at_the_start_joins_later_with_its_regions() {
    let lab = Lab::pair(Traits::default());
    lab.set_active(1, false);
    let side = lab.open_all("rc", &usual()).unwrap();
    assert_eq!(side.ports().iter().map(|port| port.addresses.len()).collect::<Vec<_>>(), [1, 0]);
    let [source, target] = [pattern(5000, 4), vec![0; 5000]].map(|bytes| Buffer::new(&side, bytes));

    lab.set_active(1, true);
    let route = route_between(&*side, 0, &*side, 1);
    let mut ends = Ends::along(side.clone(), side, &route);
    ends.transfer(Write, &source, &target, &whole(5000)).unwrap();
    assert!(source.bytes == target.bytes);
}

#[test]
fn a_gid_that_moved_ends_its_links_and_is_found_again() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &usual());
    let route = route(&*ends.near_side, &*ends.far_side, 0);
    lab.move_gid(0, 11);
    lab.raise(0, sys::EVENT_GID_CHANGE);
    assert_mentions(&failure_of(&mut *ends.near), &["GID was removed or has moved"]);
    let mut ends = Ends::along(ends.near_side, ends.far_side, &route);
    assert!(ends.near.describe().contains("(GID 11, 192.0.2.1)"));
    round_trip(&mut ends, 5000, 5000, 5);
}

#[test]
fn an_idle_link_notices_its_port_or_device_failing_even_without_an_event() {
    for (event, words) in [
        (Some(sys::EVENT_PORT_ERR), "port went down"),
        (None, "port went down"),
        (Some(sys::EVENT_DEVICE_FATAL), "device has failed"),
    ] {
        let lab = Lab::pair(Traits::default());
        let mut ends = lab.ends("rc", &usual());
        lab.set_active(0, false);
        event.into_iter().for_each(|event| lab.raise(0, event));
        assert_mentions(&failure_of(&mut *ends.near), &[words]);
    }
}

#[test]
fn the_first_failure_is_told_in_words_and_not_the_flushes() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &usual());
    round_trip(&mut ends, 5000, 100, 6);
    lab.set_active(1, false);
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 9000]));
    let error = ends
        .transfer(Write, &source, &target, &crate::harness::scattered(&mut Random(6), 9000, 100))
        .unwrap_err();
    let names =
        format!("{}:1 (GID 3, 192.0.2.1) to {}:1 (GID 192.0.2.2)", lab.name(0), lab.name(1));
    assert_eq!(ends.near.describe(), names);
    assert_mentions(&error, &["stopped acknowledging", "worked before", "ack_timeout", "0x81"]);
}

#[test]
fn the_owner_of_a_closed_region_learns_why_its_link_ended() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &usual());
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 64]));
    let key = ends.key(&target);
    drop(target);
    ends.run(source.post(Read, &key), &whole(64)).unwrap_err();
    assert_mentions(&failure_of(&mut *ends.far), &["refused the peer's access"]);
}

#[test]
fn garbage_from_a_peer_is_an_error() {
    let lab = Lab::pair(Traits::default());
    for name in ["rc", "uc"] {
        let mut ends = lab.ends(name, &usual());
        let good = route(&*ends.far_side, &*ends.near_side, 0);
        let offer = ends.near_side.offer(&reversed(&good)).unwrap().1;
        let mut bad = [good.clone(), good.clone(), good.clone()];
        bad[0].local_port = 9;
        bad[1].local.bytes[15] = 77;
        bad[2].remote.class = "RoCE v1, IPv4".into();
        assert!(bad.iter().all(|route| ends.far_side.answer(route, &offer).is_err()));
        let mut cuts = (0..offer.len()).filter(|&len| len != as_first_release(&offer).len());
        assert!(cuts.all(|len| ends.far_side.answer(&good, &offer[..len]).is_err()));

        // Whatever still parses must not take this end beyond its own limits.
        let mut random = Random(7);
        for _ in 0..300 {
            let mut offer = offer.clone();
            let at = random.below(offer.len());
            offer[at] = random.number() as u8;
            if let Ok((mut link, _)) = ends.far_side.answer(&good, &offer) {
                // SAFETY: there is no body.
                let _ = unsafe { link.send(&[1; 50_000], &[]) };
            }
            let len = random.below(20);
            let _ = ends.near.import_key(&pattern(len, random.number()));
        }
    }
}
