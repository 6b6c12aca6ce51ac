//! `ferrywire report`, as a user runs it.

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use ferrywire::{Engine, Settings};
use ferrywire_test_gpu::Driver;
use ferrywire_test_support::process::PATIENCE;
use serde_json::Value;

const QUICK: &str = "--size 1M --seconds 0.02 --filter /put/4K/1";
const TOKEN: &str = "a-token-that-stays-secret";

fn report(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrywire"));
    command.arg("report").args(words.split_whitespace()).env("FERRYWIRE_TOKEN", TOKEN);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn page(output: Output, status: i32) -> String {
    let page = String::from_utf8(output.stdout).unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{page}\n{log}");
    assert!(!page.contains(TOKEN) && !log.contains(TOKEN));
    page
}

#[track_caller]
fn document(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&page(command.arg("--json").output().unwrap(), status)).unwrap()
}

fn rows(document: &Value) -> &[Value] {
    document["bench"]["results"].as_array().unwrap()
}

/// Each row's transport, memory and operation.
fn work(document: &Value) -> Vec<String> {
    let words = |row: &Value| {
        assert!(row["verified"] == true && row["gb_per_s"].as_f64().unwrap() > 0.0, "{row}");
        ["transport", "memory", "op"].map(|field| row[field].as_str().unwrap()).join(" ")
    };
    rows(document).iter().map(words).collect()
}

/// Killed when dropped.
struct Listener {
    child: Option<Child>,
    address: String,
    log: Lines<BufReader<ChildStderr>>,
}

impl Listener {
    fn start(command: &mut Command) -> Self {
        let mut child = command.args(["--listen", "127.0.0.1:0"]).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let line = log.find(|line| line.as_ref().unwrap().contains("--connect")).unwrap().unwrap();
        let address = line.rsplit(' ').next().unwrap().trim_end_matches('`').into();
        Self { child: Some(child), address, log }
    }

    fn finish(&mut self) -> Output {
        self.child.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

#[test]
fn one_host_reports_on_host_and_gpu_memory_even_under_a_launcher() {
    let mut command = report(QUICK);
    Driver::Cuda.install(&mut command).env("FERRYWIRE_TRANSPORTS", "tcp");
    let found = document(command.env("RANK", "3").env("WORLD_SIZE", "8"), 0);
    assert_eq!(found["doctor"]["between_hosts"], "tcp");
    assert!(found["listener_doctor"].is_null());
    assert!(found["verify"]["passed"].as_u64().unwrap() > 0);
    assert!(found["verify"]["failed"] == 0 && found["verify"]["ranks"] == 2);
    let expected = ["tcp registered write", "tcp registered read", "tcp gpu write", "tcp gpu read"];
    assert_eq!(work(&found), expected);
    assert!(rows(&found).iter().all(|row| row["share_of_link"].is_null()));
}

#[test]
fn two_hosts_print_one_report_and_the_listener_outlasts_wrong_callers() {
    let mut listener = Listener::start(report("").env("FERRYWIRE_TRANSPORTS", "tcp"));
    let connect = format!("{QUICK} --connect {}", listener.address);
    let refused = report(&connect).env("FERRYWIRE_TOKEN", "wrong").output().unwrap();
    assert_eq!(page(refused, 1), "");
    let engine = Engine::new(Settings::new().token(TOKEN).transports("tcp")).unwrap();
    // The listener may hang up before it has acknowledged this.
    let _ = engine.connect(&listener.address).unwrap().notify(b"hello").unwrap().wait();

    let found = document(report(&connect).env("FERRYWIRE_TRANSPORTS", "tcp"), 0);
    assert_eq!(found["doctor"]["pairs"][0]["reachable"], true);
    assert_eq!(found["listener_doctor"]["pairs"][0]["reachable"], true);
    assert!(found["verify"]["failed"] == 0 && found["verify"]["ranks"] == 2);
    assert_eq!(work(&found)[..2], ["tcp registered write", "tcp registered read"]);

    let page = page(listener.finish(), 0);
    let passed = format!("{} passed", found["verify"]["passed"]);
    for part in ["The listening host", "1 of 1 reach", &passed, "registered read", "Everything"] {
        assert!(page.contains(part), "{part:?} is not in:\n{page}");
    }
}

#[test]
fn a_step_that_fails_is_recorded_and_fails_the_report() {
    let found = document(report(QUICK).env("FERRYWIRE_TRANSPORTS", "pigeon"), 1);
    assert!(found["doctor"]["findings"].to_string().contains("pigeon"));
    let failures = found["failures"].as_array().unwrap();
    assert_eq!(failures[0], "doctor has found a failure");
    assert!(failures[1].as_str().is_some_and(|it| it.contains("verify") && it.contains("pigeon")));
}

#[test]
fn a_listener_whose_caller_leaves_says_so() {
    let mut listener = Listener::start(&mut report(""));
    let engine = Engine::new(Settings::new().token(TOKEN).transports("tcp")).unwrap();
    let greeting = concat!("ferrywire report ", env!("CARGO_PKG_VERSION"));
    engine.connect(&listener.address).unwrap().notify(greeting.as_bytes()).unwrap().wait().unwrap();
    engine.notification(Some(PATIENCE)).unwrap();
    drop(engine);
    assert_eq!(page(listener.finish(), 1), "");
    assert!(listener.log.any(|line| line.unwrap().contains("left early")));
}

#[test]
fn a_wrong_call_exits_with_2_and_names_the_cause() {
    for (words, cause) in [
        ("--size 0", "at least one byte"),
        ("--filter nothing", "verify --list"),
        ("--connect a:b:c", "not an address"),
        ("--listen 127.0.0.1:0 --size 4K", "--size"),
    ] {
        let output = report(words).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{words}: {message}");
    }
}

/// Stands in for `ib_write_bw`. Only a client on the right port prints a row.
const PERFTEST: &str = r#"#!/bin/sh
case "$*" in *"-d rxe0 "*"-s 1048576 "*" 127.0.0.1") echo " 1048576  70  0.00  0.80  0.0001" ;; esac
"#;

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn rdma_figures_are_set_against_the_link_and_perftest_in_vm() {
    let folder = tempfile::tempdir().unwrap();
    let perftest = folder.path().join("ib_write_bw");
    std::fs::write(&perftest, PERFTEST).unwrap();
    std::fs::set_permissions(&perftest, PermissionsExt::from_mode(0o755)).unwrap();
    let on = |device: &str, words: &str| {
        let mut command = report(words);
        command.env("FERRYWIRE_TRANSPORTS", "rc").env("FERRYWIRE_DEVICES", device);
        command.env("PATH", folder.path());
        command
    };
    let listener = Listener::start(&mut on("rxe1", ""));
    let found = document(&mut on("rxe0", &format!("{QUICK} --connect {}", listener.address)), 0);
    assert_eq!(work(&found), ["rc registered write", "rc registered read"]);
    let link = found["doctor"]["ports"][0]["gbit_per_s"].as_f64().unwrap() / 8.0;
    for row in rows(&found) {
        let figure = |name: &str| row[name].as_f64().unwrap();
        assert_eq!(row["ports"], serde_json::json!(["rxe0:1", "rxe1:1"]));
        assert_eq!((figure("link_gb_per_s"), figure("ib_write_bw_gb_per_s")), (link, 0.1));
        for (share, whole) in [("share_of_link", link), ("share_of_ib_write_bw", 0.1)] {
            assert!((figure(share) * whole / figure("gb_per_s") - 1.0).abs() < 1e-9, "{row}");
        }
    }
}
