/* Pinning host memory that the program already has.
 *
 * As on some real systems, kernels reach it only at an address of its own. */
#include "model.h"

#include <stdio.h>
#include <stdlib.h>

enum { IO_MEMORY = 4, READ_ONLY = 8, KNOWN_FLAGS = 1 | 2 | IO_MEMORY | READ_ONLY };

/* So that checking for an overlap and adding the range are one step. */
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;

static bool is_mapped(uintptr_t address, size_t len, bool for_writing) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uintptr_t at = address, start, end;
    char rights[5];
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, rights) == 3)
        if (start <= at && at < end && rights[0] == 'r' && (!for_writing || rights[1] == 'w')) at = end;
    fclose(maps);
    return at - address >= len;
}

int register_host(uintptr_t address, size_t len, unsigned flags) {
    counts[HOST_REGISTRATIONS]++;
    /* HIP ignores the flag. */
    bool read_only = flags & READ_ONLY && !is_amd;
    if (!len || flags & ~KNOWN_FLAGS || (is_amd && flags & IO_MEMORY)) return INVALID_VALUE;
    if (read_only && !enabled("TEST_GPU_PIN_READ_ONLY")) return NOT_SUPPORTED;
    if (!is_mapped(address, len, !read_only)) return INVALID_VALUE;
    if (!enabled("TEST_GPU_PIN")) return OUT_OF_MEMORY;
    pthread_mutex_lock(&registering);
    bool is_new = !is_taken(address, len);
    if (is_new) {
        allocation entry = {.address = address, .len = len, .kind = REGISTERED, .read_only = read_only};
        add_allocation(entry);
        entry.address |= DEVICE_SIDE;
        entry.kind = PINNED_HOST;
        add_allocation(entry);
        counts[REGISTERED_BYTES] += len;
    }
    pthread_mutex_unlock(&registering);
    return is_new ? OK : ALREADY_REGISTERED;
}

int unregister_host(uintptr_t address) {
    wait_while_spinning();
    allocation gone;
    if (!remove_allocation(address, REGISTERED, &gone))
        return find(address, 1, &gone) ? INVALID_VALUE : NOT_REGISTERED;
    remove_allocation(address | DEVICE_SIDE, PINNED_HOST, &gone);
    /* A real driver would not say, but would have gone on using the old pages. */
    if (!is_mapped(address, gone.len, false)) abort();
    counts[REGISTERED_BYTES] -= gone.len;
    return OK;
}

int test_gpu_pin(uintptr_t address, size_t len, unsigned flags) {
    return initialise() ? NOT_INITIALIZED : register_host(address, len, flags);
}

int test_gpu_unpin(uintptr_t address) { return unregister_host(address); }

int device_address(uintptr_t *found, uintptr_t address, unsigned flags) {
    allocation memory;
    if (flags || !find(address, 1, &memory) || !is_host(&memory)) return INVALID_VALUE;
    *found = memory.kind == REGISTERED ? address | DEVICE_SIDE : address;
    return OK;
}
