//! Teams, modules and registered buffers.

use ferrywire_rocshmem::layout::{Handle, Team, WORLD_HANDLE};
use ferrywire_rocshmem::stand_in::state;
use ferrywire_test_gpu::{Count, Driver};

use crate::harness::{Job, assert_says};

#[test]
fn a_team_is_described_to_kernels_and_starts_with_clear_flags() {
    Job::new(3, &[]).on(Driver::Cuda).run(|rank| {
        let (runtime, memory) = (rank.runtime, rank.runtime.memory());
        let world = runtime.team(WORLD_HANDLE).unwrap();
        // The second team takes the first one's slot, and finds the flag that it left.
        for _ in 0..2 {
            let made = runtime.split(&world, world.members().subset(2, -2, 2).unwrap()).unwrap();
            assert_eq!(made.is_some(), rank.me != 1);
            let Some(handle) = made else { continue };
            // SAFETY: the handle points to a team, whose flags lie in the GPU's heap.
            unsafe {
                let team = memory.read::<Team>(handle).unwrap();
                let member = i32::from(rank.me == 0);
                assert_eq!([team.start, team.stride, team.size, team.my_pe], [2, -2, 2, member]);
                let world = memory.read::<Team>(state(runtime).unwrap().world).unwrap();
                assert_ne!(team.flags, world.flags);
                assert_eq!(memory.read::<u8>(team.flags + 16).unwrap(), 0);
                memory.gpu().unwrap().write([1].as_ptr(), team.flags + 16, 1).unwrap();
            }
            runtime.destroy_team(handle).unwrap();
            assert!(runtime.team(handle).is_none() && runtime.destroy_team(handle).is_err());
        }
    });
}

fn a_module_is_set_up_without_a_wait(driver: Driver) {
    Job::new(1, &[]).on(driver).run(|rank| {
        let (runtime, memory) = (rank.runtime, rank.runtime.memory());
        let variable = memory.device(size_of::<Handle>()).unwrap();
        let fill = |name, len| {
            // SAFETY: the module is the driver's, and the stream is the default one.
            unsafe { runtime.fill_module(driver.module_with(name, variable.address(), len), 0) }
        };
        assert_says(fill(c"other", 16).unwrap_err(), "no variable ROCSHMEM_CTX_DEFAULT");
        assert_says(fill(c"ROCSHMEM_CTX_DEFAULT", 8).unwrap_err(), "has 8 bytes, not 16");
        let waits = driver.count(Count::Waits);
        fill(c"ROCSHMEM_CTX_DEFAULT", 16).unwrap();
        assert_eq!(driver.count(Count::Waits), waits);
        runtime.finish_kernels().unwrap();
        // SAFETY: the variable has that size.
        let handle = unsafe { memory.read::<Handle>(variable.address()) }.unwrap();
        let state = state(runtime).unwrap();
        assert_eq!((handle.context, handle.team), (state.contexts, state.world));
    });
}

#[test]
fn a_cuda_module_is_set_up_without_a_wait() {
    a_module_is_set_up_without_a_wait(Driver::Cuda);
}

#[test]
fn a_hip_module_is_set_up_without_a_wait() {
    a_module_is_set_up_without_a_wait(Driver::Hip);
}

#[test]
fn registered_buffers_may_touch_but_not_overlap() {
    Job::new(1, &[]).run(|rank| {
        let (runtime, bytes) = (rank.runtime, [0_u8; 300]);
        let start = bytes.as_ptr().addr();
        runtime.register(start + 100, 100).unwrap();
        for (at, len) in [(0, 101), (199, 1), (0, 300), (120, 1)] {
            assert_says(runtime.register(start + at, len).unwrap_err(), "overlaps");
        }
        for (address, len) in [(0, 8), (start, 0), (start, usize::MAX)] {
            assert_says(runtime.register(address, len).unwrap_err(), "no buffer");
        }
        runtime.register(start, 100).and(runtime.register(start + 200, 100)).unwrap();
        runtime.unregister(start + 100).unwrap();
        assert_says(runtime.unregister(start + 100).unwrap_err(), "no buffer is registered");
    });
}
