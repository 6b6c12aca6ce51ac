//! How many driver calls a transfer takes.

use ferrywire_test_gpu::{Count, Driver};
use ferrywire_transport::Direction::{Read, Write};

use crate::alone;
use crate::caches::{Kind, Pair, SMALL_BLOCKS, Shape};

const LAYERS: Shape = Shape { layers: 80, blocks: 64, block_len: 32 << 10 };

on_stand_ins!(
    one_host_takes_few_calls_for_any_layout,
    tcp_takes_few_calls_to_host_memory,
    tcp_moves_small_layers_between_gpus,
    small_blocks_reach_a_host_peer_on_few_multiprocessors,
);

/// The first transfer also makes the buffers, and zeroes them.
fn assert_few_calls_on_one_host(driver: Driver, kind: Kind, shape: Shape) {
    let mut pair = Pair::new(driver, "shm", (Kind::Whole, 0), kind, shape);
    pair.peer.write_plan(&pair.plan, ferrywire::Then::nothing()).unwrap().wait().unwrap();
    let calls = pair.write_and_read();
    println!("{kind:?} {shape:?}: {calls:?}");
    assert!(calls.as_flattened().iter().all(|&it| it <= 16), "{kind:?} {shape:?}: {calls:?}");
    assert_eq!(calls[0][1] == 0, kind == Kind::Whole, "the owner unpacks what is not mapped");
    assert!(pair.bytes_on_rails() < pair.plan.bytes() / 20, "it went through the host");
    assert_eq!(pair.peer.stats().counters.transfers, 3);
}

fn one_host_takes_few_calls_for_any_layout(driver: Driver) {
    for kind in [Kind::Whole, Kind::Slice] {
        for shape in [SMALL_BLOCKS, LAYERS] {
            assert_few_calls_on_one_host(driver, kind, shape);
        }
    }
}

#[test]
fn one_host_takes_few_calls_for_a_gibibyte() {
    alone(Some(Driver::Cuda), &[], || {
        for kind in [Kind::Whole, Kind::Slice] {
            let shape = Shape { layers: 1, blocks: 1, block_len: 1 << 30 };
            assert_few_calls_on_one_host(Driver::Cuda, kind, shape);
        }
    });
}

fn tcp_takes_few_calls_to_host_memory(driver: Driver) {
    for shape in [
        Shape { layers: 1, blocks: 32 << 10, block_len: 4096 },
        Shape { layers: 80, blocks: 410, block_len: 4096 },
        Shape { layers: 80, blocks: 1, block_len: 410 * 4096 },
        Shape { layers: 1, blocks: 1, block_len: 128 << 20 },
    ] {
        let [written, _] =
            Pair::new(driver, "tcp", (Kind::Slice, 0), Kind::Host, shape).transfer(Write, 1);
        let [_, served] =
            Pair::new(driver, "tcp", (Kind::Host, 0), Kind::Slice, shape).transfer(Read, 2);
        println!("{shape:?}: {written} and {served}");
        assert!(written <= 80 && served <= 80, "{shape:?}: {written} and {served} calls");
    }
}

fn tcp_moves_small_layers_between_gpus(driver: Driver) {
    let shape = Shape { layers: 80, blocks: 4, block_len: 4096 };
    let [[gathers, _], _] =
        Pair::new(driver, "tcp", (Kind::Slice, 0), Kind::Slice, shape).write_and_read();
    assert_eq!(gathers, 2, "one launch and one wait serve all the layers");
}

fn small_blocks_reach_a_host_peer_on_few_multiprocessors(driver: Driver) {
    let [[calls, _], _] =
        Pair::new(driver, "shm", (Kind::Slice, 0), Kind::Host, SMALL_BLOCKS).write_and_read();
    assert!(calls <= 16, "{calls} calls");
    assert!((1..=12).contains(&driver.count(Count::LargestHostGrid)));
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn fragments_cross_a_nic_in_one_piece_in_vm() {
    alone(Some(Driver::Cuda), &[("FERRYWIRE_DEVICES", "rxe0")], || {
        let between_gpus =
            |shape| Pair::new(Driver::Cuda, "rc", (Kind::Slice, 0), Kind::Slice, shape);
        let mut rows = between_gpus(Shape { layers: 2, blocks: 600, block_len: 576 });
        assert_eq!(rows.write_and_read()[1], [2, 2], "each end makes one launch and one wait");
        let mut pages = between_gpus(Shape { layers: 1, blocks: 64, block_len: 4096 });
        assert_eq!(pages.write_and_read(), [[0; 2]; 2], "the NIC moves pages where they are");
    });
}
