//! Network namespaces as separate hosts. Each lives only as long as the process that holds it.

use std::process::Command;

use ferrywire_conformance::{Actor, Memory, Stage};
use ferrywire_test_support::process::{Child, eventually};

/// Whether this user may make namespaces. If not, the test is skipped.
pub fn may_unshare(test: &str) -> bool {
    let script = "ip link add near type veth peer name far && nft list ruleset && nsenter -V";
    let probe = Command::new("unshare").args(["--net", "--mount", "sh", "-c", script]).output();
    let works = probe.is_ok_and(|output| output.status.success());
    if !works {
        ferrywire_test_support::skip(&format!("root, iproute2 and nftables for {test}"));
    }
    works
}

pub struct Host {
    holder: Child,
}

impl Host {
    pub fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "cat"]);
        let holder = Child::spawn(command);
        let network =
            |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        eventually("the namespace exists", || network(&holder.id().to_string()) != network("self"));
        let host = Self { holder };
        host.run("ip link set lo up");
        host
    }

    /// Joins two hosts by an interface called `name`, with addresses `network`.1 and `network`.2.
    pub fn link(&self, other: &Self, name: &str, network: &str) {
        self.run(&format!(
            "ip link add {name} type veth peer name {name} netns {}",
            other.holder.id()
        ));
        for (host, number) in [(self, 1), (other, 2)] {
            host.run(&format!(
                "ip address add {network}.{number}/24 dev {name} && ip link set {name} up"
            ));
        }
        for host in [self, other] {
            eventually("the link is up", || {
                host.run(&format!("ip link show {name}")).contains("state UP")
            });
        }
    }

    /// Silently drops all that enters or leaves by `interface`, until [`Self::mend`].
    pub fn cut(&self, interface: &str) {
        self.run(&format!(
            "nft 'table inet cut {{
                chain in {{ type filter hook input priority 0; iifname {interface} drop; }}
                chain out {{ type filter hook output priority 0; oifname {interface} drop; }}
            }}'"
        ));
    }

    pub fn mend(&self) {
        self.run("nft delete table inet cut");
    }

    pub fn actor(&self, stage: Stage, settings: &[(&str, &str)]) -> Actor {
        self.actor_under(stage, &[], settings)
    }

    pub fn actor_under(&self, stage: Stage, wrapper: &[&str], settings: &[(&str, &str)]) -> Actor {
        let holder = self.holder.id().to_string();
        let wrapper = [&["nsenter", "--target", &holder, "--net"], wrapper].concat();
        // Real hosts share no /dev/shm.
        let usual = [("token", "secret"), ("timeout", "50"), ("socket_dir", "off")];
        let settings = [&usual, settings].concat();
        stage.actor(&wrapper, &settings, Memory::Registered)
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let holder = self.holder.id().to_string();
        let output = Command::new("nsenter")
            .args(["--target", &holder, "--net", "sh", "-c", script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
