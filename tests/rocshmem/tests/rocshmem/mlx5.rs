//! The route on which kernels post to an mlx5 NIC, against the software NIC.

use crate::harness::{FAMILIES, Script, example, job, suite};

/// Atomics go through the NICs. Puts and gets go through mapped heaps.
fn beside_mappings(script: Script) -> Script {
    // The software NIC has no data path for the engine's `rc`.
    let script = script.env("ROCSHMEM_BACKEND", "gda").env("FERRYWIRE_TRANSPORTS", "shm,tcp");
    let nic = ferrywire_test_mlx5::library();
    let [_, (name, sysfs)] = ferrywire_test_mlx5::environment();
    script.env(name, sysfs).also_libraries(nic.parent().unwrap())
}

/// As between hosts. Even ranks have completion entries of 64 bytes, and odd ones of 128.
fn by_nic(script: Script) -> Script {
    beside_mappings(script).env("ROCSHMEM_DISABLE_MIXED_IPC", "1")
}

#[test]
fn every_family_works_by_nic() {
    by_nic(suite(4, &format!("{FAMILIES} host"))).run().passed(4);
}

#[test]
fn a_nics_atomics_follow_stores_through_mappings() {
    beside_mappings(suite(4, "signals order atomics barriers alltoallv")).run().passed(4);
}

#[test]
fn the_example_gives_right_values() {
    by_nic(example(4)).run().gave_right_values(4);
}

#[test]
fn a_queue_wraps_past_65536_requests() {
    by_nic(suite(2, "nic_wraps=66000")).run().passed(2);
}

#[test]
fn waves_of_64_that_fill_two_queues_do_not_deadlock() {
    by_nic(suite(2, "nic_overfills")).env("FIBRES_WAVE", "64").run().passed(2);
}

#[test]
fn a_wave_rings_one_queue_while_it_awaits_its_turn_at_another() {
    by_nic(suite(2, "nic_crosses_turns")).run().passed(2);
}

#[test]
fn an_atomic_does_not_pass_a_get() {
    by_nic(suite(2, "nic_fences_gets")).run().passed(2);
}

#[test]
fn registered_buffers_are_used_in_place_and_others_are_staged() {
    by_nic(suite(2, "nic_buffers")).run().passed(2);
}

#[test]
fn hosts_and_kernels_share_a_word() {
    beside_mappings(suite(4, "nic_and_host")).run().passed(4);
}

const REFUSED: &str = "rank 1: the NIC failed a request: the peer's NIC refused access";

#[test]
fn an_error_completion_ends_the_job_with_the_rank_and_the_cause() {
    by_nic(suite(2, "nic_error")).run().failed().said(REFUSED);
}

#[test]
fn an_error_that_no_kernel_polls_for_ends_its_wait() {
    let run = by_nic(suite(2, "nic_error_unseen")).run();
    run.said(&format!("told of 1: {REFUSED}")).said("the kernel found syndrome 0x13 from 1");
}

#[test]
fn a_rank_with_no_fit_nic_stops_the_start_and_is_named() {
    for (lack, cause) in [
        ("FERRYWIRE_SYSFS=$HOME/absent", "it needs a ConnectX NIC"),
        ("TEST_NIC_ATOMICS=0", "no ConnectX NIC here has both atomics and a port that is up"),
        ("TEST_NIC_MASKED_ATOMICS=0", "trying the NIC's masked atomics"),
    ] {
        let command = format!(r#"[ $FERRYWIRE_RANK = 1 ] && export {lack}; exec "$SUITE""#);
        let run = by_nic(job(2, &command)).run().failed();
        run.said("ROCSHMEM_BACKEND=gda cannot start on rank 1").said(cause);
    }
}
