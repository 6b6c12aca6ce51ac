// rocSHMEM's types, and the calls that only the host makes. Include <rocshmem/rocshmem.hpp>.
//
// Each call is one of libferrywire_openshmem.so. One that cannot return an error prints it and ends
// the job.
#pragma once

#include <stddef.h>
#include <stdint.h>
#if __has_include(<array>)
#include <array>
#endif

#include "layout.hpp"

#define ROCSHMEM_MAJOR_VERSION 1
#define ROCSHMEM_MINOR_VERSION 4
#define ROCSHMEM_MAX_NAME_LEN 64
#define ROCSHMEM_UNIQUE_ID_BYTES 128

namespace rocshmem {

enum { ROCSHMEM_SUCCESS, ROCSHMEM_ERROR };
enum { ROCSHMEM_SIGNAL_SET, ROCSHMEM_SIGNAL_ADD };
enum { ROCSHMEM_INIT_WITH_MPI_COMM, ROCSHMEM_INIT_WITH_UNIQUEID };
enum { ROCSHMEM_TEAM_DEFAULT_CONFIGS, ROCSHMEM_TEAM_NUM_CONTEXTS };

enum rocshmem_cmps {
    ROCSHMEM_CMP_EQ,
    ROCSHMEM_CMP_NE,
    ROCSHMEM_CMP_GT,
    ROCSHMEM_CMP_GE,
    ROCSHMEM_CMP_LT,
    ROCSHMEM_CMP_LE,
};

enum rocshmem_thread_ops {
    ROCSHMEM_THREAD_SINGLE,
    ROCSHMEM_THREAD_FUNNELED,
    ROCSHMEM_THREAD_WG_FUNNELED,
    ROCSHMEM_THREAD_SERIALIZED,
    ROCSHMEM_THREAD_MULTIPLE,
};

// Each is only a promise by the program, and none is needed.
enum {
    ROCSHMEM_CTX_ZERO = 0,
    ROCSHMEM_CTX_NOSTORE = 1,
    ROCSHMEM_CTX_SERIALIZED = 2,
    ROCSHMEM_CTX_WG_PRIVATE = 4,
    ROCSHMEM_CTX_SHARED = 8,
};

// A `ferrywire::device::Handle`
struct rocshmem_ctx_t {
    void *ctx_opaque;
    void *team_opaque;
};

using rocshmem_team_t = uint64_t *;

struct rocshmem_team_config_t {
    int num_contexts;
};

#if __has_include(<array>)
using rocshmem_uniqueid_t = std::array<uint8_t, ROCSHMEM_UNIQUE_ID_BYTES>;
#else
struct rocshmem_uniqueid_t {
    uint8_t bytes[ROCSHMEM_UNIQUE_ID_BYTES];
};
#endif

struct rocshmem_init_attr_t {
    int32_t rank;
    int32_t nranks;
    rocshmem_uniqueid_t uid;
    void *mpi_comm;
};

// `pe` is the other PE that the failure concerns, or -1.
using rocshmem_error_handler_t = void (*)(int pe, const char *message, void *argument);

}  // namespace rocshmem

extern "C" {

// `fill` sets one translation unit's device variables, and returns 0. It is called at each start, on
// the thread that starts the library, or at once if that is running. If it fails then, as it does
// until HIP has registered the unit, the host's next call tries again.
void ferrywire_rocshmem_add_module(int (*fill)(const ferrywire::device::Symbols *));
void ferrywire_rocshmem_remove_module(int (*fill)(const ferrywire::device::Symbols *));
const ferrywire::device::Symbols *ferrywire_rocshmem_symbols();
int ferrywire_rocshmem_module_init(void *module, void *stream);

void ferrywire_rocshmem_init(uint32_t layout_version);
int ferrywire_rocshmem_init_attr(uint32_t layout_version, const void *id, int rank, int size);
int ferrywire_rocshmem_get_uniqueid(void *id);
void ferrywire_rocshmem_set_error_handler(rocshmem::rocshmem_error_handler_t, void *argument);
void ferrywire_rocshmem_finalize();
[[noreturn]] void ferrywire_rocshmem_global_exit(int status);
int ferrywire_rocshmem_my_pe();
int ferrywire_rocshmem_n_pes();

void *ferrywire_rocshmem_malloc(size_t bytes);
void ferrywire_rocshmem_free(void *block);
void *ferrywire_rocshmem_ptr(const void *address, int pe);
int ferrywire_rocshmem_buffer_register(void *address, size_t bytes);
int ferrywire_rocshmem_buffer_unregister(void *address);

int ferrywire_rocshmem_team_my_pe(uint64_t *team);
int ferrywire_rocshmem_team_n_pes(uint64_t *team);
int ferrywire_rocshmem_team_translate_pe(uint64_t *from, int pe, uint64_t *to);
int ferrywire_rocshmem_team_split_strided(uint64_t *parent, int start, int stride, int size, uint64_t **team);
void ferrywire_rocshmem_team_destroy(uint64_t *team);
void ferrywire_rocshmem_barrier_all();
void ferrywire_rocshmem_sync_all();
void ferrywire_rocshmem_broadcast(uint64_t *team, void *dest, const void *source, size_t bytes, int root);
void ferrywire_rocshmem_reduce(uint64_t *team, void *dest, const void *source, size_t count, size_t size,
                               void (*combine)(void *into, const void *from, size_t count));

void ferrywire_rocshmem_quiet();
void ferrywire_rocshmem_transfer(void *context, bool is_put, const void *local, const void *remote, size_t bytes,
                                 int pe, bool blocks);
uint64_t ferrywire_rocshmem_atomic(void *context, void *word, uint32_t width, uint8_t op, uint64_t value,
                                   uint64_t compare, int pe);
[[noreturn]] void ferrywire_rocshmem_bad_comparison(int cmp);
void ferrywire_rocshmem_load(void *into, const void *word, size_t bytes);
void ferrywire_rocshmem_wait(const void *word, uint32_t width, bool (*is_done)(const void *copy, void *argument),
                             void *argument);
}

