//! GPU memory on the test driver and simulated NICs: who is offered it, and by which route.

use std::env::{join_paths, split_paths};

use ferrywire_test_gpu::{Count, Driver};

use crate::{DRIVER_WORK, Job};

fn on_the_nic(transports: &str, driver: Driver, memory: &str) -> Job {
    let [(path, libraries), (sysfs, tree)] = ferrywire_test_mlx5::environment();
    let mut job = Job::over(transports).option("-m", memory).env(sysfs, tree);
    driver.install(&mut job.command);
    let folder = driver.library().parent().unwrap().to_owned();
    let libraries = join_paths([folder].into_iter().chain(split_paths(&libraries))).unwrap();
    let job = job.env(path, libraries).env("FERRYWIRE_DEVICES", "mlx5_0");
    if driver == Driver::Hip { job.env("GPU_IS_AMD", "1") } else { job }
}

fn on_efa(profile: &str) -> Job {
    let driver = Driver::Cuda.library();
    let libraries = join_paths([ferrywire_test_libfabric::folder(), driver.parent().unwrap()]);
    let job = Job::over("libfabric").option("-m", "gpu").env("LD_LIBRARY_PATH", libraries.unwrap());
    let job = job.env("FERRYWIRE_SYSFS", ferrywire_test_libfabric::sysfs());
    job.env("SIMULATED_FABRIC", profile).env("SIMULATED_NICS", "8")
}

/// The pointers that the device takes (1 host, 2 GPU, 4 dma-buf), and the result of `regMr`.
pub fn support(job: Job, table: &str, count: Count) -> String {
    let out = job.ranks(1).counting(&[count]).run(table, "describe_gpu_support").out;
    out.lines().next().unwrap().to_owned()
}

#[test]
fn no_message_needs_the_driver_even_beside_shared_memory() {
    for memory in ["gpu", "dmabuf"] {
        let job = on_the_nic("shm,mlx5,tcp", Driver::Cuda, memory).counting(DRIVER_WORK);
        let report = job.run("v12", "messages_pass_while_a_kernel_spins");
        report.logged("over mlx5 with protocol rdma for GPUs");
    }
}

#[test]
fn gpu_memory_keeps_the_contract() {
    for memory in ["gpu", "dmabuf"] {
        let job = on_the_nic("mlx5", Driver::Cuda, memory).small().option("-p", 1);
        job.run("v8,v12", "properties_keep_to_the_contract,messages,collectives");
    }
}

#[test]
fn a_peer_that_takes_host_memory_only_keeps_to_the_gpus_protocol() {
    let job = on_the_nic("shm,mlx5,tcp", Driver::Cuda, "gpu").counting(DRIVER_WORK);
    job.run("v12", "a_peer_without_gpu_support_spares_the_driver");
}

#[test]
fn nccl_is_offered_gpu_memory_only_where_a_nic_has_registered_some() {
    const DMABUF: (&str, &str) = ("TEST_GPU_DMABUF", "0");
    const PEER_MEMORY: (&str, &str) = ("TEST_GPU_PEER_MEMORY", "0");
    for (transports, variables, expected) in [
        ("mlx5", &[][..], "mlx5_0 takes 7, regMr 0"),
        ("mlx5", &[DMABUF], "mlx5_0 takes 3, regMr 0"),
        ("mlx5", &[PEER_MEMORY], "mlx5_0 takes 7, regMr 0"),
        // Under its plain name, NCCL's own back end would vouch for it.
        ("mlx5", &[DMABUF, PEER_MEMORY], "mlx5_0_fw takes 1, regMr 5"),
        ("mlx5", &[("FERRYWIRE_NCCL_PROTOCOL", "sendrecv")], "mlx5_0_fw takes 1, regMr 5"),
        ("tcp,mlx5", &[], "mlx5_0_fw takes 1, regMr 5"),
        ("mlx5,tcp", &[("LOSE_ROUTES", "1")], "mlx5_0 takes 7, regMr 2"),
        ("tcp", &[], "lo takes 1, regMr 5"),
        ("shm", &[], "lo takes 1, regMr 5"),
    ] {
        let job = on_the_nic(transports, Driver::Cuda, "gpu").env("GPU_ORDINAL", "1");
        let job = variables.iter().fold(job, |job, (name, value)| job.env(name, value));
        // The trial has made no context on the other GPU.
        let expected = format!("{expected}, counted one");
        assert_eq!(support(job, "v12", Count::Contexts), expected, "{transports} {variables:?}");
    }
}

#[test]
fn efa_takes_gpu_memory_where_a_kernel_may_wait_for_its_writes() {
    for (profile, protocols, expected) in [
        ("efa", "", "takes 7, regMr 0"),
        ("efa-unordered", "", "takes 1, regMr 5"),
        ("efa-unordered", "^LL128", "takes 1, regMr 5"),
        ("efa-unordered", "Simple", "takes 7, regMr 0"),
        ("efa-without-gpudirect", "Simple", "takes 1, regMr 5"),
    ] {
        let found = support(on_efa(profile).env("NCCL_PROTO", protocols), "v12", Count::Contexts);
        assert!(found.contains(expected), "{profile} {protocols:?}: {found}");
    }
}

#[test]
fn efa_moves_gpu_memory_with_no_driver_call_even_should_a_rail_fail() {
    let job = on_efa("efa").ranks(1).counting(DRIVER_WORK);
    job.run("v12", "a_fused_efa_has_gpu_memory_on_its_far_nic_and_spares_the_driver");
}

#[test]
fn dma_buf_is_used_only_where_the_host_would_use_it() {
    for (driver, table, enable, expected) in [
        (Driver::Cuda, "v12", "", "takes 7, regMr 0, counted several"),
        (Driver::Cuda, "v12", "0", "takes 3, regMr 0, counted none"),
        (Driver::Cuda, "flagcx", "0", "regMr 0, counted none"),
        (Driver::Hip, "v8", "", "takes 3, counted none"),
        (Driver::Hip, "v8", "1", "takes 7, counted several"),
    ] {
        let job = on_the_nic("mlx5", driver, "gpu").env("NCCL_DMABUF_ENABLE", enable);
        let found = support(job, table, Count::DmaByDescriptor);
        assert!(found.ends_with(expected), "{driver:?} {table} {enable:?}: {found}");
    }
}

#[test]
fn flagcx_is_left_to_copy_the_memory_of_other_chips() {
    let case = "another_chips_memory_is_declined";
    Job::over("tcp").run("flagcx", case);
    Job::over("tcp").on_test_gpu("gpu").run("flagcx", case);
}
