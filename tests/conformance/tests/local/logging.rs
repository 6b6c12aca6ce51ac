//! What no caller can be told goes through `tracing`.

use std::sync::Mutex;

use ferrywire::ConnectOptions;
use ferrywire_test_support::process::eventually;
use ferrywire_test_support::role;

use crate::side;
use crate::strangers::{knock, opening};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Recorder;

impl std::io::Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn await_warning(words: &[&str]) {
    eventually(&format!("a warning has {words:?}"), || {
        let log = String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned();
        log.lines()
            .any(|line| line.contains("WARN") && words.iter().all(|word| line.contains(word)))
    });
}

// In a child, since a subscriber is for the whole process.
role!(REFUSER, |_| {
    tracing_subscriber::fmt().with_ansi(false).with_writer(|| Recorder).init();
    let owner = side(&[("transports", "tcp"), ("token", "sesame")]);
    let address = owner.engine.address();
    let near = side(&[("transports", "shm")]);
    let _later_release = knock(address, &opening(7, 9));
    await_warning(&["refused", "7 to 9", "1 to "]);
    for (token, words) in [("barley", &["tokens differ"][..]), ("sesame", &["shm", "tcp"])] {
        assert!(near.engine.connect_with(address, ConnectOptions::new().token(token)).is_err());
        await_warning(words);
    }
    assert!(!String::from_utf8_lossy(&LOG.lock().unwrap()).contains("sesame"));
});

#[test]
fn a_listener_logs_why_it_refused_a_version_a_token_or_a_transport() {
    REFUSER.spawn().finish();
}

role!(LEAVER, |_| {
    tracing_subscriber::fmt().with_ansi(false).with_writer(|| Recorder).init();
    let [owner, near] = [(); 2].map(|()| side(&[("transports", "tcp")]));
    // A large message runs until it is received, and nobody holds its handle.
    let with_unwatched_send = || {
        let peer = near.engine.connect(owner.engine.address()).unwrap();
        drop(peer.send_bytes(1, &[0; 1 << 20]).unwrap());
        peer
    };
    with_unwatched_send().disconnect();
    assert!(!String::from_utf8_lossy(&LOG.lock().unwrap()).contains("WARN"));
    with_unwatched_send().close().unwrap();
    await_warning(&["cut short 1 running"]);
});

/// A job that is ending hangs up in the middle of whatever its ranks were doing.
#[test]
fn closing_warns_of_the_transfers_that_it_cuts_short_and_disconnecting_does_not() {
    LEAVER.spawn().finish();
}
