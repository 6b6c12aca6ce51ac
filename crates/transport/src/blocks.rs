//! The blocks of a batch, and a cursor that cuts them into slices.

/// One contiguous piece of a transfer. Offsets and length are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where it starts in the local region.
    pub local: u64,
    /// Where it starts in the remote region.
    pub remote: u64,
    /// Its length.
    pub len: u64,
}

impl Block {
    /// `len` bytes at offset `local` here and at offset `remote` in the peer's region.
    #[inline]
    pub const fn new(local: u64, remote: u64, len: u64) -> Self {
        Self { local, remote, len }
    }
}

/// Makes a block the first of `count` rows, each these many bytes after the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    pub count: u64,
    pub local: i64,
    pub remote: i64,
}

impl Repeat {
    pub const ONCE: Self = Self { count: 1, local: 0, remote: 0 };

    #[inline]
    fn row(&self, first: Block, index: u64) -> Block {
        let at = |start: u64, stride: i64| start.wrapping_add(index.wrapping_mul(stride as u64));
        Block::new(at(first.local, self.local), at(first.remote, self.remote), first.len)
    }
}

/// Rounds a limit down to whole lines of 128 bytes, unless it is less than one.
///
/// Blocks are cut only at such limits. Under NCCL's LL128 protocol a kernel takes a line's last
/// word as proof of the rest, so the line must not travel in two parts.
#[inline]
pub fn whole_lines(limit: u64) -> u64 {
    const LINE: u64 = 128;
    if limit < LINE { limit } else { limit - limit % LINE }
}

/// A place in a list of blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub block: usize,
    /// Bytes of that block, in all its rows, that lie before this place.
    pub offset: u64,
}

/// Walks a list of non-empty blocks, up to a budget of bytes.
#[derive(Clone, Debug)]
pub struct Slices<'a> {
    blocks: &'a [Block],
    /// One for each block, or none.
    repeats: &'a [Repeat],
    position: Position,
    budget: u64,
}

impl<'a> Slices<'a> {
    #[inline]
    pub fn new(blocks: &'a [Block], position: Position, budget: u64) -> Self {
        Self { blocks, repeats: &[], position, budget }
    }

    /// Walks every row of each block. `repeats` has one for each block, or is empty.
    #[inline]
    #[must_use]
    pub fn repeated(self, repeats: &'a [Repeat]) -> Self {
        Self { repeats, ..self }
    }

    #[inline]
    pub fn is_strided(&self) -> bool {
        !self.repeats.is_empty()
    }

    /// What is left of the current row within the budget; never empty.
    #[inline]
    pub fn peek(&self) -> Option<Block> {
        let mut block = *self.blocks.get(self.position.block)?;
        let mut done = self.position.offset;
        if let Some(repeat) = self.repeats.get(self.position.block) {
            block = repeat.row(block, done / block.len);
            done %= block.len;
        }
        let len = (block.len - done).min(self.budget);
        (len > 0).then(|| Block::new(block.local + done, block.remote + done, len))
    }

    /// Takes the first `len` bytes of what [`Self::peek`] gave.
    #[inline]
    pub fn advance(&mut self, len: u64) {
        self.budget -= len;
        self.position.offset += len;
        let rows = self.repeats.get(self.position.block).map_or(1, |repeat| repeat.count);
        if self.position.offset == self.blocks[self.position.block].len * rows {
            self.position = Position { block: self.position.block + 1, offset: 0 };
        }
    }

    #[inline]
    pub fn position(&self) -> Position {
        self.position
    }

    /// The part of the budget not yet taken.
    #[inline]
    pub fn budget(&self) -> u64 {
        self.budget
    }
}

impl Iterator for Slices<'_> {
    type Item = Block;

    #[inline]
    fn next(&mut self) -> Option<Block> {
        let slice = self.peek()?;
        self.advance(slice.len);
        Some(slice)
    }
}
