//! The libraries, real and simulated, and how a child is pointed at one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use ferrywire_test_support::process::Role;
use ferrywire_transport::{Options, Result, Transport};

#[derive(Clone, Copy)]
pub enum Library {
    /// With this `FI_PROVIDER`.
    Libfabric(&'static str),
    /// With this `UCX_TLS`.
    Ucx(&'static str),
    /// With this profile of `simulated.c`.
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
                command.env("SIMULATED_FABRIC", profile).env("LD_LIBRARY_PATH", simulator())
            }
        };
        command
    }
}

/// The folder of the simulated library.
pub fn simulator() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated-fabric");
        std::fs::create_dir_all(&folder).unwrap();
        // Renamed into place, as other test processes may be loading it.
        let draft = folder.join(std::process::id().to_string());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../fakes/libfabric/simulated.c");
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", source, "-o"])
            .arg(&draft)
            .status();
        assert!(status.unwrap().success(), "the simulated library needs libfabric-dev");
        std::fs::rename(draft, folder.join("libfabric.so.1")).unwrap();
        folder
    })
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
