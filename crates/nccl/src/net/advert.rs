//! Advertisements of receive buffers, and the numbering that pairs them with sends. No I/O.

use std::collections::{BTreeMap, VecDeque};

use super::MAX_GROUP;
use crate::{pack_words, unpack_words};

const SEQUENCE_MASK: u32 = u32::MAX >> 1;

/// The engine tag on which advertisements travel. No [`MessageId`] has this bit.
pub const TAG: u64 = 1 << 31;
pub const SIZE: usize = 40;
/// One receive's advertisements travel together.
pub const MAX_BATCH: usize = SIZE * MAX_GROUP;

/// The host's tag, above the message's place among those with that tag. It is the engine's tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId(pub u64);

impl MessageId {
    fn new(tag: i32, sequence: u32) -> Self {
        Self(u64::from(tag as u32) << 32 | u64::from(sequence & SEQUENCE_MASK))
    }

    fn tag(self) -> i32 {
        (self.0 >> 32) as i32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advert {
    pub id: MessageId,
    pub region: u64,
    pub offset: u64,
    pub len: u32,
    pub is_on_gpu: bool,
    /// The region, and the word in it, that is told of the write.
    pub mailbox: u64,
    pub word: u16,
}

impl Advert {
    pub fn encode(&self, bytes: &mut [u8]) {
        let rest =
            u64::from(self.len) | u64::from(self.word) << 32 | u64::from(self.is_on_gpu) << 48;
        pack_words(&[self.id.0, self.region, self.offset, self.mailbox, rest], bytes);
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [id, region, offset, mailbox, rest] = unpack_words(bytes)?;
        let len = rest as u32;
        let word = (rest >> 32) as u16;
        let is_on_gpu = rest >> 48 & 1 == 1;
        Some(Self { id: MessageId(id), region, offset, len, is_on_gpu, mailbox, word })
    }
}

#[derive(Default)]
struct Stream {
    next: u32,
    /// For this and later messages, in order. Only the sender has any.
    adverts: VecDeque<Advert>,
}

/// Where each tag's messages have got to.
#[derive(Default)]
pub struct Streams(BTreeMap<i32, Stream>);

impl Streams {
    /// Numbers the next message with `tag`, and uses up its advertisement.
    #[inline]
    pub fn advance(&mut self, tag: i32) -> MessageId {
        let stream = self.0.entry(tag).or_default();
        let id = MessageId::new(tag, stream.next);
        stream.adverts.pop_front_if(|advert| advert.id == id);
        stream.next = stream.next.wrapping_add(1);
        id
    }

    /// The advertisement for the next message with `tag`, if it has come.
    pub fn upcoming(&self, tag: i32) -> Option<Advert> {
        let stream = self.0.get(&tag)?;
        stream.adverts.front().copied().filter(|it| it.id == MessageId::new(tag, stream.next))
    }

    /// Keeps `advert`, unless its message has gone without it.
    pub fn note(&mut self, advert: Advert) {
        let stream = self.0.entry(advert.id.tag()).or_default();
        let ahead = (advert.id.0 as u32).wrapping_sub(stream.next) & SEQUENCE_MASK;
        if ahead <= SEQUENCE_MASK / 2 {
            stream.adverts.push_back(advert);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn starting_at(next: u32) -> Streams {
        Streams((-1..2).map(|tag| (tag, Stream { next, adverts: VecDeque::new() })).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_advert_survives_the_trip(fields in any::<(u64, u64, u64, u32, bool, u64, u16)>()) {
            let (id, region, offset, len, is_on_gpu, mailbox, word) = fields;
            let advert =
                Advert { id: MessageId(id), region, offset, len, is_on_gpu, mailbox, word };
            let mut bytes = [0; SIZE];
            advert.encode(&mut bytes);
            prop_assert_eq!(Advert::decode(&bytes), Some(advert));
            prop_assert_eq!(Advert::decode(&bytes[1..]), None);
        }

        /// Receives, deliveries and sends interleave in any way, while the numbers wrap.
        #[test]
        fn a_send_finds_its_own_advert_whenever_that_has_come(
            start in prop::sample::select(vec![0, SEQUENCE_MASK - 9, u32::MAX - 9]),
            steps in prop::collection::vec((0..4u8, -1..2i32), 0..400),
        ) {
            let (mut sender, mut receiver) = (starting_at(start), starting_at(start));
            let (mut travelling, mut delivered) = (VecDeque::new(), Vec::new());
            for (step, tag) in steps {
                match step {
                    0 => drop(receiver.advance(tag)),
                    1 => {
                        let id = receiver.advance(tag);
                        travelling.push_back(Advert { id, ..Advert::decode(&[0; SIZE]).unwrap() });
                    }
                    2 => travelling.pop_front().into_iter().for_each(|advert| {
                        sender.note(advert);
                        delivered.push(advert.id);
                    }),
                    _ => {
                        let found = sender.upcoming(tag).map(|advert| advert.id);
                        let id = sender.advance(tag);
                        prop_assert_eq!(id.0 & TAG, 0);
                        prop_assert_eq!(found, delivered.contains(&id).then_some(id));
                    }
                }
            }
        }
    }
}
