//! Two processes with a layered cache each, and a shuffled transfer between the two.

use ferrywire::{
    Access, Block, Engine, Peer, Plan, RawMemory, Region, RemoteRegion, Settings, Then,
};
use ferrywire_gpu as gpu;
use ferrywire_test_gpu::{Count, Driver, VirtualMemory};
use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::role;
use ferrywire_transport::Direction;
use ferrywire_verify::Pattern;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    /// A whole allocation, which peers may map.
    Whole,
    /// Part of one, as most tensors are.
    Slice,
    /// Virtual memory, as in PyTorch's expandable segments.
    Virtual,
    /// From the engine.
    Allocated,
    /// Host memory from the engine, which peers map.
    AllocatedHost,
}

const KINDS: [Kind; 6] =
    [Kind::Host, Kind::Whole, Kind::Slice, Kind::Virtual, Kind::Allocated, Kind::AllocatedHost];

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: u64,
    /// In each layer.
    pub blocks: u64,
    pub block_len: u64,
}

pub const SMALL_BLOCKS: Shape = Shape { layers: 1, blocks: 4096, block_len: 4096 };

impl Shape {
    fn layer_len(self) -> u64 {
        self.blocks * self.block_len
    }

    /// They land in reverse order, and are listed so that none follows its neighbour.
    fn shuffle(self) -> Vec<Block> {
        let len = self.block_len;
        let order = (0..self.blocks).step_by(2).chain((1..self.blocks).step_by(2));
        order.map(|n| Block::new(n * len, (self.blocks - 1 - n) * len, len)).collect()
    }
}

pub fn engine(transport: &str) -> Engine {
    Engine::new(Settings::new().transports(transport).timeout(PATIENCE)).unwrap()
}

pub fn region(
    driver: Driver,
    engine: &Engine,
    name: &str,
    place: (Kind, usize),
    len: u64,
) -> Region {
    let (kind, gpu) = place;
    let gpus = gpu::list().unwrap();
    let memory = match kind {
        Kind::Host => {
            return engine.register(name, vec![0; len as usize], Access::ReadWrite).unwrap();
        }
        Kind::AllocatedHost => return engine.allocate(name, len, Access::ReadWrite).unwrap(),
        Kind::Allocated => {
            return engine.allocate_on_gpu(name, len, Access::ReadWrite, gpu).unwrap();
        }
        Kind::Whole | Kind::Slice => {
            let margin = if kind == Kind::Slice { 512 } else { 0 };
            let buffer = gpus[gpu].allocate(len + 2 * margin).unwrap();
            RawMemory::new(buffer.address().wrapping_add(margin as usize), len)
                .owner(Box::new(buffer))
        }
        Kind::Virtual => {
            let memory = VirtualMemory::new(driver, gpu, 2 << 20, len.div_ceil(2 * MIB) as usize);
            RawMemory::new(memory.address as *mut u8, len)
        }
    };
    // SAFETY: the region owns the buffer, and virtual memory is never freed.
    unsafe { engine.register_raw(name, memory, Access::ReadWrite) }.unwrap()
}

/// Copies, launches and waits.
pub fn driver_calls(driver: Driver) -> u64 {
    [Count::Copies, Count::Launches, Count::Waits].map(|it| driver.count(it)).iter().sum()
}

pub struct Cache {
    pub layers: Vec<Region>,
    shape: Shape,
}

impl Cache {
    pub fn new(driver: Driver, engine: &Engine, place: (Kind, usize), shape: Shape) -> Self {
        let layer = |n| region(driver, engine, &format!("layer {n}"), place, shape.layer_len());
        Self { layers: (0..shape.layers).map(layer).collect(), shape }
    }

    pub fn paint(&self, seed: u64) {
        for (layer, n) in self.layers.iter().zip(0..) {
            for start in (0..layer.len()).step_by(16 << 20) {
                let len = (layer.len() - start).min(16 * MIB);
                layer.write_at(start, &Pattern::new(seed * 1000 + n).bytes(start, len)).unwrap();
            }
        }
    }

