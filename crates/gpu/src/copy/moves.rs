//! Lists of moves, before any driver sees them.

use crate::Move;

/// The moves that are not empty, with each run of adjacent ones joined into one.
pub fn merged(moves: &[Move]) -> impl Iterator<Item = Move> + Clone {
    let mut rest = nonempty(moves).peekable();
    std::iter::from_fn(move || {
        let mut run = rest.next()?;
        while let Some(next) =
            rest.next_if(|next| next.from == run.from + run.len && next.to == run.to + run.len)
        {
            run.len += next.len;
        }
        Some(run)
    })
}

pub fn nonempty(moves: &[Move]) -> impl Iterator<Item = Move> + Clone {
    moves.iter().copied().filter(|copy| copy.len > 0)
}

/// # Safety
/// The CPU can read every source and write every destination.
pub unsafe fn copy_on_host(moves: &[Move]) {
    for Move { from, to, len } in nonempty(moves) {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
    }
}
