//! Engines with their real threads, on links that a test can hold up.

mod drops;
mod nics;
mod spreading;

use std::sync::Arc;
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Options, Transport};

use self::nics::{Controls, Nics};
use super::Providers;
use crate::poll::poll_until;
use crate::{Access, Block, Engine, Peer, Region, RemoteRegion, Settings, Transfer};

const PATIENCE: Duration = Duration::from_secs(120);
const LEN: usize = 8 << 20;

#[track_caller]
fn eventually(what: &str, done: impl FnMut() -> bool) {
    assert!(poll_until(PATIENCE, done), "waited in vain until {what}");
}

struct Host {
    engine: Engine,
    nics: Arc<Controls>,
}

impl Host {
    fn new(workers: usize, has_rma: bool) -> Self {
        let settings = Settings::new().transports("tcp").timeout(PATIENCE).set("workers", workers);
        let engine = Engine::new(settings).unwrap();
        let nics = Arc::<Controls>::default();
        let open = |_: &str, _: &Options| {
            Ok(Arc::new(Nics { controls: nics.clone(), has_rma }) as Arc<dyn Transport>)
        };
        let providers = Providers::open(&["rc"], &Options::default(), open).unwrap();
        *lock(&engine.node.providers) = Arc::new(providers);
        Self { engine, nics }
    }
}

impl Drop for Host {
    /// A test that has failed must still end.
    fn drop(&mut self) {
        self.nics.change(|state| state.holds_drops = false);
    }
}

/// A connection with all its rails up, and a region at each end.
struct Pair {
    peer: Peer,
    source: Region,
    target: Region,
    remote: RemoteRegion,
}

impl Pair {
    fn new(writer: &Host, owner: &Host) -> Self {
        let peer = writer.engine.connect(owner.engine.address()).unwrap();
        let name = peer.id().to_string();
        let source = writer.engine.register(&name, vec![0; LEN], Access::ReadWrite).unwrap();
        let target = owner.engine.register(&name, vec![0; LEN], Access::ReadWrite).unwrap();
        let remote = peer.region(&name).unwrap();
        let is_up = |rail: &&crate::RailStats| rail.up && rail.transport == "rc";
        eventually("the rails are up", || {
            peer.stats().rails.iter().filter(is_up).count() == nics::PORTS
        });
        Self { peer, source, target, remote }
    }

    /// Starts writing new bytes, in blocks that cannot be merged.
    fn write(&self, round: u64) -> Transfer {
        self.source.write_at(0, &bytes(round)).unwrap();
        let blocks =
            (0..LEN as u64 >> 12).rev().map(|page| Block::new(page << 12, page << 12, 4096));
        self.peer.write(&self.source, &self.remote, &blocks.collect::<Vec<_>>()).unwrap()
    }

    /// Leaves a write to the workers, and checks its bytes.
    fn finish(&self, write: &Transfer, round: u64) {
        eventually("the write has ended", || write.outcome().is_some());
        assert_eq!(write.outcome().unwrap().unwrap(), LEN as u64);
        let mut landed = vec![0; LEN];
        self.target.read_at(0, &mut landed).unwrap();
        assert!(landed == bytes(round), "wrong bytes in round {round}");
    }
}

fn bytes(round: u64) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    for (word, place) in bytes.chunks_exact_mut(8).zip(0u64..) {
        word.copy_from_slice(&(round << 32 | place).to_le_bytes());
    }
    bytes
}
