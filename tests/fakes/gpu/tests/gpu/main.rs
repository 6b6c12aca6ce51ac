//! The GPU code against the stand-in drivers and, with `--ignored real_gpu`, against a real one.

use ferrywire_gpu::{self as gpu, Gpu};
use ferrywire_test_gpu::Driver;
use ferrywire_test_support::process::{Child, PATIENCE, Role};

/// Declares a test for each stand-in that calls `$name(driver)` in a process of its own.
macro_rules! on_stand_ins {
    ($($name:ident $(without $switch:literal)?),* $(,)?) => {$(
        mod $name {
            use ferrywire_test_gpu::Driver;

            fn run(driver: Driver) {
                crate::alone(Some(driver), &[$(($switch, "0"))?], || super::$name(driver));
            }

            #[test]
            fn cuda() {
                run(Driver::Cuda);
            }

            #[test]
            fn hip() {
                run(Driver::Hip);
            }
        }
    )*};
}

/// The same for `$name()`, which also runs on a real GPU.
macro_rules! on_every_gpu {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use ferrywire_test_gpu::Driver;

            #[test]
            fn cuda() {
                crate::alone(Some(Driver::Cuda), &[], super::$name);
            }

            #[test]
            fn hip() {
                crate::alone(Some(Driver::Hip), &[], super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real_gpu() {
                crate::alone(None, &[], super::$name);
            }
        }
    )*};
}

mod batches;
mod blocked;
mod broadcast;
mod caches;
mod containers;
mod copies;
mod drivers;
mod files;
mod freeing;
mod leases;
mod memory;
mod neighbours;
mod ordering;
mod pinning;
mod refusals;
mod remapping;
mod routes;
mod sharing;
mod streams;
mod transfers;

/// Runs the calling test again in a new process, as drivers and routes last as long as one does.
fn alone(driver: Option<Driver>, variables: &[(&str, &str)], body: impl FnOnce()) {
    let test = std::thread::current().name().expect("a test's thread bears its name").to_owned();
    let role = Role::new(format!("gpu::{test}").leak());
    if role.is_playing() {
        return role.play(|parent| {
            body();
            parent.say("passed");
        });
    }
    let mut command = role.command();
    if let Some(driver) = driver {
        driver.install(&mut command);
    }
    command.envs(variables.iter().copied());
    let mut child = Child::spawn(command);
    // This waits for a whole test, and some move gibibytes.
    assert_eq!(child.hear_within(10 * PATIENCE), "passed");
    child.finish();
}

/// A stand-in's first GPU, where a host has a real one of the other vendor too.
fn first_gpu() -> Gpu {
    let gpus = gpu::list().unwrap();
    let stand_in = gpus.iter().find(|gpu| gpu.describe().contains("Test GPU"));
    *stand_in.or(gpus.first()).expect("this host has no GPU")
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in {text:?}"));
}
