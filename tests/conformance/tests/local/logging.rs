//! The end that refuses a connection has no caller to tell, so it says why through `tracing`.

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
