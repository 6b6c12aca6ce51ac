//! Broadcasts between GPUs and host memory.

use ferrywire::{Access, Engine, RawMemory, Relaying, Settings, Shard, Tensor, Tensors};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::Pattern;

use crate::first_gpu;

const SIDE: u64 = 1024;

on_every_gpu!(relays_pass_whole_tensors_and_columns_on);

/// The last `columns` of a square of bytes.
fn matrix(engine: &Engine, columns: u64, is_on_gpu: bool) -> Tensors {
    let len = SIDE * columns;
    let region = if is_on_gpu {
        let buffer = first_gpu().allocate(len).unwrap();
        let memory = RawMemory::new(buffer.address(), len).owner(Box::new(buffer));
        // SAFETY: the region owns the buffer.
        unsafe { engine.register_raw("memory", memory, Access::Local) }
    } else {
        engine.register("memory", vec![0; len as usize], Access::Local)
    };
    let tensor = Tensor::in_region(&region.unwrap(), 0, "uint8", 1, &[SIDE, columns]).unwrap();
    let tensor = tensor.shard(Shard::new(&[SIDE, SIDE], &[0, SIDE - columns]));
    engine.register_tensors("weights", [("w", tensor)], Access::ReadOnly).unwrap()
}

fn relays_pass_whole_tensors_and_columns_on() {
    for transport in ["tcp", "shm"] {
        let start = || Engine::new(Settings::new().transports(transport)).unwrap();
        let source = start();
        let (weights, painted) =
            (matrix(&source, SIDE, true), Pattern::new(1).bytes(0, SIDE * SIDE));
        weights.regions()[0].write_at(0, &painted).unwrap();
        let mut broadcast = source.broadcast(&weights).unwrap();

        std::thread::scope(|scope| {
            for (columns, is_on_gpu) in [(SIDE, true), (512, true), (256, false), (128, true)] {
                let engine = start();
                let local = matrix(&engine, columns, is_on_gpu);
                let peer = engine.connect(source.address()).unwrap();
                let mut subscription = peer.subscribe("weights", &local, Relaying::On).unwrap();
                let rows = painted.chunks(SIDE as usize);
                scope.spawn(move || {
                    assert_eq!(subscription.receive(Some(PATIENCE)).unwrap(), 0);
                    let wanted = rows.flat_map(|row| &row[(SIDE - columns) as usize..]);
                    let mut landed = vec![0; (SIDE * columns) as usize];
                    local.regions()[0].read_at(0, &mut landed).unwrap();
                    assert!(landed.iter().eq(wanted), "{columns} columns over {transport}");
                    drop((subscription, engine));
                });
            }
            let delivery = broadcast.send(Some(PATIENCE)).unwrap();
            assert_eq!(delivery.updated.len(), 4, "{:?}", delivery.failed);
        });
    }
}
