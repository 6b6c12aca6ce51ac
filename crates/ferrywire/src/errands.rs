//! Short-lived threads for the provider calls that may block, so that they hold up no other peer.
//!
//! Readying an RDMA queue pair waits for the neighbour's address: seconds, if nothing answers. So
//! calls wait in separate queues, and those for a dead port hold up no other.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use ferrywire_sys::sync::lock;

use ferrywire_sys::block_signals;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    /// The first rail of a connection, for which a caller is waiting.
    First,
    /// Further rails and redials on one local port.
    Port(u8),
    /// Mappings of peers' memory to let go of.
    Unmapping,
}

impl Queue {
    fn most_threads(self) -> usize {
        if self == Self::First { 4 } else { 2 }
    }
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<Task>,
    working: usize,
}

#[derive(Default)]
struct State {
    lines: BTreeMap<Queue, Line>,
    threads: Vec<JoinHandle<()>>,
    is_closed: bool,
}

#[derive(Default)]
pub(crate) struct Errands(Arc<Mutex<State>>);

impl Errands {
    pub fn start(&self, queue: Queue, task: Task) {
        let mut state = lock(&self.0);
        if state.is_closed {
            return;
        }
        let line = state.lines.entry(queue).or_default();
        line.waiting.push_back(task);
        if line.working == queue.most_threads() {
            return;
        }
        line.working += 1;
        state
            .threads
            .extract_if(.., |thread| thread.is_finished())
            .for_each(|thread| drop(thread.join()));
        let shared = self.0.clone();
        let spawned = std::thread::Builder::new().name("ferrywire-link".into()).spawn(move || {
            block_signals();
            work(&shared, queue);
        });
        match spawned {
            Ok(thread) => state.threads.push(thread),
            Err(_) => {
                drop(state);
                work(&self.0, queue);
            }
        }
    }

    /// Drops what has not started, and waits for the rest.
    pub fn close(&self) {
        let mut state = lock(&self.0);
        state.is_closed = true;
        let (unstarted, threads) =
            (std::mem::take(&mut state.lines), std::mem::take(&mut state.threads));
        drop((state, unstarted));
        let others = threads
            .into_iter()
            .filter(|thread| thread.thread().id() != std::thread::current().id());
        others.for_each(|thread| drop(thread.join()));
    }
}

fn work(shared: &Mutex<State>, queue: Queue) {
    loop {
        let mut state = lock(shared);
        let Some(line) = state.lines.get_mut(&queue) else { return };
        let Some(task) = line.waiting.pop_front() else { return line.working -= 1 };
        drop(state);
        if catch_unwind(AssertUnwindSafe(task)).is_err() {
            tracing::error!("making a rail failed; this is a bug in ferrywire");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_blocked_errand_holds_up_no_other_and_close_waits_for_it() {
        let (errands, (release, released), (report, reports)) =
            (Errands::default(), channel(), channel());
        let blocked = report.clone();
        errands
            .start(Queue::First, Box::new(move || blocked.send(released.recv().unwrap()).unwrap()));
        errands.start(Queue::First, Box::new(move || report.send("second").unwrap()));
        assert_eq!(reports.recv_timeout(Duration::from_secs(60)), Ok("second"));
        release.send("first").unwrap();
        errands.close();
        assert_eq!(reports.try_recv(), Ok("first"));
    }

    #[test]
    fn redials_on_dead_ports_hold_up_neither_a_first_rail_nor_another_port() {
        let (errands, network) = (Errands::default(), Arc::new(Mutex::new(())));
        let outage = network.lock().unwrap();
        for redial in 0..200 {
            let network = network.clone();
            errands.start(Queue::Port(redial % 4), Box::new(move || drop(network.lock())));
        }
        assert_eq!(lock(&errands.0).threads.len(), 8);
        for queue in [Queue::First, Queue::Port(4)] {
            let (report, reports) = channel();
            errands.start(queue, Box::new(move || report.send(()).unwrap()));
            assert_eq!(reports.recv_timeout(Duration::from_secs(60)), Ok(()));
        }
        drop(outage);
        errands.close();
    }
}
