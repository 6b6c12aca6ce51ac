/* Starting the driver, its GPUs, and the links between them. */
#include "model.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Atomic uint64_t counts[COUNTS];
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Atomic pid_t owner;
static _Atomic bool in_use[GPUS], peer_access[GPUS][GPUS];

bool enabled(const char *variable) {
    const char *value = getenv(variable);
    return !value || strcmp(value, "0");
}

uint64_t test_gpu_count(int what) { return counts[what]; }

/* As with the real drivers, a forked child cannot use its parent's. */
bool initialised(void) { return owner == getpid(); }

int initialise(void) {
    if (!enabled("TEST_GPU_START")) return NOT_SUPPORTED;
    if (owner) return initialised() ? OK : NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    if (!owner) {
        create_arena();
        counts[INITIALISATIONS]++;
        owner = getpid();
    }
    pthread_mutex_unlock(&mutex);
    return OK;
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
    case INVALID_IMAGE: return "device kernel image is invalid";
    case NO_BINARY_FOR_GPU: return "no kernel image is available for execution on the device";
    case PEER_ACCESS_UNSUPPORTED: return "peer access is not supported between these two devices";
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
    snprintf(address, len, "0000:%02X:00.0", (int[GPUS]){0x1b, 0x9b, 0xdb}[gpu]);
    return OK;
}

bool can_reach(int gpu, int peer) { return gpu != peer && enabled("TEST_GPU_PEER_ACCESS"); }

int has_native_atomics(int *yes, int gpu, int peer) {
    *yes = can_reach(gpu, peer) && enabled("TEST_GPU_PEER_ATOMICS");
    return gpu == peer ? INVALID_DEVICE : OK;
}

int enable_peer_access(int gpu, int peer, unsigned flags) {
    if (flags || peer < 0 || peer >= GPUS) return INVALID_VALUE;
    if (!can_reach(gpu, peer)) return PEER_ACCESS_UNSUPPORTED;
    return atomic_exchange(&peer_access[gpu][peer], true) ? PEER_ACCESS_ALREADY_ENABLED : OK;
}

bool has_peer_access(int gpu, int peer) { return peer_access[gpu][peer]; }
