/* The HIP runtime, which any call initialises, and the HSA calls that ferrywire finds through it. */
#include "model.h"

enum { HOST = 1, DEVICE = 2, COPY_DEFAULT = 4, BUFFER_ID = 7, READ_WRITE = 3, NATIVE_ATOMICS = 2, UNCACHED = 3 };
enum { VERSION_6_3 = 60342134, VERSION_7_1 = 70125424 };
enum { HSA_VERSION_MAJOR = 0, HSA_DMABUF_SUPPORTED = 0x204 };
enum { HSA_ERROR = 0x1000, HSA_INVALID_ALLOCATION = 0x1003, HSA_NOT_INITIALIZED = 0x100b };

typedef struct {
    int type, device;
    uintptr_t device_address, host_address;
    int is_managed;
    unsigned flags;
} pointer_attributes;

const bool is_amd = true;

static __thread int current, last_error;

static int remember(int status) {
    if (status) last_error = status;
    return status;
}

#define CALL(result) remember(initialise() ? NOT_INITIALIZED : (result))

int hipInit(unsigned flags) { return CALL(flags ? INVALID_VALUE : OK); }
const char *hipGetErrorString(int status) { return error_words(status); }

int hipRuntimeGetVersion(int *version) {
    return CALL((*version = enabled("TEST_GPU_VIRTUAL") ? VERSION_7_1 : VERSION_6_3, OK));
}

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

int hipDeviceCanAccessPeer(int *can, int gpu, int peer) { return CALL((*can = can_reach(gpu, peer), OK)); }
int hipDeviceEnablePeerAccess(int peer, unsigned flags) { return CALL(enable_peer_access(current, peer, flags)); }

int hipDeviceGetP2PAttribute(int *value, int attribute, int gpu, int peer) {
    return CALL(attribute == NATIVE_ATOMICS ? has_native_atomics(value, gpu, peer) : INVALID_VALUE);
}

static int describe(pointer_attributes *attributes, uintptr_t address) {
    counts[POINTER_QUERIES]++;
    allocation found;
    *attributes = (pointer_attributes){.device = -2};
    if (find(address, 1, &found))
        *attributes = (pointer_attributes){is_host(&found) ? HOST : DEVICE, found.gpu, address, 0, 0, 0};
    return address ? OK : INVALID_VALUE;
}

int hipPointerGetAttributes(pointer_attributes *attributes, uintptr_t address) {
    return CALL(describe(attributes, address));
}

static int buffer_id(uint32_t *id, uintptr_t address) {
    counts[POINTER_QUERIES]++;
    allocation found;
    return find(address, 1, &found) ? (*id = found.id, OK) : INVALID_VALUE;
}

int hipPointerGetAttribute(void *answer, int attribute, uintptr_t address) {
    return CALL(attribute == BUFFER_ID ? buffer_id(answer, address) : INVALID_VALUE);
}

int hipMalloc(uintptr_t *address, size_t len) {
    return CALL((use_gpu(current), allocate(current, address, len)));
}

int hipExtMallocWithFlags(uintptr_t *address, size_t len, unsigned flags) {
    return flags == UNCACHED ? hipMalloc(address, len) : CALL(INVALID_VALUE);
}

int hipFree(uintptr_t address) { return CALL(release(address)); }

int hipHostMalloc(void **address, size_t len, unsigned flags) {
    return CALL(flags > 7 ? INVALID_VALUE : allocate_pinned(address, len));
}

int hipHostRegister(uintptr_t address, size_t len, unsigned flags) { return CALL(register_host(address, len, flags)); }
int hipHostUnregister(uintptr_t address) { return CALL(unregister_host(address)); }

int hipHostGetDevicePointer(uintptr_t *found, uintptr_t address, unsigned flags) {
    return CALL(device_address(found, address, flags));
}

int hipMemGetAddressRange(uintptr_t *start, size_t *len, uintptr_t address) {
    return CALL(allocation_of(start, len, address));
}

int hipMemGetAllocationGranularity(size_t *unit, const properties *wanted, int option) {
    return CALL(granularity(unit, wanted, option));
}

int hipMemCreate(void **handle, size_t len, const properties *wanted, uint64_t flags) {
    return CALL(create_physical(handle, len, wanted, flags));
}

int hipMemAddressReserve(uintptr_t *address, size_t len, size_t alignment, uintptr_t hint, uint64_t flags) {
    (void)hint;
    return CALL(reserve_virtual(address, len, alignment, flags));
}

