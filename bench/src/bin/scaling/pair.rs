//! What every measurement starts from.

use ferrywire::{Access, Block, Engine, Peer, Region, Settings};
use ferrywire_verify::Pattern;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const BLOCK: u64 = 64;
const PATTERN: u64 = 9;

/// Two engines in this process, and a region of each.
pub struct Pair {
    pub near: Engine,
    pub far: Engine,
    pub source: Region,
    pub target: Region,
}

impl Pair {
    pub fn new(transport: &str, len: u64) -> Result<Self> {
        let engine = || Engine::new(Settings::new().transports(transport));
        let (near, far) = (engine()?, engine()?);
        let source =
            near.register("source", Pattern::new(PATTERN).bytes(0, len), Access::ReadOnly)?;
        let target = far.register("target", vec![1; len as usize], Access::ReadWrite)?;
        Ok(Self { near, far, source, target })
    }

    /// Connects, and writes one block.
    pub fn greet(&self) -> Result<Peer> {
        let peer = self.near.connect(self.far.address())?;
        let blocks = [Block::new(0, 0, BLOCK)];
        peer.write(&self.source, &peer.region("target")?, &blocks)?.wait()?;
        verify(&self.target, &blocks)?;
        Ok(peer)
    }
}

/// Checks the blocks, and wipes them.
pub fn verify(target: &Region, blocks: &[Block]) -> Result<()> {
    let mut bytes = [0; BLOCK as usize];
    for block in blocks {
        target.read_at(block.remote, &mut bytes)?;
        if !Pattern::new(PATTERN).matches(block.local, &bytes) {
            return Err(format!("wrong bytes at offset {}", block.remote).into());
        }
        target.write_at(block.remote, &[0; BLOCK as usize])?;
    }
    Ok(())
}
