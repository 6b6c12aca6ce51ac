//! Lists of blocks in which evenly spaced rows take one entry.

use ferrywire_transport::{Block, Position, Repeat, Slices};

use crate::error::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct Runs {
    first_rows: Vec<Block>,
    /// One for each of those, or none while no run has a second row.
    repeats: Vec<Repeat>,
    rows: usize,
    bytes: u64,
}

impl Runs {
    /// Adds a run of non-empty rows. A lone row that continues a lone row is merged with it.
    pub fn push(&mut self, first: Block, repeat: Repeat) -> Result<()> {
        let bytes = first.len.checked_mul(repeat.count).and_then(|it| it.checked_add(self.bytes));
        self.bytes = bytes.ok_or_else(|| Error::invalid("the rows add up to over 2^64 bytes"))?;
        let are_lone = repeat.count == 1 && self.repeats.last().is_none_or(|it| it.count == 1);
        if let Some(last) = self.first_rows.last_mut().filter(|_| are_lone)
            && (last.local + last.len, last.remote + last.len) == (first.local, first.remote)
        {
            last.len += first.len;
            return Ok(());
        }
        let no_room = |_| Error::out_of_memory("the transfer's rows");
        if repeat.count > 1 || !self.repeats.is_empty() {
            let missing = self.first_rows.len() + 1 - self.repeats.len();
            self.repeats.try_reserve(missing).map_err(no_room)?;
            self.repeats.resize(self.first_rows.len(), Repeat::ONCE);
            self.repeats.push(repeat);
        }
        self.first_rows.try_reserve(1).map_err(no_room)?;
        self.first_rows.push(first);
        self.rows += repeat.count as usize;
        Ok(())
    }

    #[inline]
    pub fn slices(&self, at: Position, budget: u64) -> Slices<'_> {
        Slices::new(&self.first_rows, at, budget).repeated(&self.repeats)
    }

    /// Every row.
    #[cfg(test)]
    pub fn blocks(&self) -> Slices<'_> {
        self.slices(Position::default(), u64::MAX)
    }

    #[inline]
    pub fn first_rows(&self) -> &[Block] {
        &self.first_rows
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}
