//! Payloads in which every byte depends on a seed, a round and its position.

/// What a destination and its guards hold before a transfer. No pattern has this byte.
pub const FILL: u8 = 0xCC;

const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
const LOW_BITS: u64 = u64::from_ne_bytes([0x7F; 8]);

/// An endless payload, any part of which can be made without the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    seed: u64,
    round: u64,
    key: u64,
}

impl Pattern {
    /// Round 0 of `seed`.
    pub fn new(seed: u64) -> Self {
        Self { seed, round: 0, key: 0 }.in_round(0)
    }

    /// The payload for another use of the same buffer, so that stale bytes can be recognised.
    pub fn in_round(self, round: u64) -> Self {
        Self { round, key: scramble(scramble(self.seed ^ GOLDEN).wrapping_add(round)), ..self }
    }

    pub fn seed(self) -> u64 {
        self.seed
    }

    pub fn round(self) -> u64 {
        self.round
    }

    /// The eight bytes at position `8 * index`, little-endian.
    #[inline(always)]
    pub fn word(self, index: u64) -> u64 {
        let word = scramble(self.key.wrapping_add(index.wrapping_mul(GOLDEN)));
        // Flips the top bit of exactly those bytes that equal the fill.
        let apart = word ^ u64::from_ne_bytes([FILL; 8]);
        word ^ !(((apart & LOW_BITS) + LOW_BITS) | apart | LOW_BITS)
    }

    #[inline]
    pub fn byte(self, position: u64) -> u8 {
        (self.word(position / 8) >> (position % 8 * 8)) as u8
    }

    /// Overwrites `bytes` with the payload from `position` on.
    pub fn fill(self, position: u64, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut(head_len(position, bytes.len()));
        let aligned = position + head.len() as u64;
        let (words, tail) = rest.as_chunks_mut::<8>();
        let mut index = aligned / 8;
        for word in words {
            *word = self.word(index).to_le_bytes();
            index += 1;
        }
        for (edge, start) in [(head, position), (tail, index * 8)] {
            for (byte, position) in edge.iter_mut().zip(start..) {
                *byte = self.byte(position);
            }
        }
    }

    /// `len` bytes of the payload from `position` on.
    pub fn bytes(self, position: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.fill(position, &mut bytes);
        bytes
    }

    /// Whether `bytes` is the payload from `position` on. [`crate::Landing`] explains a failure.
    pub fn matches(self, position: u64, bytes: &[u8]) -> bool {
        let (head, rest) = bytes.split_at(head_len(position, bytes.len()));
        let (words, tail) = rest.as_chunks::<8>();
        let mut index = (position + head.len() as u64) / 8;
        let mut difference = 0;
        for word in words {
            difference |= u64::from_le_bytes(*word) ^ self.word(index);
            index += 1;
        }
        let edge_matches =
            |edge: &[u8], start: u64| edge.iter().zip(start..).all(|(&b, at)| b == self.byte(at));
        difference == 0 && edge_matches(head, position) && edge_matches(tail, index * 8)
    }
}

/// How many of `len` bytes lie before the next whole word.
fn head_len(position: u64, len: usize) -> usize {
    len.min((position.wrapping_neg() % 8) as usize)
}

/// A bijection, so that words repeat only by chance.
#[inline(always)]
fn scramble(value: u64) -> u64 {
    let value = (value ^ (value >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    let value = (value ^ (value >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    value ^ (value >> 32)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn has_every_byte_value_but_the_fill() {
        let seen: HashSet<u8> = Pattern::new(0).bytes(0, 1 << 16).into_iter().collect();
        assert!(!seen.contains(&FILL));
        assert_eq!(seen.len(), 255);
    }

    #[test]
    fn no_word_repeats_across_positions_rounds_or_seeds() {
        let mut seen = HashSet::new();
        for pattern in [Pattern::new(0), Pattern::new(1), Pattern::new(0).in_round(1)] {
            for position in [0, 1 << 32] {
                let bytes = pattern.bytes(position, 1 << 14);
                assert!(bytes.array_windows::<8>().all(|window| seen.insert(*window)));
            }
        }
    }

    #[test]
    fn any_part_equals_that_part_of_the_whole_and_any_wrong_byte_shows() {
        let pattern = Pattern::new(7);
        let whole = pattern.bytes(0, 64);
        for start in 0..20 {
            for len in 0..30 {
                let mut part = pattern.bytes(start as u64, len as u64);
                assert_eq!(part, whole[start..start + len]);
                assert!(pattern.matches(start as u64, &part));
                for wrong in 0..len {
                    part[wrong] ^= 0x10;
                    assert!(!pattern.matches(start as u64, &part));
                    part[wrong] ^= 0x10;
                }
            }
        }
    }
}
