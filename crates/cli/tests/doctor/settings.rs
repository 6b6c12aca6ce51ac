//! Settings that contradict a host.

use serde_json::json;

use crate::tree::Tree;
use crate::{Report, doctor, doctor_on, page};

fn with(host: &str, variables: &[(&str, &str)]) -> Report {
    Report::of(doctor_on(&Tree::recorded(host)).envs(variables.iter().copied()))
}

#[test]
fn a_gid_index_that_is_empty_is_an_error_that_gives_the_right_one() {
    for variable in [
        "FERRYWIRE_GID_INDEX",
        "NCCL_IB_GID_INDEX",
        "MC_GID_INDEX",
        "MORI_IB_GID_INDEX",
        "UCX_IB_GID_INDEX",
    ] {
        let report = with("pod-macvlan", &[(variable, "3")]);
        report.finds("error", &[variable, "empty slot", "index 7 on mlx5_0:1"], "unset");
        // Only ferrywire's own variable steers the engine.
        assert_eq!(report.0["ports"][0]["usable"], variable != "FERRYWIRE_GID_INDEX");
    }
}

#[test]
fn no_transport_is_promised_when_a_setting_stops_the_engine() {
    for setting in
        [("FERRYWIRE_GID_INDEX", "9"), ("FERRYWIRE_DEVICES", "mlx9"), ("FERRYWIRE_TIMEOUT", "x")]
    {
        let report = with("bond", &[setting]).0;
        assert!(report["within_host"].is_null() && report["between_hosts"].is_null(), "{report}");
    }
    assert_eq!(with("bond", &[("NCCL_IB_GID_INDEX", "9")]).0["between_hosts"], "rc");
}

#[test]
fn a_socket_directory_that_is_missing_is_an_error() {
    let report = Report::of(doctor().env("FERRYWIRE_SOCKET_DIR", "/no/such/place"));
    report.finds("error", &["FERRYWIRE_SOCKET_DIR", "/no/such/place"], "unset");
    assert!(report.0["within_host"].is_null());
}

#[test]
fn a_gid_index_that_differs_between_ports_is_found() {
    let variables = [("NCCL_IB_GID_INDEX", "1"), ("NCCL_IB_HCA", "mlx4_0,mlx5_0")];
    let message =
        ["differs between ports", "routable IPv4 on mlx4_0:1", "link-local IPv6 on mlx5_0:1"];
    with("mlx4-two-port-roce-v1", &variables).finds("warning", &message, "unset NCCL_IB_GID_INDEX");
}

#[test]
fn a_gid_index_is_obeyed_but_warned_of_if_a_better_one_exists() {
    let report = with("bond", &[("FERRYWIRE_GID_INDEX", "1")]);
    assert_eq!(report.0["ports"][0]["gid_index"], 1);
    report.finds("warning", &["link-local", "index 3"], "unset FERRYWIRE_GID_INDEX");
    with("pod-foreign-gid", &[("NCCL_IB_GID_INDEX", "3")]).finds(
        "warning",
        &["another namespace"],
        "unset",
    );
}

#[test]
fn settings_that_suit_the_host_raise_nothing() {
    for index in ["3", "0x3", "-1", ""] {
        let variables =
            [("NCCL_IB_GID_INDEX", index), ("NCCL_IB_HCA", "mlx5"), ("NCCL_IB_TC", "106")];
        assert_eq!(with("bond", &variables).troubles(), [""; 0]);
    }
    let on_infiniband = with("twelve-devices-mixed", &[("NCCL_IB_GID_INDEX", "3")]);
    assert_eq!(on_infiniband.troubles(), [""; 0]);
    on_infiniband.finds("note", &["is ignored"], "unset");
}

#[test]
fn a_device_that_does_not_exist_is_an_error_that_lists_those_that_do() {
    for variable in [
        "FERRYWIRE_DEVICES",
        "NCCL_IB_HCA",
        "MC_FILTER_NIC",
        "MORI_RDMA_DEVICES",
        "UCX_NET_DEVICES",
        "ROCSHMEM_HCA_LIST",
    ] {
        let report = with("bnxt-ipv6-only", &[(variable, "rdma0,rdma1")]);
        report.finds("error", &["rdma0,rdma1", "this host has bnxt_re0"], variable);
    }
    with("bond", &[("FERRYWIRE_DEVICES", "^mlx5_9")]).finds(
        "warning",
        &["excludes mlx5_9"],
        "unset",
    );
    with("twelve-devices-mixed", &[("NCCL_IB_HCA", "mlx5_2")]).finds(
        "error",
        &["are down"],
        "unset",
    );
}

