//! Measures how cost grows with blocks, regions and peers, and what an idle engine uses.
//! `bench/compare` runs it: `scaling TRANSPORT` prints one JSON object.

use std::time::{Duration, Instant};

use ferrywire::{Access, Block, Engine, Peer, Region, Settings};
use ferrywire_verify::Pattern;
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REPEATS: usize = 7;
const BLOCK: u64 = 64;
const PATTERN: u64 = 9;

/// Two engines in this process, and a region of each.
struct Pair {
    near: Engine,
    far: Engine,
    source: Region,
    target: Region,
}

impl Pair {
    fn new(transport: &str, len: u64) -> Result<Self> {
        let engine = || Engine::new(Settings::new().transports(transport));
        let (near, far) = (engine()?, engine()?);
        let source =
            near.register("source", Pattern::new(PATTERN).bytes(0, len), Access::ReadOnly)?;
        let target = far.register("target", vec![1; len as usize], Access::ReadWrite)?;
        Ok(Self { near, far, source, target })
    }

    /// Connects, and writes one block.
    fn greet(&self) -> Result<Peer> {
        let peer = self.near.connect(self.far.address())?;
        let blocks = [Block::new(0, 0, BLOCK)];
        peer.write(&self.source, &peer.region("target")?, &blocks)?.wait()?;
        verify(&self.target, &blocks)?;
        Ok(peer)
    }
}

/// Checks the blocks, and wipes them.
fn verify(target: &Region, blocks: &[Block]) -> Result<()> {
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

/// The median seconds for `count` and for ten times as many, measured in turn.
fn growth(count: u64, mut work: impl FnMut(u64) -> Result<Duration>) -> Result<serde_json::Value> {
    let (mut few, mut many) = (Vec::new(), Vec::new());
    for _ in 0..REPEATS {
        few.push(work(count)?);
        many.push(work(10 * count)?);
    }
    let [few, many] = [few, many].map(|mut times| {
        times.sort();
        times[REPEATS / 2].as_secs_f64()
    });
    Ok(serde_json::json!({"count": count, "seconds": few, "tenfold_seconds": many}))
}

fn resident_bytes() -> Result<u64> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm.split(' ').nth(1).ok_or("statm is too short")?.parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}

fn blocks(transport: &str) -> Result<serde_json::Value> {
    const FEW: u64 = 400_000;
    let pair = Pair::new(transport, 10 * FEW * 2 * BLOCK)?;
    let peer = pair.greet()?;
    let remote = peer.region("target")?;
    let apart = |index| Block::new(2 * BLOCK * index, 2 * BLOCK * index, BLOCK);
    let all: Vec<Block> = (0..10 * FEW).map(apart).collect();
    let write = |count: u64| {
        let blocks = &all[..count as usize];
        let start = Instant::now();
        peer.write(&pair.source, &remote, blocks)?.wait()?;
        let time = start.elapsed();
        verify(&pair.target, blocks).map(|()| time)
    };
    write(FEW)?;
    let before = resident_bytes()?;
    let mut result = growth(FEW, write)?;
    let kept = resident_bytes()?.saturating_sub(before);
    result["bytes_kept_per_block"] = (kept as f64 / all.len() as f64).into();
    Ok(result)
}

/// Registers, looks up, writes and closes each.
fn regions(transport: &str) -> Result<serde_json::Value> {
    let pair = Pair::new(transport, BLOCK)?;
    let peer = pair.greet()?;
    let blocks = [Block::new(0, 0, BLOCK)];
    growth(1000, |count| {
        let (start, mut regions) = (Instant::now(), Vec::new());
        for name in (0..count).map(|index| index.to_string()) {
            regions.push(pair.far.register(&name, vec![0; BLOCK as usize], Access::ReadWrite)?);
            peer.write(&pair.source, &peer.region(&name)?, &blocks)?.wait()?;
        }
        for region in regions {
            verify(&region, &blocks)?;
            region.close()?;
        }
        Ok(start.elapsed())
    })
}

/// Connects to, writes through and closes each.
fn peers(transport: &str) -> Result<serde_json::Value> {
    let pair = Pair::new(transport, BLOCK)?;
    growth(10, |count| {
        let start = Instant::now();
        let peers = (0..count).map(|_| pair.greet()).collect::<Result<Vec<_>>>()?;
        peers.iter().try_for_each(Peer::close)?;
        Ok(start.elapsed())
    })
}

/// The share of a core that each of two engines uses, with 64 connections between them.
fn idle(transport: &str) -> Result<f64> {
    let pair = Pair::new(transport, BLOCK)?;
    let peers = (0..64).map(|_| pair.greet()).collect::<Result<Vec<_>>>()?;
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    std::thread::sleep(Duration::from_millis(200));
    let before = used()?;
    let start = Instant::now();
    std::thread::sleep(Duration::from_secs(3));
    let share = (used()? - before).as_secs_f64() / start.elapsed().as_secs_f64() / 2.0;
    if peers.iter().any(Peer::is_closed) { Err("an idle peer was lost".into()) } else { Ok(share) }
}

fn main() -> Result<()> {
    let transport = &std::env::args().nth(1).ok_or("usage: scaling TRANSPORT")?;
    let results = serde_json::json!({
        "blocks": blocks(transport)?,
        "regions": regions(transport)?,
        "peers": peers(transport)?,
        "idle_core_share": idle(transport)?,
    });
    println!("{results}");
    Ok(())
}
