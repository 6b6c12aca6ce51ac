//! The suite on `shm`, `tcp` and `rc`, and tests of the engine between real processes.

mod addresses;
mod containers;
mod encryption;
mod errors;
mod files;
mod flows;
mod futures;
mod hosts;
mod liar;
mod limits;
mod logging;
mod lookups;
mod mappings;
mod pages;
mod rails;
mod registering;
mod scale;
mod strangers;
mod users;
mod workers;

use ferrywire_conformance::{Bed, Memory, Provider, Side, Stage, suite, vm_suite};

suite!(shm_registered, Provider::new("shm"));
suite!(shm_allocated, Provider::new("shm").memory(Memory::Allocated));
suite!(tcp, Provider::new("tcp"));
suite!(tcp_encrypted, Provider::new("tcp").set("encrypt_local", true));

vm_suite!(rc, Provider::new("rc").devices("rxe0", "rxe1"));
vm_suite!(
    rc_with_low_limits,
    Provider::new("rc")
        .devices("rxe0", "rxe1")
        .set("max_message", "12K")
        .set_each("max_registration", "64K", "40K")
        .set("queue_depth", 16)
        .only(&["transfers", "notifications"])
);

/// The data paths that need no hardware.
const PATHS: [(&str, Memory); 3] =
    [("shm", Memory::Registered), ("shm", Memory::Allocated), ("tcp", Memory::Registered)];

fn bed(stage: Stage, (transport, memory): (&'static str, Memory)) -> Bed {
    Bed::new(stage, Provider::new(transport).memory(memory))
}

/// An engine in this process, for the caller's memory.
fn side(settings: &[(&str, &str)]) -> Side {
    Side::open(&[&[("timeout", "50")], settings].concat(), Memory::Registered).unwrap()
}
