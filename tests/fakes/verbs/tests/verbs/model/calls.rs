//! The calls that are slow on real NICs: who makes them, and holding them for as long as a test likes.

use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use crate::harness::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Up to seconds, as the driver pins and maps each page.
    Register,
    /// On ionic it takes the kernel's routing lock.
    QueryPort,
    /// These are firmware commands.
    Deregister,
    CreateCq,
    DestroyCq,
    CreateQp,
    DestroyQp,
}

#[derive(Default)]
pub struct Calls {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    log: Vec<(Call, usize, ThreadId)>,
    held: Vec<Call>,
    /// The NICs whose callers are being held.
    waiting: Vec<usize>,
}

impl Calls {
    pub fn enter(&self, call: Call, nic: usize) {
        let mut state = self.state.lock().unwrap();
        state.log.push((call, nic, thread::current().id()));
        if state.held.contains(&call) {
            state.waiting.push(nic);
            self.changed.notify_all();
            let mut state = self.wait(state, |state| !state.held.contains(&call));
            state.waiting.retain(|&other| other != nic);
        }
    }

    /// Such calls do not return until [`Self::release`].
    pub fn hold(&self, calls: &[Call]) {
        self.state.lock().unwrap().held = calls.to_vec();
        self.changed.notify_all();
    }

    pub fn release(&self) {
        self.hold(&[]);
    }

    /// Whether so many calls come to be held at once.
    pub fn come_to_wait(&self, count: usize) -> bool {
        let is_enough = |state: &State| state.waiting.len() >= count;
        is_enough(&self.wait(self.state.lock().unwrap(), is_enough))
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        until: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_timeout_while(state, PATIENCE, |state| !until(state)).unwrap().0
    }

    pub fn forget(&self) {
        self.state.lock().unwrap().log.clear();
    }

    /// The NIC of each such call so far, in the NICs' order.
    pub fn nics_of(&self, wanted: Call) -> Vec<usize> {
        let state = self.state.lock().unwrap();
        let mut nics: Vec<_> =
            state.log.iter().filter(|(call, ..)| *call == wanted).map(|&(_, nic, _)| nic).collect();
        nics.sort_unstable();
        nics
    }

    pub fn made_by_this_thread(&self) -> Vec<Call> {
        let state = self.state.lock().unwrap();
        let own = state.log.iter().filter(|(.., caller)| *caller == thread::current().id());
        own.map(|&(call, ..)| call).collect()
    }
}
