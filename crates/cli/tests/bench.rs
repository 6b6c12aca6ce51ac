//! `ferrywire bench`, as a user runs it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use ferrywire_test_support::process::eventually;
use serde_json::Value;

const QUICK: &str = "--seconds 0.02 --pool 256K --json";

fn bench(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrywire"));
    command.arg("bench").args(words.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The rows of a run that must have passed.
fn rows(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let document: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rows = document["results"].as_array().unwrap().clone();
    for row in &rows {
        let number = |name: &str| row[name].as_f64().unwrap();
        assert_eq!(row["verified"], true, "{row}");
        assert!(number("p50_us") > 0.0 && number("p50_us") <= number("p99_us"), "{row}");
        let ratio = number("gb_per_s") * 1e3 / number("mops") / number("size");
        assert!((ratio - 1.0).abs() < 1e-9, "{row}");
    }
    rows
}

fn run(words: &str) -> Vec<Value> {
    rows(bench(&format!("{QUICK} {words}")).output().unwrap())
}

fn assert_every_operation_runs(transport: &str, memory: &str) {
    for (work, count) in [
        ("--op write,read,send --size 7,20K --batch 3", 6),
        ("--op fetch-add --size 4,8 --batch 5", 2),
        ("--op write,send --size 8,20K --ping-pong", 4),
        ("--op fetch-add --size 4,8 --ping-pong", 2),
        ("--beside 1M", 1),
        ("--op write,read --size 20K --batch 2 --depth 4", 2),
    ] {
        let rows = run(&format!("--transport {transport} --memory {memory} {work}"));
        assert_eq!(rows.len(), count, "{work}");
        assert!(rows.iter().all(|row| row["transport"] == transport && row["memory"] == memory));
    }
}

#[test]
fn every_operation_is_measured_and_verified() {
    assert_every_operation_runs("shm", "registered");
    assert_every_operation_runs("shm", "allocated");
    assert_every_operation_runs("tcp", "registered");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn writes_and_reads_are_measured_over_rc_in_vm() {
    let rows = run("--transport rc --devices rxe0 --op write,read --size 4K --batch 8");
    assert!(rows.len() == 2 && rows.iter().all(|row| row["transport"] == "rc"));
}

#[test]
fn limits_are_measured_beside_the_engine() {
    for (mode, first) in [("--size 4K --batch 8", "memcpy"), ("--ping-pong", "cache line")] {
        let limits = &run(&format!("--limits {mode}"))[0]["limits"];
        for (index, name) in [first, "raw socket"].into_iter().enumerate() {
            assert!(limits[index]["name"] == name && limits[index]["verified"] == true, "{limits}");
        }
    }
}

#[test]
fn the_table_and_the_plot_show_each_size() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = bench("--size 8,4KiB --batch 2 --seconds 0.02 --pool 0 --plot");
    let output = command.arg(folder.path().join("plot.svg")).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines[2][..5], ["shm", "registered", "write", "4K", "2"], "{table}");
    let plot = std::fs::read_to_string(folder.path().join("plot.svg")).unwrap();
    assert!(plot.contains(">4K<") && plot.contains("shm: write") && !plot.contains("NaN"));
}

/// Killed when dropped.
struct Running(Option<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

#[test]
fn a_listener_serves_one_client_and_reports_the_same() {
    let mut running = Running(bench("--listen 127.0.0.1:0 --json").spawn().ok());
    let mut log = BufReader::new(running.0.as_mut().unwrap().stderr.take().unwrap()).lines();
    let address = log.next().unwrap().unwrap().replace("listening on ", "");
    let ours = run(&format!("--connect {address} --transport tcp --size 100"));
    let theirs = rows(running.0.take().unwrap().wait_with_output().unwrap());
    assert_eq!([&ours[0]["size"], &theirs[0]["size"]], [100, 100]);
}

#[test]
fn the_second_process_dies_with_the_first() {
    let running = Running(bench("--size 8 --seconds 100").spawn().ok());
    let id = running.0.as_ref().unwrap().id();
    let stat = |id: &str| std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    let mut second = None;
    eventually("there is a second process", || {
        let names = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        second = names.filter_map(|name| name.into_string().ok()).find(|name| {
            stat(name).rsplit(") ").next().unwrap().split(' ').nth(1) == Some(&id.to_string())
        });
        second.is_some()
    });
    drop(running);
    eventually("it has died", || {
        let stat = stat(second.as_ref().unwrap());
        stat.is_empty() || stat.contains(") Z ")
    });
}

#[test]
fn a_wrong_call_exits_with_2_and_names_the_cause() {
    for (words, cause) in [
        ("--size 4Q", "4Q"),
        ("--size 0", "at least one byte"),
        ("--batch 0", "count of blocks"),
        ("--seconds nan", "seconds above 0"),
        ("--op fetch-add --size 4K", "--size 4 or 8"),
        ("--op read --ping-pong", "sees nothing"),
        ("--memory gpu --op send", "--op write or read"),
        ("--memory gpu --limits", "--limits"),
        ("--transport pigeon", "pigeon"),
        ("--plot /no/such/folder/plot.svg", "/no/such/folder"),
        ("--listen 127.0.0.1:0 --connect 127.0.0.1:1", "--connect"),
    ] {
        let output = bench(words).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{words}: {message}");
    }
}

#[test]
fn a_pool_larger_than_memory_is_an_error() {
    let output = bench("--size 1000000G").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("are free"));
}
