/* Virtual memory. Physical memory is a sealed file, whose lowest mode bits are its GPU. */
#include "model.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TYPE_PINNED = 1, DESCRIPTOR = 1, ON_DEVICE = 1, READ_WRITE = 3 };
enum { SEALS = F_SEAL_GROW | F_SEAL_SHRINK, GPU_BITS = 7 };

typedef struct {
    int fd;
    bool exportable, for_rdma, imported;
} physical;

static bool is_gpu(location place) { return place.type == ON_DEVICE && place.id >= 0 && place.id < GPUS; }

static bool is_valid(const properties *wanted) {
    return wanted->type == TYPE_PINNED && is_gpu(wanted->location) && !wanted->windows_only &&
           !(wanted->handle_types & ~DESCRIPTOR);
}

static void *keep(physical memory) { return memcpy(malloc(sizeof memory), &memory, sizeof memory); }

int granularity(size_t *unit, const properties *wanted, int option) {
    *unit = is_amd ? 4096 : BLOCK;
    return is_valid(wanted) && (option == 0 || option == 1) ? OK : INVALID_VALUE;
}

static int create_file(int gpu, size_t len) {
    int fd = memfd_create("test-gpu-physical", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* New memory is not clean. Soiling all of it would make large tests slow. */
    char dirt[4096];
    memset(dirt, 0xd7, sizeof dirt);
    if (fd < 0) return -1;
    if (ftruncate(fd, len) || pwrite(fd, dirt, sizeof dirt, 0) < 0 ||
        pwrite(fd, dirt, sizeof dirt, len - sizeof dirt) < 0 || fcntl(fd, F_ADD_SEALS, SEALS) ||
        fchmod(fd, 0600 | gpu))
        return close(fd), -1;
    return fd;
}

int create_physical(void **handle, size_t len, const properties *wanted, uint64_t flags) {
    if (!enabled("TEST_GPU_VIRTUAL")) return NOT_SUPPORTED;
    if (!is_valid(wanted) || flags || !len || len % BLOCK) return INVALID_VALUE;
    int fd = len > GPU_BYTES ? -1 : create_file(wanted->location.id, len);
    if (fd < 0) return OUT_OF_MEMORY;
    use_gpu(wanted->location.id);
    *handle = keep((physical){fd, wanted->handle_types == DESCRIPTOR, wanted->for_rdma, false});
    return OK;
}

int release_physical(void *handle) {
    physical *memory = handle;
    if (memory->imported) counts[IMPORTS]--;
    close(memory->fd);
    free(memory);
    return OK;
}

int reserve_virtual(uintptr_t *address, size_t len, size_t alignment, uint64_t flags) {
    return len % BLOCK || alignment > BLOCK || flags ? INVALID_VALUE : reserve_addresses(address, len);
}

int map_virtual(uintptr_t address, size_t len, size_t offset, void *handle, uint64_t flags) {
    physical *memory = handle;
    struct stat file;
    if (offset || flags || address % BLOCK || !is_vacant(address, len)) return INVALID_VALUE;
    if (fstat(memory->fd, &file) || (size_t)file.st_size != len) return INVALID_VALUE;
    if (!back_with(address, len, memory->fd, 0)) return OUT_OF_MEMORY;
    add_allocation((allocation){
        .address = address,
        .len = len,
        .kind = MAPPING,
        .gpu = file.st_mode & GPU_BITS,
        .inode = file.st_ino,
        .for_rdma = memory->for_rdma,
        .imported = memory->imported,
    });
    return OK;
}

static bool is_whole_mappings(uintptr_t address, size_t len) {
    allocation found;
    uintptr_t at = address;
    while (at - address < len && find(at, 1, &found) && found.kind == MAPPING && found.address == at)
        at += found.len;
    return len && at - address == len;
}

int unmap_virtual(uintptr_t address, size_t len) {
    if (!is_whole_mappings(address, len)) return INVALID_VALUE;
    test_gpu_unmap(address, len);
    return OK;
}

int set_access(uintptr_t address, size_t len, const access_rights *rights, size_t count) {
    if (!is_whole_mappings(address, len) || !count) return INVALID_VALUE;
    for (const access_rights *right = rights; right < rights + count; right++) {
        if (!is_gpu(right->location)) return INVALID_VALUE;
        int gpu = right->location.id;
        allocation found;
        for (uintptr_t at = address; at - address < len && find(at, 1, &found); at += found.len) {
            if (found.gpu != gpu && !can_reach(gpu, found.gpu)) return INVALID_DEVICE;
            set_access_bit(at, gpu, right->flags == READ_WRITE);
            if (found.imported) counts[IMPORTS_ON + gpu]++;
        }
    }
    return OK;
}

int export_physical(int *fd, void *handle, int type, uint64_t flags) {
    physical *memory = handle;
    if (!enabled("TEST_GPU_IPC")) return NOT_SUPPORTED;
    if (type != DESCRIPTOR || flags || !memory->exportable) return INVALID_VALUE;
    return (*fd = dup(memory->fd)) < 0 ? OUT_OF_MEMORY : OK;
}

int import_physical(void **handle, int fd, int type) {
    if (!enabled("TEST_GPU_VIRTUAL")) return NOT_SUPPORTED;
    if (type != DESCRIPTOR || fcntl(fd, F_GET_SEALS) != SEALS) return INVALID_VALUE;
    *handle = keep((physical){fcntl(fd, F_DUPFD_CLOEXEC, 0), .imported = true});
    counts[IMPORTS]++;
    return OK;
}

void test_gpu_unmap(uintptr_t address, size_t len) {
    allocation gone;
    for (uintptr_t at = address; at - address < len; at += BLOCK)
        if (remove_allocation(at, MAPPING, &gone)) unback(at, gone.len);
}

void test_gpu_remap(int gpu, uintptr_t address, size_t len) {
    test_gpu_unmap(address, len);
    physical memory = {create_file(gpu, len), .for_rdma = true};
    if (map_virtual(address, len, 0, &memory, 0)) abort();
    close(memory.fd);
    set_access_bit(address, gpu, true);
}

uintptr_t test_gpu_allocate_virtual(int gpu, size_t len, size_t count) {
    uintptr_t address;
    if (initialise() || reserve_virtual(&address, len * count, 0, 0)) abort();
    use_gpu(gpu);
    for (size_t i = 0; i < count; i++) test_gpu_remap(gpu, address + i * len, len);
    return address;
}
