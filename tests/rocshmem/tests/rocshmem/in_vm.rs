//! The proxy over Soft-RoCE.

use crate::harness::suite;

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn kernels_work_through_the_proxy_over_rc() {
    let job = suite(2, "values order atomics alltoallv").by_proxy_over("rc");
    // Under emulation a rank may go unscheduled for long, and every lane is slow.
    let job = job.env("FERRYWIRE_DEVICES", "rxe0").env("FERRYWIRE_TIMEOUT", "120");
    // ThreadSanitizer would report rdma-core's own locks, as it cannot see what orders them.
    let job = job.env("TSAN_OPTIONS", "report_bugs=0 atexit_sleep_ms=0");
    job.env("FIBRES_WAVE", "4").run().passed(2);
}
