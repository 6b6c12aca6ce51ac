/* What the cases share: the job, checks, buffers, and every version of a table behind one call. */
#pragma once

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tables.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
enum { KiB = 1 << 10, MiB = 1 << 20, MAX_RANKS = 4, FLAGCX = 1 };

typedef struct {
    const char *name;
    void (*run)(void);
} test_case;
#define CASE(function) {#function, function}

/* Each list ends with an empty entry. */
extern const test_case table_cases[], connection_cases[], message_cases[], collective_cases[],
    rma_cases[], rma_setup_cases[], rccl_cases[], fault_cases[], gpu_cases[], order_cases[];

/* main.c */
extern int rank, ranks;
/* The table's version, or FLAGCX. */
extern int version;
extern void *table;
/* The longest message that a case may send. */
extern size_t largest;
void load_library(void);
void unload_library(void);
_Noreturn void fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void log_line(int level, unsigned long flags, const char *file, int line, const char *format, ...);
/* Whether the plugin's latest warning holds `text`. FlagCX has no logger, so there it is assumed. */
bool warned(const char *text);

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "not so: %s", #condition))
#define EQUAL(got, wanted)                                                                         \
    do {                                                                                           \
        long long got_ = (got), wanted_ = (wanted);                                                \
        if (got_ != wanted_) fail(__FILE__, __LINE__, "%s is %lld, not %lld", #got, got_, wanted_);\
    } while (0)
#define OK(call) EQUAL(call, SUCCESS)

/* job.c */
int run_job(void (*each_rank)(void));
void barrier(void);
/* Gives every rank's handle to every rank. */
void share_handles(const void *own, char all[][HANDLE_BYTES]);
/* Lets other ranks run; called in every wait. */
void relax(void);
/* Sends SIGKILL, SIGSTOP or SIGCONT to another rank, and waits for it to take effect. */
void signal_rank(int other, int signal);
int count_entries(const char *directory);

/* buffer.c */
typedef enum { HOST_MEMORY, GPU_MEMORY, GPU_DMABUF } memory_kind;
enum { UNTOUCHED = 0xcc };
/* Of the buffers that cases use. */
extern memory_kind memory;
typedef struct {
    char *data;
    size_t len;
    memory_kind kind;
    char *allocation;
    /* The plugin's handle, once it is registered. */
    void *mr;
} buffer;
void start_gpu(void);
/* A function of the driver that start_gpu has loaded, or NULL. */
void *gpu_function(const char *name);
/* The first leaves its bytes unset, and so makes no copy. */
buffer buffer_allocate(size_t len, memory_kind kind);
buffer buffer_new(size_t len, memory_kind kind);
void buffer_free(buffer *);
/* A dma-buf of a GPU_DMABUF buffer, which starts `offset` bytes into it. */
int buffer_export(const buffer *, uint64_t *offset);
void buffer_write(buffer *, size_t at, const void *bytes, size_t len);
void buffer_read(const buffer *, size_t at, void *bytes, size_t len);
uint64_t buffer_word(const buffer *, size_t at);
void buffer_set(buffer *, int byte);
void buffer_fill(buffer *, size_t at, size_t len, unsigned seed);
/* Whether the range holds what buffer_fill writes, and whether it holds only UNTOUCHED. */
bool buffer_holds(const buffer *, size_t at, size_t len, unsigned seed);
bool buffer_untouched(const buffer *, size_t at, size_t len);

/* net.c: a slot's own result is returned; the helpers after them check theirs. */
extern int device;
/* Whether receives carry the hint of LL and LL128, that a kernel polls their data. */
extern bool is_polled;
int net_init(void);
void net_finalize(void);
int net_devices(void);
int net_properties(int dev, properties_v12 *);
int net_fuse(int *dev, int count, const int *members);
int net_listen(void *handle, void **comm);
int net_connect(void *handle, void **comm);
int net_accept(void *listener, void **comm);
int net_reg_mr(void *comm, void *data, size_t len, int type, void **mr);
int net_reg_dmabuf(void *comm, void *data, size_t len, uint64_t offset, int fd, void **mr);
int net_dereg_mr(void *comm, void *mr);
int net_isend(void *comm, void *data, size_t len, int tag, void *mr, void **request);
int net_irecv(void *comm, int n, void **data, size_t *sizes, int *tags, void **mrs, void **request);
int net_iflush(void *comm, void *data, int len, void *mr, void **request);
int net_test(void *request, int *done, int *sizes);
int net_close_send(void *comm);
int net_close_recv(void *comm);
int net_close_listen(void *comm);

/* A connection to the next rank, and one from the rank before. */
typedef struct { void *send, *recv; } ring;
ring ring_open(void);
void ring_close(ring);
/* Dials and accepts in turn until both are done. */
ring meet(void *listener, void *handle);
buffer net_buffer(void *comm, size_t len);
void net_buffer_free(void *comm, buffer *);
/* Whether the device takes GPU memory by NIC alone, so that a send waits for its receive. */
bool sends_wait(void);
void *post_send(void *comm, const buffer *, size_t at, size_t len, int tag);
void *post_recv(void *comm, const buffer *, size_t at, size_t len, int tag);
/* Tests until the request is done or fails, and returns the result. */
int await_result(void *request, int *sizes);
/* The same for a request of one buffer that must succeed; returns its length. */
int await_length(void *request);
/* Every rank sends `len` bytes to the next and checks those from the one before. */
void pass_round(ring, size_t len, unsigned seed);

/* table_cases.c */
void use_a_virtual_device(void);

/* rma_versions.c: the loaded one-sided table, in the form of v14. */
const rma_v14 *rma_table(void);
#define RMA_TABLE rma_table()
/* What v17's connect is given. */
extern volatile uint32_t abort_flag;

/* rma.c */
typedef struct { void *context, *group, *contexts; } rma_job;
/* Sets the context and returns a listener, after which rma_connect joins the group. */
void *rma_listen(rma_job *, char handles[][HANDLE_BYTES]);
int rma_connect(rma_job *, void *listener, char handles[][HANDLE_BYTES]);
rma_job rma_open(int contexts);
void rma_close(rma_job);
buffer rma_register(rma_job, buffer);
buffer rma_window(rma_job, size_t len, memory_kind);
void rma_window_free(rma_job, buffer *);
typedef struct {
    int context, rank;
    const buffer *from, *to;
    size_t from_offset, to_offset, len;
    const buffer *signals;
    size_t signal_offset;
    uint64_t value;
    uint32_t op;
    bool is_weak;
} rma_operation;
/* A put, with a signal if it has `signals`. */
int rma_try_put(rma_job, rma_operation, void **request);
void *rma_put(rma_job, rma_operation);
void *rma_get(rma_job, rma_operation);
int rma_await(rma_job, void *request);
