//! The symmetric heap, and registered buffers.

use super::collectives::barrier;
use super::life::{runtime, status, survive};
use crate::ending::{OrEnd, has_begun};
use crate::life;

/// What the GPU runtimes' own allocations have, and so what kernels' wide accesses assume.
const ALIGNMENT: usize = 256;

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_malloc(len: usize) -> usize {
    let call = &"rocshmem_malloc";
    let runtime = runtime(call);
    if len == 0 {
        return 0;
    }
    let block = runtime.pe().heap().allocate(len, ALIGNMENT);
    if let (Err(error), 0) = (&block, runtime.pe().rank()) {
        tracing::warn!("{call} returns NULL: {error}");
    }
    barrier(runtime).or_end(call);
    block.map_or(0, |block| runtime.heaps().for_kernels(block as usize))
}

/// Destructors often run after finalizing, when the whole heap has gone.
#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_free(block: usize) {
    let call = &"rocshmem_free";
    if block == 0 || life::has_finalized() || has_begun() {
        return;
    }
    let runtime = runtime(call);
    survive(call, runtime, barrier(runtime));
    runtime.pe().heap().free(runtime.heaps().for_host(block) as *mut u8).or_end(call);
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_ptr(address: usize, rank: i32) -> usize {
    runtime(&"rocshmem_ptr").heaps().pointer(address, rank as usize).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_buffer_register(address: usize, len: usize) -> i32 {
    let call = &"rocshmem_buffer_register";
    status(call, runtime(call).register(address, len))
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_buffer_unregister(address: usize) -> i32 {
    let call = &"rocshmem_buffer_unregister";
    status(call, runtime(call).unregister(address))
}
