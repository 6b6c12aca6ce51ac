//! Recorded hosts, and the findings that changing their trees provokes.

use ferrywire_test_gpu::Driver;
use serde_json::json;

use crate::tree::{Tree, expectations, recorded_hosts};
use crate::{Report, doctor, doctor_on, doctor_under, page, text};

fn report(name: &str) -> Report {
    Report::of(&mut doctor_on(&Tree::recorded(name)))
}

#[test]
fn every_recorded_host_gets_its_expected_answer() {
    for (name, record) in recorded_hosts() {
        let tree = Tree::recorded(&name);
        let report = Report::of(&mut doctor_on(&tree));
        let ports = report.list("ports");
        let expected = expectations(&record);
        assert_eq!(ports.len(), expected.len(), "{name}");
        let page = page(doctor_on(&tree).output().unwrap());
        for (device, number, expect) in expected {
            let port =
                ports.iter().find(|it| it["device"] == device && it["port"] == number).unwrap();
            assert_eq!(port["usable"], expect["usable"], "{name} {device}");
            assert_eq!(port["gid_index"], expect["gid_index"], "{name} {device}");
            assert!(
                !text(&port["reason"]).is_empty() && page.contains(&format!("{device}:{number}"))
            );
        }
        let (trouble, transport) = match name.as_str() {
            "connectx-only-v1-worked" => (Some("warning: Several NICs in one subnet"), "rc"),
            "infiniband-down-and-roce" => (Some("warning: Port down"), "rc"),
            "ipv4-link-local" => (Some("warning: Only link-local"), "rc"),
            "pod-no-gids" => (Some("error: No GID"), "tcp"),
            "efa" => (None, "libfabric"),
            "erdma-iwarp" => (Some("warning: The ports are iWARP"), "tcp"),
            _ => (None, "rc"),
        };
        let troubles = report.troubles();
        assert_eq!(troubles.len(), trouble.iter().len(), "{name}: {troubles:?}");
        assert!(troubles.concat().starts_with(trouble.unwrap_or("")), "{name}: {troubles:?}");
        assert_eq!(report.0["between_hosts"], transport, "{name}");
    }
}

#[test]
fn the_page_for_a_bond_reads_as_it_should() {
    let page = page(doctor_on(&Tree::recorded("bond")).output().unwrap());
    let start = "\
Ports
  PORT           STATE   NETWORK  Gb/s  MTU   NUMA  GID  USED
  mlx5_bond_0:1  active  RoCE     200   1024  0     3    yes
    192.0.2.10: RoCE v2, routable IPv4 on bond0; index 1 is link-local IPv6
";
    assert!(page.starts_with(start), "{page}");
    assert!(
        page.ends_with("Healthy: ferrywire uses shm on this host and rc to others.\n"),
        "{page}"
    );
}

#[test]
fn a_host_with_no_rdma_is_healthy_and_told_what_it_will_use() {
    let tree = Tree::empty();
    assert!(Report::of(&mut doctor_on(&tree)).list("findings").is_empty());
    let page = page(doctor_on(&tree).output().unwrap());
    assert!(page.contains("Healthy: ferrywire uses shm on this host and tcp to others."), "{page}");
}

#[test]
fn this_host_has_a_verdict_on_every_transport() {
    let report = Report::of(&mut doctor());
    let transports = report.list("transports");
    assert_eq!(transports.len(), ferrywire_transport::NAMES.len());
    assert!(transports.iter().all(|it| it["works"] == true || !text(&it["reason"]).is_empty()));
    assert_eq!(report.0["within_host"], "shm");
    assert!(page(doctor().output().unwrap()).contains("Transports"));
}

#[test]
fn a_port_that_is_down_is_an_error_only_when_it_is_needed() {
    report("twelve-devices-mixed").finds(
        "note",
        &["Port down", "mlx5_2:1, mlx5_8:1"],
        "ip link set",
    );
    let tree = Tree::recorded("infiniband-down-and-roce");
    Report::of(&mut doctor_on(&tree)).finds(
        "warning",
        &["DOWN, Disabled", "mlx5_1:1"],
        "ibportstate",
    );
    Report::of(doctor_on(&tree).args(["--devices", "mlx5_1"])).finds(
        "error",
        &["Port down"],
        "cable",
    );
    tree.write_port("mlx5_1", "state", "2: INIT");
    tree.write_port("mlx5_1", "phys_state", "5: LinkUp");
    Report::of(&mut doctor_on(&tree)).finds("warning", &["INIT"], "opensm");
}

#[test]
fn missing_and_weak_gids_are_found() {
    report("pod-no-gids").finds("error", &["No GID", "mlx5_0:1, mlx5_1:1"], "hostNetwork");
    report("ipv4-link-local").finds("warning", &["link-local", "rocep1s0f1:1"], "dev enp1s0f1np1");
    let tree = Tree::recorded("mlx4-two-port-roce-v1");
    let report = Report::of(doctor_on(&tree).args(["--devices", "mlx4_0"]));
    report.finds("warning", &["Only RoCE v1", "mlx4_0:1, mlx4_0:2"], "RoCE v2");

    let tree = Tree::recorded("bond");
    let interfaces = tree.path().join("class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs");
    std::fs::remove_dir_all(interfaces).unwrap();
    Report::of(&mut doctor_on(&tree)).finds("warning", &["another network namespace"], "interface");
}

