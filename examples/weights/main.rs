//! Hands a model's weights from one process to another, and proves that they arrived unchanged.
//!
//! ```text
//! cargo run --release --example weights -- serve model.safetensors --listen 127.0.0.1:7000
//! cargo run --release --example weights -- pull 127.0.0.1:7000
//! ```
//!
//! `FERRYWIRE_TRANSPORTS=tcp` or `=rc` chooses the transport. Between hosts, give both processes the
//! same `FERRYWIRE_TOKEN`.

mod safetensors;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use ferrywire::{Access, Block, Engine, Peer, Region, Settings};
use sha2::{Digest, Sha256};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// For each tensor's name: its offset in the region "weights", its length and its SHA-256.
type Manifest = BTreeMap<String, (u64, u64, [u8; 32])>;

/// Tensors land on this alignment, as a framework's allocator would place them.
const ALIGNMENT: u64 = 256;
const STEP: u64 = 1 << 20;

#[derive(Parser)]
enum Command {
    /// Serve a safetensors file until one process has pulled it
    Serve {
        file: PathBuf,
        #[arg(long, default_value = "127.0.0.1:0")]
        listen: String,
    },
    /// Pull every tensor in one batch, and check each
    Pull { address: String },
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(summary) => {
            println!("{summary}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("weights: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<String> {
    match command {
        Command::Serve { file, listen } => {
            let engine = Engine::new(Settings::new().listen(&listen))?;
            publish(&engine, &file).map_err(|error| format!("{}: {error}", file.display()))?;
            println!("serving on {}", engine.address());
            // The engine's own thread serves the reads.
            let verdict = engine.notification(None)?;
            Ok(format!("{}: {}", verdict.peer().address(), String::from_utf8_lossy(verdict.data())))
        }
        Command::Pull { address } => {
            let engine = Engine::new(Settings::new())?;
            let peer = engine.connect(&address)?;
            let summary = pull(&engine, &peer)?;
            // The server may exit before it acknowledges this.
            let _ = peer.notify(summary.as_bytes())?.wait();
            Ok(summary)
        }
    }
}

/// Makes the file, and a manifest of it, readable by peers.
fn publish(engine: &Engine, path: &Path) -> Result<Region> {
    let tensors = safetensors::tensors(path)?;
    let mut file = File::open(path)?;
    let weights = engine.allocate("weights", file.metadata()?.len(), Access::ReadOnly)?;
    let mut buffer = vec![0; STEP as usize];
    for offset in (0..weights.len()).step_by(STEP as usize) {
        let bytes = &mut buffer[..(weights.len() - offset).min(STEP) as usize];
        file.read_exact(bytes)?;
        weights.write_at(offset, bytes)?;
    }
    let mut manifest = Manifest::new();
    for (name, offset, len) in tensors {
        manifest.insert(name, (offset, len, digest(&weights, offset, len)?));
    }
    engine.register("manifest", serde_json::to_vec(&manifest)?, Access::ReadOnly)?;
    Ok(weights)
}

fn pull(engine: &Engine, peer: &Peer) -> Result<String> {
    let manifest: Manifest = serde_json::from_slice(&fetch(engine, peer, "manifest")?)?;
    let mut blocks = Vec::new();
    let mut end = 0u64;
    for &(offset, len, _) in manifest.values() {
        blocks.push(Block::new(end, offset, len));
        end = (end + len).next_multiple_of(ALIGNMENT);
    }
    let model = engine.allocate("model", end, Access::ReadOnly)?;
    let weights = peer.region("weights")?;

    let start = Instant::now();
    let bytes = peer.read(&model, &weights, &blocks)?.wait()?;
    let seconds = start.elapsed().as_secs_f64();

    for ((name, (_, _, expected)), block) in manifest.iter().zip(&blocks) {
        if digest(&model, block.local, block.len)? != *expected {
            return Err(format!("tensor {name} differs from the server's").into());
        }
    }
    Ok(format!(
        "{} tensors, {bytes} bytes, over {} in {:.1} ms ({:.2} GB/s); every SHA-256 matches",
        blocks.len(),
        peer.transport(),
        seconds * 1e3,
        bytes as f64 / seconds / 1e9,
    ))
}

/// A copy of a whole remote region.
fn fetch(engine: &Engine, peer: &Peer, name: &str) -> Result<Vec<u8>> {
    let remote = peer.region(name)?;
    let local = engine.allocate(name, remote.len(), Access::ReadOnly)?;
    peer.read(&local, &remote, &[Block::new(0, 0, remote.len())])?.wait()?;
    let mut bytes = vec![0; remote.len() as usize];
    local.read_at(0, &mut bytes)?;
    local.close()?;
    Ok(bytes)
}

fn digest(region: &Region, offset: u64, len: u64) -> Result<[u8; 32]> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; len.min(STEP) as usize];
    for done in (0..len).step_by(STEP as usize) {
        let bytes = &mut buffer[..(len - done).min(STEP) as usize];
        region.read_at(offset + done, bytes)?;
        hash.update(bytes);
    }
    Ok(hash.finalize().into())
}
