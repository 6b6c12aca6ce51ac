//! What this host does with no engine in the way, on the same blocks as a case.

mod socket;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::Scope;
use std::time::Duration;

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::case::{Case, Op};
use super::end::End;
use super::pool::Pool;
use super::report::LimitRow;
use super::timing::Stopwatch;
use crate::Failure;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// One thread's `memcpy` of each block.
    Memcpy,
    /// Two threads passing one word.
    CacheLine,
    /// One loopback connection between two threads that never sleep.
    Socket,
}

struct Limit {
    kind: Kind,
    watch: Stopwatch,
    verified: bool,
}

pub struct Limits {
    list: Vec<Limit>,
    source: Pool,
    target: Pool,
}

impl Limits {
    pub fn new(end: &End<'_>, round: Duration) -> Result<Self, Failure> {
        let first = if end.case.ping_pong { Kind::CacheLine } else { Kind::Memcpy };
        // Neither a copy nor a stream bounds what must come back with a value.
        let kinds: &[Kind] = match end.case {
            Case { op: Op::FetchAdd, ping_pong: false, .. } => &[],
            _ => &[first, Kind::Socket],
        };
        let limit = |&kind| Limit { kind, watch: Stopwatch::new(round, 1), verified: true };
        let pool = |name| Pool::new(end.engine, name, end.case.memory, end.layout.len);
        let (source, target) = (pool("limit source")?, pool("limit target")?);
        source.fill(end.pattern, end.layout.blocks());
        Ok(Self { list: kinds.iter().map(limit).collect(), source, target })
    }

    pub fn run_round(&mut self, end: &End<'_>) -> Result<(), Failure> {
        let source = &self.source;
        let target = &self.target;
        let layout = &end.layout;
        for Limit { kind, watch, verified } in &mut self.list {
            let requests = match kind {
                Kind::Memcpy => memcpy(end, source, target, watch),
                Kind::CacheLine => cache_line(watch),
                Kind::Socket if end.case.ping_pong => {
                    socket::ping_pong(layout, source, target, watch)?
                }
                Kind::Socket => socket::stream(layout, source, target, watch)?,
            };
            *verified &= target.verify(end.pattern, layout.touched(requests)).is_ok();
        }
        Ok(())
    }

    pub fn results(&self, case: &Case) -> Vec<LimitRow> {
        let row = |limit: &Limit| {
            let (name, size, batch) = match limit.kind {
                Kind::Memcpy => ("memcpy", case.size, case.batch),
                Kind::CacheLine => ("cache line", 8, 1),
                Kind::Socket => ("raw socket", case.size, case.batch),
            };
            let figures = limit.watch.figures(size, batch, case.ping_pong);
            LimitRow { name: name.into(), figures, verified: limit.verified }
        };
        self.list.iter().map(row).collect()
    }
}

fn memcpy(end: &End<'_>, source: &Pool, target: &Pool, watch: &mut Stopwatch) -> u64 {
    let (from, to) = (source.at(0, end.layout.len), target.at(0, end.layout.len));
    let mut count = 0;
    for request in end.layout.requests().take_while(|_| watch.lap()) {
        for block in request {
            // SAFETY: the layout's blocks lie within both pools, which are apart.
            unsafe {
                let to = to.add(block.remote as usize);
                to.copy_from_nonoverlapping(from.add(block.local as usize), block.len as usize);
            }
        }
        count += 1;
    }
    count
}

/// Each side waits for the very value that it expects. No block is moved.
fn cache_line(watch: &mut Stopwatch) -> u64 {
    #[repr(align(128))]
    struct Line(AtomicU64);
    const STOP: u64 = u64::MAX;
    let word = &Line(AtomicU64::new(0)).0;
    let wait_for = |value| {
        let mut spinner = Spinner::default();
        loop {
            match word.load(Acquire) {
                found if found == value || found == STOP => return found == value,
                _ => spinner.spin(),
            }
        }
    };
    std::thread::scope(|scope| {
        spawn_apart(scope, || {
            for odd in (1..).step_by(2).take_while(|&odd| wait_for(odd)) {
                word.store(odd + 1, Release);
            }
        });
        for odd in (1..).step_by(2) {
            word.store(odd, Release);
            let goes_on = watch.lap();
            wait_for(odd + 1);
            if !goes_on {
                break;
            }
        }
        word.store(STOP, Release);
    });
    0
}

/// Starts a thread on another core than this one, if there is one.
fn spawn_apart<'scope>(scope: &'scope Scope<'scope, '_>, work: impl FnOnce() + Send + 'scope) {
    let here = sched_getcpu();
    scope.spawn(move || {
        if let Ok(mut cores) = sched_getaffinity(None) {
            cores.unset(here);
            let _ = sched_setaffinity(None, &cores);
        }
        work();
    });
}

/// Busy waiting that still gets somewhere when both threads share a core.
#[derive(Default)]
struct Spinner(u32);

impl Spinner {
    #[inline]
    fn spin(&mut self) {
        self.0 = self.0.wrapping_add(1);
        if self.0.is_multiple_of(4096) {
            std::thread::yield_now();
        }
    }
}
