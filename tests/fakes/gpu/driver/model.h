/* The GPUs behind both stand-in drivers. Results are CUDA's codes, which HIP shares. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { GPUS = 2 };
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
};
/* In the order of `Count` in lib.rs. */
enum { INITIALISATIONS, COPIES, PINNED, IMPORTS, CONTEXTS, BY_DESCRIPTOR, BY_ADDRESS, COUNTS };

/* Small allocations are cut from blocks of this size. */
#define BLOCK ((size_t)2 << 20)
#define GPU_BYTES ((size_t)8 << 30)

typedef struct {
    char bytes[64];
} ipc_handle;

typedef struct allocation {
    struct allocation *next;
    uintptr_t address; /* mapped with no access */
    char *bytes;       /* the same memory, where only this library finds it */
    size_t len;
    int gpu;
    bool imported;
    bool held, has_blocked; /* see test_gpu_hold */
} allocation;

/* Whether a NIC that has had a block by dma-buf spoils it for peer memory. */
extern const bool has_amd_fault;
extern _Atomic uint64_t counts[COUNTS];

bool enabled(const char *variable);
int initialise(void);
bool initialised(void);
void use_gpu(int gpu);
bool gpu_in_use(int gpu);
const char *error_words(int status);
int gpu_handle(int *handle, int ordinal);
int gpu_name(char *name, int len, int gpu);
int gpu_pci_address(char *address, int len, int gpu);

int allocate(int gpu, uintptr_t *address, size_t len);
int release(uintptr_t address, bool imported);
int allocate_pinned(void **address, size_t len);
/* A copy of the allocation that holds the whole range. */
bool find(uintptr_t address, size_t len, allocation *found);
int allocation_of(uintptr_t *start, size_t *len, uintptr_t address);
/* Where `address` is in its GPU's memory, and in the library's own view of that. */
size_t arena_offset(uintptr_t address);
char *arena_bytes(size_t offset);

int create_stream(void **stream, unsigned flags);
int start_copy(uintptr_t to, uintptr_t from, size_t len, void *stream);
int finish_stream(void *stream);
int copy_now(uintptr_t to, uintptr_t from, size_t len);
int swap_capture_mode(int *mode);

int export_ipc(ipc_handle *handle, uintptr_t address);
int import_ipc(int gpu, uintptr_t *address, ipc_handle handle, unsigned flags);

int export_dmabuf(uintptr_t start, size_t len, bool by_pcie, int *fd);
void forget_dmabuf_use(uintptr_t address, size_t len);

uint64_t test_gpu_count(int what);
/* While an allocation is held, a stream that copies to or from it does not finish. */
void test_gpu_hold(uintptr_t address, bool held);
bool test_gpu_has_blocked(uintptr_t address);
bool test_gpu_owns(uintptr_t address);
void *test_gpu_dma_by_descriptor(int fd, uint64_t offset, size_t len);
bool test_gpu_is_mapped_by_pcie(int fd);
void *test_gpu_dma_by_address(uintptr_t address, size_t len);
