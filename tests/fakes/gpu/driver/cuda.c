/* The CUDA driver API: nothing works before cuInit, and most calls need a current context. */
#include "model.h"

#include <unistd.h>

enum { DEPTH = 16, HOST = 1, DEVICE = 2, ORDER_STREAM = 1, NATIVE_ATOMICS = 3 };
/* Attributes of pointers, and of devices. */
enum { MEMORY_TYPE = 2, SYNC_MEMOPS = 6, BUFFER_ID, IS_MANAGED, DEVICE_ORDINAL, HAS_IPC, MAPPED = 13, BLOCK_ID = 20 };
enum { ACCESS_FLAGS = 16, MAY_READ = 1, MAY_READ_AND_WRITE = 3, HAS_READ_ONLY_PINS = 113 };
enum { HAS_VIRTUAL = 102, HAS_DESCRIPTORS, HAS_VIRTUAL_RDMA = 110, HAS_RDMA = 116, HAS_DMA_BUF = 124 };

typedef struct {
    int source_order;
    location source_hint, destination_hint;
    unsigned flags;
} copy_attributes;

const bool is_amd = false;

static _Atomic unsigned context_flags[GPUS];

/* A context is its GPU's ordinal plus one. */
static __thread uintptr_t contexts[DEPTH];
static __thread int depth;

#define STARTED(result) (initialised() ? (result) : NOT_INITIALIZED)
#define IN_CONTEXT(result) STARTED(depth ? (result) : INVALID_CONTEXT)
#define CURRENT ((int)contexts[depth - 1] - 1)

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : initialise(); }

int cuGetErrorString(int status, const char **words) {
    *words = error_words(status);
    return OK;
}

int cuDeviceGetCount(int *count) { return STARTED((*count = GPUS, OK)); }
int cuDeviceGet(int *handle, int ordinal) { return STARTED(gpu_handle(handle, ordinal)); }
int cuDeviceGetName(char *name, int len, int gpu) { return STARTED(gpu_name(name, len, gpu)); }
int cuDeviceGetPCIBusId(char *id, int len, int gpu) { return STARTED(gpu_pci_address(id, len, gpu)); }

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    switch (attribute) {
    case HAS_DMA_BUF: *value = enabled("TEST_GPU_DMABUF"); break;
    case HAS_READ_ONLY_PINS: *value = enabled("TEST_GPU_PIN_READ_ONLY"); break;
    case HAS_RDMA: *value = 1; break;
    case HAS_VIRTUAL:
    case HAS_DESCRIPTORS:
    case HAS_VIRTUAL_RDMA: *value = enabled("TEST_GPU_VIRTUAL"); break;
    default: return INVALID_VALUE;
    }
    return STARTED(gpu < GPUS ? OK : INVALID_VALUE);
}

int cuDeviceCanAccessPeer(int *can, int gpu, int peer) { return STARTED((*can = can_reach(gpu, peer), OK)); }

int cuDeviceGetP2PAttribute(int *value, int attribute, int gpu, int peer) {
    return STARTED(attribute == NATIVE_ATOMICS ? has_native_atomics(value, gpu, peer) : INVALID_VALUE);
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) {
    *flags = context_flags[gpu];
    *active = gpu_in_use(gpu);
    return STARTED(OK);
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int gpu) {
    *context = gpu + 1;
    return STARTED((use_gpu(gpu), OK));
}

int cuCtxPushCurrent_v2(uintptr_t context) {
    if (depth == DEPTH || context - 1 >= GPUS) return INVALID_CONTEXT;
    return STARTED((contexts[depth++] = context, OK));
}

int cuCtxPopCurrent_v2(uintptr_t *context) { return IN_CONTEXT((*context = contexts[--depth], OK)); }

int cuCtxSetCurrent(uintptr_t context) {
    if (depth) depth--;
    return context ? cuCtxPushCurrent_v2(context) : OK;
}

int cuCtxGetCurrent(uintptr_t *context) {
    *context = depth ? contexts[depth - 1] : 0;
    return STARTED(OK);
}

int cuCtxGetDevice(int *gpu) { return IN_CONTEXT((*gpu = CURRENT, OK)); }
int cuCtxGetFlags(unsigned *flags) { return IN_CONTEXT((*flags = context_flags[CURRENT], OK)); }

int cuCtxSetFlags(unsigned flags) {
    if (initialised() && depth) context_flags[CURRENT] = flags;
    return IN_CONTEXT(OK);
}

