//! GPU memory and its registration routes, on the stand-in drivers.

use ferrywire_test_gpu::Driver;
use ferrywire_verify::report::{Report, Status};

use crate::{assert_has, report_of, verify};

fn with(driver: Driver, arguments: &str, variables: &[(&str, &str)]) -> Report {
    let mut command = verify(&format!("{arguments} --timeout 60"));
    driver.install(&mut command).envs(variables.iter().copied());
    report_of(command)
}

/// The kinds of GPU memory that have a case with this status.
fn kinds(report: &Report, status: Status) -> Vec<&str> {
    let cases = report.cases.iter().filter(|case| case.status == status);
    let mut kinds: Vec<_> = cases.flat_map(|case| case.name.split('/').next()).collect();
    kinds.dedup();
    kinds.retain(|kind| kind.starts_with("gpu"));
    kinds
}

#[test]
fn without_a_nic_gpu_memory_passes_and_its_routes_are_skipped() {
    for (driver, transport) in [(Driver::Cuda, "shm"), (Driver::Hip, "tcp")] {
        let report = with(driver, &format!("--transport {transport} --filter gpu"), &[]);
        assert!(report.is_fine());
        assert_eq!(kinds(&report, Status::Passed), ["gpu"]);
        assert!(report.count(Status::Passed) > 108);
        assert_has(&report.cases[0].message, &["does not give GPU memory to a NIC"]);
    }
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn memory_that_amd_loses_by_the_second_route_names_the_remedy_in_vm() {
    let arguments = "--transport rc --filter /put/64K/1";
    let report = with(Driver::Hip, arguments, &[]);
    let fine = ["gpu-peermem", "gpu-dmabuf", "gpu", "gpu-peermem-then-dmabuf"];
    assert_eq!(kinds(&report, Status::Passed), fine);
    assert_eq!(kinds(&report, Status::Failed), ["gpu-dmabuf-then-peermem"]);
    let words =
        ["never landed", "by peer memory after dma-buf", "HSA_DISABLE_FRAGMENT_ALLOCATOR=1"];
    assert_has(&report.cases.last().unwrap().message, &words);

    let report = with(Driver::Hip, arguments, &[("HSA_DISABLE_FRAGMENT_ALLOCATOR", "1")]);
    assert_eq!(kinds(&report, Status::Passed).len(), 5);
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_route_that_the_host_lacks_is_skipped_with_the_cause_in_vm() {
    let report =
        with(Driver::Cuda, "--transport rc --filter /get/4K/1", &[("TEST_GPU_DMABUF", "0")]);
    assert!(report.is_fine());
    assert_eq!(kinds(&report, Status::Passed), ["gpu-peermem", "gpu"]);
    assert_has(&report.cases.last().unwrap().message, &["cannot register GPU memory by dma-buf"]);
}
