//! A first-in, first-out queue for each message tag.

use std::collections::{BTreeMap, VecDeque};

/// Up to this many items, as a quiet connection has, are searched in place.
const FEW: usize = 32;

/// Items are known by their tag and a key that rises.
pub struct ByTag<T> {
    few: VecDeque<((u64, u64), T)>,
    /// All younger than those in `few`.
    many: BTreeMap<(u64, u64), T>,
    last_key: u64,
}

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self { few: VecDeque::new(), many: BTreeMap::new(), last_key: 0 }
    }
}

impl<T> ByTag<T> {
    /// Gives the item's key.
    #[inline]
    pub fn push(&mut self, tag: u64, item: T) -> u64 {
        self.last_key += 1;
        if self.many.is_empty() && self.few.len() < FEW {
            self.few.push_back(((tag, self.last_key), item));
        } else {
            self.many.insert((tag, self.last_key), item);
        }
        self.last_key
    }

    /// Takes the oldest item of a tag.
    #[inline]
    pub fn pop(&mut self, tag: u64) -> Option<T> {
        if let Some((_, item)) = self.few.pop_front_if(|((oldest, _), _)| *oldest == tag) {
            return Some(item);
        }
        if let Some(place) = self.few.iter().position(|((known, _), _)| *known == tag) {
            return self.few.remove(place).map(|(_, item)| item);
        }
        if self.many.is_empty() {
            return None;
        }
        let oldest = *self.many.range((tag, 0)..=(tag, u64::MAX)).next()?.0;
        self.many.remove(&oldest)
    }

    pub fn remove(&mut self, tag: u64, key: u64) -> Option<T> {
        match self.few.iter().position(|(known, _)| *known == (tag, key)) {
            Some(place) => self.few.remove(place).map(|(_, item)| item),
            None => self.many.remove(&(tag, key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::ByTag;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_tag_is_first_in_first_out(
            steps in prop::collection::vec((0..3u64, 0..10u8, 0..200u64), 0..400),
        ) {
            let mut queues = ByTag::default();
            let mut model = Vec::new();
            for (item, (tag, action, key)) in steps.into_iter().enumerate() {
                if action < 6 {
                    model.push((tag, queues.push(tag, item), item));
                } else if action < 8 {
                    let oldest = model.iter().position(|entry| entry.0 == tag);
                    prop_assert_eq!(queues.pop(tag), oldest.map(|at| model.remove(at).2));
                } else {
                    let place = model.iter().position(|entry| (entry.0, entry.1) == (tag, key));
                    prop_assert_eq!(queues.remove(tag, key), place.map(|at| model.remove(at).2));
                }
            }
        }
    }
}
