//! The one-sided tables. They need a NIC with atomics, so they run on the software one.

use std::process::Command;

use ferrywire_nccl_tests::HOST;

use crate::Job;

const TABLES: &str = "v13,v14,v15,v16,v17";

/// Call it last, as it adds to the path that finds a GPU's driver.
fn on_the_nic(mut job: Job) -> Job {
    let [(path, mut folders), (sysfs, _)] = ferrywire_test_mlx5::environment();
    if let Some((_, Some(driver))) = job.command.get_envs().find(|(name, _)| *name == path) {
        folders = format!("{folders}:{}", driver.display());
    }
    // This NIC reaches a stand-in GPU with no help.
    job.command.env_remove("LD_PRELOAD");
    job.env(path, folders).env(sysfs, ferrywire_test_mlx5::sysfs_with_pci())
}

fn job() -> Job {
    on_the_nic(Job::over("mlx5"))
}

fn on_gpu(memory: &str) -> Job {
    on_the_nic(Job::over("mlx5").on_test_gpu(memory))
}

#[test]
fn every_one_sided_table_keeps_the_contract() {
    job().ranks(3).small().run(TABLES, "tables_have_their_headers_sizes,rma");
    job().run("v17", "rma");
    on_gpu("dmabuf").small().run("v13", "rma");
}

#[test]
fn rccls_one_sided_cases_pass_by_both_routes() {
    let plain = job().run("v14", "rccl").rccl_cases();
    let dma_buf = on_gpu("dmabuf").run("v15", "rccl").rccl_cases();
    assert_eq!((plain.0 + dma_buf.0, plain.1 + dma_buf.1), (108, 12));
}

#[test]
fn a_signal_to_a_gpu_needs_no_copy_by_its_driver() {
    for (memory, data_direct) in [("gpu", "0"), ("dmabuf", "0"), ("dmabuf", "1")] {
        let job = on_gpu(memory).env("TEST_NIC_DATA_DIRECT", data_direct).small();
        job.env("TEST_GPU_COPIES", "0").run("v17", "signals_need_no_copy_by_the_driver");
    }
}

#[test]
fn without_nic_atomics_the_tables_decline_and_say_why() {
    for (job, reason) in [
        (Job::over("shm"), "neither rc nor mlx5"),
        (Job::over("tcp"), "neither rc nor mlx5"),
        (job().env("TEST_NIC_ATOMICS", "0"), "mlx5_0 has no RDMA atomics"),
    ] {
        let report = job.ranks(1).run(TABLES, "the_one_sided_table_declines_and_leaves_nothing");
        report.logged("leaving one-sided operations to the host").logged(reason);
        assert!(!report.log.contains("WARN"), "{}", report.log);
    }
}

#[test]
fn one_sided_calls_fail_and_name_a_killed_rank() {
    job().run("v15", "a_killed_rank_fails_one_sided_calls_by_name");
    job().run("v14", "a_rank_that_dies_before_it_connects_fails_the_group");
}

#[test]
fn connect_can_be_aborted() {
    job().run("v17", "connect_ends_when_it_is_aborted");
}

#[test]
fn a_nic_with_data_direct_is_shown_at_its_second_device_and_forces_a_flush() {
    for (exists, wanted, shown) in [
        ("1", "1", "mlx5_1_dma at 0000:9c:00.0, forceFlush 1"),
        ("1", "0", "mlx5_1 at 0000:01:00.0, forceFlush 0"),
        ("0", "1", "mlx5_1 at 0000:01:00.0, forceFlush 0"),
    ] {
        let job = job().env("TEST_NIC_DATA_DIRECT", exists).env("NCCL_IB_DATA_DIRECT", wanted);
        let out = job.ranks(1).run("v12,v17", "print_how_devices_reach_gpus").out;
        assert_eq!(out.matches(shown).count(), 2, "{out}");
    }
}

#[test]
fn the_one_sided_host_is_clean_under_valgrind() {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
    valgrind.args(["--errors-for-leak-kinds=definite,indirect", HOST]);
    on_the_nic(Job::by(valgrind, "mlx5")).small().run("v17", "rma");
}

#[test]
#[ignore = "needs a GPU and an RDMA NIC"]
fn signals_land_on_real_gpu() {
    Job::over("rc").option("-m", "gpu").run("v17", "rma,rccl");
}
