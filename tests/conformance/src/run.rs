//! Runs cases, in a child process where the provider needs an environment.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use ferrywire_test_support::process::{Child, Role};

use crate::{Bed, Provider, Stage};

pub type Case = (&'static str, fn(&Bed));

const LONGEST_TEST: Duration = Duration::from_secs(900);

/// Held exclusively by a test that changes the network or needs the whole emulated machine.
static MACHINE: RwLock<()> = RwLock::new(());

/// The body of the test whose full path is `test`. Its child processes come through here too.
pub fn run(test: &'static str, provider: Provider, cases: &[Case]) {
    let stage = Stage::enter(test);
    let role = Role::new(test);
    if role.is_playing() {
        return role.play(|parent| {
            run_here(&Bed::new(stage, provider), cases);
            parent.say("passed");
        });
    }
    let alone = provider.emulated || provider.hook.is_some();
    let _exclusive = alone.then(|| MACHINE.write().unwrap_or_else(PoisonError::into_inner));
    let _shared = (!alone).then(|| MACHINE.read().unwrap_or_else(PoisonError::into_inner));
    let _guard = provider.hook.as_ref().map(|hook| hook());
    if provider.environment.is_empty() {
        return run_here(&Bed::new(stage, provider), cases);
    }
    let mut command = role.command();
    command.envs(provider.environment);
    // Its status alone would not do: a harness that finds no test of that name succeeds.
    let mut child = Child::spawn(command);
    assert_eq!(child.hear_within(LONGEST_TEST), "passed");
    child.finish();
}

fn run_here(bed: &Bed, cases: &[Case]) {
    if let [(_, case)] = cases {
        return case(bed);
    }
    let filter = std::env::var("CONFORMANCE_CASES").unwrap_or_default();
    let only = &bed.provider().only;
    let wanted = |name: &str| {
        name.contains(&filter) && (only.is_empty() || only.iter().any(|m| name.starts_with(m)))
    };
    let cases: Vec<_> = cases.iter().filter(|(name, _)| wanted(name)).collect();
    assert!(!cases.is_empty(), "no case matches {filter:?} in the modules {only:?}");
    let mut failed = Vec::new();
    for (name, case) in cases {
        let start = Instant::now();
        let passed = catch_unwind(AssertUnwindSafe(|| case(bed))).is_ok();
        eprintln!("{name}: {} in {:.2?}", if passed { "ok" } else { "FAILED" }, start.elapsed());
        if !passed {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these cases failed: {failed:#?}");
}
