/* Host and GPU buffers, and the patterns that they carry. */
#include <dlfcn.h>
#include <unistd.h>

#include "host.h"

memory_kind memory;

/* A GPU buffer starts this far into its allocation, so that a lost dma-buf offset shows. */
enum { LEAD = 12 * KiB };

static struct {
    int (*allocate)(char **address, size_t len);
    int (*free)(char *address);
    int (*copy)(void *to, const void *from, size_t len);
    int (*export)(int *fd, char *address, size_t len, int type, uint64_t flags);
    int (*set_context)(void *context);
    void *context;
} cuda;
static void *driver;

void *gpu_function(const char *name) { return dlsym(driver, name); }

/* HIP is only started: no buffer can be made on it. GPU_ORDINAL chooses the GPU. */
void start_gpu(void) {
    if (driver) return;
    int ordinal = atoi(getenv("GPU_ORDINAL") ?: "0");
    if (getenv("GPU_IS_AMD")) {
        CHECK(driver = dlopen("libamdhip64.so", RTLD_NOW));
        OK(((int (*)(unsigned))gpu_function("hipInit"))(0));
        OK(((int (*)(int))gpu_function("hipSetDevice"))(ordinal));
        return;
    }
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) fail(__FILE__, __LINE__, "%s", dlerror());
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    cuda.allocate = dlsym(driver, "cuMemAlloc_v2");
    cuda.free = dlsym(driver, "cuMemFree_v2");
    cuda.copy = dlsym(driver, "cuMemcpy");
    cuda.export = dlsym(driver, "cuMemGetHandleForAddressRange");
    cuda.set_context = dlsym(driver, "cuCtxSetCurrent");
    OK(init(0));
    OK(retain(&cuda.context, ordinal));
}

static size_t allocation_len(size_t len) {
    size_t page = getpagesize();
    return (LEAD + len + page - 1) / page * page;
}

buffer buffer_allocate(size_t len, memory_kind kind) {
    buffer it = {.len = len, .kind = kind};
    if (kind == HOST_MEMORY) {
        it.data = it.allocation = malloc(len);
    } else {
        OK(cuda.set_context(cuda.context));
        OK(cuda.allocate(&it.allocation, allocation_len(len)));
        it.data = it.allocation + LEAD;
    }
    CHECK(it.allocation);
    return it;
}

buffer buffer_new(size_t len, memory_kind kind) {
    buffer it = buffer_allocate(len, kind);
    buffer_set(&it, UNTOUCHED);
    return it;
}

void buffer_free(buffer *it) {
    if (it->kind == HOST_MEMORY) free(it->allocation);
    else OK(cuda.free(it->allocation));
}

int buffer_export(const buffer *it, uint64_t *offset) {
    enum { DMABUF_FD = 1 };
    int fd;
    OK(cuda.export(&fd, it->allocation, allocation_len(it->len), DMABUF_FD, 0));
    *offset = LEAD;
    return fd;
}

static void copy(const buffer *it, void *to, const void *from, size_t len) {
    if (it->kind == HOST_MEMORY) memcpy(to, from, len);
    else if (len > 0) OK(cuda.copy(to, from, len));
}

void buffer_write(buffer *it, size_t at, const void *bytes, size_t len) {
    CHECK(at + len <= it->len);
    copy(it, it->data + at, bytes, len);
}

void buffer_read(const buffer *it, size_t at, void *bytes, size_t len) {
    CHECK(at + len <= it->len);
    copy(it, bytes, it->data + at, len);
}

uint64_t buffer_word(const buffer *it, size_t at) {
    if (it->kind == HOST_MEMORY) return atomic_load((_Atomic uint64_t *)(it->data + at));
    uint64_t word;
    buffer_read(it, at, &word, sizeof word);
    return word;
}

static char *constant(size_t len, int byte) { return memset(malloc(len + 1), byte, len); }

/* Every word depends on the seed and its place, so that stale or misplaced bytes show. */
static char *pattern(size_t len, unsigned seed) {
    uint64_t *words = malloc(len + 8);
    for (size_t at = 0; at <= len / 8; at++) {
        uint64_t mixed = (at + ((uint64_t)seed << 32) + 1) * 0x9e3779b97f4a7c15;
        words[at] = mixed ^ mixed >> 29;
    }
    return (char *)words;
}

static void write_and_free(buffer *it, size_t at, char *bytes, size_t len) {
    buffer_write(it, at, bytes, len);
    free(bytes);
}

static bool compare_and_free(const buffer *it, size_t at, char *wanted, size_t len) {
    char *found = malloc(len + 1);
    buffer_read(it, at, found, len);
    bool is_equal = !memcmp(found, wanted, len);
    free(found);
    free(wanted);
    return is_equal;
}

void buffer_set(buffer *it, int byte) { write_and_free(it, 0, constant(it->len, byte), it->len); }

void buffer_fill(buffer *it, size_t at, size_t len, unsigned seed) {
    write_and_free(it, at, pattern(len, seed), len);
}

bool buffer_holds(const buffer *it, size_t at, size_t len, unsigned seed) {
    return compare_and_free(it, at, pattern(len, seed), len);
}

bool buffer_untouched(const buffer *it, size_t at, size_t len) {
    return compare_and_free(it, at, constant(len, UNTOUCHED), len);
}
