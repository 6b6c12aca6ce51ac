//! Collectives that concatenate every member's data on every member.

use ferrywire::Result;

use super::super::{Context, Group, Pe, Return, invalid};
use super::{Word, product};

impl Pe {
    /// Every member gives `len` bytes. Bruck's algorithm, in place: each round doubles the run of
    /// parts that a member holds, which ends at its own.
    pub unsafe fn fcollect(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        len: usize,
    ) -> Result<()> {
        let (me, size) = (group.me(), group.size());
        self.check_symmetric(dest, product(size, len)?)?;
        let part = |member: usize| dest.wrapping_add(member * len);
        // SAFETY: `dest` holds every part, and the caller vouches for `source`.
        unsafe { self.copy(source, part(me), len)? };
        group.distances().try_for_each(|distance| self.ask_for_data(group, distance))?;
        for distance in group.distances() {
            let count = distance.min(size - distance);
            let wrapped = count.saturating_sub(me + 1);
            let tail = part(size - wrapped);
            let head = part(me + 1 + wrapped - count);
            let context = Context::new();
            let rank = group.members().rank(group.ahead(distance));
            self.await_ready(group, distance)?;
            // SAFETY: both runs lie in `dest`.
            unsafe {
                self.put(&context, tail, tail, wrapped * len, rank, Return::AtOnce)?;
                context.fence(self)?;
                self.send_data(group, distance, head, head, (count - wrapped) * len)?;
            }
            self.await_data(group, distance)?;
        }
        Ok(())
    }

    /// Members give different lengths. Returns the total, which must be at most `room`.
    pub unsafe fn collect(
        &self,
        group: &Group,
        dest: *mut u8,
        room: usize,
        source: *const u8,
        len: usize,
    ) -> Result<usize> {
        let (offset, total) = self.offset_and_total(group, len)?;
        if total > room {
            return Err(invalid(format!("{total} bytes do not fit a destination of {room}")));
        }
        self.check_symmetric(dest, total)?;
        // Knowing the total, this member knows that every other has arrived.
        let context = Context::new();
        let to = dest.wrapping_add(offset);
        for distance in 1..=group.size() {
            let rank = group.members().rank(group.ahead(distance));
            // SAFETY: as the caller vouches; the puts end before this function does.
            unsafe { self.put(&context, to, source, len, rank, Return::AtOnce)? };
        }
        context.quiet(self)?;
        self.sync(group).map(|()| total)
    }

    /// A prefix sum by doubling, then the last member's sum passed on in the same way. The
    /// numbers travel as the signals' amounts.
    fn offset_and_total(&self, group: &Group, len: usize) -> Result<(usize, usize)> {
        let (me, size) = (group.me(), group.size());
        let pass = |distance, number: Option<usize>, receives: bool| {
            if receives {
                self.ask_for_data(group, distance)?;
            }
            if let Some(number) = number {
                self.await_ready(group, distance)?;
                let word = Word::Data.of(group, distance);
                self.signal(group, group.ahead(distance), word, number as u64 + 1)?;
            }
            if receives { self.await_data(group, distance).map(|n| n as usize - 1) } else { Ok(0) }
        };
        let mut end = len;
        for distance in group.distances() {
            end += pass(distance, (me + distance < size).then_some(end), me >= distance)?;
        }
        let position = group.ahead(1);
        let mut total = if position == 0 { end } else { 0 };
        for distance in group.distances() {
            let sends = position < distance && position + distance < size;
            let receives = (distance..2 * distance).contains(&position);
            total += pass(distance, sends.then_some(total), receives)?;
        }
        Ok((end - len, total))
    }
}
