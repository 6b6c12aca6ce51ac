//! `--listen` and `--connect` between hosts that have only TCP.

use std::process::Command;

use ferrywire::{Engine, Settings};

use crate::{Listener, Report, doctor, page};

fn over_tcp() -> Command {
    let mut command = doctor();
    command.env("FERRYWIRE_TRANSPORTS", "tcp");
    command
}

#[test]
fn hosts_without_rdma_try_tcp_and_both_print_the_matrix() {
    let listener = Listener::start(&mut over_tcp());
    let report = Report::of(over_tcp().args(["--connect", &listener.address]));
    let [pair] = report.list("pairs") else { panic!("{:#}", report.0) };
    assert_eq!((&pair["local"], &pair["reachable"]), (&"tcp".into(), &true.into()));
    let output = listener.finish();
    assert!(output.status.success(), "{output:?}");
    assert!(page(output).contains("       tcp\n  tcp  yes\n"));
}

#[test]
fn hosts_report_their_encryption_and_are_told_if_they_disagree() {
    let listener = Listener::start(over_tcp().env("FERRYWIRE_ENCRYPT_LOCAL", "1"));
    let call = |encrypt| {
        let mut command = over_tcp();
        Report::of(command.env("FERRYWIRE_ENCRYPT", encrypt).args(["--connect", &listener.address]))
    };
    let refused = call("off");
    assert_eq!(refused.0["encrypt"], false);
    refused.finds("error", &["this engine has encryption turned off"], "FERRYWIRE_ENCRYPT");
    assert_eq!(call("").0["sockets"], serde_json::json!({"flows": 1, "encrypted": true}));
    assert!(page(listener.finish()).contains("To the other doctor: 1 flow, encrypted."));
}

#[test]
fn a_listener_outlasts_a_wrong_token_and_a_caller_that_is_no_doctor() {
    let listener = Listener::start(over_tcp().env("FERRYWIRE_TOKEN", "right").arg("--json"));
    let call = |token| {
        Report::of(over_tcp().env("FERRYWIRE_TOKEN", token).args(["--connect", &listener.address]))
    };
    assert_eq!(call("wrong").troubles().len(), 1);
    call("").finds("error", &["No pair was tried", "it has a token"], "FERRYWIRE_TOKEN");

    let engine = Engine::new(Settings::new().token("right").transports("tcp")).unwrap();
    engine.connect(&listener.address).unwrap().notify(b"hello").unwrap().wait().unwrap();

    assert_eq!(call("right").troubles(), [""; 0]);
    assert_eq!(Report::from(listener.finish()).0["pairs"][0]["reachable"], true);
}

#[test]
fn a_listener_whose_caller_leaves_says_so() {
    let listener = Listener::start(over_tcp().arg("--json"));
    let engine = Engine::new(Settings::new().transports("tcp")).unwrap();
    engine.connect(&listener.address).unwrap().notify(br#"{"Hello":[]}"#).unwrap().wait().unwrap();
    engine.notification(Some(ferrywire_test_support::process::PATIENCE)).unwrap();
    drop(engine);
    Report::from(listener.finish()).finds("error", &["the other doctor left"], "--listen");
}

#[test]
fn calling_an_engine_that_is_no_doctor_ends() {
    let engine = Engine::new(Settings::new().transports("tcp")).unwrap();
    let report = Report::of(over_tcp().args(["--connect", engine.address()]));
    report.finds("error", &["is not this version's"], "--listen");
}
