//! Copies the ranks' output to this process's own, in whole lines so that they do not mix.

use std::io::{self, Read, Write};
use std::process::Child;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use ferrywire_sys::sync::lock;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 1 << 20;

#[derive(Default)]
pub struct Forwarders(Vec<JoinHandle<io::Result<()>>>);

impl Forwarders {
    pub fn forward(&mut self, child: &mut Child) -> io::Result<()> {
        if let Some(pipe) = child.stdout.take() {
            self.0.push(thread::Builder::new().spawn(|| copy_lines(pipe, io::stdout()))?);
        }
        if let Some(pipe) = child.stderr.take() {
            self.0.push(thread::Builder::new().spawn(|| copy_lines(pipe, io::stderr()))?);
        }
        Ok(())
    }

    /// Waits for the rest of the output. A forwarder that could not write closed its pipe, so
    /// the rank has had that error.
    pub fn finish(self) {
        self.0.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn copy_lines(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    // One lock for both streams, which are often one pipe.
    static WRITING: Mutex<()> = Mutex::new(());
    let mut pending = Vec::new();
    let mut chunk = vec![0; 1 << 16];
    loop {
        let len = match from.read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        let held = pending.len();
        pending.extend(&chunk[..len]);
        let ready = match chunk[..len].iter().rposition(|byte| matches!(byte, b'\n' | b'\r')) {
            Some(end) => held + end + 1,
            None if len == 0 || pending.len() > MAX_LINE => pending.len(),
            None => continue,
        };
        let _alone = lock(&WRITING);
        to.write_all(&pending[..ready])?;
        to.flush()?;
        pending.drain(..ready);
        if len == 0 {
            return Ok(());
        }
    }
}
