//! `ferrywire cc`, and the files that C, OpenSHMEM and rocSHMEM programs are built with.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Failure, Outcome};

pub const LIBRARY: &str = "libferrywire_openshmem.so";

#[derive(clap::Args)]
#[command(disable_help_flag = true, disable_version_flag = true)]
pub struct Args {
    /// Write the headers, wrappers and pkg-config files under PREFIX, for packaging
    #[arg(long, value_name = "PREFIX", hide = true, exclusive = true)]
    install: Option<PathBuf>,
    /// Passed to the compiler: FERRYWIRE_CC, or cc
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    if let Some(prefix) = args.install {
        install(&prefix)?;
        return Ok(Outcome::Fine);
    }
    // Through the shell, as an unpacked wheel may have lost its modes.
    let error = Command::new("/bin/sh").arg(parts()?.oshcc).args(args.args).exec();
    Err(Failure::failed(format!("cannot start /bin/sh: {error}")))
}

pub struct Parts {
    pub include: PathBuf,
    pub library: PathBuf,
    pub pkg_config: PathBuf,
    pub oshcc: PathBuf,
    pub oshrun: PathBuf,
}

/// Finds the parts in the prefix that holds this command. Cargo builds only the command and the
/// library, so there the rest is written into a folder beside them.
pub fn parts() -> Result<Parts, Failure> {
    let command = std::env::current_exe()?;
    let folder = command.parent().unwrap_or(&command);
    let installed = folder.parent().unwrap_or(folder);
    let (prefix, library) = if folder.join(LIBRARY).is_file() {
        let prefix = folder.join("shmem");
        write_files(&prefix, "..", "..")?;
        (prefix, folder.join(LIBRARY))
    } else if installed.join("lib").join(LIBRARY).is_file() {
        (installed.to_owned(), installed.join("lib").join(LIBRARY))
    } else {
        return Err(Failure::failed(format!(
            "{LIBRARY} is not in {}: build the whole workspace, or install the Python package",
            folder.display()
        )));
    };
    let [include, oshcc, oshrun] = ["include", "bin/oshcc", "bin/oshrun"].map(|at| prefix.join(at));
    Ok(Parts { include, library, pkg_config: prefix.join("lib/pkgconfig"), oshcc, oshrun })
}

/// For a prefix with the command in `bin` and the library in `lib`. It can be moved afterwards.
pub fn install(prefix: &Path) -> io::Result<()> {
    write_files(prefix, "bin", "lib")
}

/// `bin` and `lib` lead from the prefix to the command and the library.
fn write_files(prefix: &Path, bin: &str, lib: &str) -> io::Result<()> {
    let fill = |template: &str| {
        let version = env!("CARGO_PKG_VERSION");
        template.replace("@BIN@", bin).replace("@LIB@", lib).replace("@VERSION@", version)
    };
    let compiler = |default| fill(include_str!("oshcc.in")).replace("@COMPILER@", default);
    let include = prefix.join("include");
    for (name, text) in ferrywire_shmem_table::headers() {
        update(&include.join(name), &text, 0o644)?;
    }
    for (name, text) in ferrywire_rocshmem_headers::headers() {
        update(&include.join(name), &text, 0o644)?;
    }
    let files = [
        ("include/ferrywire.h", include_str!("../../../c/include/ferrywire.h").to_owned(), 0o644),
        ("lib/pkgconfig/ferrywire.pc", fill(include_str!("ferrywire.pc.in")), 0o644),
        ("lib/pkgconfig/ferrywire-shmem.pc", fill(include_str!("ferrywire-shmem.pc.in")), 0o644),
        ("bin/oshcc", compiler("FERRYWIRE_CC:-cc"), 0o755),
        ("bin/oshc++", compiler("FERRYWIRE_CXX:-c++"), 0o755),
        ("bin/oshrun", fill(include_str!("oshrun.in")), 0o755),
    ];
    files.iter().try_for_each(|(name, text, mode)| update(&prefix.join(name), text, *mode))
}

/// Leaves a current file alone, and replaces another in one step: builds run in parallel.
fn update(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let write = || {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
        io::Result::Ok(file.into_temp_path().persist(path)?)
    };
    write().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}
