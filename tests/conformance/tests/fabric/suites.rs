//! The conformance suite on each library.

use ferrywire_conformance::{Budget, Case, Provider, cases, run, suite, vm_suite};

const BUDGET: Budget = Budget { blocks: 20_000, rounds: 50, cycles: 6, ..Budget::NATIVE };

fn libfabric(provider: &str) -> Provider {
    Provider::new("libfabric").env("FI_PROVIDER", provider)
}

fn ucx(transports: &str) -> Provider {
    Provider::new("ucx").env("UCX_TLS", transports)
}

suite!(libfabric_tcp, libfabric("tcp").budget(BUDGET));
suite!(libfabric_shm, libfabric("shm").budget(BUDGET));
suite!(ucx_tcp, ucx("tcp").budget(BUDGET));
suite!(ucx_shared_memory, ucx("sm").budget(BUDGET));
vm_suite!(libfabric_verbs, libfabric("verbs").devices("rxe0", "rxe1"));
vm_suite!(ucx_rc_verbs, ucx("rc_verbs").devices("rxe0", "rxe1"));

/// Runs every case that keeps to one process, as the simulated library does.
fn simulate(test: &'static str, profile: &str) {
    let provider = Provider::new("libfabric")
        .env("SIMULATED_FABRIC", profile)
        .env("LD_LIBRARY_PATH", ferrywire_test_libfabric::folder().display())
        .budget(Budget { bytes: 1 << 20, rounds: 100, ..Budget::SMALL });
    let in_one_process =
        |(name, _): &&Case| !name.starts_with("processes::") && !name.contains("frozen");
    run(test, provider, &cases::ALL.iter().filter(in_one_process).copied().collect::<Vec<_>>());
}

#[test]
fn native_writes_over_two_rails_that_reorder_freely() {
    simulate(concat!(module_path!(), "::native_writes_over_two_rails_that_reorder_freely"), "efa");
}

#[test]
fn native_writes_with_a_key_for_each_link() {
    simulate(concat!(module_path!(), "::native_writes_with_a_key_for_each_link"), "cxi");
}

#[test]
fn messages_over_two_rails_that_reorder_freely() {
    simulate(
        concat!(module_path!(), "::messages_over_two_rails_that_reorder_freely"),
        "unregistered",
    );
}
