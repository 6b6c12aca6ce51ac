use ferrywire_host::{DeviceList, Fabric, Host, Verdict};

use crate::tree::Tree;
use crate::{assert_says, names, select};

#[test]
fn the_fastest_class_of_each_mixed_host_is_chosen() {
    for (host, expected) in [
        ("infiniband-down-and-roce", "mlx5_0:1"),
        ("mlx4-two-port-roce-v1", "mlx5_0:1"),
        ("bnxt-vlan-mixed-vendors", "hfi1_0:1 mlx5_0:1"),
        ("efa", "efa_0:1"),
        ("pod-no-gids", ""),
        (
            "twelve-devices-mixed",
            "mlx5_0:1 mlx5_3:1 mlx5_4:1 mlx5_5:1 mlx5_6:1 mlx5_9:1 mlx5_10:1 mlx5_11:1",
        ),
    ] {
        let selection = select(&Tree::recorded(host), "", None);
        selection.check(&crate::sources()).unwrap();
        assert_eq!(names(&selection), expected, "{host}");
    }
}

#[test]
fn each_skipped_port_has_a_reason() {
    assert_eq!(
        select(&Tree::recorded("infiniband-down-and-roce"), "", None).skipped(),
        "mlx5_1:1: the port is DOWN (Disabled); \
         mlx5_2:1: on another kind of network than the 200 Gb/s InfiniBand ports"
    );
    assert_eq!(
        select(&Tree::recorded("mlx4-two-port-roce-v1"), "^mlx4_0:2", None).skipped(),
        "mlx4_0:1: slower than the 100 Gb/s RoCE ports; mlx4_0:2: left out by the device list"
    );
}

#[test]
fn the_driver_and_not_the_name_tells_omni_path_from_infiniband() {
    let tree = Tree::recorded("bnxt-vlan-mixed-vendors");
    tree.link("class/infiniband/hfi1_0/device/driver", "bus/pci/drivers/hfi1");
    let selection = select(&tree, "", None);
    assert_eq!(names(&selection), "mlx5_0:1");
    assert_eq!(selection.choices[4].port.fabric, Fabric::OmniPath);
}

#[test]
fn named_ports_are_used_whatever_their_class_but_not_when_down() {
    let selection = select(&Tree::recorded("twelve-devices-mixed"), "mlx5_0,mlx5_1,mlx5_2", None);
    assert_eq!(names(&selection), "mlx5_0:1 mlx5_1:1");
    assert!(selection.choices[2].standby);
}

#[test]
fn only_down_ports_of_the_chosen_fabric_stand_by() {
    let standby = |host| {
        let choices = select(&Tree::recorded(host), "", None).choices;
        choices.iter().filter(|c| c.standby).map(|c| c.port.name()).collect::<Vec<_>>()
    };
    assert_eq!(standby("infiniband-down-and-roce"), ["mlx5_1:1"]);
    assert_eq!(standby("twelve-devices-mixed"), [""; 0]);
}

#[test]
fn reading_only_the_listed_gid_tables_gives_the_same_choice() {
    let tree = Tree::recorded("pod-macvlan");
    let list = DeviceList::parse("mlx5_1").unwrap();
    let host = Host::read_listed(tree.path(), &list);
    assert_eq!(host.ports.iter().map(|port| port.gids.len()).collect::<Vec<_>>(), [0, 4, 0, 0]);
    assert_eq!(host.select(&list, None).skipped(), select(&tree, "mlx5_1", None).skipped());
}

#[test]
fn a_bond_counts_as_one_device() {
    let tree = Tree::recorded("connectx-only-v1-worked");
    tree.write("class/net/bond0/bonding/slaves", "ens3np0 ens2np0");
    tree.link("class/net/ens3np0/master", "class/net/bond0");
    tree.link("class/net/ens2np0/master", "class/net/bond0");
    let selection = select(&tree, "", None);
    assert_eq!(names(&selection), "mlx5_0:1");
    assert_eq!(selection.choices[1].verdict, Verdict::SameBond);
    let kept = &selection.choices[0];
    assert_eq!(kept.port.links(kept.gid().unwrap()), 2);
}

#[test]
fn a_list_that_contradicts_the_host_is_an_error_with_what_it_has() {
    let tree = Tree::recorded("bond");
    for list in ["mlx5_0", "mlx5_bond_0:2", "mlx5_bond_0,typo", "^mlx5_bond_0"] {
        let error = select(&tree, list, None).check(&crate::sources()).unwrap_err();
        assert_says(error, &["devices (NCCL_IB_HCA)", "this host has mlx5_bond_0"]);
    }
    select(&tree, "^absent", None).check(&crate::sources()).unwrap();
    select(&Tree::empty(), "^absent", None).check(&crate::sources()).unwrap();
    assert_says(
        select(&Tree::empty(), "mlx5_0", None).check(&crate::sources()).unwrap_err(),
        &["no RDMA device"],
    );
}
