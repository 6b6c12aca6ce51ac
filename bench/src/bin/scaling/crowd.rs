//! What a small write costs when many threads share one peer, or many peers one engine.

use std::time::Instant;

use ferrywire::{Block, Peer, RemoteRegion, Transfer};

use crate::pair::{BLOCK, Pair, Result, verify};

/// A thread posts this many writes, to its peers in turn, and then waits for them all.
const BURST: u64 = 256;
/// Shared out among the threads.
const BURSTS: u64 = 2048;

/// Threads, and the peers that they share.
const CROWDS: [(u64, usize); 4] = [(1, 1), (4, 1), (16, 1), (1, 64)];

type Route = (Peer, RemoteRegion);

pub fn measure(transport: &str) -> Result<Vec<serde_json::Value>> {
    CROWDS.into_iter().map(|(threads, peers)| measure_one(transport, threads, peers)).collect()
}

fn measure_one(transport: &str, threads: u64, peers: usize) -> Result<serde_json::Value> {
    let pair = Pair::new(transport, threads * BURST * BLOCK)?;
    let connect = |_| {
        let peer = pair.greet()?;
        let remote = peer.region("target")?;
        Ok((peer, remote))
    };
    let routes = (0..peers).map(connect).collect::<Result<Vec<Route>>>()?;
    let block = |index| Block::new(index * BLOCK, index * BLOCK, BLOCK);
    let blocks: Vec<Block> = (0..threads * BURST).map(block).collect();

    let start = Instant::now();
    let lock_waits = std::thread::scope(|scope| {
        let (pair, routes) = (&pair, &routes);
        let spawn = |own| scope.spawn(move || write_bursts(pair, routes, own, BURSTS / threads));
        let running: Vec<_> = blocks.chunks(BURST as usize).map(spawn).collect();
        running.into_iter().map(|it| it.join().or(Err("a thread panicked"))?).sum::<Result<i64>>()
    })?;
    let seconds = start.elapsed().as_secs_f64();
    verify(&pair.target, &blocks)?;

    let writes = (BURSTS * BURST) as f64;
    Ok(serde_json::json!({
        "threads": threads,
        "peers": peers,
        "seconds_per_write": seconds / writes,
        "lock_waits_per_write": lock_waits as f64 / writes,
    }))
}

/// Gives how often the thread slept while it posted, which it does only for a lock.
fn write_bursts(pair: &Pair, routes: &[Route], blocks: &[Block], bursts: u64) -> Result<i64> {
    let (mut lock_waits, mut transfers) = (0, Vec::new());
    for _ in 0..bursts {
        let before = sleeps();
        post_burst(pair, routes, blocks, &mut transfers)?;
        lock_waits += sleeps() - before;
        transfers.drain(..).try_for_each(|transfer| transfer.wait().map(drop))?;
    }
    Ok(lock_waits)
}

/// A function of its own, so that a profiler can count its instructions.
#[inline(never)]
fn post_burst(
    pair: &Pair,
    routes: &[Route],
    blocks: &[Block],
    transfers: &mut Vec<Transfer>,
) -> Result<()> {
    for (block, (peer, remote)) in blocks.iter().zip(routes.iter().cycle()) {
        transfers.push(peer.write(&pair.source, remote, &[*block])?);
    }
    Ok(())
}

/// This thread's voluntary context switches.
fn sleeps() -> i64 {
    // SAFETY: all zeroes is a valid `rusage`, and the call writes only that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    }
}
