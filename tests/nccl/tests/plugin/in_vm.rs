//! The tables over Soft-RoCE. Even ranks use one end of a rail, and odd ranks the other.

use ferrywire_test_gpu::Count;

use crate::gpu::support;
use crate::{DRIVER_WORK, Job, PROTOCOLS};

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

/// With the automatic choice, `shm` and `tcp` are there to be taken by mistake.
#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_message_of_any_size_passes_while_a_kernel_blocks_every_copy() {
    let job = over("auto").on_test_gpu("dmabuf").counting(DRIVER_WORK).option("-s", 16 << 20);
    job.run("v12", "messages_pass_while_a_kernel_spins")
        .logged("over rc with protocol rdma for GPUs");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_device_that_would_stage_takes_host_memory_only() {
    let on_gpu = |transport| over(transport).on_test_gpu("gpu");
    // Without the test driver's help, Soft-RoCE refuses a dma-buf and cannot pin the address.
    for job in [on_gpu("uc"), on_gpu("auto").env("LD_PRELOAD", "")] {
        let found = support(job, "v12", Count::DmaByDescriptor);
        assert_eq!(found, "rxe0_fw takes 1, regMr 5, counted none");
    }
}

fn breaking_a_rail(job: Job) -> Job {
    job.env("BREAK_RAIL", "ip link set rail0a down").env("MEND_RAIL", "ip link set rail0a up")
}

/// In GPU memory, which the plugin refuses to stage.
#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_virtual_device_survives_the_loss_of_a_rail() {
    let job = Job::over("auto").small().on_test_gpu("gpu").env("NCCL_IB_QPS_PER_CONNECTION", "2");
    breaking_a_rail(job).run("v12", "messages_survive_the_loss_of_a_rail").logged("rail rxe0");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn with_no_rail_left_gpu_messages_fail_and_take_no_socket() {
    let job = over("auto").on_test_gpu("gpu").counting(DRIVER_WORK).env("FERRYWIRE_TIMEOUT", "12");
    let report = breaking_a_rail(job).run("v12", "losing_every_rail_fails_and_stages_nothing");
    report.logged("no rc rail has worked");
}
