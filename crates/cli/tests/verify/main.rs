//! `ferrywire verify`, and the runner under it, as real jobs.

mod faults;
mod gpu;
mod matrix;
mod runner;

use std::process::Command;

use ferrywire_verify::report::{CaseResult, Report, Status};

const FERRYWIRE: &str = env!("CARGO_BIN_EXE_ferrywire");

fn verify(arguments: &str) -> Command {
    let mut command = Command::new(FERRYWIRE);
    command.arg("verify").args(arguments.split_whitespace());
    // A busy or emulated machine can take longer than the default over a handshake.
    command.env("FERRYWIRE_TIMEOUT", "60");
    command
}

/// Runs with `--json` and `--junit`, and checks that both and the exit status agree.
#[track_caller]
fn report_of(mut command: Command) -> Report {
    let junit = tempfile::NamedTempFile::new().unwrap();
    let output = command.arg("--json").arg("--junit").arg(junit.path()).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let report: Report = serde_json::from_value(json.clone()).unwrap();
    eprintln!("{}", report.summary());
    let counts =
        [Status::Passed, Status::Failed, Status::Skipped].map(|status| report.count(status));
    assert_eq!(
        ["passed", "failed", "skipped"].map(|key| json[key].as_u64().unwrap() as usize),
        counts
    );
    assert_eq!(output.status.code(), Some((counts[1] > 0).into()));
    assert_junit_agrees(&std::fs::read_to_string(junit.path()).unwrap(), &report);
    report
}

#[track_caller]
fn assert_junit_agrees(xml: &str, report: &Report) {
    let document = roxmltree::Document::parse(xml).unwrap();
    let suite = document.descendants().find(|node| node.has_tag_name("testsuite")).unwrap();
    let counts = [report.cases.len(), report.count(Status::Failed), report.count(Status::Skipped)];
    let stated =
        ["tests", "failures", "skipped"].map(|key| suite.attribute(key).unwrap().parse::<usize>());
    assert_eq!(stated, counts.map(Ok));
    let elements: Vec<_> = suite.children().filter(|node| node.is_element()).collect();
    assert_eq!(elements.len(), report.cases.len());
    for (element, case) in elements.iter().zip(&report.cases) {
        assert_eq!(element.attribute("name"), Some(&*case.name));
        let detail =
            element.first_element_child().map(|node| (node.tag_name().name(), node.text()));
        let expected = match case.status {
            Status::Passed => None,
            Status::Skipped => Some(("skipped", None)),
            Status::Failed => Some(("failure", Some(&*case.message))),
        };
        assert_eq!(detail, expected);
    }
}

#[track_caller]
fn only_failure(report: &Report) -> &CaseResult {
    let failed: Vec<_> = report.cases.iter().filter(|case| case.status == Status::Failed).collect();
    assert_eq!(failed.len(), 1);
    failed[0]
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
