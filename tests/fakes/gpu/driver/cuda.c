/* The CUDA driver API: nothing works before cuInit, and most calls need a current context. */
#include "model.h"

#include <unistd.h>

enum { DEPTH = 16, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, DEVICE = 2, DMA_BUF_SUPPORTED = 124 };

const bool has_amd_fault = false;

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
    *value = enabled("TEST_GPU_DMABUF");
    return STARTED(attribute == DMA_BUF_SUPPORTED && gpu < GPUS ? OK : INVALID_VALUE);
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) {
    *flags = 0;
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

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uintptr_t address) {
    if (!initialised()) return NOT_INITIALIZED;
    allocation found;
    bool known = find(address, 1, &found);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == MEMORY_TYPE) *(int *)answers[i] = known ? DEVICE : 0;
        else if (attributes[i] == DEVICE_ORDINAL) *(int *)answers[i] = known ? found.gpu : -2;
        else return INVALID_VALUE;
    }
    return OK;
}

int cuPointerSetAttribute(const void *value, int attribute, uintptr_t address) {
    return STARTED(value && attribute && test_gpu_owns(address) ? OK : INVALID_VALUE);
}

int cuMemAlloc_v2(uintptr_t *address, size_t len) { return IN_CONTEXT(allocate(CURRENT, address, len)); }
int cuMemFree_v2(uintptr_t address) { return IN_CONTEXT(release(address, false)); }

int cuMemHostAlloc(void **address, size_t len, unsigned flags) {
    return IN_CONTEXT(flags > 7 ? INVALID_VALUE : allocate_pinned(address, len));
}

int cuMemGetAddressRange_v2(uintptr_t *start, size_t *len, uintptr_t address) {
    return IN_CONTEXT(allocation_of(start, len, address));
}

int cuStreamCreate(void **stream, unsigned flags) { return IN_CONTEXT(create_stream(stream, flags)); }
int cuStreamSynchronize(void *stream) { return IN_CONTEXT(finish_stream(stream)); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return swap_capture_mode(mode); }
int cuMemcpy(uintptr_t to, uintptr_t from, size_t len) { return IN_CONTEXT(copy_now(to, from, len)); }

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, void *stream) {
    return IN_CONTEXT(start_copy(to, from, len, stream));
}

int cuIpcGetMemHandle(ipc_handle *handle, uintptr_t address) {
    return IN_CONTEXT(export_ipc(handle, address));
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, ipc_handle handle, unsigned flags) {
    return IN_CONTEXT(import_ipc(CURRENT, address, handle, flags));
}

int cuIpcCloseMemHandle(uintptr_t address) { return IN_CONTEXT(release(address, true)); }

int cuMemGetHandleForAddressRange(int *fd, uintptr_t start, size_t len, int type, uint64_t flags) {
    size_t page = getpagesize();
    bool valid = type == 1 && flags <= 1 && len && !(start % page) && !(len % page);
    return IN_CONTEXT(valid && test_gpu_owns(start) ? export_dmabuf(start, len, flags, fd) : INVALID_VALUE);
}
