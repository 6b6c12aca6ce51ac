//! The tables over Soft-RoCE. Even ranks use one end of a rail, and odd ranks the other.

use crate::{Job, PROTOCOLS};

fn over(transport: &str) -> Job {
    Job::over(transport).env("NCCL_IB_HCA", "=rxe0,rxe1").small()
}

fn both_protocols_keep_the_contract(transport: &str, table: &str) {
    for protocol in PROTOCOLS {
        let job = || over(transport).protocol(protocol).env("FERRYWIRE_LOG", "info");
        job().run(table, "messages").logged(&format!("over {transport} with protocol {protocol}"));
        job().ranks(4).run(table, "collectives");
    }
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn both_protocols_keep_the_contract_over_rc() {
    both_protocols_keep_the_contract("rc", "v12");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn both_protocols_keep_the_contract_over_uc_through_flagcxs_table() {
    both_protocols_keep_the_contract("uc", "flagcx");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn the_one_sided_tables_keep_the_contract_over_rc() {
    over("rc").run("v17", "rma");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_signal_to_a_gpu_needs_no_copy_by_its_driver() {
    // Both ranks are on one host, where the engine would choose `shm` if the plugin let it.
    let job = over("auto").on_test_gpu("dmabuf").env("TEST_GPU_COPIES", "0");
    job.run("v14", "signals_need_no_copy_by_the_driver");
}

/// The NIC reaches the buffers through the descriptor and offset, so a wrong one corrupts them.
#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_nic_writes_to_a_callers_dma_buf() {
    let job = || over("rc").on_test_gpu("dmabuf").env("TEST_GPU_PEER_MEMORY", "0");
    job().run("v12", "collectives").logged("over rc with protocol rdma");
    assert_eq!(job().option("-s", 4096).run("v15", "rccl").rccl_cases(), (18, 6));
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_virtual_device_survives_the_loss_of_a_rail() {
    let job = Job::over("rc").small().env("NCCL_IB_QPS_PER_CONNECTION", "2");
    let job = job.env("BREAK_RAIL", "ip link set rail0a down");
    let job = job.env("MEND_RAIL", "ip link set rail0a up");
    job.run("v12", "messages_survive_the_loss_of_a_rail").logged("rxe0");
}
