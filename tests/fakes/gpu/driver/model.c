/* Device memory, streams and IPC. */
#include "model.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 512, CAPTURE_RELAXED = 2, MAGIC = 0x67707521 };

typedef struct {
    char *to, *from;
    size_t len;
} copy;

typedef struct {
    copy *copies;
    size_t count, room;
} stream;

typedef struct {
    int magic, pid, fd;
    size_t offset, len;
} ipc_fields;

_Atomic uint64_t counts[COUNTS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t hold_changed = PTHREAD_COND_INITIALIZER;
static _Atomic pid_t owner;
static int arena_fd;
static char *arena, *arena_view;
static allocation *allocations; /* by address */
static _Atomic bool in_use[GPUS];
static __thread int capture_mode;

bool enabled(const char *variable) {
    const char *value = getenv(variable);
    return !value || strcmp(value, "0");
}

uint64_t test_gpu_count(int what) { return counts[what]; }

/* As with the real drivers, a forked child cannot use its parent's. */
bool initialised(void) { return owner == getpid(); }

static char *reserve(size_t len) {
    return mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int initialise(void) {
    if (!enabled("TEST_GPU_START")) return NOT_SUPPORTED;
    pthread_mutex_lock(&mutex);
    if (!owner) {
        size_t len = GPUS * GPU_BYTES;
        arena_fd = memfd_create("test-gpu", MFD_CLOEXEC);
        if (ftruncate(arena_fd, len)) abort();
        arena_view = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, arena_fd, 0);
        char *space = reserve(len + BLOCK);
        if (arena_view == MAP_FAILED || space == MAP_FAILED) abort();
        arena = space + (BLOCK - (uintptr_t)space % BLOCK);
        counts[INITIALISATIONS]++;
        owner = getpid();
    }
    pthread_mutex_unlock(&mutex);
    return initialised() ? OK : NOT_INITIALIZED;
}

void use_gpu(int gpu) {
    if (!atomic_exchange(&in_use[gpu], true)) counts[CONTEXTS]++;
}

bool gpu_in_use(int gpu) { return in_use[gpu]; }

const char *error_words(int status) {
    switch (status) {
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case NOT_INITIALIZED: return "initialization error";
    case INVALID_CONTEXT: return "invalid device context";
    case INVALID_HANDLE: return "invalid resource handle";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case NOT_SUPPORTED: return "operation not supported";
    default: return "unknown error";
    }
}

int gpu_handle(int *handle, int ordinal) {
    *handle = ordinal;
    return ordinal >= 0 && ordinal < GPUS ? OK : INVALID_DEVICE;
}

int gpu_name(char *name, int len, int gpu) {
    snprintf(name, len, "Test GPU %c", 'A' + gpu);
    return OK;
}

int gpu_pci_address(char *address, int len, int gpu) {
    snprintf(address, len, "0000:%02X:00.0", 0x1b + 0x80 * gpu);
    return OK;
}

size_t arena_offset(uintptr_t address) { return address - (uintptr_t)arena; }
char *arena_bytes(size_t offset) { return arena_view + offset; }
bool test_gpu_owns(uintptr_t address) { return owner && arena_offset(address) < GPUS * GPU_BYTES; }

static void insert(allocation entry) {
    allocation **link = &allocations;
    while (*link && (*link)->address < entry.address) link = &(*link)->next;
    entry.next = *link;
    *link = memcpy(malloc(sizeof entry), &entry, sizeof entry);
}

/* First fit, so that freed memory is handed out again at once. */
int allocate(int gpu, uintptr_t *address, size_t len) {
    if (len == 0) return INVALID_VALUE;
    if (len > GPU_BYTES) return OUT_OF_MEMORY;
    pthread_mutex_lock(&mutex);
    uintptr_t at = (uintptr_t)arena + gpu * GPU_BYTES, end = at + GPU_BYTES;
    for (allocation *taken = allocations; taken; taken = taken->next) {
        if (taken->imported || taken->gpu != gpu) continue;
        if (at + len <= taken->address) break;
        at = (taken->address + taken->len + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    if (at + len <= end)
        insert((allocation){NULL, at, arena_bytes(arena_offset(at)), len, gpu, .imported = false});
    pthread_mutex_unlock(&mutex);
    *address = at;
    return at + len <= end ? OK : OUT_OF_MEMORY;
}

int release(uintptr_t address, bool imported) {
    pthread_mutex_lock(&mutex);
    allocation **link = &allocations;
    while (*link && ((*link)->address != address || (*link)->imported != imported))
        link = &(*link)->next;
    allocation *gone = *link;
    if (gone) *link = gone->next;
    pthread_mutex_unlock(&mutex);
    if (!gone) return INVALID_VALUE;
    if (imported) {
        size_t lead = (uintptr_t)gone->bytes % getpagesize();
        munmap(gone->bytes - lead, lead + gone->len);
        munmap((void *)gone->address, gone->len);
        counts[IMPORTS]--;
    } else {
        forget_dmabuf_use(address, gone->len);
    }
    free(gone);
    return OK;
}

int allocate_pinned(void **address, size_t len) {
    counts[PINNED]++;
    return posix_memalign(address, 4096, len) ? OUT_OF_MEMORY : OK;
}

bool find(uintptr_t address, size_t len, allocation *found) {
    pthread_mutex_lock(&mutex);
    allocation *at = allocations;
    while (at && address - at->address >= at->len) at = at->next;
    bool holds = at && len <= at->len - (address - at->address);
    if (holds) *found = *at;
    pthread_mutex_unlock(&mutex);
    return holds;
}

int allocation_of(uintptr_t *start, size_t *len, uintptr_t address) {
    allocation found;
    if (!find(address, 1, &found)) return NOT_FOUND;
    *start = found.address;
    *len = found.len;
    return OK;
}

/* Where the CPU finds a range, or NULL if it is device memory that no one allocation holds. */
static char *view(uintptr_t address, size_t len) {
    allocation found;
    if (find(address, len, &found)) return found.bytes + (address - found.address);
    return test_gpu_owns(address) || find(address, 1, &found) ? NULL : (char *)address;
}

int create_stream(void **made, unsigned flags) {
    (void)flags;
    *made = calloc(1, sizeof(stream));
    return OK;
}

int start_copy(uintptr_t to, uintptr_t from, size_t len, void *handle) {
    stream *queue = handle;
    copy next = {view(to, len), view(from, len), len};
    if (!queue || !next.to || !next.from) return INVALID_VALUE;
    if (!enabled("TEST_GPU_COPIES")) return ILLEGAL_ADDRESS;
    if (queue->count == queue->room) {
        queue->room = 2 * queue->room + 16;
        queue->copies = realloc(queue->copies, queue->room * sizeof(copy));
    }
    queue->copies[queue->count++] = next;
    return OK;
}

void test_gpu_hold(uintptr_t address, bool held) {
    pthread_mutex_lock(&mutex);
    for (allocation *at = allocations; at; at = at->next)
        if (at->address == address) at->held = held;
    pthread_cond_broadcast(&hold_changed);
    pthread_mutex_unlock(&mutex);
}

bool test_gpu_has_blocked(uintptr_t address) {
    allocation found;
    return find(address, 1, &found) && found.has_blocked;
}

static allocation *holder_of(const stream *queue) {
    for (allocation *at = allocations; at; at = at->next) {
        for (size_t i = 0; at->held && i < queue->count; i++) {
            uintptr_t to = (uintptr_t)queue->copies[i].to, from = (uintptr_t)queue->copies[i].from;
            if (to - (uintptr_t)at->bytes < at->len || from - (uintptr_t)at->bytes < at->len) return at;
        }
    }
    return NULL;
}

static void wait_while_held(const stream *queue) {
    pthread_mutex_lock(&mutex);
    for (allocation *holder; (holder = holder_of(queue));) {
        holder->has_blocked = true;
        pthread_cond_wait(&hold_changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
}

int finish_stream(void *handle) {
    stream *queue = handle;
    /* The wait that would break another thread's graph capture. */
    if (capture_mode != CAPTURE_RELAXED) return NOT_SUPPORTED;
    wait_while_held(queue);
    for (size_t i = 0; i < queue->count; i++)
        memmove(queue->copies[i].to, queue->copies[i].from, queue->copies[i].len);
    counts[COPIES] += queue->count;
    queue->count = 0;
    return OK;
}

int copy_now(uintptr_t to, uintptr_t from, size_t len) {
    char *target = view(to, len), *source = view(from, len);
    if (!target || !source) return INVALID_VALUE;
    memmove(target, source, len);
    return OK;
}

int swap_capture_mode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return OK;
}

/* Whatever address it is given, the handle stands for the start of the allocation. */
int export_ipc(ipc_handle *handle, uintptr_t address) {
    allocation found;
    if (!enabled("TEST_GPU_IPC")) return NOT_SUPPORTED;
    if (!find(address, 1, &found) || found.imported) return INVALID_VALUE;
    ipc_fields fields = {MAGIC, getpid(), arena_fd, arena_offset(found.address), found.len};
    memcpy(memset(handle, 0, sizeof *handle), &fields, sizeof fields);
    return OK;
}

int import_ipc(int gpu, uintptr_t *address, ipc_handle handle, unsigned flags) {
    ipc_fields fields;
    memcpy(&fields, &handle, sizeof fields);
    if (fields.magic != MAGIC || flags != 1) return INVALID_VALUE;
    if (fields.pid == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", fields.pid, fields.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    size_t lead = fields.offset % getpagesize();
    char *bytes =
        mmap(NULL, lead + fields.len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, fields.offset - lead);
    close(fd);
    if (bytes == MAP_FAILED) return INVALID_HANDLE;
    *address = (uintptr_t)reserve(fields.len);
    pthread_mutex_lock(&mutex);
    insert((allocation){NULL, *address, bytes + lead, fields.len, gpu, .imported = true});
    pthread_mutex_unlock(&mutex);
    counts[IMPORTS]++;
    return OK;
}