// The host's side, without types, of the calls that kernels make too.
namespace ferrywire::host {

using Context = rocshmem::rocshmem_ctx_t;
using Team = rocshmem::rocshmem_team_t;
using device::AtomicOp;

inline int my_pe() { return ferrywire_rocshmem_my_pe(); }
inline int n_pes() { return ferrywire_rocshmem_n_pes(); }
inline void *ptr(const void *address, int pe) { return ferrywire_rocshmem_ptr(address, pe); }
inline int team_my_pe(Team team) { return ferrywire_rocshmem_team_my_pe(team); }
inline int team_n_pes(Team team) { return ferrywire_rocshmem_team_n_pes(team); }
inline int team_translate_pe(Team from, int pe, Team to) { return ferrywire_rocshmem_team_translate_pe(from, pe, to); }

inline Context default_ctx() {
    device::Handle handle = ferrywire_rocshmem_symbols()->default_context;
    return {handle.context, handle.team};
}

inline int ctx_my_pe(Context ctx) { return team_my_pe(static_cast<Team>(ctx.team_opaque)); }
inline int ctx_n_pes(Context ctx) { return team_n_pes(static_cast<Team>(ctx.team_opaque)); }
inline void fence(Context) { ferrywire_rocshmem_quiet(); }
inline void quiet(Context) { ferrywire_rocshmem_quiet(); }
inline void barrier_all() { ferrywire_rocshmem_barrier_all(); }
inline void sync_all() { ferrywire_rocshmem_sync_all(); }

inline void put(Context ctx, void *dest, const void *source, size_t bytes, int pe, bool blocks) {
    ferrywire_rocshmem_transfer(ctx.ctx_opaque, true, source, dest, bytes, pe, blocks);
}

inline void get(Context ctx, void *dest, const void *source, size_t bytes, int pe, bool blocks) {
    ferrywire_rocshmem_transfer(ctx.ctx_opaque, false, dest, source, bytes, pe, blocks);
}

// Every one is complete on return, and gives the old value.
inline device::u64 atomic(Context ctx, void *word, device::u32 width, AtomicOp op, device::u64 value,
                          device::u64 compare, int pe, bool /* fetches */) {
    return ferrywire_rocshmem_atomic(ctx.ctx_opaque, word, width, uint8_t(op), value, compare, pe);
}

inline void put_signal(Context ctx, void *dest, const void *source, size_t bytes, uint64_t *signal, uint64_t value,
                       int sig_op, int pe, bool blocks) {
    // The library refuses a number that is no operation's.
    AtomicOp op = sig_op == rocshmem::ROCSHMEM_SIGNAL_SET   ? AtomicOp::Swap
                  : sig_op == rocshmem::ROCSHMEM_SIGNAL_ADD ? AtomicOp::Add
                                                            : AtomicOp(255);
    put(ctx, dest, source, bytes, pe, blocks);
    atomic(ctx, signal, sizeof *signal, op, value, 0, pe, false);
}

[[noreturn]] inline void bad_comparison(int cmp) { ferrywire_rocshmem_bad_comparison(cmp); }

// The heap may be GPU memory, so these two read a word of it for the CPU.
inline void load(void *into, const void *word, size_t bytes) { ferrywire_rocshmem_load(into, word, bytes); }

inline void wait(const void *word, device::u32 width, bool (*is_done)(const void *copy, void *argument),
                 void *argument) {
    ferrywire_rocshmem_wait(word, width, is_done, argument);
}

inline void broadcast(Team team, void *dest, const void *source, size_t bytes, int root) {
    ferrywire_rocshmem_broadcast(team, dest, source, bytes, root);
}

inline int reduce(Team team, void *dest, const void *source, size_t count, size_t size,
                  void (*combine)(void *into, const void *from, size_t count)) {
    ferrywire_rocshmem_reduce(team, dest, source, count, size, combine);
    return rocshmem::ROCSHMEM_SUCCESS;
}

}  // namespace ferrywire::host

