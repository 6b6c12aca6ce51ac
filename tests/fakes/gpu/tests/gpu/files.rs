//! GPU memory to files and back, here and at a peer.

use std::time::Duration;

use ferrywire::{Access, Block, Engine, FileOptions, FilePlan, Region, Settings};
use ferrywire_test_gpu::{Count, Driver, Stream};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::Pattern;

const LEN: u64 = 6 << 20;
const HALVES: [Block; 2] = [Block::new(0, LEN / 2, LEN / 2), Block::new(LEN / 2, 0, LEN / 2)];

on_every_gpu!(gpu_memory_goes_to_a_file_and_back_at_either_end);
on_stand_ins!(a_store_waits_for_its_stream_and_goes_through_pinned_memory);

/// Nothing but the region keeps it.
fn file(engine: &Engine, name: &str) -> Region {
    let file = tempfile::NamedTempFile::new().unwrap();
    let options = FileOptions::new().size(LEN).direct(true);
    engine.open_file(name, file.path(), options, Access::ReadWrite).unwrap()
}

fn on_gpu(engine: &Engine, name: &str) -> Region {
    engine.allocate_on_gpu(name, LEN, Access::ReadWrite, 0).unwrap()
}

fn bytes(region: &Region, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn gpu_memory_goes_to_a_file_and_back_at_either_end() {
    for transport in ["tcp", "shm"] {
        let [near, far] =
            [(); 2].map(|()| Engine::new(Settings::new().transports(transport)).unwrap());
        let peer = near.connect(far.address()).unwrap();
        let [first, second, last] = ["first", "second", "last"].map(|name| on_gpu(&near, name));
        let (ours, _theirs, _far_gpu) =
            (file(&near, "file"), file(&far, "file"), on_gpu(&far, "gpu"));
        let [theirs, far_gpu] = ["file", "gpu"].map(|name| peer.region(name).unwrap());
        let painted = Pattern::new(1).bytes(0, LEN);
        first.write_at(0, &painted).unwrap();

        let steps: [&dyn Fn() -> _; 8] = [
            &|| near.store(&first, &ours, &HALVES),
            &|| peer.write(&ours, &far_gpu, &HALVES),
            &|| peer.read(&second, &far_gpu, &HALVES),
            &|| peer.write(&second, &theirs, &HALVES),
            &|| peer.read(&first, &theirs, &[Block::new(0, 0, LEN)]),
            &|| peer.write(&first, &far_gpu, &[Block::new(0, 0, LEN)]),
            &|| peer.read(&ours, &far_gpu, &[Block::new(0, 0, LEN)]),
            &|| near.load(&last, &ours, &[Block::new(0, 0, LEN)]),
        ];
        for (index, step) in steps.iter().enumerate() {
            assert_eq!(step().unwrap().wait_timeout(PATIENCE).unwrap(), LEN);
            if index == 0 {
                first.write_at(0, &vec![0; LEN as usize]).unwrap();
            }
        }
        assert!(bytes(&last, LEN) == painted, "{transport}");
    }
}

fn a_store_waits_for_its_stream_and_goes_through_pinned_memory(driver: Driver) {
    let engine = Engine::new(Settings::new()).unwrap();
    let (memory, file, stream) =
        (on_gpu(&engine, "gpu"), file(&engine, "file"), Stream::new(driver, 0));
    let mut plan = FilePlan::new();
    plan.extend(&memory, &file, &[Block::new(0, 0, 4096)]).unwrap();
    // SAFETY: a stand-in's streams are never destroyed.
    unsafe { plan.set_stream(stream.handle) };

    let kernel = stream.queue_write(memory.as_ptr().addr(), &[7; 4096]);
    let store = engine.store_plan(&plan).unwrap();
    assert!(store.wait_timeout(Duration::from_millis(100)).is_err());
    let pinned = driver.count(Count::PinnedAllocations);
    drop(kernel);
    store.wait_timeout(PATIENCE).unwrap();
    assert!(driver.count(Count::PinnedAllocations) > pinned);
    assert_eq!(bytes(&file, 4096), [7; 4096]);
}
