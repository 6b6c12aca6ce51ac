//! Waiting for, and testing, this rank's own words.

use std::cell::Cell;

use ferrywire_shmem::raw::{Pe, invalid};

use crate::ending::{OrEnd, fail};
use crate::numbers::Word;
use crate::{Call, life};

const EQ: i32 = 1;
pub const NE: i32 = 2;
const GT: i32 = 3;
const GE: i32 = 4;
const LT: i32 = 5;
const LE: i32 = 6;

#[inline]
fn holds<T: Word>(call: Call, value: T, comparison: i32, operand: T) -> bool {
    match comparison {
        EQ => value == operand,
        NE => value != operand,
        GT => value > operand,
        GE => value >= operand,
        LT => value < operand,
        LE => value <= operand,
        _ => fail(call, invalid(format!("{comparison} is not one of the SHMEM_CMP_ constants"))),
    }
}

/// One look at `count` words, or as many as it takes. `look` gets their address in host memory:
/// words on a GPU are copied out for each look, all at once.
#[inline(always)]
unsafe fn look<W, T>(
    call: Call,
    blocks: bool,
    (words, count): (*const W, usize),
    mut look: impl FnMut(*const W) -> Option<T>,
) -> Option<T> {
    let pe = life::pe(call);
    let len = count.saturating_mul(size_of::<W>());
    if !pe.is_on_gpu(words.cast(), len).or_end(call) {
        return poll(call, pe, blocks, || look(words));
    }
    let mut copy = Vec::<W>::with_capacity(count);
    poll(call, pe, blocks, || {
        // SAFETY: the caller vouches for the words, and the copy has room for them.
        unsafe { pe.copy(words.cast(), copy.as_mut_ptr().cast(), len) }.or_end(call);
        look(copy.as_ptr())
    })
}

#[inline]
fn poll<T>(call: Call, pe: &Pe, blocks: bool, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    if blocks {
        return Some(pe.wait_for(look).or_end(call));
    }
    // A program that tests is likely to be in a loop of its own.
    let found = look();
    if found.is_none() {
        pe.idle();
    }
    found
}

#[inline(never)]
pub unsafe fn wait_until<T: Word>(call: Call, word: *const T, comparison: i32, operand: T) -> T {
    // SAFETY: as the caller vouches. A look that blocks always finds something.
    unsafe {
        let value = |word| Some(T::load(word)).filter(|&now| holds(call, now, comparison, operand));
        look(call, true, (word, 1), value).unwrap_or(operand)
    }
}

#[inline(never)]
pub unsafe fn test<T: Word>(call: Call, word: *const T, comparison: i32, operand: T) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe { Set::new(call, word, 1, std::ptr::null(), comparison, (&operand, 0)) }.all(false)
}

pub unsafe fn fetch_signal(call: Call, word: *const u64) -> u64 {
    life::pe(call).idle();
    // SAFETY: as the caller vouches.
    unsafe { look(call, false, (word, 1), |word| Some(u64::load(word))) }.unwrap_or_default()
}

/// Words, less those that a mask excludes, each with a condition.
pub struct Set<T> {
    call: Call,
    words: *const T,
    count: usize,
    excluded: *const i32,
    comparison: i32,
    /// With the step between them: 0 for one operand for all words.
    operands: (*const T, usize),
}

impl<T: Word> Set<T> {
    /// The arrays must outlive the set; `excluded` may be null.
    pub unsafe fn new(
        call: Call,
        words: *const T,
        count: usize,
        excluded: *const i32,
        comparison: i32,
        operands: (*const T, usize),
    ) -> Self {
        Self { call, words, count, excluded, comparison, operands }
    }

    #[inline(never)]
    pub fn all(self, blocks: bool) -> i32 {
        // A word that has held once is not looked at again.
        let mut waiting = self.members(0).peekable();
        let done = self.look(blocks, |words| {
            while waiting.next_if(|&index| self.holds(words, index)).is_some() {}
            waiting.peek().is_none().then_some(())
        });
        done.is_some().into()
    }

    #[inline(never)]
    pub fn any(self, blocks: bool) -> usize {
        let first = scattered() % self.count.max(1);
        let found = self.look(blocks && !self.is_empty(), |words| {
            self.members(first).find(|&index| self.holds(words, index))
        });
        found.unwrap_or(usize::MAX)
    }

    #[inline(never)]
    pub unsafe fn some(self, blocks: bool, indices: *mut usize) -> usize {
        let found = self.look(blocks && !self.is_empty(), |words| {
            let mut found = 0;
            for index in self.members(0).filter(|&index| self.holds(words, index)) {
                // SAFETY: the program's array has room for every index.
                unsafe { indices.add(found).write(index) };
                found += 1;
            }
            (found > 0).then_some(found)
        });
        found.unwrap_or(0)
    }

    fn look<R>(&self, blocks: bool, find: impl FnMut(*const T) -> Option<R>) -> Option<R> {
        // SAFETY: the words outlive the set.
        unsafe { look(self.call, blocks, (self.words, self.count), find) }
    }

    fn is_empty(&self) -> bool {
        self.members(0).next().is_none()
    }

    fn members(&self, first: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the mask has `count` entries.
        let included =
            |&index: &usize| self.excluded.is_null() || unsafe { *self.excluded.add(index) } == 0;
        (first..self.count).chain(0..first).filter(included)
    }

    fn holds(&self, words: *const T, index: usize) -> bool {
        let (operands, step) = self.operands;
        // SAFETY: the index is below `count`.
        let (value, operand) = unsafe { (T::load(words.add(index)), *operands.add(index * step)) };
        holds(self.call, value, self.comparison, operand)
    }
}

/// Where `any` starts looking, so that repeated calls come to return every word that qualifies.
fn scattered() -> usize {
    thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
    let calls = CALLS.replace(CALLS.get() + 1);
    (calls.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
}
