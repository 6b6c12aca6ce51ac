//! Device lists as people type them, each in its owner's grammar.

use std::sync::LazyLock;

use ferrywire_host::lists::{self, Resolved};
use ferrywire_host::{DeviceList, Host, Interface, Result, Subnet};
use proptest::prelude::*;

use crate::assert_says;
use crate::tree::Tree;

/// `mlx5_0` to `mlx5_11`, of which 2 and 8 are down.
static TWELVE: LazyLock<Host> = LazyLock::new(|| Tree::recorded("twelve-devices-mixed").host());

fn host_with(devices: &[&str]) -> Host {
    let tree = Tree::empty();
    devices.iter().for_each(|device| tree.write_port(device, "state", "4: ACTIVE"));
    tree.host()
}

/// Checks the exact list, and that there is one warning with all of `warning`, or none.
#[track_caller]
fn assert_reads(resolved: Result<Resolved>, devices: &str, warning: &[&str]) {
    let resolved = resolved.unwrap();
    assert_eq!(resolved.devices.to_string(), devices);
    assert_eq!(
        resolved.warnings.len(),
        usize::from(!warning.is_empty()),
        "{:?}",
        resolved.warnings
    );
    assert_says(resolved.warnings.concat(), warning);
}

#[test]
fn nccl_names_are_prefixes_on_any_port() {
    let host = host_with(&["mlx5_0", "mlx5_1", "mlx5_2", "bnxt_re0"]);
    assert_reads(lists::nccl("mlx5_0,mlx5_1", &host), "mlx5_0,mlx5_1", &[]);
    assert_reads(lists::nccl("mlx5", &host), "mlx5_0,mlx5_1,mlx5_2", &[]);
}

#[test]
fn nccl_takes_a_port_and_passes_over_rail_and_plane() {
    let host = Tree::recorded("mlx4-two-port-roce-v1").host();
    assert_reads(lists::nccl("mlx4_0:2,mlx5_0:1", &host), "mlx4_0:2,mlx5_0:1", &[]);
    assert_reads(lists::nccl("mlx4_0:2:0:1,mlx5_0::1", &host), "mlx4_0:2,mlx5_0", &[]);
    assert_says(lists::nccl("mlx4_0:one", &host).unwrap_err(), &["mlx4_0:one", "number"]);
}

#[test]
fn a_full_nccl_name_that_catches_longer_ones_is_warned_of() {
    let warning = ["also matches mlx5_10, mlx5_11", "write =mlx5_1"];
    assert_reads(lists::nccl("mlx5_1", &TWELVE), "mlx5_1,mlx5_10,mlx5_11", &warning);
    assert_reads(lists::nccl("mlx5_1:1", &TWELVE), "mlx5_1:1,mlx5_10:1,mlx5_11:1", &warning);
    assert_reads(lists::mori("mlx5_1", &TWELVE), "mlx5_1", &[]);
    assert!(!DeviceList::parse("mlx5_1").unwrap().allows("mlx5_10", 1));
}

#[test]
fn a_leading_equals_sign_makes_nccl_names_exact() {
    assert_reads(lists::nccl("=mlx5_1:1", &TWELVE), "mlx5_1:1", &[]);
}

#[test]
fn a_caret_excludes_the_whole_list() {
    assert_reads(lists::nccl("^mlx5_3,mlx5_4", &TWELVE), "^mlx5_3,mlx5_4", &[]);
    assert_reads(lists::nccl("^=mlx5_1,mlx5_5,mlx5_6", &TWELVE), "^mlx5_1,mlx5_5,mlx5_6", &[]);
    assert_reads(lists::mori("^mlx5_3,mlx5_4", &TWELVE), "^mlx5_3,mlx5_4", &[]);
    assert_says(lists::nccl("^mlx5", &TWELVE).unwrap_err(), &["leaves out every device"]);
}

