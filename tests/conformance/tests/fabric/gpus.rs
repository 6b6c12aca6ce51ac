//! Transfers of GPU memory, on the simulated library and the stand-in driver.

use ferrywire::{Access, Peer, RawMemory, Region};
use ferrywire_conformance::{Memory, Side, finish, remote, whole};
use ferrywire_gpu::Buffer;
use ferrywire_test_gpu::{self as driver, Driver};
use ferrywire_test_libfabric::{Count, count};
use ferrywire_verify::Pattern;

use crate::simulated;

const LEN: u64 = 300_000;

/// An engine with a region on GPU 1, which shares a switch with NICs 2 and 3, and a host's engine.
struct Bed {
    region: Region,
    gpu: Side,
    host: Side,
    buffer: Buffer,
}

impl Bed {
    fn new() -> Self {
        Self::on("simulated2,simulated3")
    }

    fn on(devices: &str) -> Self {
        let side = || Side::open(&[("devices", devices)], Memory::Registered);
        let (gpu, host) = (side().unwrap(), side().unwrap());
        let buffer = ferrywire_gpu::list().unwrap()[1].allocate(LEN + 4096).unwrap();
        let raw = RawMemory::new(buffer.address().wrapping_add(4096), LEN);
        // SAFETY: the buffer outlives the engine.
        let region = unsafe { gpu.engine.register_raw("gpu", raw, Access::ReadWrite) }.unwrap();
        Self { region, gpu, host, buffer }
    }

    /// Has `transfer` fill the GPU's region a few times. Gives how many copies its driver made.
    fn copies_to_fill(&self, transfer: impl Fn(&Peer, &Region)) -> u64 {
        let peer = self.host.engine.connect(self.gpu.engine.address()).unwrap();
        let copies = || Driver::Cuda.count(driver::Count::Copies);
        let round = |round| {
            let before = copies();
            transfer(&peer, &self.host.painted(Pattern::new(round), LEN));
            let made = copies() - before;
            let mut landed = vec![0; LEN as usize];
            self.buffer.read(4096, &mut landed).unwrap();
            assert!(Pattern::new(round).matches(0, &landed), "round {round}");
            made
        };
        (0..5).map(round).sum()
    }

    fn copies_to_write(&self) -> u64 {
        self.copies_to_fill(|peer, source| {
            finish(peer.write(source, &remote(peer, &self.region), &whole(LEN)));
        })
    }

    fn copies_to_read(&self) -> u64 {
        self.copies_to_fill(|peer, source| {
            let back = self.gpu.other_end(peer);
            finish(back.read(&self.region, &remote(&back, source), &whole(LEN)));
        })
    }
}

fn the_nic_alone_fills_a_gpu_without(route: &str) {
    // SAFETY: no other thread reads the environment yet.
    unsafe { std::env::set_var(route, "0") };
    assert_eq!(Bed::new().copies_to_write(), 0);
    assert_eq!(Bed::new().copies_to_read(), 0);
    assert_eq!(count(2, Count::DriverCalls) + count(3, Count::DriverCalls), 0);
}

simulated!(writes_and_reads_by_dma_buf_are_in_the_gpu_when_they_succeed, "efa", || {
    the_nic_alone_fills_a_gpu_without("TEST_GPU_PEER_MEMORY");
});

simulated!(writes_and_reads_by_address_are_in_the_gpu_when_they_succeed, "efa", || {
    the_nic_alone_fills_a_gpu_without("TEST_GPU_DMABUF");
});

simulated!(
    a_nic_that_cannot_reach_the_gpu_leaves_the_copies_to_the_engine,
    "efa-without-gpudirect",
    || {
        assert!(Bed::new().copies_to_write() > 0);
        assert!(Bed::new().copies_to_read() > 0);
    }
);

simulated!(slingshot_alone_fills_a_gpu, "cxi", || {
    assert_eq!(Bed::on("cxi2,cxi3").copies_to_write(), 0);
    assert_eq!(Bed::on("cxi2,cxi3").copies_to_read(), 0);
});
