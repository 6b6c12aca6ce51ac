//! Same-host transfers under what containers do: namespaces, a tiny /dev/shm, seccomp.

use std::path::Path;

use ferrywire_conformance::{Actor, Memory, Stage, stage};

use crate::hosts::{Host, may_unshare};
use crate::{PATHS, bed};

/// Runs its arguments with a /dev/shm of its own, of 64 KiB.
const OWN_DEV_SHM: [&str; 6] = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    "mount -t tmpfs -o size=64k shm /dev/shm && exec \"$@\"",
    "sh",
];

#[test]
fn hosts_that_only_share_a_name_take_the_network() {
    let stage = stage!(hosts_that_only_share_a_name_take_the_network);
    if !may_unshare("equal host names") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "eth0", "192.0.2");
    assert_eq!(near.run("uname -n"), far.run("uname -n"));
    let mut owner = far.actor_under(stage, &OWN_DEV_SHM, &[("listen", "192.0.2.2:0")]);
    owner.blank("kv", 1 << 20);

    let mut stranger = near.actor_under(stage, &OWN_DEV_SHM, &[]);
    assert_eq!(stranger.connect(&owner.address), "tcp");
    stranger.round_trip("kv");
    let mut insistent = near.actor_under(stage, &OWN_DEV_SHM, &[("transports", "shm")]);
    let error = insistent.try_order(&["connect", &owner.address]).unwrap_err();
    assert!(error.starts_with("Unsupported") && error.contains("shm"), "{error}");
    assert_eq!(far.actor(stage, &[]).connect(&owner.address), "shm");
}

/// An actor with every namespace of its own, which sees `volume` at `place`.
fn contained(
    stage: Stage,
    host: &Host,
    volume: &Path,
    place: &str,
    settings: &[(&str, &str)],
) -> Actor {
    let script = format!(
        "mount -t tmpfs shm /dev/shm && mkdir -p {place} && mount --bind \"$0\" {place} && exec \"$@\""
    );
    let unshare = ["unshare", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"];
    let wrapper = [&unshare[..], &["sh", "-c", &script, volume.to_str().unwrap()]].concat();
    host.actor_under(stage, &wrapper, settings)
}

#[test]
fn containers_use_shared_memory_only_if_they_share_a_directory() {
    let stage = stage!(containers_use_shared_memory_only_if_they_share_a_directory);
    if !may_unshare("containers") {
        return;
    }
    let (near, far) = (Host::new(), Host::new());
    near.link(&far, "eth0", "192.0.2");
    let [shared, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    // Each container's volume, where it is mounted, and `socket_dir`. Blank is the default.
    let named = (&shared, "/dev/shm/a", "/dev/shm/a");
    let by_default = (&shared, "/dev/shm", "");
    let not_named = (&shared, "/dev/shm/a", "");
    for (owner, writer, transport) in [
        (named, (&shared, "/dev/shm/b", "/dev/shm/b"), "shm"),
        (by_default, by_default, "shm"),
        (named, by_default, "shm"),
        (named, (&other, "/dev/shm/a", "/dev/shm/a"), "tcp"),
        (not_named, not_named, "tcp"),
        (by_default, (&shared, "/dev/shm", "off"), "tcp"),
    ] {
        let ends = [(&far, "192.0.2.2:0", owner), (&near, "192.0.2.1:0", writer)];
        let [mut owner, mut writer] = ends.map(|(host, listen, (volume, place, setting))| {
            let settings = [("listen", listen), ("socket_dir", setting)];
            contained(stage, host, volume.path(), place, &settings)
        });
        owner.blank("kv", 1 << 20);
        assert_eq!(writer.connect(&owner.address), transport, "{:?}", ends.map(|end| end.2));
        writer.round_trip("kv");
        owner.check("kv", 1);
        assert_eq!(shared.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_read_only_dev_shm_does_not_matter() {
    let stage = stage!(a_read_only_dev_shm_does_not_matter);
    if !may_unshare("a read-only /dev/shm") {
        return;
    }
    let script = "mount -t tmpfs -o ro shm /dev/shm && exec \"$@\"";
    let wrapper = ["unshare", "--mount", "sh", "-c", script, "sh"];
    let [mut writer, owner] =
        [(); 2].map(|()| stage.actor(&wrapper, &[("timeout", "50")], Memory::Allocated));
    assert_eq!(writer.connect(&owner.address), "shm");
}

#[test]
fn a_tiny_dev_shm_does_not_matter_and_holds_no_file() {
    let stage = stage!(a_tiny_dev_shm_does_not_matter_and_holds_no_file);
    if !may_unshare("a tiny /dev/shm") {
        return;
    }
    let [mut writer, mut owner] =
        [(); 2].map(|()| stage.actor(&OWN_DEV_SHM, &[("timeout", "50")], Memory::Allocated));
    owner.blank("kv", 16 << 20);
    assert_eq!(writer.connect(&owner.address), "shm");
    writer.round_trip("kv");
    owner.check("kv", 1);
    for actor in [writer, owner] {
        let folder = format!("/proc/{}/root/dev/shm", actor.process.id());
        assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
    }
}

/// Makes system calls fail in this thread, and in the threads and processes it starts.
pub fn deny(calls: &[libc::c_long]) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1));
        filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call that copies it, and the last call names no memory.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        assert_eq!(libc::syscall(calls[0], 0u64, 0u64, 0u64, 0u64, 0u64, 0u64), -1);
    }
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

#[test]
fn shared_memory_needs_no_cross_memory_attach() {
    let stage = stage!(shared_memory_needs_no_cross_memory_attach);
    let confined = std::thread::spawn(move || {
        deny(&[libc::SYS_process_vm_writev, libc::SYS_process_vm_readv]);
        for path in &PATHS[..2] {
            let bed = bed(stage, *path);
            let (mut writer, mut owner) = (bed.first_actor(&[]), bed.actor(&[]));
            owner.blank("kv", 8 << 20);
            writer.connect(&owner.address);
            writer.round_trip("kv");
            owner.check("kv", 1);
        }
    });
    confined.join().unwrap();
}

#[test]
fn both_ends_on_one_core_complete() {
    let stage = stage!(both_ends_on_one_core_complete);
    // SAFETY: no memory is involved.
    let core = unsafe { libc::sched_getcpu() }.to_string();
    for (transport, memory) in PATHS {
        let settings = [("transports", transport), ("timeout", "50")];
        let [mut writer, mut owner] =
            [(); 2].map(|()| stage.actor(&["taskset", "--cpu-list", &core], &settings, memory));
        owner.blank("kv", 16 << 20);
        writer.connect(&owner.address);
        writer.round_trip("kv");
        owner.check("kv", 1);
    }
}
