//! How an idle endpoint sleeps: on its queue's descriptor where it has one, and else in naps.

use std::ffi::c_int;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::handles::Handles;
use crate::Sleep;
use crate::middleware::listeners::is_readable;

const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// The target of native writes sees nothing of them, so it may be idle when a notification is due.
const LONGEST_NAP_ON_A_NIC: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// How long an EFA link is idle before it is worth a thread to make its descriptor work again.
const REARM_AFTER: Duration = Duration::from_millis(10);

pub struct Waiting {
    handles: Arc<Handles>,
    was_active: bool,
    idle_since: Instant,
    rearming: Option<JoinHandle<()>>,
}

impl Waiting {
    pub fn new(handles: &Arc<Handles>) -> Self {
        let handles = Arc::clone(handles);
        Self { handles, was_active: true, idle_since: Instant::now(), rearming: None }
    }

    pub fn note_activity(&mut self) {
        self.was_active = true;
    }

    /// An error is the library's code.
    pub fn prepare(&mut self, sleep: &mut Sleep) -> Result<(), c_int> {
        if std::mem::take(&mut self.was_active) {
            self.idle_since = Instant::now();
        }
        if let Some(thread) = self.rearming.take_if(|thread| thread.is_finished()) {
            let _ = thread.join();
        }
        let Some(wait) = self.handles.wait.filter(|_| self.rearming.is_none()) else {
            sleep.at_most(self.nap());
            return Ok(());
        };
        let fabric = &self.handles.domain.fabric;
        let mut queue = self.handles.queue.fid();
        // SAFETY: both are open.
        match unsafe { ((*fabric.get().ops).trywait)(fabric.fid(), &mut queue, 1) } {
            0 if self.handles.domain.is_efa() && is_readable(wait) => {
                sleep.at_most(self.nap());
                if self.idle_since.elapsed() >= REARM_AFTER {
                    self.rearm();
                }
            }
            0 => sleep.readable.push(wait),
            code if code == -libc::EAGAIN => sleep.at_most(Duration::ZERO),
            code => return Err(code),
        }
        Ok(())
    }

    fn nap(&self) -> Duration {
        let is_shm = self.handles.domain.core == "shm";
        let longest = if is_shm { LONGEST_NAP } else { LONGEST_NAP_ON_A_NIC };
        (self.idle_since.elapsed() / 8).clamp(SHORTEST_NAP, longest)
    }

    /// EFA's descriptor stays readable after an event, and gives no other, until a read of the queue
    /// has blocked. That takes a millisecond or two, so another thread does it, and reads nothing.
    fn rearm(&mut self) {
        let handles = Arc::clone(&self.handles);
        let block = move || {
            ferrywire_sys::block_signals();
            let (queue, none) = (&handles.queue, std::ptr::null_mut());
            // SAFETY: the queue is open and thread-safe, and is asked for no entry.
            unsafe { ((*queue.get().ops).sread)(queue.fid(), none, 0, std::ptr::null(), 2) };
        };
        // Without a thread the link naps on, and tries again later.
        self.rearming = thread::Builder::new().name("ferrywire-efa".into()).spawn(block).ok();
        self.idle_since = Instant::now();
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        // The thread holds the endpoint open.
        if let Some(thread) = self.rearming.take() {
            let _ = thread.join();
        }
    }
}
