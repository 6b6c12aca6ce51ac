//! What a case works with: engines on the provider under test, their regions and peers.

use std::sync::atomic::{AtomicU64, Ordering};

use ferrywire::{
    Access, Block, Engine, ErrorKind, Notification, Peer, Region, RemoteRegion, Result, Settings,
    Transfer,
};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{FILL, GUARD, Pattern, Readable};

use crate::{Actor, Budget, Memory, Provider, Stage};

pub struct Bed {
    stage: Stage,
    provider: Provider,
    pub budget: Budget,
}

impl Bed {
    pub fn new(stage: Stage, provider: Provider) -> Self {
        Self { stage, budget: provider.budget.unwrap_or(Budget::NATIVE), provider }
    }

    pub(crate) fn provider(&self) -> &Provider {
        &self.provider
    }

    pub fn transport(&self) -> &'static str {
        self.provider.transport
    }

    /// Whether peers map each other's regions, and so are trusted to stop.
    pub fn is_mapped(&self) -> bool {
        self.transport() == "shm" && self.provider.memory == Memory::Allocated
    }

    /// The value of `timeout` for an engine that is to notice silence within the case.
    pub fn short_timeout(&self) -> String {
        self.budget.silence.as_secs_f64().to_string()
    }

    /// An engine with the first end's settings and `extra`.
    pub fn first(&self, extra: &[(&str, &str)]) -> Side {
        Side::open(&self.settings(0, extra), self.provider.memory).unwrap()
    }

    /// An engine with the second end's settings and `extra`.
    pub fn second(&self, extra: &[(&str, &str)]) -> Side {
        Side::open(&self.settings(1, extra), self.provider.memory).unwrap()
    }

    /// Like [`Self::second`], in a process of its own.
    pub fn actor(&self, extra: &[(&str, &str)]) -> Actor {
        self.stage.actor(&[], &self.settings(1, extra), self.provider.memory)
    }

    /// Like [`Self::first`], in a process of its own.
    pub fn first_actor(&self, extra: &[(&str, &str)]) -> Actor {
        self.stage.actor(&[], &self.settings(0, extra), self.provider.memory)
    }

    pub fn pair(&self) -> Pair {
        self.pair_with(&[])
    }

    pub fn pair_with(&self, extra: &[(&str, &str)]) -> Pair {
        let (a, b) = (self.first(extra), self.second(extra));
        let ab = self.connect(&a, b.engine.address());
        let ba = b.other_end(&ab);
        assert_eq!(ba.transport(), self.transport());
        Pair { a, b, ab, ba }
    }

    #[track_caller]
    pub fn connect(&self, side: &Side, address: &str) -> Peer {
        let peer = side.engine.connect(address).unwrap();
        assert_eq!(peer.transport(), self.transport());
        peer
    }

    fn settings<'a>(&'a self, end: usize, extra: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let own = self.provider.settings[end].iter().map(|(name, value)| (&**name, &**value));
        let common = [("transports", self.transport()), ("timeout", "50")];
        common.into_iter().chain(own).chain(extra.iter().copied()).collect()
    }
}

/// Two engines, and their handles on one connection that `a` dialled.
pub struct Pair {
    pub a: Side,
    pub b: Side,
    pub ab: Peer,
    pub ba: Peer,
}

/// An engine, and how it makes regions.
pub struct Side {
    pub engine: Engine,
    pub memory: Memory,
    regions: AtomicU64,
}

impl Side {
    /// Of two settings with one name, the later wins.
    pub fn open(settings: &[(&str, &str)], memory: Memory) -> Result<Self> {
        if let Some(level) = ferrywire::log_level()? {
            let logger = tracing_subscriber::fmt().with_ansi(false).with_max_level(level);
            let _ = logger.with_writer(std::io::stderr).try_init();
        }
        let settings =
            settings.iter().fold(Settings::new(), |all, (name, value)| all.set(name, value));
        Ok(Self { engine: Engine::new(settings)?, memory, regions: AtomicU64::new(0) })
    }

    /// A writable region that holds only the fill.
    #[track_caller]
    pub fn blank(&self, len: u64) -> Region {
        let name = format!("region {}", self.regions.fetch_add(1, Ordering::Relaxed));
        self.named(&name, len, Access::ReadWrite)
    }

    /// A writable region that holds `pattern` from its start.
    #[track_caller]
    pub fn painted(&self, pattern: Pattern, len: u64) -> Region {
        let region = self.blank(len);
        pattern.paint(&region).unwrap();
        region
    }

    /// A writable region of `count` 64-bit zeros.
    #[track_caller]
    pub fn words(&self, count: u64) -> Region {
        let region = self.blank(8 * count);
        region.write_at(0, &vec![0; 8 * count as usize]).unwrap();
        region
    }

    #[track_caller]
    pub fn named(&self, name: &str, len: u64, access: Access) -> Region {
        match self.memory {
            Memory::Registered => {
                self.engine.register(name, vec![FILL; len as usize], access).unwrap()
            }
            Memory::Allocated => {
                let region = self.engine.allocate(name, len, access).unwrap();
                ferrywire_verify::blank(&region).unwrap();
                region
            }
        }
    }

    /// This engine's handle on the connection that `dialled` is the other end of.
    #[track_caller]
    pub fn other_end(&self, dialled: &Peer) -> Peer {
        let find =
            || self.engine.peers().into_iter().find(|p| p.id() == dialled.id() && p.is_inbound());
        eventually("the acceptor lists the peer", || find().is_some());
        find().unwrap()
    }
}

/// How `peer` sees a region of the engine at its other end.
#[track_caller]
pub fn remote(peer: &Peer, region: &Region) -> RemoteRegion {
    peer.region(region.name()).unwrap()
}

/// The value of a transfer that must succeed.
#[track_caller]
pub fn finish(started: Result<Transfer>) -> u64 {
    started.unwrap().wait_timeout(PATIENCE).unwrap()
}

/// Why a transfer failed, at once or later.
#[track_caller]
pub fn kind_of(started: Result<Transfer>) -> ErrorKind {
    started.and_then(|transfer| transfer.wait_timeout(PATIENCE)).unwrap_err().kind()
}

#[track_caller]
pub fn next_notification(side: &Side) -> Notification {
    side.engine.notification(Some(PATIENCE)).unwrap()
}

/// The first `len` bytes on both sides.
pub fn whole(len: u64) -> [Block; 1] {
    [Block::new(0, 0, len)]
}

/// Whether the region holds only the fill.
pub fn all_blank(region: &Region) -> bool {
    let mut bytes = vec![0; region.len() as usize];
    region.copy_out(0, &mut bytes);
    bytes == vec![FILL; bytes.len()]
}

/// `count` blocks of up to `longest` bytes, shuffled on both sides, unaligned and with guards
/// between them, and the length of a region that holds either side.
pub fn scattered(seed: u64, count: u64, longest: u64) -> (Vec<Block>, u64) {
    let random = Pattern::new(seed);
    let slot = longest + 2 * GUARD + 8;
    let shuffled = |round| {
        let mut slots: Vec<u64> = (0..count).collect();
        slots.sort_by_cached_key(|&index| random.in_round(round).word(index));
        slots.into_iter().map(move |index| index * slot + GUARD + (index + round) % 8)
    };
    let blocks = (shuffled(1).zip(shuffled(2)).zip(0..)).map(|((local, remote), index)| {
        Block::new(local, remote, random.word(index) % (longest + 1))
    });
    (blocks.collect(), count * slot)
}
