//! Measures how cost grows with blocks, regions, peers and threads, and what an idle engine uses.
//! `bench/compare` runs it: `scaling TRANSPORT` prints one JSON object. With `crowds` after
//! that it measures only threads and peers, for a profiler.

mod crowd;
mod pair;

use std::time::{Duration, Instant};

use ferrywire::{Access, Block, Peer};
use pair::{BLOCK, Pair, Result, verify};
use rustix::time::{ClockId, clock_gettime};

const REPEATS: usize = 7;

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
    let transport = &std::env::args().nth(1).ok_or("usage: scaling TRANSPORT [crowds]")?;
    if std::env::args().nth(2).is_some_and(|part| part == "crowds") {
        println!("{}", serde_json::json!({"crowds": crowd::measure(transport)?}));
        return Ok(());
    }
    let results = serde_json::json!({
        "blocks": blocks(transport)?,
        "regions": regions(transport)?,
        "peers": peers(transport)?,
        "crowds": crowd::measure(transport)?,
        "idle_core_share": idle(transport)?,
    });
    println!("{results}");
    Ok(())
}
