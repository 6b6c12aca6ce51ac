//! The thread that runs a rank's cases, apart from the one that supervises, so that it may hang.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use super::{Case, Event, Order, Rank, Stop, send};

thread_local! {
    /// Set on a worker: where its latest panic happened.
    static PANIC_PLACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(super) fn work<State: Default>(rank: &Rank, cases: &[Case<State>]) {
    keep_panics_for_the_report();
    let mut state = State::default();
    while let Ok(order) = rank.orders.recv() {
        let Order::Start { case, .. } = order else { continue };
        let run = AssertUnwindSafe(|| (cases[case].run)(rank, &mut state));
        let skip = match panic::catch_unwind(run).unwrap_or_else(|cause| Err(from_panic(&*cause))) {
            Ok(()) => None,
            Err(Stop::Skipped(reason)) => Some(reason),
            Err(stop) => {
                rank.record(stop);
                None
            }
        };
        // If rank 0 has gone, the supervisor sees that too.
        let _ = send(&rank.leader, &Event::Ended { skip });
    }
}

fn keep_panics_for_the_report() {
    static HOOK: Once = Once::new();
    PANIC_PLACE.set(Some(String::new()));
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| match info.location() {
            Some(at) if PANIC_PLACE.with_borrow(Option::is_some) => {
                PANIC_PLACE.set(Some(format!("{}:{}", at.file(), at.line())));
            }
            _ => usual(info),
        }));
    });
}

fn from_panic(cause: &(dyn std::any::Any + Send)) -> Stop {
    let text = cause.downcast_ref::<String>().map(String::as_str);
    let message = text.or(cause.downcast_ref::<&str>().copied()).unwrap_or("a panic").into();
    let call_site = PANIC_PLACE.with_borrow(Clone::clone).unwrap_or_default();
    Stop::Failed { call_site, message, fatal: false }
}