int cuCtxEnablePeerAccess(uintptr_t peer, unsigned flags) {
    return IN_CONTEXT(enable_peer_access(CURRENT, (int)peer - 1, flags));
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uintptr_t address) {
    if (!initialised()) return NOT_INITIALIZED;
    counts[POINTER_QUERIES]++;
    allocation found = {.gpu = -2};
    bool known = find(address, 1, &found);
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case MEMORY_TYPE: *(int *)answers[i] = !known ? 0 : is_host(&found) ? HOST : DEVICE; break;
        case DEVICE_ORDINAL: *(int *)answers[i] = found.gpu; break;
        case BUFFER_ID: *(uint64_t *)answers[i] = found.id; break;
        case IS_MANAGED: *(unsigned *)answers[i] = 0; break;
        case HAS_IPC: *(bool *)answers[i] = known && found.kind == PLAIN; break;
        case MAPPED: *(bool *)answers[i] = known; break;
        default: return INVALID_VALUE;
        }
    }
    return OK;
}

int cuPointerGetAttribute(void *answer, int attribute, uintptr_t address) {
    if (!initialised()) return NOT_INITIALIZED;
    allocation found;
    if (!find(address, 1, &found)) return INVALID_VALUE;
    if (attribute == ACCESS_FLAGS)
        return IN_CONTEXT((*(unsigned *)answer = found.read_only ? MAY_READ : MAY_READ_AND_WRITE, OK));
    if (attribute != BLOCK_ID) return cuPointerGetAttributes(1, &attribute, &answer, address);
    *(uint64_t *)answer = found.inode;
    return OK;
}

int cuPointerSetAttribute(const void *value, int attribute, uintptr_t address) {
    if (!initialised()) return NOT_INITIALIZED;
    allocation found;
    if (!value || attribute != SYNC_MEMOPS || !find(address, 1, &found)) return INVALID_VALUE;
    return found.kind == MAPPING ? NOT_SUPPORTED : OK;
}

int cuMemAlloc_v2(uintptr_t *address, size_t len) { return IN_CONTEXT(allocate(CURRENT, address, len)); }
int cuMemFree_v2(uintptr_t address) { return IN_CONTEXT(release(address)); }

int cuMemHostAlloc(void **address, size_t len, unsigned flags) {
    return IN_CONTEXT(flags > 7 ? INVALID_VALUE : allocate_pinned(address, len));
}

int cuMemHostRegister_v2(uintptr_t address, size_t len, unsigned flags) {
    return IN_CONTEXT(register_host(address, len, flags));
}

int cuMemHostUnregister(uintptr_t address) { return IN_CONTEXT(unregister_host(address)); }

int cuMemHostGetDevicePointer_v2(uintptr_t *found, uintptr_t address, unsigned flags) {
    return IN_CONTEXT(device_address(found, address, flags));
}

int cuMemGetAddressRange_v2(uintptr_t *start, size_t *len, uintptr_t address) {
    return IN_CONTEXT(allocation_of(start, len, address));
}

int cuMemGetAllocationGranularity(size_t *unit, const properties *wanted, int option) {
    return STARTED(granularity(unit, wanted, option));
}

int cuMemCreate(void **handle, size_t len, const properties *wanted, uint64_t flags) {
    return STARTED(create_physical(handle, len, wanted, flags));
}

int cuMemAddressReserve(uintptr_t *address, size_t len, size_t alignment, uintptr_t hint, uint64_t flags) {
    (void)hint;
    return STARTED(reserve_virtual(address, len, alignment, flags));
}

int cuMemMap(uintptr_t address, size_t len, size_t offset, void *handle, uint64_t flags) {
    return STARTED(map_virtual(address, len, offset, handle, flags));
}

int cuMemSetAccess(uintptr_t address, size_t len, const access_rights *rights, size_t count) {
    return STARTED(set_access(address, len, rights, count));
}

int cuMemUnmap(uintptr_t address, size_t len) { return STARTED(unmap_virtual(address, len)); }
int cuMemAddressFree(uintptr_t address, size_t len) { return STARTED(free_addresses(address, len)); }
int cuMemRelease(void *handle) { return STARTED(release_physical(handle)); }

int cuMemExportToShareableHandle(int *fd, void *handle, int type, uint64_t flags) {
    return STARTED(export_physical(fd, handle, type, flags));
}

int cuMemImportFromShareableHandle(void **handle, intptr_t fd, int type) {
    return STARTED(fd == (int)fd ? import_physical(handle, fd, type) : INVALID_VALUE);
}

int cuStreamCreate(void **stream, unsigned flags) { return IN_CONTEXT(create_stream(CURRENT, stream, flags)); }

/* Only the default streams need a current context. */
int cuStreamGetCtx(void *stream, uintptr_t *context) {
    if (!initialised()) return NOT_INITIALIZED;
    if (!depth && (uintptr_t)stream <= 2) return INVALID_CONTEXT;
    int gpu = 0, status = stream_gpu(depth ? CURRENT : 0, stream, &gpu);
    *context = gpu + 1;
    return status;
}

int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
    (void)priority;
    return IN_CONTEXT(create_stream(CURRENT, stream, flags));
}

