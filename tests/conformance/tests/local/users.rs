//! Engines of two users on one host.

use std::process::Command;

use ferrywire_conformance::{Actor, Memory, Stage, stage};

/// It may still open any file, as the test binary can lie in a home that is closed to others.
const AS_NOBODY: [&str; 4] =
    ["setpriv", "--reuid=65534", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"];

fn two_users(stage: Stage, settings: &[(&str, &str)]) -> Option<[Actor; 2]> {
    let trial = Command::new(AS_NOBODY[0]).args(&AS_NOBODY[1..]).arg("true").output();
    if !trial.is_ok_and(|output| output.status.success()) {
        ferrywire_test_support::skip("root, to be two users");
        return None;
    }
    Some([&[][..], &AS_NOBODY].map(|wrapper| stage.actor(wrapper, settings, Memory::Allocated)))
}

#[test]
fn without_a_token_neither_end_takes_another_user() {
    let stage = stage!(without_a_token_neither_end_takes_another_user);
    // The dialler leaves the check to the listener only if it is insecure itself.
    let Some([mut one, mut other]) = two_users(stage, &[]) else { return };
    let Some([mut careless, _]) = two_users(stage, &[("insecure", "1")]) else { return };
    let errors = [
        one.try_order(&["connect", &other.address]),
        other.try_order(&["connect", &careless.address]),
        careless.try_order(&["connect", &other.address]),
    ];
    for error in errors.map(Result::unwrap_err) {
        assert!(error.starts_with("AccessDenied") && error.contains("FERRYWIRE_TOKEN"), "{error}");
    }
    assert_eq!([one.peers(), other.peers(), careless.peers()], [0; 3]);
}

#[test]
fn a_token_or_insecure_admits_another_user() {
    let stage = stage!(a_token_or_insecure_admits_another_user);
    for setting in [("token", "secret"), ("insecure", "1")] {
        let Some([mut owner, mut guest]) = two_users(stage, &[setting]) else { return };
        owner.blank("kv", 1 << 20);
        assert_eq!(guest.connect(&owner.address), "shm");
        guest.round_trip("kv");
    }
}
