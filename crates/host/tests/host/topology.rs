use std::net::IpAddr;

use ferrywire_host::{Distance, Location, Subnet, interfaces, numa_node_of};

use crate::select;
use crate::tree::Tree;

#[test]
fn a_gpu_is_nearest_to_the_nic_on_its_switch() {
    let tree = Tree::recorded("pod-macvlan");
    let switch = "pci0000:00/0000:00:01.0/0000:01:00.0";
    tree.add_pci(&format!("{switch}/0000:02:00.0/0000:1b:00.0"), "0");
    tree.place_nic("mlx5_0", "pci0000:80/0000:80:01.0/0000:81:00.0", "1");
    tree.place_nic("mlx5_1", "pci0000:00/0000:00:02.0/0000:20:00.0", "0");
    tree.place_nic("mlx5_2", &format!("{switch}/0000:02:01.0/0000:1c:00.0"), "0");
    let deeper = format!("{switch}/0000:02:02.0/0000:03:00.0/0000:04:00.0/0000:1d:00.0");
    tree.place_nic("mlx5_3", &deeper, "0");

    let gpu = Location::of_pci_device(tree.path(), "0000:1B:00.0");
    let ports = tree.host().ports;
    let distances: Vec<_> = ports.iter().map(|port| port.device.location.distance(&gpu)).collect();
    use Distance::*;
    assert_eq!(distances, [OtherNumaNode, HostBridge, Switch, Switches]);
    let selection = select(&tree, "", None);
    let (distance, nearest) = selection.nearest(&gpu).unwrap();
    assert_eq!((distance, nearest.len(), nearest[0].port.name()), (Switch, 1, "mlx5_2:1".into()));
}

#[test]
fn host_memory_is_nearest_to_every_nic_of_its_numa_node() {
    let selection = select(&Tree::recorded("twelve-devices-mixed"), "", None);
    let nearest = |node| {
        let (_, ports) = selection.nearest(&Location::of_numa_node(node)).unwrap();
        ports.iter().map(|choice| choice.port.device.name.as_str()).collect::<Vec<_>>()
    };
    assert_eq!(nearest(Some(1)), ["mlx5_6", "mlx5_9", "mlx5_10", "mlx5_11"]);
    assert_eq!(nearest(None).len(), 8);
}

#[test]
fn a_page_is_on_a_node_that_exists() {
    assert_eq!(numa_node_of(0), None);
    let word = std::hint::black_box(1u64);
    match numa_node_of(&raw const word as usize) {
        Some(node) => {
            assert!(std::fs::exists(format!("/sys/devices/system/node/node{node}")).unwrap())
        }
        None => ferrywire_test_support::skip("a kernel that tells a page's NUMA node"),
    }
}

#[test]
fn loopback_is_listed_with_its_prefix() {
    let loopback = interfaces().into_iter().find(|interface| interface.loopback).unwrap();
    assert!(loopback.running);
    assert!(loopback.addresses.contains(&Subnet { address: [127, 0, 0, 1].into(), prefix: 8 }));
}

#[test]
fn a_subnet_holds_only_its_own_family_and_range() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let subnet = Subnet { address: ip("192.0.2.70"), prefix: 26 };
    assert!(subnet.contains(ip("192.0.2.64")) && subnet.contains(ip("192.0.2.127")));
    assert!(!subnet.contains(ip("192.0.2.63")) && !subnet.contains(ip("2001:db8::1")));
    assert!(Subnet { address: ip("2001:db8::1"), prefix: 0 }.contains(ip("fe80::1")));
}
