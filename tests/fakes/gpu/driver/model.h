/* The GPUs behind both stand-in drivers. Results are CUDA's codes, which HIP shares. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { GPUS = 3 };
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_IMPLICIT = 906,
};
/* In the order of `Count` in lib.rs. The last two have a counter for each GPU. */
enum {
    INITIALISATIONS,
    COPIES,
    PINNED,
    IMPORTS,
    CONTEXTS,
    BY_DESCRIPTOR,
    BY_ADDRESS,
    LAUNCHES,
    WAITS,
    LARGEST_HOST_GRID,
    PINNED_BYTES,
    MODULE_LOADS,
    BUSY_EVENT_WAITS,
    POINTER_QUERIES,
    HOST_REGISTRATIONS,
    REGISTERED_BYTES,
    IMPORTS_ON = 32,
    COPIES_ON = 40,
    COUNTS = 48,
};

/* Small allocations are cut from blocks of this size. */
#define BLOCK ((size_t)2 << 20)
#define GPU_BYTES ((size_t)8 << 30)
/* Device addresses are one arena: each GPU's plain memory, then room for mappings and imports. */
#define MAPPED_BYTES ((size_t)24 << 30)
#define ARENA_BYTES (GPUS * GPU_BYTES + MAPPED_BYTES)

/* Set in the address at which kernels find registered host memory. */
#define DEVICE_SIDE ((uintptr_t)1 << 52)

typedef struct {
    char bytes[64];
} ipc_handle;

typedef enum { PLAIN, PINNED_HOST, REGISTERED, OPENED_HANDLE, MAPPING } allocation_kind;

typedef struct allocation {
    struct allocation *next;
    uintptr_t address;
    size_t len;
    allocation_kind kind;
    int gpu;                /* that holds it, or that an IPC handle was opened on */
    uint64_t id;            /* never used again */
    bool held, has_blocked; /* see test_gpu_hold */
    bool read_only;         /* of registered memory */
    /* Of a mapping: */
    unsigned access; /* a bit for each GPU */
    uint64_t inode;  /* of the file that is its physical memory */
    bool for_rdma, imported;
} allocation;

/* CUmemLocation, CUmemAllocationProp and CUmemAccessDesc, which HIP's equal. */
typedef struct {
    int type, id;
} location;

typedef struct {
    int type, handle_types;
    location location;
    void *windows_only;
    unsigned char compression, for_rdma, rest[2];
} properties;

typedef struct {
    location location;
    int flags;
} access_rights;

/* cuda.c or hip.c */

extern const bool is_amd;

/* model.c */

extern _Atomic uint64_t counts[COUNTS];
/* They guard every table and queue, and are never held while bytes move. */
extern pthread_mutex_t mutex;
extern pthread_cond_t changed;

bool enabled(const char *variable);
int initialise(void);
bool initialised(void);
void use_gpu(int gpu);
bool gpu_in_use(int gpu);
const char *error_words(int status);
int gpu_handle(int *handle, int ordinal);
int gpu_name(char *name, int len, int gpu);
int gpu_pci_address(char *address, int len, int gpu);
bool can_reach(int gpu, int peer);
int has_native_atomics(int *yes, int gpu, int peer);
int enable_peer_access(int gpu, int peer, unsigned flags);
bool has_peer_access(int gpu, int peer);

/* memory.c */

extern int arena_fd;

void create_arena(void);
/* Where `address` is in the arena, and in the library's own view of that. */
size_t arena_offset(uintptr_t address);
char *arena_bytes(size_t offset);
/* Where the CPU finds any address. */
char *view(uintptr_t address);
/* Puts part of a file behind reserved addresses, or takes it away. */
bool back_with(uintptr_t address, size_t len, int fd, size_t offset);
void unback(uintptr_t address, size_t len);

int reserve_addresses(uintptr_t *address, size_t len);
int free_addresses(uintptr_t address, size_t len);
/* Whether the range lies in one reservation, and nothing is mapped in it. */
bool is_vacant(uintptr_t address, size_t len);

/* Whether any of the range is in an allocation. */
bool is_taken(uintptr_t address, size_t len);
bool is_host(const allocation *memory);
void add_allocation(allocation entry);
bool remove_allocation(uintptr_t address, allocation_kind kind, allocation *removed);
void set_access_bit(uintptr_t address, int gpu, bool on);
int allocate(int gpu, uintptr_t *address, size_t len);
int release(uintptr_t address);
int allocate_pinned(void **address, size_t len);
/* A copy of the allocation that holds the whole range. */
bool find(uintptr_t address, size_t len, allocation *found);
bool find_by_inode(uint64_t inode, allocation *found);
/* Whether the range lies in one allocation, or in adjacent mappings, that `accept` takes. */
bool lies_in(uintptr_t address, size_t len, bool (*accept)(const allocation *, int), int gpu);
bool kernel_reaches(const allocation *memory, int gpu);
int allocation_of(uintptr_t *start, size_t *len, uintptr_t address);
void wait_while_held(uintptr_t address);

/* host.c */