#[test]
fn repeated_nccl_signs_are_warned_of_with_the_right_spelling() {
    let host = host_with(&["mlx5_0", "mlx5_8", "mlx5_14"]);
    let warning = ["once only", "write ^=mlx5_8,mlx5_14"];
    assert_reads(lists::nccl("^=mlx5_8,^=mlx5_14", &host), "^mlx5_8", &warning);
}

#[test]
fn an_empty_item_never_matches_everything() {
    assert_reads(lists::nccl("mlx5_0,mlx5_3,", &TWELVE), "mlx5_0,mlx5_3", &[]);
    assert_reads(lists::nccl("mlx5_0,:1", &TWELVE), "mlx5_0", &[]);
    assert_eq!(DeviceList::parse(",mlx5_0,,mlx5_1,").unwrap().to_string(), "mlx5_0,mlx5_1");
}

#[test]
fn spaces_are_trimmed_except_by_nccl() {
    let host = host_with(&["ib0", "ib1"]);
    assert_reads(lists::device_name("ib0, ib1", &host), "ib0,ib1", &[]);
    assert_reads(lists::nccl("ib0, ib1", &host), "ib0", &["does not trim", "write ib0,ib1"]);
}

#[test]
fn mooncake_names_are_exact_and_none_means_all() {
    let host = host_with(&["ibp12s0", "ibp12s0f1", "ibp75s0"]);
    assert_reads(lists::device_name("ibp12s0,ibp75s0", &host), "ibp12s0,ibp75s0", &[]);
    assert_reads(lists::device_name("", &host), "", &[]);
}

#[test]
fn mooncakes_allow_list_outranks_its_exclusions() {
    let host = host_with(&["mlx5_bond_0", "mlx5_bond_1", "mlx5_bond_2"]);
    let both = lists::mooncake_filter(" mlx5_bond_0 ,,mlx5_bond_1", "mlx5_bond_0", &host);
    assert_reads(both, "mlx5_bond_0,mlx5_bond_1", &["no effect"]);
    assert_reads(lists::mooncake_filter("", "mlx5_bond_0", &host), "^mlx5_bond_0", &[]);
}

#[test]
fn semicolons_separate_the_lists_of_local_pes() {
    let read = |pe| lists::rocshmem("mlx5_0,mlx5_1;mlx5_2,mlx5_3", pe, &TWELVE);
    assert_reads(read(Some(0)), "mlx5_0,mlx5_1", &[]);
    assert_reads(read(Some(1)), "mlx5_2,mlx5_3", &[]);
    assert_reads(read(Some(2)), "mlx5_0,mlx5_1", &[]);
    assert_reads(read(None), "mlx5_0,mlx5_1,mlx5_2,mlx5_3", &[]);
    assert_reads(lists::rocshmem("^mlx5_1,mlx5_6", Some(3), &TWELVE), "^mlx5_1,mlx5_6", &[]);
}

#[test]
fn a_repeated_name_is_one_device() {
    assert_reads(lists::device_name("mlx5_3,mlx5_3", &TWELVE), "mlx5_3", &[]);
}

#[test]
fn the_rows_of_a_map_are_merged_and_that_is_said() {
    let alike = r#"{"0":"mlx5_0,mlx5_1","1":"mlx5_0, mlx5_1"}"#;
    assert_reads(lists::device_name(alike, &TWELVE), "mlx5_0,mlx5_1", &[]);
    let apart = r#"{"0":"mlx5_0","1":"mlx5_3"}"#;
    assert_reads(lists::device_name(apart, &TWELVE), "mlx5_0,mlx5_3", &["merged", "mlx5_0,mlx5_3"]);
}