#[test]
fn mixed_link_layers_and_slower_ports_are_found() {
    let tree = Tree::recorded("twelve-devices-mixed");
    let mixed = ["Mixed link layers", "Ethernet (RoCE) on mlx5_1:1", "Only InfiniBand is used"];
    Report::of(&mut doctor_on(&tree)).finds("note", &mixed, "FERRYWIRE_DEVICES");
    let both = Report::of(doctor_on(&tree).args(["--devices", "mlx5_0,mlx5_1"]));
    both.finds("warning", &mixed[..2], "FERRYWIRE_DEVICES");
    tree.write_port("mlx5_4", "rate", "200 Gb/sec (2X NDR)");
    Report::of(&mut doctor_on(&tree)).finds("note", &["slower", "200 Gb/s on mlx5_4:1"], "cable");
}

#[test]
fn differing_mtus_are_found() {
    let tree = Tree::recorded("ionic-dual-stack");
    tree.write("class/net/benic6/mtu", "9000");
    let mtus = ["MTUs differ", "1024 on ionic_0:1, ionic_2:1", "4096 on ionic_1:1"];
    Report::of(&mut doctor_on(&tree)).finds("warning", &mtus, "mtu 9000");
}

#[test]
fn several_nics_in_one_subnet_are_found() {
    let subnet = ["one subnet", "192.0.2.0/26", "mlx5_0:1, mlx5_1:1"];
    report("connectx-only-v1-worked").finds("warning", &subnet, "arp_ignore=1");
}

#[test]
fn a_copied_tree_notes_this_shells_memlock_limit_and_what_it_cannot_check() {
    let tree = Tree::recorded("bond");
    let report =
        Report::of(doctor_under(&["prlimit", "--memlock=65536"]).arg("--sysfs").arg(tree.path()));
    report.finds("note", &["memlock limit in this shell is 64 KiB"], "ulimit -l unlimited");
    report.finds("note", &["copied tree", "/dev/infiniband"], "where the job runs");
}

#[test]
fn each_gpu_is_given_its_nearest_nic_and_its_routes() {
    let tree = Tree::recorded("pod-macvlan");
    let switch = "pci0000:00/0000:00:01.0/0000:01:00.0";
    tree.place_nic("mlx5_2", &format!("{switch}/0000:02:01.0/0000:1c:00.0"), "0");
    tree.add_pci(&format!("{switch}/0000:02:00.0/0000:1b:00.0"), "0");
    tree.write("bus/pci/devices/0000:1b:00.0/vendor", "0x10de");
    tree.write("bus/pci/devices/0000:1b:00.0/class", "0x030200");
    let report = Report::of(&mut doctor_on(&tree));
    assert_eq!(report.0["gpus"][0]["ports"], json!(["mlx5_2:1"]));
    report.finds("note", &["No peer-memory module", "dma-buf"], "modprobe nvidia-peermem");

    tree.write("module/nvidia_peermem/version", "1.0");
    let page = page(doctor_on(&tree).output().unwrap());
    assert!(page.contains("uses mlx5_2:1 (same PCIe switch)"), "{page}");
    assert!(page.contains("peer memory: nvidia_peermem") && !page.contains("modprobe"), "{page}");
}

#[test]
fn the_gpus_of_an_installed_driver_are_listed() {
    let report = Report::of(Driver::Hip.install(&mut doctor()));
    let is_second = |gpu: &&serde_json::Value| gpu["name"] == "HIP GPU 1 (Test GPU B)";
    assert_eq!(report.list("gpus").iter().find(is_second).unwrap()["pci_address"], "0000:9b:00.0");
}

#[test]
fn a_gpu_driver_that_does_not_start_is_found() {
    let report = Report::of(Driver::Cuda.install(&mut doctor()).env("TEST_GPU_START", "0"));
    report.finds("warning", &["CUDA: initialising the driver"], "nvidia-smi");
}

#[test]
fn a_wrong_call_exits_with_2_and_says_why() {
    let tree = Tree::recorded("bond");
    let inside = tree.path().join("class");
    for (arguments, why) in [
        (&["--sysfs", "/no/such/folder"][..], "No such file"),
        (&["--sysfs", inside.to_str().unwrap()], "stands for /sys"),
        (&["--devices", "mlx5_0 mlx5_1"], "a list looks like"),
        (&["--listen", "a:1", "--connect", "b:1"], "cannot be used with"),
        (&["--connect", "host:port"], "not an address"),
    ] {
        let output = doctor().args(arguments).arg("--json").output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{arguments:?}");
        assert!(String::from_utf8(output.stderr).unwrap().contains(why), "{arguments:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = doctor_on(&Tree::recorded("bond")).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
