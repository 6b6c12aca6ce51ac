//! Finding, loading and configuring the libraries.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use ferrywire_test_support::process::Child;
use ferrywire_test_support::role;
use ferrywire_transport::Options;

use crate::pair::{Pair, listeners};
use crate::setup::{Library, named, open};

/// Every signal's handler, then the signal stack.
fn signal_state() -> Vec<usize> {
    // SAFETY: the calls only read the state, into structures for which zeroes are valid.
    unsafe {
        let (mut action, mut stack): (libc::sigaction, libc::stack_t) = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        let handlers = (1..32).map(|signal| {
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        });
        handlers.chain([stack.ss_sp.addr()]).collect()
    }
}

role!(GUEST, |parent| {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGINT, ignore as *const () as usize) };
    let before = signal_state();
    let transport = open(named()).unwrap();
    assert_eq!(signal_state(), before, "after loading");
    let mut pair = Pair::new(&*transport, &*transport);
    pair.carry(b"hello", &[], &[]);
    assert_eq!(signal_state(), before, "with a link");
    parent.say(listeners().iter().map(|port| port.ip().to_string()).collect::<Vec<_>>().join(" "));
});

mod a_library_keeps_signal_handlers_and_listens_only_on_loopback {
    use super::*;

    fn check(library: Library) {
        let mut child = Child::spawn(library.command(GUEST));
        let uses_tcp = matches!(library, Library::Libfabric("tcp") | Library::Ucx("tcp"));
        assert_eq!(child.hear(), if uses_tcp { "127.0.0.1 127.0.0.1" } else { "" });
        child.finish();
    }

    crate::on_real_libraries!(check);
}

role!(OPENER, |parent| {
    let variable = |name| std::env::var(name).ok();
    let options = match variable("AUTOMATIC_WITH_SYSFS") {
        Some(sysfs) => Options { sysfs: sysfs.into(), ..Options::default() },
        None => Options { devices: variable("FERRYWIRE_DEVICES"), ..named() },
    };
    let outcome = match open(options) {
        Ok(transport) => transport.ports().into_iter().map(|port| port.name + " ").collect(),
        Err(error) => format!("{:?}: {error} ", error.kind()),
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    parent.say(outcome + if maps.contains("/libfabric.so") { "(loaded)" } else { "(not loaded)" });
});

#[track_caller]
fn opening_says(
    library: Library,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
    words: &[&str],
) {
    let mut command = library.command(OPENER);
    adjust(&mut command);
    let outcome = Child::spawn(command).hear();
    assert!(words.iter().all(|word| outcome.contains(word)), "{outcome}");
}

#[test]
fn a_library_that_does_not_load_names_what_to_install() {
    let folder = tempfile::tempdir().unwrap();
    for (library, file, package) in [
        (Library::Libfabric("tcp"), "libfabric.so.1", "libfabric1"),
        (Library::Ucx("tcp"), "libucp.so.0", "libucx0"),
    ] {
        std::fs::write(folder.path().join(file), "no library").unwrap();
        opening_says(
            library,
            |child| child.env("LD_LIBRARY_PATH", folder.path()),
            &["cannot load", file, package],
        );
    }
}

#[test]
fn an_old_library_names_the_version_needed() {
    opening_says(
        Library::Simulated("old"),
        |child| child,
        &["too old (version 1.9)", "libfabric 1.15 or later"],
    );

    let folder = tempfile::tempdir().unwrap();
    let source = "void ucp_get_version(unsigned *a, unsigned *b, unsigned *c) { *a = 1, *b = 10; }";
    std::fs::write(folder.path().join("old.c"), source).unwrap();
    let built = Command::new("cc")
        .args(["-shared", "old.c", "-o", "libucp.so.0"])
        .current_dir(&folder)
        .status();
    assert!(built.unwrap().success());
    let words = ["too old (version 1.10)", "UCX 1.13 or later"];
    opening_says(Library::Ucx("tcp"), |child| child.env("LD_LIBRARY_PATH", folder.path()), &words);
}

#[test]
fn a_variable_that_leaves_nothing_is_named() {
    opening_says(
        Library::Libfabric("nonesuch"),
        |child| child,
        &["Setting", "FI_PROVIDER=nonesuch"],
    );
    opening_says(Library::Ucx("nonesuch"), |child| child, &["UCX_TLS"]);
    opening_says(
        Library::Ucx("tcp"),
        |child| child.env("UCX_RNDV_THRESH", "soon"),
        &["Setting", "RNDV_THRESH"],
    );
}

#[test]
fn each_nic_is_a_port_unless_the_device_list_leaves_it_out() {
    let efa = Library::Simulated("efa");
    opening_says(efa, |child| child, &["efa/simulated0 efa/simulated1 ("]);
    opening_says(efa, |child| child.env("FERRYWIRE_DEVICES", "^simulated1"), &["efa/simulated0 ("]);
    opening_says(efa, |child| child.env("FERRYWIRE_DEVICES", "other"), &["no domain", "other"]);
}

fn sysfs_with(driver: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let device = root.path().join("class/infiniband/nic0/device");
    std::fs::create_dir_all(&device).unwrap();
    symlink(Path::new("../../drivers").join(driver), device.join("driver")).unwrap();
    root
}

#[test]
fn the_automatic_choice_loads_libfabric_only_for_a_nic_that_verbs_cannot_use() {
    for (library, driver, words) in [
        (Library::Simulated("efa"), "mlx5_core", ["Absent", "(not loaded)"]),
        (Library::Simulated("efa"), "efa", ["efa/simulated0", "(loaded)"]),
        (Library::Libfabric("tcp"), "efa", ["Absent", "(loaded)"]),
    ] {
        let sysfs = sysfs_with(driver);
        opening_says(library, |child| child.env("AUTOMATIC_WITH_SYSFS", sysfs.path()), &words);
    }
}
