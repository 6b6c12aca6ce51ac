//! Changes to the virtual machine's network, each undone when it is dropped.

use std::process::Command;

/// Runs `ip` or `tc` once, on commands separated by semicolons.
#[track_caller]
pub fn configure(program: &str, commands: &str) {
    assert!(std::path::Path::new("/sys/class/net/rail0a").exists(), "run this in tools/rdma-vm");
    let script = format!("echo '{}' | {program} -batch -", commands.replace("; ", "\n"));
    let status = Command::new("sh").args(["-c", &script]).status().unwrap();
    assert!(status.success() || std::thread::panicking(), "{script}");
}

pub struct Undo(&'static str, String);

impl Undo {
    pub fn after(program: &'static str, commands: &str, undo: &str) -> Self {
        let undo = Self(program, undo.into());
        configure(program, commands);
        undo
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        configure(self.0, &self.1);
    }
}

/// Restores a neighbour entry of `tools/rdma-vm`, without which a new link waits a second for ARP.
fn neighbour(rail: usize, end: char) -> String {
    let subnet = ["192.0.2", "198.51.100"][rail];
    let other = if end == 'a' { 2 } else { 1 };
    format!(
        "neighbour replace {subnet}.{other} lladdr 02:00:00:00:0{rail}:0{other} dev rail{rail}{end}"
    )
}

/// Takes the dialler's end of a rail down.
pub fn down(rail: usize) -> Undo {
    let up = format!("link set rail{rail}a up; {}", neighbour(rail, 'a'));
    Undo::after("ip", &format!("link set rail{rail}a down"), &up)
}

/// Takes the IPv4 address from end `a` or `b` of the first rail.
pub fn without_ipv4(end: char) -> Undo {
    let address = format!("192.0.2.{}/24 dev rail0{end}", if end == 'a' { 1 } else { 2 });
    let restore = format!("address add {address}; {}", neighbour(0, end));
    Undo::after("ip", &format!("address del {address}"), &restore)
}

/// Impairs both directions of the first rail.
pub struct Netem {
    _undo: Undo,
}

impl Netem {
    pub fn new(rule: &str) -> Self {
        let both = |verb: &str, rest: &str| {
            format!("qdisc {verb} dev rail0a root {rest}; qdisc {verb} dev rail0b root {rest}")
        };
        Self { _undo: Undo::after("tc", &both("add", &format!("netem {rule}")), &both("del", "")) }
    }
}

/// The bytes that the dialler's end of a rail has sent, by the kernel's count.
pub fn sent_on(rail: usize) -> u64 {
    let path = format!("/sys/class/net/rail{rail}a/statistics/tx_bytes");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}
