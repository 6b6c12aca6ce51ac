//! Threads, started on demand, for calls that may block.
//!
//! Tasks wait in queues, and each queue may use only a few threads. So a queue whose tasks are
//! stuck, such as those for a dead port or a busy GPU, holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrywire_sys::block_signals;
use ferrywire_sys::sync::lock;

type Task = Box<dyn FnOnce() + Send>;

/// Names a queue.
pub(crate) trait Key: Copy + Ord + Send + 'static {
    /// How many of its tasks may run at once.
    fn width(self) -> usize;
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub name: &'static str,
    /// With none, tasks wait for [`Pool::run_one`].
    pub most_threads: usize,
    /// How long an idle thread polls for a task, and how long it then sleeps before it ends.
    pub spin: Duration,
    pub linger: Duration,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    /// How many of its tasks run, or are in `ready`.
    admitted: usize,
}

struct State<K> {
    queues: BTreeMap<K, Queue>,
    ready: VecDeque<(K, Task)>,
    threads: Vec<JoinHandle<()>>,
    live: usize,
    idle: usize,
    is_closed: bool,
}

struct Shared<K> {
    options: Options,
    state: Mutex<State<K>>,
    has_task: Condvar,
}

#[derive(Clone)]
pub(crate) struct Pool<K>(Arc<Shared<K>>);

impl<K: Key> Pool<K> {
    pub fn new(options: Options) -> Self {
        let state = Mutex::new(State {
            queues: BTreeMap::new(),
            ready: VecDeque::new(),
            threads: Vec::new(),
            live: 0,
            idle: 0,
            is_closed: false,
        });
        Self(Arc::new(Shared { options, state, has_task: Condvar::new() }))
    }

    pub fn start(&self, key: K, task: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.state);
        if state.is_closed {
            return;
        }
        let queue = state.queues.entry(key).or_default();
        if queue.admitted == key.width() {
            return queue.tasks.push_back(Box::new(task));
        }
        queue.admitted += 1;
        state.ready.push_back((key, Box::new(task)));
        if state.ready.len() <= state.idle || state.live == self.0.options.most_threads {
            drop(state);
            return self.0.has_task.notify_one();
        }
        let finished = state.threads.extract_if(.., |thread| thread.is_finished());
        finished.for_each(|thread| drop(thread.join()));
        let shared = self.0.clone();
        match thread::Builder::new().name(self.0.options.name.into()).spawn(move || shared.work()) {
            Ok(thread) => {
                state.threads.push(thread);
                state.live += 1;
            }
            // Late is better than never.
            Err(_) => {
                drop(state);
                while self.run_one() {}
            }
        }
    }

    /// Runs a task on this thread. False if none is ready.
    pub fn run_one(&self) -> bool {
        self.0.run_one(lock(&self.0.state)).is_none()
    }

    /// Drops what has not started, and waits for the rest.
    pub fn close(&self) {
        let mut state = lock(&self.0.state);
        state.is_closed = true;
        let queues = std::mem::take(&mut state.queues);
        let ready = std::mem::take(&mut state.ready);
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        drop((queues, ready));
        self.0.has_task.notify_all();
        let is_other = |thread: &JoinHandle<()>| thread.thread().id() != thread::current().id();
        threads.into_iter().filter(is_other).for_each(|thread| drop(thread.join()));
    }
}

impl<K: Key> Shared<K> {
    /// Gives the lock back if no task is ready.
    fn run_one<'a>(&self, mut state: MutexGuard<'a, State<K>>) -> Option<MutexGuard<'a, State<K>>> {
        let Some((key, task)) = state.ready.pop_front() else { return Some(state) };
        drop(state);
        if catch_unwind(AssertUnwindSafe(task)).is_err() {
            tracing::error!("a background task failed; this is a bug in ferrywire");
        }
        let mut state = lock(&self.state);
        let queue = state.queues.get_mut(&key)?;
        match queue.tasks.pop_front() {
            Some(next) => state.ready.push_back((key, next)),
            None if queue.admitted == 1 => drop(state.queues.remove(&key)),
            None => queue.admitted -= 1,
        }
        None
    }

    fn work(&self) {
        block_signals();
        let is_idle = |state: &mut State<K>| state.ready.is_empty() && !state.is_closed;
        loop {
            let Some(mut state) = self.run_one(lock(&self.state)) else { continue };
            state.idle += 1;
            let since = Instant::now();
            while is_idle(&mut state) && since.elapsed() < self.options.spin {
                drop(state);
                thread::yield_now();
                state = lock(&self.state);
            }
            let woken = self.has_task.wait_timeout_while(state, self.options.linger, is_idle);
            let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
            if state.ready.is_empty() {
                return state.live -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    impl Key for u8 {
        fn width(self) -> usize {
            2
        }
    }

    fn pool(most_threads: usize) -> Pool<u8> {
        Pool::new(Options { name: "test", most_threads, spin: Duration::ZERO, linger: PATIENCE })
    }

    #[test]
    fn a_blocked_task_holds_up_no_other_and_close_waits_for_it() {
        let pool = pool(8);
        let (release, released) = channel();
        let (report, reports) = channel();
        let blocked = report.clone();
        pool.start(0, move || blocked.send(released.recv().unwrap()).unwrap());
        pool.start(0, move || report.send("second").unwrap());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok("second"));
        release.send("first").unwrap();
        pool.close();
        assert_eq!(reports.try_recv(), Ok("first"));
    }

    #[test]
    fn stuck_queues_use_few_threads_and_hold_up_no_other_queue() {
        let pool = pool(usize::MAX);
        let network = Arc::new(Mutex::new(()));
        let outage = network.lock().unwrap();
        for redial in 0..200 {
            let network = network.clone();
            pool.start(redial % 4, move || drop(network.lock()));
        }
        assert_eq!(lock(&pool.0.state).live, 8);
        let (report, reports) = channel();
        pool.start(4, move || report.send(()).unwrap());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(()));
        drop(outage);
        pool.close();
    }

    #[test]
    fn without_threads_tasks_wait_to_be_run_and_a_panic_ends_only_its_own() {
        let pool = pool(0);
        let (report, reports) = channel();
        pool.start(0, || panic!("a bug"));
        for number in 0..3 {
            let report = report.clone();
            pool.start(0, move || report.send(number).unwrap());
        }
        assert!(reports.try_recv().is_err());
        while pool.run_one() {}
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [0, 1, 2]);
    }
}
