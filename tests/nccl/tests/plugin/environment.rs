//! What the plugin makes of its variables and of the host's devices.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use crate::{Job, Report};

const INVALID_USAGE: &str = "init: 5\n";

/// A sysfs tree: a card with two functions, a second card, and a third whose port is down.
fn sysfs() -> TempDir {
    sysfs_of(&[
        ("mlx5_0", "0000:1b:00.0", 1, "4: ACTIVE", 400),
        ("mlx5_1", "0000:1b:00.1", 1, "4: ACTIVE", 400),
        ("mlx5_10", "0000:9b:00.0", 2, "4: ACTIVE", 400),
        ("mlx5_2", "0000:3c:00.0", 3, "1: DOWN", 400),
    ])
}

/// Each port's name, PCI address, card, state and gigabits a second.
fn sysfs_of(ports: &[(&str, &str, u8, &str, u16)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for &(name, pci, card, state, speed) in ports {
        let device = root.path().join("class/infiniband").join(name);
        for (file, text) in [
            ("sys_image_guid", format!("b83f:d203:0000:000{card}").as_str()),
            ("ports/1/state", state),
            ("ports/1/link_layer", "InfiniBand"),
            ("ports/1/rate", &format!("{speed} Gb/sec (4X NDR)")),
            ("ports/1/gids/0", "fe80:0000:0000:0000:b83f:d203:0000:0001"),
        ] {
            fs::create_dir_all(device.join(file).parent().unwrap()).unwrap();
            fs::write(device.join(file), format!("{text}\n")).unwrap();
        }
        let function = root.path().join("devices/pci0000:00").join(pci);
        fs::create_dir_all(&function).unwrap();
        let driver = if name.starts_with("mlx5") { "mlx5_core" } else { "other" };
        symlink(driver, function.join("driver")).unwrap();
        symlink(function, device.join("device")).unwrap();
    }
    root
}

fn describe(root: &TempDir, table: &str, variables: &[(&str, &str)]) -> Report {
    let job = Job::over("auto").ranks(1).env("FERRYWIRE_SYSFS", root.path());
    variables.iter().fold(job, |job, (name, value)| job.env(name, value)).run(table, "describe")
}

fn names(report: &Report) -> Vec<&str> {
    report.out.lines().filter_map(|line| line.strip_prefix("device ")?.split(' ').next()).collect()
}

#[test]
fn properties_are_the_ports_own() {
    let root = sysfs();
    let pci = root.path().canonicalize().unwrap().join("devices/pci0000:00");
    let pci = pci.display();
    let expected = format!(
        "init: 0\n\
         device mlx5_0 port 1 speed 400000 guid 0100000003d23fb8 rail 4 plane 2 pci {pci}/0000:1b:00.0\n\
         device mlx5_1 port 2 speed 400000 guid 0100000003d23fb8 rail -1 plane -1 pci {pci}/0000:1b:00.1\n\
         device mlx5_10 port 1 speed 400000 guid 0200000003d23fb8 rail 7 plane -1 pci {pci}/0000:9b:00.0\n\
         passed v12 describe\n"
    );
    let hca = [("NCCL_IB_HCA", "=mlx5_0:1:4:2,mlx5_1,mlx5_10::7")];
    assert_eq!(describe(&root, "v12", &hca).out, expected);
}

#[test]
fn devices_are_chosen_as_nccl_chooses_them() {
    let root = sysfs();
    for (table, variables, expected) in [
        ("v12", &[][..], &["mlx5_0", "mlx5_1", "mlx5_10"][..]),
        ("v6", &[("NCCL_IB_HCA", "mlx5_1")], &["mlx5_1", "mlx5_10"]),
        ("v12", &[("NCCL_IB_HCA", "=mlx5_1:1")], &["mlx5_1"]),
        ("v12", &[("NCCL_IB_HCA", "^=mlx5_1")], &["mlx5_0", "mlx5_10"]),
        ("v12", &[("NCCL_IB_HCA", "^mlx5_0,mlx5_1")], &["lo"]),
        ("v12", &[("NCCL_IB_DISABLE", "1"), ("FERRYWIRE_TRANSPORTS", "")], &["lo"]),
        ("v12", &[("FERRYWIRE_TRANSPORTS", "tcp"), ("NCCL_IB_HCA", "absent")], &["lo"]),
        ("v12", &[("NCCL_IB_HCA", "mlx5_1"), ("FERRYWIRE_DEVICES", "mlx5_0")], &["mlx5_0"]),
        ("flagcx", &[("NCCL_IB_HCA", "mlx5_1"), ("FLAGCX_IB_HCA", "mlx5_0")], &["mlx5_0"]),
    ] {
        assert_eq!(names(&describe(&root, table, variables)), expected, "{variables:?}");
    }
    describe(&root, "v12", &[("NCCL_IB_HCA", "mlx5_1")]).logged("WARN").logged("write =mlx5_1");
}

#[test]
fn a_name_that_nccl_also_uses_has_nccls_number() {
    let root = sysfs_of(&[
        ("mlx5_0", "0000:9b:00.0", 1, "4: ACTIVE", 400),
        ("mlx5_1", "0000:1b:00.0", 2, "4: ACTIVE", 400),
        ("mlx5_2", "0000:3c:00.0", 3, "4: ACTIVE", 100),
        ("other0", "0000:5d:00.0", 4, "4: ACTIVE", 25),
    ]);
    let hca = |list| ("NCCL_IB_HCA", list);
    let merge = ("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1");
    for (table, variables, expected) in [
        ("v12", &[][..], &["mlx5_1", "mlx5_0_fw"][..]),
        ("v12", &[hca("mlx5")], &["mlx5_1", "mlx5_2", "mlx5_0"]),
        ("v12", &[hca("^mlx5_2,other")], &["mlx5_1", "mlx5_0"]),
        // The GPU-initiated back end does not count the other vendor's port.
        ("v12", &[hca("mlx5_0,other")], &["other0", "mlx5_0_fw"]),
        ("v12", &[("FERRYWIRE_DEVICES", "mlx5_0")], &["mlx5_0_fw"]),
        ("v12", &[merge], &["mlx5_1", "mlx5_0"]),
        ("v10", &[], &["mlx5_1", "mlx5_0"]),
        ("flagcx", &[], &["mlx5_1", "mlx5_0"]),
    ] {
        assert_eq!(names(&describe(&root, table, variables)), expected, "{variables:?}");
    }
    describe(&root, "v12", &[merge]).logged("mlx5_0 keeps its name");
}

#[test]
fn a_wrong_variable_fails_init_with_its_name() {
    let root = sysfs();
    for (name, value, cause) in [
        ("NCCL_IB_HCA", "rdma0,rdma1", "this host has mlx5_0, mlx5_1"),
        ("NCCL_IB_HCA", "mlx5_2", "the port is DOWN"),
        ("NCCL_SOCKET_IFNAME", "=absent0", "selects no running interface"),
        ("NCCL_SOCKET_FAMILY", "ipv4", "AF_INET or AF_INET6"),
        ("NCCL_IB_TC", "256", "from 0 to 255"),
        ("NCCL_IB_GID_INDEX", "auto", "from 0 to 255"),
        ("NCCL_DMABUF_ENABLE", "never", "a whole number from 0"),
        ("NCCL_IB_PKEY", "9", "no partition key 9"),
        ("FERRYWIRE_NCCL_PROTOCOL", "write", "auto, sendrecv or rdma"),
        ("FERRYWIRE_TRANSPORTS", "rdma", "a list of shm"),
        ("FERRYWIRE_LOG", "loud", "off, error, warn"),
    ] {
        let report = describe(&root, "v11", &[(name, value)]);
        assert!(report.out.starts_with(INVALID_USAGE), "{name}={value}: {}", report.out);
        report.logged(name).logged(cause);
    }
}

#[test]
fn a_named_transport_that_cannot_open_fails_init() {
    let report = describe(&tempfile::tempdir().unwrap(), "v12", &[("FERRYWIRE_TRANSPORTS", "rc")]);
    assert!(report.out.starts_with(INVALID_USAGE), "{}", report.out);
    report.logged("WARN NET/ferrywire: init: ").logged("rc");
}

#[test]
fn a_transport_without_native_writes_uses_send_and_receive() {
    Job::over("tcp").small().run("v12", "collectives").logged("over tcp with protocol sendrecv");
}

#[test]
fn ends_that_insist_on_different_protocols_are_told() {
    Job::over("tcp").run("v12", "ends_that_insist_on_different_protocols_are_told");
}

#[test]
fn the_handle_carries_an_ipv6_address() {
    let job = Job::over("tcp").env("NCCL_SOCKET_FAMILY", "AF_INET6").small();
    job.run("flagcx,v12", "collectives").logged("sending to [::1]:");
}
