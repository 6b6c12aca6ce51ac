//! One pair's trial: write a pattern, read it back, and compare.

use std::error::Error;

use ferrywire::{Access, Block, Engine, Peer, Settings};
use ferrywire_verify::{Landing, Pattern};

use super::Pair;

pub const TARGET: &str = "doctor";
/// Many packets of the largest MTU, so that a path which drops full frames fails.
const LEN: u64 = 32 << 10;

type Verdict = Result<String, Box<dyn Error + Send + Sync>>;

/// Gives each of the other host's ports a place of its own to write.
pub fn offer_target(engine: &Engine, writers: usize) -> ferrywire::Result<()> {
    engine.allocate(TARGET, LEN * writers as u64, Access::ReadWrite).map(drop)
}

pub fn over_tcp(engine: &Engine, peer: &Peer) -> Pair {
    pair("tcp", "tcp", exchange(engine, peer, "tcp", 0))
}

/// Tries one local port, the `index`th, against each remote port's engine.
pub fn row(
    settings: Settings,
    local: &str,
    index: usize,
    listeners: &[(String, Result<String, String>)],
) -> Vec<Pair> {
    let engine = Engine::new(settings);
    let attempt = |remote: &str, listener: &Result<String, String>| -> Verdict {
        let engine = engine.as_ref().map_err(Clone::clone)?;
        let peer = engine.connect(listener.as_ref().map_err(String::as_str)?)?;
        exchange(engine, &peer, remote, index as u64)
    };
    each_at_once(listeners.iter(), |(remote, listener)| {
        pair(local, remote, attempt(remote, listener))
    })
}

/// A pair that does not work takes seconds to say so, and eight rails have 56 of those.
pub fn each_at_once<T: Send, R: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn exchange(engine: &Engine, peer: &Peer, name: &str, slot: u64) -> Verdict {
    let pattern = Pattern::new(peer.id() as u64);
    let memory = engine.allocate(name, 2 * LEN, Access::ReadOnly)?;
    let target = peer.region(TARGET)?;
    memory.write_at(0, &pattern.bytes(0, LEN))?;
    memory.write_at(LEN, &[ferrywire_verify::FILL; LEN as usize])?;
    peer.write(&memory, &target, &[Block::new(0, slot * LEN, LEN)])?.wait()?;
    peer.read(&memory, &target, &[Block::new(LEN, slot * LEN, LEN)])?.wait()?;
    let mut found = vec![0; LEN as usize];
    memory.read_at(LEN, &mut found)?;
    Landing::new(pattern, 0, 0, LEN).check(&found[..]).map_err(|damage| damage.to_string())?;
    let rails = peer.stats().rails;
    let used = rails.iter().max_by_key(|rail| rail.bytes).map_or("", |rail| rail.name.as_str());
    Ok(format!("{} KiB written and read back over {} ({used})", LEN >> 10, peer.transport()))
}

fn pair(local: &str, remote: &str, verdict: Verdict) -> Pair {
    let reachable = verdict.is_ok();
    let reason = verdict.unwrap_or_else(|cause| cause.to_string());
    Pair { local: local.into(), remote: remote.into(), reachable, reason }
}
