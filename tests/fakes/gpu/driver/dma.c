/* How a NIC reaches device memory: by dma-buf, or by address through a peer-memory module. */
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAGIC = 0x646d6162 };

/* A dma-buf is a file as long as the memory that it stands for, which starts with this. */
typedef struct {
    int magic, pid;
    size_t offset, len;
    bool by_pcie;
} dmabuf;

/* The blocks that a NIC has had by dma-buf. Freed fragments stay in their block, and so does this. */
static _Atomic bool had_dmabuf[ARENA_BYTES / BLOCK];

static void mark(size_t offset, size_t len, bool value) {
    for (size_t block = offset / BLOCK; block <= (offset + len - 1) / BLOCK; block++)
        had_dmabuf[block] = value;
}

void forget_dmabuf_use(uintptr_t address, size_t len) {
    const char *value = getenv("HSA_DISABLE_FRAGMENT_ALLOCATOR");
    if (value && !strcmp(value, "1")) mark(arena_offset(address), len, false);
}

/* By address. AMD's virtual memory has only its descriptor. */
bool nic_reaches(const allocation *memory, int unused) {
    (void)unused;
    return memory->kind == PLAIN || (memory->kind == MAPPING && memory->for_rdma && !is_amd);
}

int export_dmabuf(uintptr_t start, size_t len, bool by_pcie, int *fd) {
    if (!enabled("TEST_GPU_DMABUF")) return NOT_SUPPORTED;
    dmabuf buffer = {MAGIC, getpid(), arena_offset(start), len, by_pcie};
    *fd = memfd_create("test-dmabuf", MFD_CLOEXEC);
    bool made = write(*fd, &buffer, sizeof buffer) == sizeof buffer && !ftruncate(*fd, len);
    return made ? OK : OUT_OF_MEMORY;
}

static bool read_dmabuf(int fd, dmabuf *buffer) {
    struct stat file;
    allocation found;
    /* On AMD, the descriptor of virtual memory is a dma-buf too. */
    if (is_amd && !fstat(fd, &file) && find_by_inode(file.st_ino, &found)) {
        *buffer = (dmabuf){MAGIC, getpid(), arena_offset(found.address), found.len};
        return true;
    }
    return pread(fd, buffer, sizeof *buffer, 0) == sizeof *buffer;
}

void *test_gpu_dma_by_descriptor(int fd, uint64_t offset, size_t len) {
    dmabuf buffer;
    if (!read_dmabuf(fd, &buffer)) return NULL;
    if (buffer.magic != MAGIC || buffer.pid != getpid()) return NULL;
    if (len == 0 || offset > buffer.len || len > buffer.len - offset) return NULL;
    mark(buffer.offset + offset, len, true);
    counts[BY_DESCRIPTOR]++;
    return arena_bytes(buffer.offset + offset);
}

bool test_gpu_is_mapped_by_pcie(int fd) {
    dmabuf buffer;
    return pread(fd, &buffer, sizeof buffer, 0) == sizeof buffer && buffer.magic == MAGIC && buffer.by_pcie;
}

void *test_gpu_dma_by_address(uintptr_t address, size_t len) {
    if (!enabled("TEST_GPU_PEER_MEMORY") || !lies_in(address, len, nic_reaches, 0)) return NULL;
    counts[BY_ADDRESS]++;
    size_t offset = arena_offset(address), lead = offset % getpagesize();
    for (size_t block = offset / BLOCK; block <= (offset + len - 1) / BLOCK; block++) {
        if (!is_amd || !had_dmabuf[block]) continue;
        /* The registration succeeds, and leads to pages that the GPU never looks at. */
        int flags = MAP_PRIVATE | MAP_ANONYMOUS;
        return (char *)mmap(NULL, lead + len, PROT_READ | PROT_WRITE, flags, -1, 0) + lead;
    }
    return arena_bytes(offset);
}
