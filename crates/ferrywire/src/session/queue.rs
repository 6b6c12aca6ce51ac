//! A first-in, first-out queue from which any item can be taken back quickly.

use std::collections::VecDeque;

/// An item that is taken back leaves a gap, and gaps are closed once they outnumber the items.
pub struct Queue<T> {
    /// In order of their keys. The first is never a gap.
    slots: VecDeque<(u64, Option<T>)>,
    len: usize,
    next_key: u64,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0, next_key: 0 }
    }
}

impl<T> Queue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Gives the key by which the item can be taken back.
    #[inline]
    pub fn push(&mut self, item: T) -> u64 {
        self.next_key += 1;
        self.len += 1;
        self.slots.push_back((self.next_key, Some(item)));
        self.next_key
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.slots.front()?.1.as_ref()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let (_, item) = self.slots.pop_front()?;
        self.item_left();
        item
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        let place = self.slots.binary_search_by_key(&key, |slot| slot.0).ok()?;
        let item = self.slots[place].1.take()?;
        self.item_left();
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|slot| slot.1.is_some());
        }
        Some(item)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.1.as_ref())
    }

    #[inline]
    fn item_left(&mut self) {
        self.len -= 1;
        while self.slots.pop_front_if(|slot| slot.1.is_none()).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_agrees_with_a_list_and_keeps_few_gaps(
            steps in prop::collection::vec((0..5u8, 0..100u64), 0..200),
        ) {
            let mut queue = Queue::default();
            let mut model = Vec::new();
            for (item, (action, key)) in steps.into_iter().enumerate() {
                match action {
                    0 | 1 => model.push((queue.push(item), item)),
                    2 => prop_assert_eq!(queue.pop(), (!model.is_empty()).then(|| model.remove(0).1)),
                    _ => {
                        let place = model.iter().position(|entry| entry.0 == key);
                        prop_assert_eq!(queue.remove(key), place.map(|at| model.remove(at).1));
                        prop_assert!(place.is_none() || queue.slots.len() <= 2 * model.len());
                    }
                }
                prop_assert_eq!(queue.len(), model.len());
                prop_assert_eq!(queue.front(), model.first().map(|entry| &entry.1));
                prop_assert!(queue.iter().eq(model.iter().map(|entry| &entry.1)));
            }
        }
    }
}
