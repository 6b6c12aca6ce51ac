/* The address space, and the table of what is in it.
 *
 * Device addresses are mapped with no access, so that the CPU faults on them. The same memory is
 * mapped again elsewhere, where only this library finds it. */
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 512, UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

int arena_fd;
static uintptr_t arena;
static char *arena_view;
static allocation *allocations, *reservations; /* by address */

void create_arena(void) {
    char *space = mmap(NULL, ARENA_BYTES + BLOCK, PROT_NONE, UNBACKED, -1, 0);
    arena_view = mmap(NULL, ARENA_BYTES, PROT_NONE, UNBACKED, -1, 0);
    arena_fd = memfd_create("test-gpu", MFD_CLOEXEC);
    if (space == MAP_FAILED || arena_view == MAP_FAILED || ftruncate(arena_fd, GPUS * GPU_BYTES)) abort();
    arena = (uintptr_t)space / BLOCK * BLOCK + BLOCK;
    if (!back_with(arena, GPUS * GPU_BYTES, arena_fd, 0)) abort();
}

size_t arena_offset(uintptr_t address) { return address - arena; }
char *arena_bytes(size_t offset) { return arena_view + offset; }
bool test_gpu_owns(uintptr_t address) { return arena && arena_offset(address) < ARENA_BYTES; }

char *view(uintptr_t address) {
    return test_gpu_owns(address) ? arena_bytes(arena_offset(address)) : (char *)(address & ~DEVICE_SIDE);
}

bool back_with(uintptr_t address, size_t len, int fd, size_t offset) {
    return mmap(view(address), len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, offset) != MAP_FAILED;
}

void unback(uintptr_t address, size_t len) { mmap(view(address), len, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0); }

/* The mutex is held for these three. */

static void insert(allocation **link, allocation entry) {
    static uint64_t last_id;
    while (*link && (*link)->address < entry.address) link = &(*link)->next;
    entry.next = *link;
    entry.id = ++last_id;
    *link = memcpy(malloc(sizeof entry), &entry, sizeof entry);
}

static allocation *holder(allocation *at, uintptr_t address) {
    while (at && address - at->address >= at->len) at = at->next;
    return at;
}

static bool overlaps_any(uintptr_t address, size_t len) {
    for (allocation *at = allocations; at; at = at->next)
        if (at->address < address + len && address < at->address + at->len) return true;
    return false;
}

/* First fit, so that freed memory is handed out again at once. */
static int place(allocation **list, uintptr_t at, size_t room, allocation entry, uintptr_t *address) {
    if (entry.len == 0) return INVALID_VALUE;
    if (entry.len > room) return OUT_OF_MEMORY;
    size_t alignment = entry.len < BLOCK ? ALIGNMENT : BLOCK;
    uintptr_t end = at + room;
    pthread_mutex_lock(&mutex);
    for (allocation *taken = *list; taken && taken->address < at + entry.len; taken = taken->next) {
        uintptr_t after = (taken->address + taken->len + alignment - 1) / alignment * alignment;
        if (after > at) at = after;
    }
    *address = entry.address = at;
    if (at + entry.len <= end) insert(list, entry);
    pthread_mutex_unlock(&mutex);
    return at + entry.len <= end ? OK : OUT_OF_MEMORY;
}

static bool take_out(allocation **link, uintptr_t address, allocation_kind kind, allocation *removed) {
    pthread_mutex_lock(&mutex);
    while (*link && ((*link)->address != address || (*link)->kind != kind)) link = &(*link)->next;
    allocation *gone = *link;
    if (gone) *link = gone->next, *removed = *gone;
    pthread_mutex_unlock(&mutex);
    bool was_there = gone;
    free(gone);
    return was_there;
}

int reserve_addresses(uintptr_t *address, size_t len) {
    allocation entry = {.len = len, .kind = MAPPING};
    return place(&reservations, arena + GPUS * GPU_BYTES, MAPPED_BYTES, entry, address);
}

int free_addresses(uintptr_t address, size_t len) {
    allocation gone;
    return is_vacant(address, len) && take_out(&reservations, address, MAPPING, &gone) ? OK : INVALID_VALUE;
}

