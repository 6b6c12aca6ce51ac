// One call in each kernel, so that a test can read its fences in the assembly. It needs no header
// but the library's.
#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

#ifdef __NVCC__
// As in DeepEP. It leaves 64 registers for all that a kernel calls, in relocatable code too.
#define KERNEL extern "C" __global__ void __launch_bounds__(1024)
#else
#define KERNEL extern "C" __attribute__((global)) void
#endif

KERNEL atomic_add_kernel(long *word, int pe) { rocshmem_long_atomic_add(word, 1, pe); }
KERNEL fetch_add_kernel(long *word, int pe) { word[1] = rocshmem_long_atomic_fetch_add(word, 1, pe); }
KERNEL wait_kernel(long *word) { rocshmem_long_wait_until(word, ROCSHMEM_CMP_EQ, 1); }
KERNEL quiet_kernel() { rocshmem_quiet(); }

KERNEL put_signal_kernel(char *dest, const char *source, size_t bytes, uint64_t *signal, int pe) {
    rocshmem_putmem_signal_nbi_wg(dest, source, bytes, signal, 1, ROCSHMEM_SIGNAL_ADD, pe);
}
