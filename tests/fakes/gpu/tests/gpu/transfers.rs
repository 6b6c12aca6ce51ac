//! GPU memory through the engine, between two processes.

use std::sync::Arc;

use ferrywire::{
    Access, Atomic, AtomicOp, Block, Engine, Peer, RawMemory, Region, RemoteRegion, Settings,
};
use ferrywire_gpu::{self as gpu, Buffer};
use ferrywire_test_gpu::{Count, Driver};
use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::role;
use ferrywire_verify::{FILL, Pattern};

use crate::{alone, assert_says, first_gpu};

/// A region starts this far into its allocation, as a tensor does, and ends as far before its end.
const MARGIN: u64 = 4104;

on_every_gpu!(
    every_mix_of_memory_moves_over_shm,
    every_mix_of_memory_moves_over_tcp,
    an_engine_moves_gpu_memory_to_itself,
);

on_stand_ins!(
    a_process_that_uses_no_gpu_never_starts_a_driver,
    the_ring_serves_memory_that_has_no_ipc_handle without "TEST_GPU_IPC",
    tcp_goes_through_a_few_pinned_buffers,
    a_failed_copy_fails_its_transfer,
);

/// A registered region, with a view of it and its margins that does not go through the engine.
struct Pool {
    region: Region,
    buffer: Option<Arc<Buffer>>,
}

impl Pool {
    fn new(engine: &Engine, name: &str, on_gpu: bool, len: u64) -> Self {
        let fill = vec![FILL; (len + 2 * MARGIN) as usize];
        if !on_gpu {
            let region = engine.register(name, fill[..len as usize].to_vec(), Access::ReadWrite);
            return Self { region: region.unwrap(), buffer: None };
        }
        let buffer = Arc::new(first_gpu().allocate(fill.len() as u64).unwrap());
        buffer.write(0, &fill).unwrap();
        let memory = RawMemory::new(buffer.address().wrapping_add(MARGIN as usize), len);
        let memory = memory.owner(Box::new(buffer.clone()));
        // SAFETY: the range lies in the buffer, which the region keeps alive.
        let region = unsafe { engine.register_raw(name, memory, Access::ReadWrite) };
        Self { region: region.unwrap(), buffer: Some(buffer) }
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.region.len() as usize];
        match &self.buffer {
            None => self.region.read_at(0, &mut bytes).unwrap(),
            Some(buffer) => {
                let mut margin = [0; MARGIN as usize];
                for offset in [0, buffer.len() - MARGIN] {
                    buffer.read(offset, &mut margin).unwrap();
                    assert!(margin.iter().all(|&byte| byte == FILL), "the margin at {offset}");
                }
                buffer.read(MARGIN, &mut bytes).unwrap();
            }
        }
        bytes
    }
}

/// Tiny, odd, empty and large blocks, which land in reverse order with gaps between them.
fn blocks(len: u64) -> Vec<Block> {
    let lengths = [1, 0, 8, 4096, 13, len / 16 + 1, len * 3 / 4, 511];
    let place = |done: &mut u64, block_len: u64| {
        *done += block_len + 3;
        Some(Block::new(*done - block_len, len - *done, block_len))
    };
    lengths.into_iter().scan(0, place).collect()
}

/// A filled pool of `len` bytes after the blocks of a pattern have landed, there or back here.
fn expected(seed: u64, len: u64, offset: fn(&Block) -> u64) -> Vec<u8> {
    let mut bytes = vec![FILL; len as usize];
    for block in blocks(len) {
        Pattern::new(seed)
            .fill(block.local, &mut bytes[offset(&block) as usize..][..block.len as usize]);
    }
    bytes
}

role!(OWNER, |parent| {
    let order = parent.hear().unwrap();
    let [transport, on_gpu, len] = order.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let engine = engine(transport);
    let pool = Pool::new(&engine, "pool", on_gpu.parse().unwrap(), len.parse().unwrap());
    parent.say(engine.address());
    while let Some(seed) = parent.hear() {
        let wanted = expected(seed.parse().unwrap(), pool.region.len(), |block| block.remote);
        parent.say(pool.contents() == wanted);
    }
});

fn engine(transport: &str) -> Engine {
    Engine::new(Settings::new().transports(transport).timeout(PATIENCE)).unwrap()
}

struct Session {
    engine: Engine,
    owner: Child,
    source: Pool,
    sink: Pool,
    peer: Peer,
    remote: RemoteRegion,
}

impl Session {
    fn start(transport: &str, here_on_gpu: bool, there_on_gpu: bool) -> Self {
        // Larger than any staging buffer, except under emulation.
        let len = if transport == "rc" { 256 << 10 } else { 12 << 20 };
        let engine = engine(transport);
        let mut owner = OWNER.spawn();
        let [source, sink] =
            ["source", "sink"].map(|name| Pool::new(&engine, name, here_on_gpu, len));
        let peer = engine.connect(&owner.ask(format!("{transport} {there_on_gpu} {len}"))).unwrap();
        assert_eq!(peer.transport(), transport);
        let remote = peer.region("pool").unwrap();
        Self { engine, owner, source, sink, peer, remote }
    }

    /// Writes, has the owner check with its own driver, and reads back.
    fn write_and_read(&mut self, seed: u64) {
        let len = self.remote.len();
        self.source.region.write_at(0, &Pattern::new(seed).bytes(0, len)).unwrap();
        self.peer.write(&self.source.region, &self.remote, &blocks(len)).unwrap().wait().unwrap();
        assert_eq!(self.owner.ask(seed), "true", "the owner's memory differs");
        self.peer.read(&self.sink.region, &self.remote, &blocks(len)).unwrap().wait().unwrap();
        assert!(
            self.sink.contents() == expected(seed, len, |block| block.local),
            "the read differs"
        );
    }

