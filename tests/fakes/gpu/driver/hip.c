/* The HIP runtime, which any call initialises, and the HSA calls that ferrywire finds through it. */
#include "model.h"

enum { DEVICE = 2, COPY_DEFAULT = 4, VERSION = 60342134 };
enum { HSA_VERSION_MAJOR = 0, HSA_DMABUF_SUPPORTED = 0x204 };
enum { HSA_ERROR = 0x1000, HSA_INVALID_ALLOCATION = 0x1003, HSA_NOT_INITIALIZED = 0x100b };

typedef struct {
    int type, device;
    uintptr_t device_address, host_address;
    int is_managed;
    unsigned flags;
} pointer_attributes;

const bool has_amd_fault = true;

static __thread int current, last_error;

static int remember(int status) {
    if (status) last_error = status;
    return status;
}

#define CALL(result) remember(initialise() ? NOT_INITIALIZED : (result))

int hipInit(unsigned flags) { return CALL(flags ? INVALID_VALUE : OK); }
int hipRuntimeGetVersion(int *version) { return CALL((*version = VERSION, OK)); }
const char *hipGetErrorString(int status) { return error_words(status); }

int hipGetLastError(void) {
    int status = last_error;
    last_error = OK;
    return status;
}

int hipGetDeviceCount(int *count) { return CALL((*count = GPUS, OK)); }
int hipDeviceGet(int *handle, int ordinal) { return CALL(gpu_handle(handle, ordinal)); }
int hipDeviceGetName(char *name, int len, int gpu) { return CALL(gpu_name(name, len, gpu)); }
int hipDeviceGetPCIBusId(char *id, int len, int gpu) { return CALL(gpu_pci_address(id, len, gpu)); }
int hipGetDevice(int *gpu) { return CALL((*gpu = current, OK)); }
int hipSetDevice(int gpu) { return CALL(gpu < 0 || gpu >= GPUS ? INVALID_DEVICE : (current = gpu, OK)); }

static int describe(pointer_attributes *attributes, uintptr_t address) {
    allocation found;
    *attributes = (pointer_attributes){.device = -2};
    if (find(address, 1, &found))
        *attributes = (pointer_attributes){DEVICE, found.gpu, address, 0, 0, 0};
    return address ? OK : INVALID_VALUE;
}

int hipPointerGetAttributes(pointer_attributes *attributes, uintptr_t address) {
    return CALL(describe(attributes, address));
}

int hipMalloc(uintptr_t *address, size_t len) {
    return CALL((use_gpu(current), allocate(current, address, len)));
}

int hipFree(uintptr_t address) { return CALL(release(address, false)); }

int hipHostMalloc(void **address, size_t len, unsigned flags) {
    return CALL(flags > 7 ? INVALID_VALUE : allocate_pinned(address, len));
}

int hipMemGetAddressRange(uintptr_t *start, size_t *len, uintptr_t address) {
    return CALL(allocation_of(start, len, address));
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) { return CALL(create_stream(stream, flags)); }
int hipStreamSynchronize(void *stream) { return CALL(finish_stream(stream)); }
int hipThreadExchangeStreamCaptureMode(int *mode) { return CALL(swap_capture_mode(mode)); }

int hipMemcpy(uintptr_t to, uintptr_t from, size_t len, int kind) {
    return CALL(kind > COPY_DEFAULT ? INVALID_VALUE : copy_now(to, from, len));
}

int hipMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, int kind, void *stream) {
    return CALL(kind != COPY_DEFAULT ? INVALID_VALUE : start_copy(to, from, len, stream));
}

int hipIpcGetMemHandle(ipc_handle *handle, uintptr_t address) { return CALL(export_ipc(handle, address)); }

int hipIpcOpenMemHandle(uintptr_t *address, ipc_handle handle, unsigned flags) {
    return CALL(import_ipc(current, address, handle, flags));
}

int hipIpcCloseMemHandle(uintptr_t address) { return CALL(release(address, true)); }

int hsa_system_get_info(int attribute, void *value) {
    if (!initialised()) return HSA_NOT_INITIALIZED;
    if (attribute == HSA_VERSION_MAJOR) *(uint16_t *)value = 1;
    else if (attribute == HSA_DMABUF_SUPPORTED) *(bool *)value = enabled("TEST_GPU_DMABUF");
    else return HSA_ERROR;
    return OK;
}

/* Exports the whole blocks that the allocation lies in. */
int hsa_amd_portable_export_dmabuf(uintptr_t address, size_t len, int *fd, uint64_t *offset) {
    allocation found;
    if (!initialised()) return HSA_NOT_INITIALIZED;
    if (!find(address, len, &found) || found.imported) return HSA_INVALID_ALLOCATION;
    uintptr_t start = found.address / BLOCK * BLOCK;
    uintptr_t end = (found.address + found.len + BLOCK - 1) / BLOCK * BLOCK;
    *offset = address - start;
    return export_dmabuf(start, end - start, false, fd) ? HSA_ERROR : OK;
}
