//! Prefix sums over the members of a group.

use ferrywire::Result;

use super::super::local::Scratch;
use super::super::{Group, Pe};
use super::reduce::WORKSPACE;
use super::{Combine, product};

/// `count` separate sums of elements of `size` bytes, for which all bits zero is the empty sum.
#[derive(Clone, Copy)]
pub struct Scan {
    pub count: usize,
    pub size: usize,
    pub add: Combine,
    /// Whether a member's result counts its own element.
    pub is_inclusive: bool,
}

impl Pe {
    /// `source` may be `dest`, or anywhere else.
    pub unsafe fn scan(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        scan: Scan,
    ) -> Result<()> {
        let Scan { count, size, .. } = scan;
        self.check_symmetric(dest, product(count, size)?)?;
        let step = WORKSPACE / size;
        let mut scratch = Scratch::default();
        (0..count).step_by(step).try_for_each(|first| {
            let piece = Scan { count: step.min(count - first), ..scan };
            let (dest, source) =
                (dest.wrapping_add(first * size), source.wrapping_add(first * size));
            // SAFETY: `dest` is checked, and the caller vouches for `source`.
            unsafe { self.scan_piece(group, dest, source, piece, &mut scratch) }
        })
    }

    /// Each round doubles the run of members that a sum covers. The sums are kept in private
    /// memory, so that `dest` can receive the one from behind.
    unsafe fn scan_piece(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        Scan { count, size, add, is_inclusive }: Scan,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (me, len) = (group.me(), count * size);
        let inclusive = scratch.room(3 * len);
        let [exclusive, received] = [1, 2].map(|index| inclusive.wrapping_add(index * len));
        // SAFETY: every buffer holds `count` elements.
        unsafe {
            self.copy(source, inclusive, len)?;
            exclusive.write_bytes(0, len);
            for distance in group.distances() {
                let receives = me >= distance;
                if receives {
                    self.ask_for_data(group, distance)?;
                }
                if me + distance < group.size() {
                    self.await_ready(group, distance)?;
                    self.send_data(group, distance, dest, inclusive, len)?;
                }
                if !receives {
                    continue;
                }
                self.await_data(group, distance)?;
                self.copy(dest, received, len)?;
                add(inclusive, received, count);
                match (is_inclusive, distance) {
                    (true, _) => {}
                    // Adding to zero would lose the sign of a negative zero.
                    (false, 1) => exclusive.copy_from(received, len),
                    (false, _) => add(exclusive, received, count),
                }
            }
            self.copy(if is_inclusive { inclusive } else { exclusive }, dest, len)
        }
    }
}
