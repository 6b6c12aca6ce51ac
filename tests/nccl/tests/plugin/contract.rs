//! Every table keeps its contract, on one host.

use std::process::Command;

use ferrywire_nccl_tests::HOST;

use crate::{Job, NET_CASES, NET_TABLES, PROTOCOLS};

#[test]
fn every_net_table_keeps_the_contract() {
    let report = Job::over("shm").protocol("rdma").small().run(NET_TABLES, NET_CASES);
    assert_eq!(report.out.matches("messages_keep_to_the_contract").count(), 8);
    Job::over("tcp").small().run(NET_TABLES, "messages");
}

#[test]
fn both_protocols_keep_the_contract_over_shm_and_tcp() {
    for transport in ["shm", "tcp"] {
        for protocol in PROTOCOLS {
            let report = Job::over(transport).protocol(protocol).run("v12", NET_CASES);
            report.logged(&format!("over {transport} with protocol {protocol}"));
        }
    }
}

#[test]
fn polled_receives_keep_the_contract_and_fill_in_order() {
    for transport in ["shm", "tcp"] {
        for protocol in PROTOCOLS {
            let job = Job::over(transport).protocol(protocol).small().option("-p", 1);
            job.run("v12", "messages,polled_lines_land_in_order");
        }
    }
}

#[test]
fn a_ring_all_reduce_over_four_processes_is_exact() {
    for transport in ["shm", "tcp"] {
        for protocol in PROTOCOLS {
            Job::over(transport).protocol(protocol).ranks(4).run("v12", "collectives");
        }
    }
    Job::over("shm").ranks(4).small().run(NET_TABLES, "collectives");
}

#[test]
fn the_rdma_protocol_writes_large_messages_and_sends_small_ones() {
    let job = Job::over("shm").protocol("rdma").env("FERRYWIRE_LOG", "debug");
    let log = job.run("v12", "collectives").log;
    let counts = log.lines().find_map(|line| line.split_once("written=")?.1.split_once(" sent="));
    let (written, sent) = counts.expect(&log);
    // Two steps of 43 large pieces, and two of 11 small ones. A stalled rank advertises late.
    let (written, sent) = (written.parse::<u32>().unwrap(), sent.parse::<u32>().unwrap());
    assert!(written + sent == 108 && written > 0 && sent >= 22, "{written} and {sent}");
}

#[test]
fn gpu_memory_registers_by_address_and_by_dma_buf() {
    for (memory, protocol) in [("gpu", "sendrecv"), ("gpu", "rdma"), ("dmabuf", "rdma")] {
        let job = Job::over("shm").protocol(protocol).on_test_gpu(memory).small();
        job.run("flagcx", "properties_keep_to_the_contract,messages");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn real_gpu_memory_carries_messages() {
    Job::over("shm").option("-m", "gpu").run("flagcx", "messages");
}

#[test]
fn the_library_has_every_name_that_its_hosts_look_for() {
    for (name, table) in [
        ("libnccl-net.so", "v12"),
        ("libnccl-net-ferrywire.so", "v12"),
        ("librccl-net.so", "v8"),
        ("librccl-net-ferrywire.so", "v10"),
        ("librccl-rma.so", "v14"),
        ("libflagcx-net-ferrywire.so", "flagcx"),
    ] {
        let job = Job { library: name, ..Job::over("shm") };
        job.ranks(1).run(table, "tables_have_their_headers_sizes");
    }
}

#[test]
fn the_host_is_clean_under_valgrind() {
    for (transport, protocol, tables, cases) in [
        ("shm", "rdma", "v12", "tables,connections,messages,collectives"),
        ("tcp", "sendrecv", "v6,flagcx", "messages"),
    ] {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
        // Rust's runtime keeps the main thread's handle behind an interior pointer.
        valgrind.args(["--errors-for-leak-kinds=definite,indirect", HOST]);
        Job::by(valgrind, transport).protocol(protocol).small().run(tables, cases);
    }
}