bool is_vacant(uintptr_t address, size_t len) {
    pthread_mutex_lock(&mutex);
    allocation *room = holder(reservations, address);
    bool vacant = room && len <= room->address + room->len - address && !overlaps_any(address, len);
    pthread_mutex_unlock(&mutex);
    return vacant;
}

bool is_taken(uintptr_t address, size_t len) {
    pthread_mutex_lock(&mutex);
    bool taken = overlaps_any(address, len);
    pthread_mutex_unlock(&mutex);
    return taken;
}

bool is_host(const allocation *memory) { return memory->kind == PINNED_HOST || memory->kind == REGISTERED; }

void add_allocation(allocation entry) {
    pthread_mutex_lock(&mutex);
    insert(&allocations, entry);
    pthread_mutex_unlock(&mutex);
}

bool remove_allocation(uintptr_t address, allocation_kind kind, allocation *removed) {
    return take_out(&allocations, address, kind, removed);
}

void set_access_bit(uintptr_t address, int gpu, bool on) {
    pthread_mutex_lock(&mutex);
    allocation *at = holder(allocations, address);
    if (at) at->access = (at->access & ~(1u << gpu)) | on << gpu;
    pthread_mutex_unlock(&mutex);
}

int allocate(int gpu, uintptr_t *address, size_t len) {
    allocation entry = {.len = len, .kind = PLAIN, .gpu = gpu};
    return place(&allocations, arena + gpu * GPU_BYTES, GPU_BYTES, entry, address);
}

int release(uintptr_t address) {
    allocation gone;
    if (!remove_allocation(address, PLAIN, &gone)) return INVALID_VALUE;
    forget_dmabuf_use(address, gone.len);
    return OK;
}

int allocate_pinned(void **address, size_t len) {
    if (posix_memalign(address, 4096, len)) return OUT_OF_MEMORY;
    add_allocation((allocation){.address = (uintptr_t)*address, .len = len, .kind = PINNED_HOST});
    counts[PINNED]++;
    counts[PINNED_BYTES] += len;
    return OK;
}

bool find(uintptr_t address, size_t len, allocation *found) {
    pthread_mutex_lock(&mutex);
    allocation *at = holder(allocations, address);
    bool holds = at && len <= at->len - (address - at->address);
    if (holds) *found = *at;
    pthread_mutex_unlock(&mutex);
    return holds;
}

bool find_by_inode(uint64_t inode, allocation *found) {
    pthread_mutex_lock(&mutex);
    allocation *at = allocations;
    while (at && (at->kind != MAPPING || at->inode != inode)) at = at->next;
    if (at) *found = *at;
    pthread_mutex_unlock(&mutex);
    return at;
}

bool lies_in(uintptr_t address, size_t len, bool (*accept)(const allocation *, int), int gpu) {
    allocation found;
    for (uintptr_t at = address; find(at, 1, &found) && accept(&found, gpu);) {
        at = found.address + found.len;
        if (at - address >= len) return true;
        if (found.kind != MAPPING) break;
    }
    return false;
}

bool kernel_reaches(const allocation *memory, int gpu) {
    switch (memory->kind) {
    case PLAIN: return memory->gpu == gpu || has_peer_access(gpu, memory->gpu);
    case OPENED_HANDLE: return memory->gpu == gpu;
    case MAPPING: return memory->access >> gpu & 1;
    case REGISTERED: return false;
    default: return true;
    }
}

int allocation_of(uintptr_t *start, size_t *len, uintptr_t address) {
    allocation found;
    if (!find(address, 1, &found)) return NOT_FOUND;
    *start = found.address;
    *len = found.len;
    return OK;
}

void test_gpu_hold(uintptr_t address, bool held) {
    pthread_mutex_lock(&mutex);
    for (allocation *at = allocations; at; at = at->next)
        if (at->address == address) at->held = held;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

bool test_gpu_has_blocked(uintptr_t address) {
    allocation found;
    return find(address, 1, &found) && found.has_blocked;
}

void wait_while_held(uintptr_t address) {
    pthread_mutex_lock(&mutex);
    for (allocation *at; (at = holder(allocations, address)) && at->held;) {
        at->has_blocked = true;
        pthread_cond_wait(&changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
}