// The runtimes' handle types, as their own headers declare them.
struct ihipModule_t;
struct ihipStream_t;
struct CUmod_st;
struct CUstream_st;

namespace rocshmem {

// Kernels will run on the GPU that the calling thread has selected.
inline void rocshmem_init() { ferrywire_rocshmem_init(ferrywire::device::LAYOUT_VERSION); }

// On rank 0, which passes the id to the others by any means.
inline int rocshmem_get_uniqueid(rocshmem_uniqueid_t *uid) {
    return uid ? ferrywire_rocshmem_get_uniqueid(uid) : int(ROCSHMEM_ERROR);
}

inline int rocshmem_set_attr_uniqueid_args(int rank, int nranks, rocshmem_uniqueid_t *uid,
                                           rocshmem_init_attr_t *attr) {
    if (!uid || !attr) return ROCSHMEM_ERROR;
    *attr = {rank, nranks, *uid, nullptr};
    return ROCSHMEM_SUCCESS;
}

// The library does not call MPI, so it cannot take a communicator's ranks: use an id.
inline int rocshmem_init_attr(unsigned flags, rocshmem_init_attr_t *attr) {
    if (!attr) return ROCSHMEM_ERROR;
    const void *id = flags == ROCSHMEM_INIT_WITH_UNIQUEID ? &attr->uid : nullptr;
    return ferrywire_rocshmem_init_attr(ferrywire::device::LAYOUT_VERSION, id, attr->rank, attr->nranks);
}

// It waits for the GPU's queued work first.
inline void rocshmem_finalize() { ferrywire_rocshmem_finalize(); }
[[noreturn]] inline void rocshmem_global_exit(int status) { ferrywire_rocshmem_global_exit(status); }
inline void rocshmem_query_thread(int *provided) { *provided = ROCSHMEM_THREAD_MULTIPLE; }

inline void rocshmem_info_get_version(int *major, int *minor) {
    *major = ROCSHMEM_MAJOR_VERSION;
    *minor = ROCSHMEM_MINOR_VERSION;
}

inline void rocshmem_info_get_name(char *name) { __builtin_memcpy(name, "ferrywire", sizeof "ferrywire"); }

// Not in rocSHMEM. A lost PE, a kernel's wait past the timeout, or a kernel's wrong call ends the job,
// unless there is a handler. That is called once, on a thread of the library, and may not call the
// library. Kernels' waits then end, and their results are undefined. The program may go on only to free
// memory, destroy teams and finalize, after which it can start again.
inline void rocshmem_set_error_handler(rocshmem_error_handler_t handler, void *argument) {
    ferrywire_rocshmem_set_error_handler(handler, argument);
}

// For a module that was loaded at run time. It only queues copies, so a graph can capture it.
inline int rocshmem_hipmodule_init(ihipModule_t *module, ihipStream_t *stream = nullptr) {
    return ferrywire_rocshmem_module_init(module, stream);
}

inline int rocshmem_cumodule_init(CUmod_st *module, CUstream_st *stream = nullptr) {
    return ferrywire_rocshmem_module_init(module, stream);
}

inline void *rocshmem_malloc(size_t size) { return ferrywire_rocshmem_malloc(size); }
inline void rocshmem_free(void *ptr) { ferrywire_rocshmem_free(ptr); }
inline int rocshmem_buffer_register(void *addr, size_t length) { return ferrywire_rocshmem_buffer_register(addr, length); }
inline int rocshmem_buffer_unregister(void *addr) { return ferrywire_rocshmem_buffer_unregister(addr); }

// The host's contexts are all the default one, so there is no limit to them.
inline int rocshmem_ctx_create(int64_t /* options */, rocshmem_ctx_t *ctx) {
    *ctx = ferrywire::host::default_ctx();
    return ROCSHMEM_SUCCESS;
}

inline void rocshmem_ctx_destroy(rocshmem_ctx_t ctx) { ferrywire::host::quiet(ctx); }

// Teams draw their contexts from one pool, so they have nothing to configure.
inline int rocshmem_team_split_strided(rocshmem_team_t parent_team, int start, int stride, int size,
                                       const rocshmem_team_config_t *, long /* config_mask */,
                                       rocshmem_team_t *new_team) {
    if (!new_team) return ROCSHMEM_ERROR;
    return ferrywire_rocshmem_team_split_strided(parent_team, start, stride, size, new_team);
}

inline void rocshmem_team_destroy(rocshmem_team_t team) { ferrywire_rocshmem_team_destroy(team); }

}  // namespace rocshmem
