//! Which of a host's NICs register a region, on the simulated library.

use ferrywire_gpu::Buffer;
use ferrywire_test_libfabric::{Count, Knob, count, set};
use ferrywire_test_support::process::eventually;
use ferrywire_transport::{Block, Direction, Local, Memory, Registration, Transport};

use crate::pair::{Pair, memory};
use crate::setup::open_nics;
use crate::simulated;

const NICS: usize = 8;
const LEN: u64 = 1 << 20;

/// Memory on GPU 1. NICs 2 and 3 share its switch, and 0 and 1 its NUMA node.
fn on_gpu() -> (Buffer, Memory) {
    let buffer = ferrywire_gpu::list().unwrap()[1].allocate(LEN).unwrap();
    let address = buffer.address().addr();
    let device = ferrywire_gpu::locate_unchecked(address, LEN).unwrap();
    (buffer, Memory { address, len: LEN, device, ..memory(&mut [], true) })
}

fn covered(region: &dyn Registration) -> Vec<usize> {
    let ports: Vec<_> = (0..NICS).filter(|&port| region.covers(port)).collect();
    assert_eq!(ports, (0..NICS).filter(|&nic| count(nic, Count::Regions) > 0).collect::<Vec<_>>());
    ports
}

/// Registers, with every NIC holding its call until all of `together` have one.
fn register(
    transport: &dyn Transport,
    memory: &Memory,
    together: &[usize],
) -> Box<dyn Registration> {
    (0..NICS).for_each(|nic| set(nic, Knob::HoldsRegistrations, 1));
    std::thread::scope(|scope| {
        let registering = scope.spawn(|| transport.register(memory));
        let is_held = |&nic: &usize| count(nic, Count::HeldRegistrations) == 1;
        eventually("the NICs register side by side", || together.iter().all(is_held));
        (0..NICS).for_each(|nic| set(nic, Knob::HoldsRegistrations, 0));
        registering.join().unwrap().unwrap().unwrap()
    })
}

simulated!(gpu_memory_goes_to_its_nearest_nics_at_once_and_to_others_on_demand, "efa", || {
    let transport = open_nics("");
    set(7, Knob::PageBudget, 0);
    let (buffer, memory) = on_gpu();
    let region = register(&*transport, &memory, &[2, 3]);
    assert_eq!(covered(&*region), [2, 3]);
    let first_key = region.key();

    assert!(region.extend(7).is_err());
    region.extend(5).unwrap();
    assert_eq!(covered(&*region), [2, 3, 5]);
    for (port, key) in [(2, &first_key), (5, &region.key())] {
        let mut pair = Pair::on_port(&*transport, &*transport, port);
        assert_eq!(pair.near.import_key(&first_key).is_ok(), port == 2);
        let key = pair.near.import_key(key).unwrap();
        let byte = [port as u8];
        pair.transfer(Direction::Write, Local::Inline(&byte), &key, &[Block::new(0, 9, 1)])
            .unwrap();
        let mut landed = [0];
        buffer.read(9, &mut landed).unwrap();
        assert_eq!(landed, byte);
    }
});

simulated!(gpu_memory_goes_to_the_next_nearest_if_the_nearest_are_full, "efa", || {
    let transport = open_nics("");
    [2, 3].into_iter().for_each(|nic| set(nic, Knob::PageBudget, 0));
    let (_buffer, memory) = on_gpu();
    assert_eq!(covered(&*transport.register(&memory).unwrap().unwrap()), [0, 1]);
});

simulated!(host_memory_goes_at_once_to_every_nic_with_room, "efa", || {
    let transport = open_nics("");
    let mut bytes = vec![0; LEN as usize];
    let memory = memory(&mut bytes, true);
    set(6, Knob::PageBudget, 100);
    let region = register(&*transport, &memory, &[0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(covered(&*region), [0, 1, 2, 3, 4, 5, 7]);

    (0..NICS).for_each(|nic| set(nic, Knob::PageBudget, 100));
    let error = transport.register(&memory).err().unwrap().to_string();
    assert!(error.contains("huge pages"), "{error}");
});

simulated!(slingshot_opens_a_region_to_each_link_of_its_nearest_nics, "cxi", || {
    let transport = open_nics("");
    let earlier = Pair::on_port(&*transport, &*transport, 2);
    let (buffer, memory) = on_gpu();
    let region = transport.register(&memory).unwrap().unwrap();
    assert_eq!((0..NICS).filter(|&port| region.covers(port)).collect::<Vec<_>>(), [2, 3]);
    let later = Pair::on_port(&*transport, &*transport, 2);
    assert_eq!(count(2, Count::Regions), 4);
    for (byte, mut pair) in [([1], earlier), ([2], later)] {
        let key = pair.near.import_key(&region.key()).unwrap();
        pair.transfer(Direction::Write, Local::Inline(&byte), &key, &[Block::new(0, 9, 1)])
            .unwrap();
        let mut landed = [0];
        buffer.read(9, &mut landed).unwrap();
        assert_eq!(landed, byte);
    }
    assert_eq!(count(2, Count::Regions), 0);
});