    /// Whether it holds the other cache's paint, shuffled.
    pub fn holds(&self, seed: u64) -> bool {
        let mut bytes = vec![0; self.shape.layer_len() as usize];
        self.layers.iter().zip(0..).all(|(layer, n)| {
            layer.read_at(0, &mut bytes).unwrap();
            self.shape.shuffle().iter().all(|block| {
                let landed = &bytes[block.local as usize..][..block.len as usize];
                Pattern::new(seed * 1000 + n).matches(block.remote, landed)
            })
        })
    }
}

role!(OWNER, |parent| {
    let order = parent.hear().unwrap();
    let (transport, numbers) = order.split_once(' ').unwrap();
    let numbers: Vec<u64> = numbers.split(' ').map(|it| it.parse().unwrap()).collect();
    let [driver, kind, layers, blocks, block_len] = numbers[..] else { panic!("{order}") };
    let driver = [Driver::Cuda, Driver::Hip][driver as usize];
    let engine = engine(transport);
    let shape = Shape { layers, blocks, block_len };
    let cache = Cache::new(driver, &engine, (KINDS[kind as usize], 0), shape);
    parent.say(engine.address());
    while let Some(order) = parent.hear() {
        let (verb, seed) =
            order.split_once(' ').map_or((&*order, 0), |it| (it.0, it.1.parse().unwrap()));
        match verb {
            "paint" => cache.paint(seed),
            "close" => cache.layers.iter().for_each(|layer| layer.close().unwrap()),
            _ => {}
        }
        match verb {
            "holds" => parent.say(cache.holds(seed)),
            "calls" => parent.say(driver_calls(driver)),
            _ => parent.say("done"),
        }
    }
});

pub struct Pair {
    pub driver: Driver,
    pub owner: Child,
    pub cache: Cache,
    pub peer: Peer,
    pub remotes: Vec<RemoteRegion>,
    pub plan: Plan,
    _engine: Engine,
}

impl Pair {
    /// The owner's cache is on GPU 0.
    pub fn new(
        driver: Driver,
        transport: &str,
        here: (Kind, usize),
        there: Kind,
        shape: Shape,
    ) -> Self {
        let Shape { layers, blocks, block_len } = shape;
        let engine = engine(transport);
        let mut owner = OWNER.spawn();
        owner.say(format!(
            "{transport} {} {} {layers} {blocks} {block_len}",
            driver as u8, there as u8
        ));
        let cache = Cache::new(driver, &engine, here, shape);
        let peer = engine.connect(&owner.hear()).unwrap();
        let remotes: Vec<_> =
            cache.layers.iter().map(|it| peer.region(it.name()).unwrap()).collect();
        let mut plan = Plan::new();
        for (local, remote) in cache.layers.iter().zip(&remotes) {
            plan.extend(local, remote, &shape.shuffle()).unwrap();
        }
        Self { driver, owner, cache, peer, remotes, plan, _engine: engine }
    }

    /// Moves and checks every block. Gives the driver calls that this took, here and at the owner.
    pub fn transfer(&mut self, direction: Direction, seed: u64) -> [u64; 2] {
        match direction {
            Direction::Write => self.cache.paint(seed),
            Direction::Read => assert_eq!(self.owner.ask(format!("paint {seed}")), "done"),
        }
        let before = self.calls();
        let transfer = match direction {
            Direction::Write => self.peer.write_plan(&self.plan, Then::nothing()),
            Direction::Read => self.peer.read_plan(&self.plan, Then::nothing()),
        };
        assert_eq!(transfer.unwrap().wait_timeout(5 * PATIENCE).unwrap(), self.plan.bytes());
        let after = self.calls();
        match direction {
            Direction::Write => assert_eq!(self.owner.ask(format!("holds {seed}")), "true"),
            Direction::Read => assert!(self.cache.holds(seed), "the read differs"),
        }
        [after[0] - before[0], after[1] - before[1]]
    }

    pub fn write_and_read(&mut self) -> [[u64; 2]; 2] {
        [self.transfer(Direction::Write, 1), self.transfer(Direction::Read, 2)]
    }

    /// The payload that has gone over the connection's rails.
    pub fn bytes_on_rails(&self) -> u64 {
        self.peer.stats().rails.iter().map(|rail| rail.bytes).sum()
    }

    fn calls(&mut self) -> [u64; 2] {
        [driver_calls(self.driver), self.owner.ask("calls").parse().unwrap()]
    }
}
