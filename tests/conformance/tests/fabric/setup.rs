//! The libraries, real and simulated, and how a child is pointed at one.

use std::process::Command;
use std::sync::Arc;

use ferrywire_test_gpu::Driver;
use ferrywire_test_libfabric as simulated;
use ferrywire_test_support::process::{Child, Role};
use ferrywire_transport::{Options, Result, Transport};

#[derive(Clone, Copy)]
pub enum Library {
    /// With this `FI_PROVIDER`.
    Libfabric(&'static str),
    /// With this `UCX_TLS`.
    Ucx(&'static str),
    /// With this profile of the simulated library.
    Simulated(&'static str),
}

impl Library {
    pub fn command(self, role: Role) -> Command {
        let mut command = role.command();
        let transport = if matches!(self, Self::Ucx(_)) { "ucx" } else { "libfabric" };
        command.env("FERRYWIRE_TRANSPORTS", transport);
        match self {
            Self::Libfabric(provider) => command.env("FI_PROVIDER", provider),
            Self::Ucx(transports) => command.env("UCX_TLS", transports),
            Self::Simulated(profile) => {
                command.env("SIMULATED_FABRIC", profile).env("LD_LIBRARY_PATH", simulated::folder())
            }
        };
        command
    }
}

/// Runs the body of the test at `path` in a child that has eight simulated NICs and three GPUs.
pub fn on_simulated_host(path: &'static str, profile: &'static str, body: impl FnOnce()) {
    let role = Role::new(path);
    if role.is_playing() {
        return role.play(|parent| {
            body();
            parent.say("passed");
        });
    }
    let mut command = Library::Simulated(profile).command(role);
    let driver = Driver::Cuda.library();
    let folders = std::env::join_paths([simulated::folder(), driver.parent().unwrap()]).unwrap();
    command.env("LD_LIBRARY_PATH", folders).env("SIMULATED_NICS", "8");
    command.env("FERRYWIRE_SYSFS", simulated::sysfs());
    let mut child = Child::spawn(command);
    assert_eq!(child.hear(), "passed");
    child.finish();
}

/// Declares a test that runs [`on_simulated_host`].
#[macro_export]
macro_rules! simulated {
    ($name:ident, $profile:literal, $body:expr) => {
        #[test]
        fn $name() {
            let path = concat!(module_path!(), "::", stringify!($name));
            $crate::setup::on_simulated_host(path, $profile, $body);
        }
    };
}

/// On a simulated host: the transport on these NICs.
pub fn open_nics(devices: &str) -> Arc<dyn Transport> {
    open(Options { devices: Some(devices.into()), sysfs: simulated::sysfs(), ..named() }).unwrap()
}

/// In a child: opens the transport that its parent chose.
pub fn open(options: Options) -> Result<Arc<dyn Transport>> {
    ferrywire_transport::open(&std::env::var("FERRYWIRE_TRANSPORTS").unwrap(), &options)
}

pub fn named() -> Options {
    Options { named: true, ..Options::default() }
}

/// A test of `$check(library)` for each real library that needs no NIC.
#[macro_export]
macro_rules! on_real_libraries {
    ($check:path) => {
        $crate::on_each! { $check:
            libfabric_tcp Libfabric("tcp"),
            libfabric_shm Libfabric("shm"),
            ucx_tcp Ucx("tcp"),
            ucx_shared_memory Ucx("sm"),
        }
    };
}

#[macro_export]
macro_rules! on_each {
    ($check:path: $($(#[$attribute:meta])* $name:ident $kind:ident($choice:literal),)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            $check($crate::setup::Library::$kind($choice));
        }
    )*};
}