int register_host(uintptr_t address, size_t len, unsigned flags);
int unregister_host(uintptr_t address);
int device_address(uintptr_t *found, uintptr_t address, unsigned flags);

/* virtual.c */

int granularity(size_t *unit, const properties *wanted, int option);
int create_physical(void **handle, size_t len, const properties *wanted, uint64_t flags);
int release_physical(void *handle);
int reserve_virtual(uintptr_t *address, size_t len, size_t alignment, uint64_t flags);
int map_virtual(uintptr_t address, size_t len, size_t offset, void *handle, uint64_t flags);
int unmap_virtual(uintptr_t address, size_t len);
int set_access(uintptr_t address, size_t len, const access_rights *rights, size_t count);
int export_physical(int *fd, void *handle, int type, uint64_t flags);
int import_physical(void **handle, int fd, int type);

/* ipc.c */

int export_ipc(ipc_handle *handle, uintptr_t address);
int import_ipc(int gpu, uintptr_t *address, ipc_handle handle, unsigned flags);
int close_ipc(uintptr_t address);

/* stream.c. `gpu` is the current one, whose default streams are the handles 0, 1 and 2. */

/* Queues `run(gpu, work)`, which happens later. `work` is from malloc, and is then freed. */
int enqueue(int gpu, void *stream, int (*run)(int gpu, void *work), void *work);
/* As `enqueue`, but the stream stops there until `release_held` gets the result. */
void *enqueue_held(int gpu, void *stream, int (*run)(int gpu, void *work), void *work);
void release_held(void *held);
void wait_while_spinning(void);
int create_stream(int gpu, void **stream, unsigned flags);
int stream_gpu(int gpu, void *stream, int *found);
int query_stream(int gpu, void *stream);
int finish_stream(int gpu, void *stream);
int finish_device(int gpu);
int is_capturing(int gpu, void *stream, int *status);
int swap_capture_mode(int *mode);
int create_event(int gpu, void **event, unsigned flags);
int record_event(int gpu, void *event, void *stream);
int finish_event(void *event);
int destroy_event(void *event);

/* copies.c */

int start_copies(int gpu, const uintptr_t *to, const uintptr_t *from, const size_t *lens, size_t count,
                 void *stream);
int start_fill(int gpu, uintptr_t to, unsigned char byte, size_t len, void *stream);
int copy_now(uintptr_t to, uintptr_t from, size_t len);

/* module.c and kernel.c */

/* What the kernel's entry point takes. */
typedef struct {
    uint64_t list;
    uint32_t count, groups, lanes_log2;
} kernel_arguments;

int load_module(int gpu, void **module, const char *image);
int find_kernel(void **kernel, void *module, const char *name);
int find_variable(uintptr_t *address, size_t *len, void *module, const char *name);
int launch(int gpu, void *kernel, const unsigned grid[3], const unsigned block[3], unsigned shared,
           void *stream, void **arguments, void **extra);
extern const unsigned most_threads;
int run_kernel(int gpu, unsigned blocks, unsigned threads, kernel_arguments arguments);

/* dma.c */

bool nic_reaches(const allocation *memory, int unused);
int export_dmabuf(uintptr_t start, size_t len, bool by_pcie, int *fd);
void forget_dmabuf_use(uintptr_t address, size_t len);

/* For tests. lib.rs wraps these. Those that take a GPU initialise the driver. */

uint64_t test_gpu_count(int what);
/* While an allocation is held, a stream that copies to or from it does not finish. */
void test_gpu_hold(uintptr_t address, bool held);
bool test_gpu_has_blocked(uintptr_t address);
/* While a kernel spins, every asynchronous copy, launch, module load, unpinning and wait blocks.
 * cuMemcpy and hipMemcpy do not, so that a test can play the kernel's part with them. */
void test_gpu_spin(bool spinning);
void *test_gpu_create_stream(int gpu);
/* Starts or ends a graph capture, and returns whether it is unharmed. */
bool test_gpu_capture(void *stream, bool capturing);
/* Queues a write that holds the stream up until it is released, which any thread may do once. */
void *test_gpu_queue_write(int gpu, void *stream, uintptr_t to, const void *bytes, size_t len);
void test_gpu_release_write(void *write);
/* `count` adjacent mappings, each of `len` bytes, which is a multiple of 2 MiB. */
uintptr_t test_gpu_allocate_virtual(int gpu, size_t len, size_t count);
/* Takes whole mappings away, or puts new memory in place of whatever is there. */
void test_gpu_unmap(uintptr_t address, size_t len);
void test_gpu_remap(int gpu, uintptr_t address, size_t len);
/* As the application would pin host memory, and unpin it. */
int test_gpu_pin(uintptr_t address, size_t len, unsigned flags);
int test_gpu_unpin(uintptr_t address);
/* A module of the application's with one variable, which lies in the device memory given. */
void *test_gpu_module_with(const char *name, uintptr_t address, size_t len);
bool test_gpu_owns(uintptr_t address);
void *test_gpu_dma_by_descriptor(int fd, uint64_t offset, size_t len);
bool test_gpu_is_mapped_by_pcie(int fd);
void *test_gpu_dma_by_address(uintptr_t address, size_t len);