#[test]
fn a_map_is_read_as_people_type_it() {
    for map in [
        r#"{"0": "mlx5_0", "10": "mlx5_3",}"#,
        r#"{0: "mlx5_0", 10:"mlx5_3"}"#,
        "{0: 'mlx5_0,', 10: ' mlx5_3'}",
        "'{\"0\": \"mlx5_0\", // the first\r\n \"10\": \"mlx5_3\"}'",
        "{'cpu:0': [['mlx5_0',], []], /* far */ 'cpu:1': [['mlx5_3'], ['mlx5_4']],}",
    ] {
        assert_reads(lists::device_name(map, &TWELVE), "mlx5_0,mlx5_3", &["merged"]);
    }
}

#[test]
fn a_maps_error_is_that_of_the_grammar_that_was_meant() {
    for (map, cause, grammar) in [
        (r#"{"0": "mlx5_0" "1": "mlx5_3"}"#, "comma", "by GPU"),
        (r#"{"0": "mlx5_0""#, "line 1", "by GPU"),
        (r#"{"0": ["mlx5_0"]}"#, "GPU 0 has [", "by GPU"),
        (r#"{"gpu0": "mlx5_0"}"#, "\"gpu0\" is no GPU", "by GPU"),
        (r#"{"0": "mlx9"}"#, "\"mlx9\" matches no device", "this host has"),
        (r#"{"cpu:0": [["mlx5_0"] []]}"#, "comma", "NIC matrix"),
        (r#"{"cpu:0": ["mlx5_0"]}"#, "two lists", "NIC matrix"),
        ("{}", "names no device", ""),
    ] {
        assert_says(lists::device_name(map, &TWELVE).unwrap_err(), &[cause, grammar]);
    }
    lists::device_name(&format!("{{0: {}", "[".repeat(100_000)), &TWELVE).unwrap_err();
}

#[test]
fn a_map_may_be_in_a_file_that_must_exist() {
    for name in ["nics.json", "NICS.JSON"] {
        let tree = Tree::empty();
        let file = tree.path().join(name).to_str().unwrap().to_owned();
        assert_says(lists::device_name(&file, &TWELVE).unwrap_err(), &["cannot read", &file]);
        for mark in ["", "\u{feff}"] {
            tree.write(name, &format!("{mark}{{\r\n\"0\": \"mlx5_4\"}}"));
            assert_reads(lists::device_name(&file, &TWELVE), "mlx5_4", &[]);
        }
    }
}

#[test]
fn mooncakes_matrix_falls_back_only_when_no_preferred_nic_works() {
    let read = |matrix| lists::device_name(matrix, &TWELVE);
    assert_reads(read(r#"{"cpu:0":[["mlx5_0"],["mlx5_1"]]}"#), "mlx5_0", &[]);
    assert_reads(read(r#"{"cuda:0":[["mlx5_2"],["mlx5_3"]]}"#), "mlx5_2,mlx5_3", &[]);
}

#[test]
fn names_are_opaque() {
    let host = host_with(&["mlx5_0", "mlx5_00", "mlx5_01", "roce_rail1"]);
    assert_reads(
        lists::mori("mlx5_00,mlx5_01,roce_rail1", &host),
        "mlx5_00,mlx5_01,roce_rail1",
        &[],
    );
    assert!(!DeviceList::parse("mlx5_00").unwrap().allows("mlx5_0", 1));
    assert_reads(lists::mori("mlx5_0,mlx5_1", &host), "mlx5_0", &["\"mlx5_1\" matches no device"]);
}

#[test]
fn ucx_takes_devices_with_or_without_a_port() {
    assert_reads(lists::ucx("mlx5_0:1,mlx5_1:1", &TWELVE), "mlx5_0:1,mlx5_1:1", &[]);
    assert_reads(lists::ucx("mlx5_0,mlx5_1", &TWELVE), "mlx5_0,mlx5_1", &[]);
    assert_reads(lists::ucx("all", &TWELVE), "", &[]);
}

#[test]
fn an_interface_in_ucxs_list_means_tcp() {
    let tree = Tree::recorded("bond");
    assert_reads(lists::ucx("mlx5_bond_0:1", &tree.host()), "mlx5_bond_0:1", &[]);
    let resolved = lists::ucx("bond0", &tree.host());
    assert_eq!(resolved.as_ref().unwrap().interfaces, ["bond0"]);
    assert_reads(resolved, "", &["means TCP", "mlx5_bond_0:1"]);
}

#[test]
fn a_list_that_matches_nothing_is_an_error_that_lists_the_devices() {
    let host = host_with(&["bnxt_re0"]);
    let list = "rdma0,rdma1";
    for result in [
        lists::nccl(list, &host),
        lists::device_name(list, &host),
        lists::mooncake_filter(list, "", &host),
        lists::mori(list, &host),
        lists::rocshmem(list, None, &host),
        lists::ucx(list, &host),
    ] {
        assert_says(result.unwrap_err(), &[list, "this host has bnxt_re0"]);
    }
}

#[test]
fn one_pair_of_outer_quotes_is_stripped() {
    assert_reads(lists::nccl("\"mlx5_0,mlx5_3\"", &TWELVE), "mlx5_0,mlx5_3", &["quotes"]);
    assert_eq!(DeviceList::parse("'mlx5_0,mlx5_1'\r\n").unwrap().to_string(), "mlx5_0,mlx5_1");
}

#[test]
fn a_malformed_list_is_refused_with_an_example() {
    for list in ["mlx5_0 mlx5_1", "mlx5_0;mlx5_1", "mlx5_0,^mlx5_1", "\"mlx5_0", "[mlx5_0]", ":1"] {
        assert_says(DeviceList::parse(list).unwrap_err(), &["a list looks like"]);
    }
    for list in ["mlx5_0:0", "mlx5_0:256", "mlx5_0:", "mlx5_0:1:1"] {
        assert_says(DeviceList::parse(list).unwrap_err(), &["from 1 to 255"]);
    }
}

#[test]
fn nccl_interfaces_follow_its_signs_and_its_automatic_order() {
    let pick = |text, names: &[&str]| {
        let interface = |name: &&str| Interface {
            name: name.to_string(),
            running: *name != "eth9",
            addresses: vec![Subnet { address: [192, 0, 2, 1].into(), prefix: 24 }],
            ..Interface::default()
        };
        let found = lists::nccl_interfaces(text, &names.iter().map(interface).collect::<Vec<_>>());
        found.map(|found| found.into_iter().map(|i| i.name).collect::<Vec<_>>().join(" "))
    };
    let all = ["lo", "docker0", "eth1", "eth10", "eth9", "ib0"];
    assert_eq!(pick("eth", &all).unwrap(), "eth1 eth10");
    assert_eq!(pick("=eth1", &all).unwrap(), "eth1");
    assert_eq!(pick("^docker,lo", &all).unwrap(), "eth1 eth10 ib0");
    assert_says(pick("eth9", &all).unwrap_err(), &["eth9", "lo, docker0, eth1"]);
    assert_eq!(pick("", &all).unwrap(), "ib0");
    assert_eq!(pick("e", &all[..3]).unwrap(), "eth1");
    assert_eq!(pick("", &all[..2]).unwrap(), "docker0");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_is_typed_resolves_to_a_list_that_reads_back_alike(
        text in r#"(mlx5_|mlx5_1|mlx5_3|[012,,:;^= "'{}\[\]é]){0,8}"#,
    ) {
        let host = &*TWELVE;
        let resolved = [
            lists::nccl(&text, host),
            lists::device_name(&text, host),
            lists::mooncake_filter("", &text, host),
            lists::rocshmem(&text, Some(1), host),
            lists::ucx(&text, host),
        ];
        for Resolved { devices, .. } in resolved.into_iter().flatten() {
            prop_assert_eq!(devices.check(host), Ok(()));
            prop_assert_eq!(DeviceList::parse(&devices.to_string()), Ok(devices));
        }
    }
}
