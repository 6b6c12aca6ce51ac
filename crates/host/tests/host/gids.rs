use ferrywire_host::{Fabric, GidType, Verdict};

use crate::tree::{EMPTY_GID, Tree, expectations, recorded_hosts};
use crate::{assert_says, names, select};

#[test]
fn every_recorded_port_gets_its_expected_gid() {
    for (name, record) in recorded_hosts() {
        let selection = select(&Tree::recorded(&name), "", None);
        let expected = expectations(&record);
        assert_eq!(selection.choices.len(), expected.len(), "{name}");
        for (device, number, expect) in expected {
            let port = format!("{device}:{number}");
            let choice = selection.choices.iter().find(|c| c.port.name() == port).unwrap();
            let index = choice.gid().map(|gid| u64::from(gid.index));
            assert_eq!(index, expect["gid_index"].as_u64(), "{name} {port}");
            assert_eq!(index.is_some(), expect["usable"], "{name} {port}");
        }
    }
}

#[test]
fn gids_rank_by_namespace_then_version_then_reach() {
    let order = |name| {
        let choice = select(&Tree::recorded(name), "", None).choices.remove(0);
        (choice.gids.iter().map(|gid| gid.index).collect::<Vec<_>>(), choice.reason)
    };
    assert_eq!(order("bond").0, [3, 1, 2, 0]);
    let (indices, reason) = order("ionic-dual-stack");
    assert_eq!(indices, [1, 2, 0]);
    assert_eq!(reason, "RoCE v2, routable IPv4 on benic1; index 2 is routable IPv6");
    assert_eq!(order("pod-foreign-gid").0[..4], [7, 5, 6, 4]);
}

#[test]
fn a_private_address_is_routable() {
    let tree = Tree::recorded("ipv4-link-local");
    tree.write_port("rocep1s0f1", "gids/9", "0000:0000:0000:0000:0000:ffff:0a00:0001");
    tree.write_port("rocep1s0f1", "gid_attrs/types/9", "RoCE v2");
    tree.write_port("rocep1s0f1", "gid_attrs/ndevs/9", "enp1s0f1np1");
    assert_eq!(select(&tree, "", None).choices[0].gid().unwrap().to_string(), "10.0.0.1");
}

#[test]
fn versions_and_families_are_separate_classes() {
    let gids = Tree::recorded("bond").host().ports.remove(0).gids;
    let classes: Vec<_> = gids.iter().map(|gid| gid.class(Fabric::Roce)).collect();
    let link_local = ["RoCE v1, link-local IPv6", "RoCE v2, link-local IPv6"];
    assert_eq!(classes, [link_local, ["RoCE v1, IPv4", "RoCE v2, IPv4"]].concat());
}

#[test]
fn an_override_wins_if_its_slot_is_filled() {
    let tree = Tree::recorded("bond");
    let selection = select(&tree, "", Some(0));
    selection.check(&crate::sources()).unwrap();
    assert_eq!(selection.choices[0].gids.iter().map(|gid| gid.index).collect::<Vec<_>>(), [0]);

    let selection = select(&tree, "", Some(9));
    assert_eq!(selection.choices[0].verdict, Verdict::EmptySlot);
    assert_says(
        selection.check(&crate::sources()).unwrap_err(),
        &["gid_index (MC_GID_INDEX)", "9", "0, 1, 2, 3"],
    );
}

#[test]
fn an_override_meant_for_roce_leaves_infiniband_on_index_zero() {
    let tree = Tree::recorded("infiniband-down-and-roce");
    tree.write_port("mlx5_0", "gids/3", "fe80:0000:0000:0000:0000:0000:0000:0000");
    let selection = select(&tree, "", Some(3));
    assert_eq!(names(&selection), "mlx5_0:1");
    assert_eq!(selection.choices[0].gid().unwrap().index, 0);
}

#[test]
fn a_gid_is_found_again_after_its_table_moves() {
    let tree = Tree::recorded("pod-macvlan");
    let port = tree.host().ports.remove(0);
    let gid = port.ranked_gids(None).remove(0);
    assert_eq!(port.present_index(gid.address, gid.kind), Some(7));
    assert_eq!(port.present_index(gid.address, GidType::RoceV1), Some(6));

    tree.write_port("mlx5_0", "gids/7", EMPTY_GID);
    tree.write_port("mlx5_0", "gids/8", "unreadable");
    assert_eq!(port.present_index(gid.address, gid.kind), None);

    tree.write_port("mlx5_0", "gids/11", &gid.address.to_string());
    tree.write_port("mlx5_0", "gid_attrs/types/11", "RoCE v2");
    tree.write_port("mlx5_0", "gid_attrs/ndevs/11", "net1");
    assert_eq!(port.present_index(gid.address, gid.kind), Some(11));
    assert_eq!(port.reread().unwrap().ranked_gids(None)[0].index, 11);
}

#[test]
fn a_copied_tree_gets_prefixes_that_keep_its_rails_apart() {
    let subnets = |name| {
        let selection = select(&Tree::recorded(name), "", None);
        selection.selected().map(|c| c.gid().unwrap().subnet().to_string()).collect::<Vec<_>>()
    };
    assert_eq!(subnets("connectx-only-v1-worked"), ["192.0.2.0/26", "192.0.2.0/26"]);
    assert_eq!(subnets("pod-macvlan")[3], "192.0.2.64/26");
    assert_eq!(subnets("bnxt-ipv6-only"), ["fd00:db8:0:1::/64"]);
    assert_eq!(subnets("ipv4-link-local"), ["169.254.0.0/16"]);
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_live_port_has_its_interfaces_prefix_in_vm() {
    let host = ferrywire_host::Host::read("/sys");
    let port = host.ports.iter().find(|port| port.device.name == "rxe0").unwrap();
    let gid = port.ranked_gids(None).remove(0);
    assert_eq!((gid.subnet().to_string().as_str(), gid.kind), ("192.0.2.0/24", GidType::RoceV2));
    assert!(port.device.node.is_some());
}
