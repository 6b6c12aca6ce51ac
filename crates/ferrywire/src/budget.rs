//! A limit on memory that all of an engine's connections share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrywire_sys::{Pages, headroom};

/// Accounts draw on the budget in steps of this, so that small operations touch nothing shared.
const STEP: usize = 8 << 10;
/// The last eighth of a budget is kept for accounts that hold less than this, so that one stuck
/// peer does not stop the others.
const MODEST: usize = 1 << 20;
/// The system is asked again after this much growth.
const CHECK_EVERY: usize = 4 << 20;
/// What is left to the rest of the process under a memory cap.
const MARGIN: usize = 16 << 20;

/// Why a charge was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// The budget is spent.
    Limit,
    /// The process is near a cap on its memory, where the next allocation would end it.
    Memory,
}

pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
    /// The system was found to have room for this much.
    checked: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), checked: AtomicUsize::new(CHECK_EVERY) })
    }

    /// Takes `bytes` for a holder that has `held` already.
    pub fn take(&self, bytes: usize, held: usize) -> Result<(), Shortage> {
        let limit = if held + bytes <= MODEST { self.limit } else { self.limit / 8 * 7 };
        let grow = |used: usize| Some(used + bytes).filter(|&total| total <= limit);
        let total =
            bytes + self.used.try_update(Relaxed, Relaxed, grow).or(Err(Shortage::Limit))?;
        let checked = self.checked.load(Relaxed);
        if total > checked && !system_has_room(total) {
            self.give_back(bytes);
            return Err(Shortage::Memory);
        }
        if total > checked || total + 4 * CHECK_EVERY < checked {
            self.checked.store(total + CHECK_EVERY, Relaxed);
        }
        Ok(())
    }

    pub fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}

/// Queues grow by doubling, so the address space must hold as much again as they do now. Only
/// what is touched counts against a control group.
#[cold]
fn system_has_room(used: usize) -> bool {
    Pages::new(used + MARGIN).is_ok()
        && headroom::free_bytes().is_none_or(|free| free >= MARGIN as u64)
}

/// One connection's share of a budget. Dropping it gives everything back.
pub(crate) struct Account {
    budget: Arc<Budget>,
    used: usize,
    drawn: usize,
}

impl Account {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), used: 0, drawn: 0 }
    }

    #[inline]
    pub fn charge(&mut self, bytes: usize) -> Result<(), Shortage> {
        if self.used + bytes > self.drawn {
            let more = (self.used + bytes - self.drawn).next_multiple_of(STEP);
            self.budget.take(more, self.drawn)?;
            self.drawn += more;
        }
        self.used += bytes;
        Ok(())
    }

    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.used -= bytes;
        if self.drawn > self.used + 2 * STEP {
            self.keep(self.used + STEP);
        }
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.used
    }

    /// Gives back what it has drawn ahead.
    pub fn trim(&mut self) {
        self.keep(self.used);
    }

    fn keep(&mut self, bytes: usize) {
        self.budget.give_back(self.drawn - bytes);
        self.drawn = bytes;
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.keep(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_account_cannot_spend_what_the_others_need() {
        let budget = Budget::new(16 << 20);
        let mut greedy = Account::new(&budget);
        while greedy.charge(1000).is_ok() {}
        assert_eq!(greedy.charge(1000), Err(Shortage::Limit));
        assert_eq!(greedy.used, (14 << 20) / 1000 * 1000);
        assert_eq!(Account::new(&budget).charge(MODEST), Ok(()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn accounts_stay_within_the_limit_and_give_everything_back(
            steps in prop::collection::vec((0..3usize, any::<bool>(), 0..600_000usize), 0..60),
        ) {
            let budget = Budget::new(2 << 20);
            let mut accounts = [(); 3].map(|()| Account::new(&budget));
            for (which, is_charge, bytes) in steps {
                let account = &mut accounts[which];
                if is_charge {
                    let _ = account.charge(bytes);
                } else {
                    account.release(bytes.min(account.used));
                }
                let used: usize = accounts.iter().map(|account| account.used).sum();
                let drawn = budget.used.load(Relaxed);
                prop_assert!(used <= drawn && drawn <= budget.limit.min(used + 6 * STEP));
            }
            drop(accounts);
            prop_assert_eq!(budget.used.load(Relaxed), 0);
        }
    }
}
