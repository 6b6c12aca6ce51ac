//! Which operations each flush waits for.
//!
//! A flush counts only the operations between the flush before it and itself, and is ready once
//! those have ended and it is the oldest. So an operation's end costs the same, however many wait.

use std::collections::{BTreeMap, BTreeSet};

use crate::session::ids::OperationIndex;

struct Flush {
    /// Its place among the operations.
    index: OperationIndex,
    running: usize,
}

/// Operations and flushes are known by their serial numbers, which rise.
#[derive(Default)]
pub struct Flushes {
    waiting: BTreeMap<u64, Flush>,
    /// Those that have seen no failure yet.
    unfailed: BTreeSet<u64>,
    /// Running operations that are younger than every flush.
    uncovered: usize,
}

impl Flushes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub fn operation_started(&mut self) {
        self.uncovered += 1;
    }

    #[inline]
    pub fn operation_ended(&mut self, serial: u64) {
        *self.count_of(serial) -= 1;
    }

    /// The places of the flushes for which this operation's failure is the first.
    pub fn operation_failed(&mut self, serial: u64) -> Vec<OperationIndex> {
        let later: Vec<_> = self.unfailed.extract_if(serial.., |_| true).collect();
        later.iter().map(|flush| self.waiting[flush].index).collect()
    }

    pub fn add(&mut self, serial: u64, index: OperationIndex) {
        let running = std::mem::take(&mut self.uncovered);
        self.waiting.insert(serial, Flush { index, running });
        self.unfailed.insert(serial);
    }

    /// Forgets a flush. The next one inherits what it waited for.
    pub fn remove(&mut self, serial: u64) {
        self.unfailed.remove(&serial);
        if let Some(flush) = self.waiting.remove(&serial) {
            *self.count_of(serial) += flush.running;
        }
    }

    /// The place of the oldest flush, if it has nothing left to wait for.
    pub fn ready(&self) -> Option<OperationIndex> {
        let (_, oldest) = self.waiting.first_key_value()?;
        (oldest.running == 0).then_some(oldest.index)
    }

    #[inline]
    fn count_of(&mut self, serial: u64) -> &mut usize {
        if self.waiting.is_empty() {
            return &mut self.uncovered;
        }
        let next = self.waiting.range_mut(serial..).next();
        next.map_or(&mut self.uncovered, |(_, flush)| &mut flush.running)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_flush_ends_with_the_last_earlier_operation_and_sees_their_first_failure(
            steps in prop::collection::vec((0..6u8, any::<Index>()), 0..80),
        ) {
            let mut flushes = Flushes::default();
            let mut running = Vec::new();
            // Each flush's serial, and whether it has seen a failure.
            let mut model: Vec<(u64, bool)> = Vec::new();
            for (serial, (action, choice)) in (1..).zip(steps) {
                match action {
                    0 | 1 => {
                        flushes.operation_started();
                        running.push(serial);
                    }
                    2 => {
                        flushes.add(serial, OperationIndex(serial as usize));
                        model.push((serial, false));
                    }
                    3 if !model.is_empty() => flushes.remove(model.remove(choice.index(model.len())).0),
                    4 | 5 if !running.is_empty() => {
                        let ended = running.remove(choice.index(running.len()));
                        flushes.operation_ended(ended);
                        if action == 5 {
                            let mut expected = Vec::new();
                            for (flush, has_failed) in model.iter_mut().filter(|it| it.0 > ended) {
                                if !std::mem::replace(has_failed, true) {
                                    expected.push(OperationIndex(*flush as usize));
                                }
                            }
                            prop_assert_eq!(flushes.operation_failed(ended), expected);
                        }
                    }
                    _ => {}
                }
                while let Some(OperationIndex(ready)) = flushes.ready() {
                    prop_assert_eq!(model.remove(0).0, ready as u64);
                    prop_assert!(running.iter().all(|&operation| operation > ready as u64));
                    flushes.remove(ready as u64);
                }
                prop_assert!(model.iter().all(|(flush, _)| running.iter().any(|it| it < flush)));
            }
        }
    }
}
