//! GPU to GPU between containers that share only a network link and a socket directory.

use std::path::Path;
use std::process::Command;

use ferrywire::{Access, Block, Engine, RawMemory, Region, Settings};
use ferrywire_test_gpu::{Count, Driver};
use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::{role, skip};
use ferrywire_verify::Pattern;

use crate::memory::{MIB, Memory, in_reverse};

const LEN: usize = 4 * MIB;
/// Small enough for the kernel to copy, so that staging would show in `LargestHostGrid`.
const PAGE: usize = 4096;

const UNSHARE: [&str; 7] =
    ["unshare", "--net", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"];

/// Each kind of memory has a region of this name at both ends.
const KINDS: [&str; 2] = ["whole", "slice"];

fn register(engine: &Engine, kind: &str) -> (Memory, Region) {
    let margin = if kind == "slice" { 4104 } else { 0 };
    let memory = Memory::locate(Memory::plain(0, LEN + 2 * margin).address + margin, LEN);
    let raw = RawMemory::new(memory.address as *mut u8, LEN as u64);
    // SAFETY: the memory is never freed.
    (memory, unsafe { engine.register_raw(kind, raw, Access::ReadWrite) }.unwrap())
}

fn pattern(seed: &str) -> Vec<u8> {
    Pattern::new(seed.parse().unwrap()).bytes(0, LEN as u64)
}

role!(CONTAINED, |parent| {
    parent.say("started");
    let driver = if parent.hear().unwrap() == "Cuda" { Driver::Cuda } else { Driver::Hip };
    let engine = Engine::new(Settings::new().token("secret").timeout(PATIENCE)).unwrap();
    let pools = KINDS.map(|kind| register(&engine, kind));
    let pool = |kind| &pools[usize::from(kind == KINDS[1])];
    let at = |page| (page * PAGE) as u64;
    let last = LEN / PAGE - 1;
    let blocks: Vec<_> = (0..=last).map(|it| Block::new(at(it), at(last - it), at(1))).collect();
    let mut peer = None;
    parent.say(engine.address());
    for order in std::iter::from_fn(|| parent.hear()).map(|order| &*order.leak()) {
        match order.split(' ').collect::<Vec<_>>()[..] {
            ["connect", address] => {
                parent.say(peer.insert(engine.connect(address).unwrap()).transport());
            }
            ["paint", kind, seed] => {
                pool(kind).0.write(&pattern(seed));
                parent.say("done");
            }
            ["holds-reversed", kind, seed] => {
                parent.say(pool(kind).0.read() == in_reverse(&pattern(seed), PAGE));
            }
            [verb @ ("write" | "read"), kind] => {
                let peer = peer.as_ref().unwrap();
                let (local, remote) = (&pool(kind).1, peer.region(kind).unwrap());
                let transfer = match verb {
                    "write" => peer.write(local, &remote, &blocks),
                    _ => peer.read(local, &remote, &blocks),
                };
                transfer.unwrap().wait_timeout(PATIENCE).unwrap();
                parent.say("done");
            }
            ["imports"] => parent.say(driver.imports_on(0)),
            ["host-grid"] => parent.say(driver.count(Count::LargestHostGrid)),
            _ => panic!("no such order: {order}"),
        }
    }
});

/// Starts a container at 192.0.2.`number`, which sees `volume` at a path of its own.
fn start(driver: Driver, volume: &Path, number: u8) -> Child {
    let script = r#"mount -t tmpfs shm /dev/shm && mkdir "$FERRYWIRE_SOCKET_DIR" &&
        mount --bind "$0" "$FERRYWIRE_SOCKET_DIR" && exec "$@""#;
    let wrapper = [&UNSHARE[..], &["sh", "-c", script, volume.to_str().unwrap()]].concat();
    let mut command = CONTAINED.command_under(&wrapper);
    command.env("FERRYWIRE_SOCKET_DIR", format!("/dev/shm/sockets-{number}"));
    command.env("FERRYWIRE_LISTEN", format!("192.0.2.{number}:0"));
    driver.install(&mut command);
    let mut container = Child::spawn(command);
    assert_eq!(container.hear(), "started");
    container
}

/// Joins the two by a veth pair.
fn link(containers: &[Child; 2]) {
    let run = |container: &Child, script: String| {
        let mut command = Command::new("nsenter");
        command.args(["--target", &container.id().to_string(), "--net", "sh", "-ec", &script]);
        assert!(command.status().unwrap().success(), "{script}");
    };
    let [near, far] = containers;
    run(near, format!("ip link add eth0 type veth peer name eth0 netns {}", far.id()));
    for (container, number) in [(near, 1), (far, 2)] {
        run(container, format!("ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up"));
    }
}

fn containers_copy_from_gpu_to_gpu(driver: Driver) {
    let script = "ip link add near type veth peer name far && nsenter -V";
    let probe = Command::new("unshare").args(&UNSHARE[1..]).args(["sh", "-c", script]).output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return skip("root and iproute2, for containers");
    }
    let volume = tempfile::tempdir().unwrap();
    // A new pair for each kind, so that the counters speak of that kind alone.
    for kind in KINDS {
        let mut both = [1, 2].map(|number| start(driver, volume.path(), number));
        link(&both);
        let [_, address] = both.each_mut().map(|it| it.ask(format!("{driver:?}")));
        let [near, far] = &mut both;
        assert_eq!(near.ask(format!("connect {address}")), "shm");

        near.ask(format!("paint {kind} 1"));
        near.ask(format!("write {kind}"));
        assert_eq!(far.ask(format!("holds-reversed {kind} 1")), "true", "{kind}: the write");
        far.ask(format!("paint {kind} 2"));
        near.ask(format!("read {kind}"));
        assert_eq!(near.ask(format!("holds-reversed {kind} 2")), "true", "{kind}: the read");

        assert_eq!(both.each_mut().map(|it| it.ask("host-grid")), ["0", "0"], "{kind}: staged");
        assert_ne!(both.each_mut().map(|it| it.ask("imports")), ["0", "0"], "{kind}: no import");
    }
}

#[test]
fn containers_copy_from_gpu_to_gpu_on_cuda() {
    containers_copy_from_gpu_to_gpu(Driver::Cuda);
}

#[test]
fn containers_copy_from_gpu_to_gpu_on_hip() {
    containers_copy_from_gpu_to_gpu(Driver::Hip);
}