    fn put_and_add(&self) {
        self.peer.put(&40u64.to_ne_bytes(), &self.remote, 8).unwrap().wait().unwrap();
        let add =
            || self.peer.atomic(&self.remote, 8, Atomic::u64(AtomicOp::Add(2))).unwrap().wait();
        assert_eq!([add().unwrap(), add().unwrap()], [40, 42]);
    }
}

fn move_every_mix(transport: &str) {
    for (here_on_gpu, there_on_gpu) in [(false, true), (true, false), (true, true)] {
        let mut session = Session::start(transport, here_on_gpu, there_on_gpu);
        (1..3).for_each(|seed| session.write_and_read(seed));
        session.put_and_add();
        session.owner.finish();
    }
}

fn every_mix_of_memory_moves_over_shm() {
    move_every_mix("shm");
}

fn every_mix_of_memory_moves_over_tcp() {
    move_every_mix("tcp");
}

fn an_engine_moves_gpu_memory_to_itself() {
    const LEN: u64 = 1 << 20;
    let engine = engine("shm");
    let [source, sink] = ["source", "sink"].map(|name| Pool::new(&engine, name, true, LEN));
    source.region.write_at(0, &Pattern::new(5).bytes(0, LEN)).unwrap();
    let peer = engine.connect(engine.address()).unwrap();
    peer.write(&source.region, &peer.region("sink").unwrap(), &blocks(LEN))
        .unwrap()
        .wait()
        .unwrap();
    assert!(sink.contents() == expected(5, LEN, |block| block.remote));

    for (tag, len) in [(1, 100), (2, LEN)] {
        let arrival = engine.peers().into_iter().find(Peer::is_inbound).unwrap();
        let received = arrival.receive(tag, &sink.region, 0, len).unwrap();
        peer.send(tag, &source.region, 0, len).unwrap().wait().unwrap();
        assert_eq!(received.wait().unwrap(), len);
        assert!(Pattern::new(5).matches(0, &sink.contents()[..len as usize]));
    }
}

fn a_process_that_uses_no_gpu_never_starts_a_driver(driver: Driver) {
    Session::start("shm", false, true).write_and_read(1);
    assert!(!gpu::loaded());
    driver.load();
    Session::start("shm", false, true).write_and_read(1);
    assert_eq!(driver.count(Count::Initialisations), 0);
}

fn the_ring_serves_memory_that_has_no_ipc_handle(driver: Driver) {
    let mut session = Session::start("shm", true, true);
    session.write_and_read(1);
    assert_eq!(driver.count(Count::OpenImports), 0);
}

fn tcp_goes_through_a_few_pinned_buffers(driver: Driver) {
    let mut session = Session::start("tcp", true, true);
    (1..4).for_each(|seed| session.write_and_read(seed));
    let pinned = driver.count(Count::PinnedBytes) >> 20;
    assert!((1..=96).contains(&pinned), "{pinned} MiB are pinned");
}

fn a_failed_copy_fails_its_transfer(_: Driver) {
    let sessions = ["shm", "tcp"].map(|transport| Session::start(transport, true, true));
    // SAFETY: the engines are idle, and only a copy reads the environment.
    unsafe { std::env::set_var("TEST_GPU_COPIES", "0") };
    for Session { engine, peer, source, remote, owner: _owner, .. } in sessions {
        let write = peer.write(&source.region, &remote, &blocks(remote.len()));
        let error = write.and_then(|write| write.wait_timeout(PATIENCE)).unwrap_err();
        assert_says(error, &["Test GPU A", "illegal memory access"]);
        engine.close().unwrap();
    }
}

/// Moves GPU memory over `rc`, and returns whether the NIC went by dma-buf and by peer memory.
fn routes_taken_by_rc(driver: Driver) -> [bool; 2] {
    let mut session = Session::start("rc", true, true);
    session.write_and_read(1);
    session.put_and_add();
    assert_eq!(driver.count(Count::PinnedAllocations), 0, "something was staged");
    [Count::DmaByDescriptor, Count::DmaByAddress].map(|route| driver.count(route) > 0)
}

const ONE_NIC: (&str, &str) = ("FERRYWIRE_DEVICES", "rxe0");

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn rc_reaches_amd_memory_by_dmabuf_in_vm() {
    let driver = Driver::Hip;
    alone(Some(driver), &[ONE_NIC], || assert_eq!(routes_taken_by_rc(driver), [true, false]));
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn rc_falls_back_to_peer_memory_in_vm() {
    let driver = Driver::Cuda;
    let variables = [ONE_NIC, ("TEST_GPU_DMABUF", "0")];
    alone(Some(driver), &variables, || assert_eq!(routes_taken_by_rc(driver), [false, true]));
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn rc_with_no_route_gives_both_causes_in_vm() {
    let variables = [ONE_NIC, ("TEST_GPU_DMABUF", "0"), ("TEST_GPU_PEER_MEMORY", "0")];
    alone(Some(Driver::Cuda), &variables, || {
        let engine = engine("rc");
        let buffer = first_gpu().allocate(4096).unwrap();
        let memory = RawMemory::new(buffer.address(), buffer.len());
        // SAFETY: the registration fails, and the buffer outlives the call.
        let error = unsafe { engine.register_raw("pool", memory, Access::ReadWrite) }.err();
        assert_says(
            error.unwrap(),
            &["By dma-buf", "By peer memory", "Bad address", "nvidia-peermem"],
        );
    });
}

#[test]
#[ignore = "needs a GPU and an RDMA NIC"]
fn every_mix_of_memory_moves_over_rc_on_real_gpu() {
    alone(None, &[], || move_every_mix("rc"));
}