int cuStreamQuery(void *stream) { return IN_CONTEXT(query_stream(CURRENT, stream)); }
int cuStreamSynchronize(void *stream) { return IN_CONTEXT(finish_stream(CURRENT, stream)); }
int cuCtxSynchronize(void) { return IN_CONTEXT(finish_device(CURRENT)); }
int cuStreamIsCapturing(void *stream, int *status) { return IN_CONTEXT(is_capturing(CURRENT, stream, status)); }
int cuEventCreate(void **event, unsigned flags) { return IN_CONTEXT(create_event(CURRENT, event, flags)); }
int cuEventRecord(void *event, void *stream) { return IN_CONTEXT(record_event(CURRENT, event, stream)); }
int cuEventSynchronize(void *event) { return IN_CONTEXT(finish_event(event)); }
int cuEventDestroy_v2(void *event) { return IN_CONTEXT(destroy_event(event)); }
int cuModuleLoadData(void **module, const char *image) { return IN_CONTEXT(load_module(CURRENT, module, image)); }

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    return IN_CONTEXT(find_kernel(kernel, module, name));
}

int cuModuleGetGlobal_v2(uintptr_t *address, size_t *len, void *module, const char *name) {
    return IN_CONTEXT(find_variable(address, len, module, name));
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned shared, void *stream, void **arguments, void **extra) {
    unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {x, y, z};
    return IN_CONTEXT(launch(CURRENT, kernel, grid, block, shared, stream, arguments, extra));
}

int cuMemsetD8Async(uintptr_t to, unsigned char byte, size_t len, void *stream) {
    return IN_CONTEXT(start_fill(CURRENT, to, byte, len, stream));
}

int cuThreadExchangeStreamCaptureMode(int *mode) { return swap_capture_mode(mode); }
int cuMemcpy(uintptr_t to, uintptr_t from, size_t len) { return IN_CONTEXT(copy_now(to, from, len)); }

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, void *stream) {
    return IN_CONTEXT(start_copies(CURRENT, &to, &from, &len, 1, stream));
}

typedef int batch_call(uintptr_t *to, uintptr_t *from, size_t *lens, size_t count, copy_attributes *attributes,
                       size_t *starts, size_t attribute_count, void *stream);
typedef int old_batch_call(uintptr_t *to, uintptr_t *from, size_t *lens, size_t count,
                           copy_attributes *attributes, size_t *starts, size_t attribute_count,
                           size_t *failed_at, void *stream);

static int batch(uintptr_t *to, uintptr_t *from, size_t *lens, size_t count, copy_attributes *attributes,
                 size_t *starts, size_t attribute_count, void *stream) {
    bool valid = count && attribute_count == 1 && !starts[0] && attributes->source_order == ORDER_STREAM &&
                 attributes->flags <= 1 && (uintptr_t)stream > 1;
    return IN_CONTEXT(valid ? start_copies(CURRENT, to, from, lens, count, stream) : INVALID_VALUE);
}

static int old_batch(uintptr_t *to, uintptr_t *from, size_t *lens, size_t count, copy_attributes *attributes,
                     size_t *starts, size_t attribute_count, size_t *failed_at, void *stream) {
    *failed_at = SIZE_MAX;
    return batch(to, from, lens, count, attributes, starts, attribute_count, stream);
}

/* dlsym calls these, so that a variable can take the symbols away as an older driver lacks them. */

static old_batch_call *find_old_batch(void) { return enabled("TEST_GPU_BATCH") ? old_batch : NULL; }

static batch_call *find_batch(void) {
    return enabled("TEST_GPU_BATCH") && enabled("TEST_GPU_CUDA_13") ? batch : NULL;
}

old_batch_call cuMemcpyBatchAsync __attribute__((ifunc("find_old_batch")));
batch_call cuMemcpyBatchAsync_v2 __attribute__((ifunc("find_batch")));

int cuIpcGetMemHandle(ipc_handle *handle, uintptr_t address) {
    return IN_CONTEXT(export_ipc(handle, address));
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, ipc_handle handle, unsigned flags) {
    return IN_CONTEXT(import_ipc(CURRENT, address, handle, flags));
}

int cuIpcCloseMemHandle(uintptr_t address) { return IN_CONTEXT(close_ipc(address)); }

int cuMemGetHandleForAddressRange(int *fd, uintptr_t start, size_t len, int type, uint64_t flags) {
    size_t page = getpagesize();
    bool valid = type == 1 && flags <= 1 && len && !(start % page) && !(len % page);
    /* The pages of a plain allocation may reach past it. */
    allocation found;
    bool is_mapping = initialised() && find(start, 1, &found) && found.kind == MAPPING;
    valid = valid && (is_mapping ? lies_in(start, len, nic_reaches, 0) : arena_offset(start) < GPUS * GPU_BYTES);
    return IN_CONTEXT(valid ? export_dmabuf(start, len, flags, fd) : INVALID_VALUE);
}