#[test]
fn each_list_is_shown_with_what_it_selects_and_where_it_applies() {
    let tree = Tree::recorded("twelve-devices-mixed");
    let report = Report::of(doctor_on(&tree).env("NCCL_IB_HCA", "mlx5_1"));
    assert_eq!(report.0["lists"][0]["selects"], json!(["mlx5_1:1", "mlx5_10:1", "mlx5_11:1"]));
    report.finds("warning", &["also matches mlx5_10, mlx5_11", "=mlx5_1"], "NCCL_IB_HCA");
    report.finds("warning", &["NCCL_IB_HCA mixes link layers"], "NCCL_IB_HCA");
    report.finds("note", &["no effect on KV-cache transfers"], "FERRYWIRE_DEVICES=mlx5_1,mlx5_10");
    assert_eq!(report.list("ports").iter().filter(|port| port["selected"] == true).count(), 8);

    let every = (0..12).map(|number| format!("mlx5_{number}:1")).collect::<Vec<_>>().join(",");
    let page = page(doctor_on(&tree).env("NCCL_IB_HCA", every).output().unwrap());
    assert!(page.contains("Device lists") && page.contains("NCCL plugin"), "{page}");
}

#[test]
fn the_devices_flag_takes_exact_names_and_outranks_its_variable() {
    let tree = Tree::recorded("twelve-devices-mixed");
    let report =
        Report::of(doctor_on(&tree).args(["--devices", "mlx5_1"]).env("FERRYWIRE_DEVICES", "x"));
    let selected = report.list("ports").iter().filter(|port| port["selected"] == true);
    assert_eq!(selected.map(|port| &port["device"]).collect::<Vec<_>>(), ["mlx5_1"]);
}

#[test]
fn a_bad_value_is_a_finding_and_the_ports_are_still_shown() {
    for (variable, value) in [
        ("FERRYWIRE_TIMEOUT", "soon"),
        ("FERRYWIRE_GID_INDEX", "three"),
        ("FERRYWIRE_TRANSPORTS", "rdma"),
        ("FERRYWIRE_DEVICES", "a;b"),
        ("NCCL_IB_SL", "16"),
        ("NCCL_IB_GID_INDEX", "three"),
    ] {
        let report = with("bond", &[(variable, value)]);
        report.finds("error", &[variable, value], "unset");
        assert_eq!(report.0["ports"][0]["gid_index"], 3);
    }
}

#[test]
fn a_misspelt_variable_is_found() {
    let report = with("bond", &[("FERRYWIRE_DEVICE", "mlx5_0"), ("FERRYWIRE_LOG", "off")]);
    report.finds("warning", &["FERRYWIRE_DEVICE is no setting"], "FERRYWIRE_DEVICES");
    assert_eq!(report.troubles().len(), 1);
}

#[test]
fn a_transport_that_is_asked_for_must_work() {
    with("pod-no-gids", &[("FERRYWIRE_TRANSPORTS", "rc")]).finds(
        "error",
        &["rc cannot"],
        "TRANSPORTS",
    );
    with("efa", &[("FERRYWIRE_TRANSPORTS", "rc,tcp")]).finds(
        "warning",
        &["need libfabric"],
        "TRANSPORTS",
    );
    assert_eq!(with("pod-no-gids", &[("FERRYWIRE_TRANSPORTS", "shm,tcp")]).troubles(), [""; 0]);
}

#[test]
fn a_partition_index_that_is_empty_is_found() {
    let tree = Tree::recorded("infiniband-down-and-roce");
    let report = |key| {
        tree.write_port("mlx5_0", "pkeys/1", key);
        Report::of(doctor_on(&tree).args(["--devices", "mlx5_0"]).env("NCCL_IB_PKEY", "1"))
    };
    report("0x0000").finds("error", &["NCCL_IB_PKEY=1", "mlx5_0:1"], "pkeys");
    assert_eq!(report("0x8001").troubles(), [""; 0]);
}

#[test]
fn rdma_that_is_switched_off_for_nccl_is_found() {
    with("bond", &[("NCCL_IB_DISABLE", "1")]).finds("warning", &["keeps NCCL on TCP"], "unset");
}

#[test]
fn a_missing_interface_is_found_in_nccls_own_file() {
    let tree = Tree::empty();
    tree.write("nccl.conf", "# for the old cluster\nNCCL_SOCKET_IFNAME=gone0");
    let report = Report::of(doctor().env("NCCL_CONF_FILE", tree.path().join("nccl.conf")));
    report.finds("error", &["gone0", "selects no running interface", "lo"], "NCCL_SOCKET_IFNAME");
}

#[test]
fn nccl_s_file_is_read_as_nccl_reads_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, b"# r\xe9seau\nNCCL_IB_TC=106 # lossless\nNCCL_IB_TC=999\n").unwrap();
    let report = with("bond", &[("NCCL_CONF_FILE", path)]);
    assert_eq!(report.troubles(), [""; 0]);
    let class = report.list("variables").iter().find(|it| it["name"] == "NCCL_IB_TC").unwrap();
    assert_eq!(class["value"], "106");
}

#[test]
fn what_would_stop_the_plugin_is_an_error() {
    for (name, value) in [("NCCL_IB_GID_INDEX", "auto"), ("NCCL_IB_TIMEOUT", "long")] {
        with("bond", &[(name, value)]).finds("error", &[name, value], name);
    }
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let tree = Tree::recorded("bond");
    let list = "mlx5\x1b[2J\u{9b}";
    for flags in [&[][..], &["--json"]] {
        let output = doctor_on(&tree).env("NCCL_IB_HCA", list).args(flags).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\u{9b}']), "{text:?}");
    }
}
