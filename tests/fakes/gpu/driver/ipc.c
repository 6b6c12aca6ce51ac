/* IPC handles, which stand for plain allocations and name their process by its number. */
#include "model.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAGIC = 0x67707521 };

typedef struct {
    int magic, pid, fd, gpu;
    size_t offset, len;
    uint64_t pid_namespace;
} ipc_fields;

static uint64_t pid_namespace(void) {
    struct stat file;
    return stat("/proc/self/ns/pid", &file) ? 0 : file.st_ino;
}

static size_t whole_blocks(size_t lead, size_t len) { return (lead + len + BLOCK - 1) / BLOCK * BLOCK; }

/* Whatever address it is given, the handle stands for the start of the allocation. */
int export_ipc(ipc_handle *handle, uintptr_t address) {
    allocation found;
    if (!enabled("TEST_GPU_IPC")) return NOT_SUPPORTED;
    if (!find(address, 1, &found) || found.kind != PLAIN) return INVALID_VALUE;
    size_t offset = arena_offset(found.address);
    ipc_fields fields = {MAGIC, getpid(), arena_fd, found.gpu, offset, found.len, pid_namespace()};
    memcpy(memset(handle, 0, sizeof *handle), &fields, sizeof fields);
    return OK;
}

int import_ipc(int gpu, uintptr_t *address, ipc_handle handle, unsigned flags) {
    ipc_fields fields;
    memcpy(&fields, &handle, sizeof fields);
    if (fields.magic != MAGIC || flags != 1) return INVALID_VALUE;
    if (fields.pid_namespace != pid_namespace()) return INVALID_HANDLE;
    if (fields.pid == getpid()) return INVALID_CONTEXT;
    if (fields.gpu != gpu && !can_reach(gpu, fields.gpu)) return PEER_ACCESS_UNSUPPORTED;

    size_t lead = fields.offset % BLOCK, len = whole_blocks(lead, fields.len);
    uintptr_t start;
    if (reserve_addresses(&start, len)) return OUT_OF_MEMORY;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", fields.pid, fields.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    bool mapped = fd >= 0 && back_with(start, len, fd, fields.offset - lead);
    if (fd >= 0) close(fd);
    if (!mapped) return free_addresses(start, len), INVALID_HANDLE;

    *address = start + lead;
    add_allocation((allocation){.address = *address, .len = fields.len, .kind = OPENED_HANDLE, .gpu = gpu});
    use_gpu(gpu);
    counts[IMPORTS]++;
    counts[IMPORTS_ON + gpu]++;
    return OK;
}

int close_ipc(uintptr_t address) {
    allocation gone;
    if (!remove_allocation(address, OPENED_HANDLE, &gone)) return INVALID_VALUE;
    size_t lead = address % BLOCK, len = whole_blocks(lead, gone.len);
    unback(address - lead, len);
    counts[IMPORTS]--;
    return free_addresses(address - lead, len);
}
