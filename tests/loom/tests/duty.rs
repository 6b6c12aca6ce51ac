//! A rail that changes hands: a request for chunks reaches somebody, and a rail has a helper only
//! if that helper knows.

#[path = "../../../crates/ferrywire/src/runtime/connection/duty.rs"]
mod duty;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32 as Tally, Ordering::Relaxed};

use ferrywire_test_loom::{atomic, model};
use loom::sync::Mutex;
use loom::thread;

use duty::{Duty, Helper};

#[derive(Default)]
struct Rail {
    duty: Duty,
    /// By the worker's number: whether it has mail, and whether it polls the connection.
    has_mail: [Mutex<bool>; 3],
    is_helping: [Tally; 3],
    /// How often the session has been given a go. loom does not see tallies, so they order nothing.
    goes: Tally,
}

fn helper(number: usize) -> Helper {
    Helper::new(number).unwrap()
}

impl Rail {
    fn go_if(&self, is_asked: bool) {
        self.goes.fetch_add(is_asked.into(), Relaxed);
    }

    fn ask(&self) {
        self.go_if(!self.duty.request());
    }

    fn assign(&self, helper: Option<Helper>) {
        if self.duty.helper() != helper {
            self.go_if(self.duty.assign(helper));
            helper.inspect(|helper| *self.has_mail[helper.number()].lock().unwrap() = true);
        }
    }

    /// One turn of a worker.
    fn help(&self, number: usize, resigns: bool) {
        let has_mail = std::mem::take(&mut *self.has_mail[number].lock().unwrap());
        if !has_mail && self.is_helping[number].load(Relaxed) == 0 {
            return;
        }
        let has_rail = self.duty.helper() == Some(helper(number));
        self.go_if(has_rail && self.duty.take_request(helper(number)));
        self.go_if(has_rail && resigns && self.duty.resign(helper(number)));
        self.is_helping[number].store((has_rail && !resigns).into(), Relaxed);
    }
}

/// Runs the holder beside one request, and one turn of the first helper, which has the rail.
fn check(holder: fn(&Rail)) {
    for resigns in [false, true] {
        model(1, move || {
            let rail = Arc::<Rail>::default();
            rail.assign(Some(helper(1)));
            let (asker, worker) = (rail.clone(), rail.clone());
            let threads = [
                thread::spawn(move || asker.ask()),
                thread::spawn(move || worker.help(1, resigns)),
            ];
            holder(&rail);
            threads.into_iter().for_each(|thread| thread.join().unwrap());

            (1..3).for_each(|number| rail.help(number, false));
            assert_eq!(rail.goes.load(Relaxed), 1, "the request was lost or doubled");
            if let Some(helper) = rail.duty.helper() {
                assert_eq!(rail.is_helping[helper.number()].load(Relaxed), 1, "nobody polls it");
            }
        });
    }
}

#[test]
fn a_helper_keeps_it_or_resigns() {
    check(|_| {});
}

#[test]
fn the_holder_recalls_it() {
    check(|rail| rail.assign(None));
}

#[test]
fn the_holder_gives_it_to_another() {
    check(|rail| rail.assign(Some(helper(2))));
}

#[test]
fn the_holder_recalls_it_and_gives_it_back() {
    check(|rail| [None, Some(helper(1))].into_iter().for_each(|helper| rail.assign(helper)));
}