int hipMemMap(uintptr_t address, size_t len, size_t offset, void *handle, uint64_t flags) {
    return CALL(map_virtual(address, len, offset, handle, flags));
}

int hipMemSetAccess(uintptr_t address, size_t len, const access_rights *rights, size_t count) {
    return CALL(set_access(address, len, rights, count));
}

int hipMemUnmap(uintptr_t address, size_t len) { return CALL(unmap_virtual(address, len)); }
int hipMemAddressFree(uintptr_t address, size_t len) { return CALL(free_addresses(address, len)); }
int hipMemRelease(void *handle) { return CALL(release_physical(handle)); }

int hipMemExportToShareableHandle(int *fd, void *handle, int type, uint64_t flags) {
    return CALL(export_physical(fd, handle, type, flags));
}

int hipMemImportFromShareableHandle(void **handle, intptr_t fd, int type) {
    /* Before 7.1, it takes a pointer to the descriptor. */
    return CALL(import_physical(handle, enabled("TEST_GPU_VIRTUAL") ? fd : *(volatile int *)fd, type));
}

static int access_of(uint64_t *flags, const location *place, uintptr_t address) {
    allocation found;
    if (!find(address, 1, &found) || found.kind != MAPPING) return INVALID_VALUE;
    *flags = kernel_reaches(&found, place->id) ? READ_WRITE : 0;
    return OK;
}

int hipMemGetAccess(uint64_t *flags, const location *place, uintptr_t address) {
    return CALL(access_of(flags, place, address));
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) { return CALL(create_stream(current, stream, flags)); }
int hipStreamGetDevice(void *stream, int *gpu) { return CALL(stream_gpu(current, stream, gpu)); }

int hipStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
    (void)priority;
    return CALL(create_stream(current, stream, flags));
}

int hipStreamQuery(void *stream) { return CALL(query_stream(current, stream)); }
int hipStreamSynchronize(void *stream) { return CALL(finish_stream(current, stream)); }
int hipDeviceSynchronize(void) { return CALL(finish_device(current)); }
int hipStreamIsCapturing(void *stream, int *status) { return CALL(is_capturing(current, stream, status)); }
int hipEventCreateWithFlags(void **event, unsigned flags) { return CALL(create_event(current, event, flags)); }
int hipEventRecord(void *event, void *stream) { return CALL(record_event(current, event, stream)); }
int hipEventSynchronize(void *event) { return CALL(finish_event(event)); }
int hipEventDestroy(void *event) { return CALL(destroy_event(event)); }
int hipModuleLoadData(void **module, const char *image) { return CALL(load_module(current, module, image)); }

int hipModuleGetFunction(void **kernel, void *module, const char *name) {
    return CALL(find_kernel(kernel, module, name));
}

int hipModuleGetGlobal(uintptr_t *address, size_t *len, void *module, const char *name) {
    return CALL(find_variable(address, len, module, name));
}

int hipModuleLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                          unsigned z, unsigned shared, void *stream, void **arguments, void **extra) {
    unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {x, y, z};
    return CALL(launch(current, kernel, grid, block, shared, stream, arguments, extra));
}

int hipMemsetD8Async(uintptr_t to, unsigned char byte, size_t len, void *stream) {
    return CALL(start_fill(current, to, byte, len, stream));
}

int hipThreadExchangeStreamCaptureMode(int *mode) { return CALL(swap_capture_mode(mode)); }

int hipMemcpy(uintptr_t to, uintptr_t from, size_t len, int kind) {
    return CALL(kind > COPY_DEFAULT ? INVALID_VALUE : copy_now(to, from, len));
}

int hipMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, int kind, void *stream) {
    return CALL(kind != COPY_DEFAULT ? INVALID_VALUE : start_copies(current, &to, &from, &len, 1, stream));
}

int hipIpcGetMemHandle(ipc_handle *handle, uintptr_t address) { return CALL(export_ipc(handle, address)); }

int hipIpcOpenMemHandle(uintptr_t *address, ipc_handle handle, unsigned flags) {
    return CALL(import_ipc(current, address, handle, flags));
}

int hipIpcCloseMemHandle(uintptr_t address) { return CALL(close_ipc(address)); }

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
    if (!find(address, len, &found) || found.kind != PLAIN) return HSA_INVALID_ALLOCATION;
    uintptr_t start = found.address / BLOCK * BLOCK;
    uintptr_t end = (found.address + found.len + BLOCK - 1) / BLOCK * BLOCK;
    *offset = address - start;
    return export_dmabuf(start, end - start, false, fd) ? HSA_ERROR : OK;
}
