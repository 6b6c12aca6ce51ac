/* The software NIC's objects. One lock covers them all. */
#pragma once

#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sanitizer.h"

#define PACKET 65536
#define MOST_SEGMENTS 16
#define DOORBELL_HALF 256

#define REQUIRE(rule, what) \
    do { \
        if (!(rule)) { \
            fprintf(stderr, "software NIC: %s (%s:%d)\n", what, __FILE__, __LINE__); \
            abort(); \
        } \
    } while (0)

/* How the NIC reaches memory. */
enum path { TO_HOST, TO_GPU, TO_GPU_DIRECTLY };

struct region {
    struct ibv_mr verbs;
    enum path path;
    bool is_on_amd;
    uint64_t iova;
    unsigned access;
    struct region *next;
};

struct thread_domain {
    struct ibv_td verbs;
    bool has_parent, has_pair;
};

struct domain {
    struct ibv_pd verbs;
    struct ibv_pd *protection;
    struct thread_domain *thread; /* Only in a parent domain */
};

/* Zeros make it a plain add. */
struct atomic {
    uint32_t width;
    bool swaps;
    uint64_t value, boundaries, compare, swap_mask, compare_mask;
};

struct completions {
    struct ibv_cq verbs;
    struct mlx5dv_cq memory;
    __be32 *record;
    uint64_t page[8];
    uint32_t written, events, armed_at;
    bool is_armed;
};

/* A send request, copied out of the ring. */
struct request {
    uint8_t opcode;
    bool wants_completion;
    uint16_t index;
    uint64_t address, len, done;
    struct atomic atomic;
    uint32_t key;
    int segments; /* -1 when the payload is inline */
    struct mlx5_wqe_data_seg segment[MOST_SEGMENTS];
    uint8_t bytes[1024];
};

struct pair {
    struct ibv_qp verbs;
    struct mlx5dv_qp memory;
    __be32 *record;
    uint64_t *doorbell;
    struct thread_domain *thread; /* Without one, other pairs may have the same doorbell. */
    struct ibv_qp_cap capacity;
    int socket;
    uint32_t peer;
    unsigned access;
    /* Blocks rung in and consumed, and receives consumed. */
    uint16_t rung, consumed, received;
    /* The blocks before this were rung in while a read was incomplete. */
    uint16_t behind_read;
    struct request request;
    bool has_request, awaits_answer;
    struct pair *next;
};

extern pthread_mutex_t lock;
extern struct region *regions;
extern struct pair *pairs;

/* verbs.c */
bool is_switched_on(const char *variable, bool usually);
int nic_of(struct ibv_context *context);
struct ibv_mr *add_region(struct ibv_pd *domain, void *address, size_t len, uint64_t iova, unsigned access, enum path path, bool is_on_amd);
/* The region that a key opens, if it has these rights to this range. */
struct region *find_region(struct ibv_pd *domain, uint32_t key, uint64_t address, uint64_t len, unsigned access);

/* domains.c */
void offer_domains(struct verbs_context *context);

/* atomics.c */
bool is_atomic(uint8_t opcode);
/* Reads the segments that follow the remote address, and returns their length. */
size_t parse_atomic(uint8_t opcode, uint8_t modifier, const uint8_t *at, struct atomic *atomic);
void apply_atomic(struct region *region, uint64_t address, const struct atomic *atomic, void *reply);

/* Whether a request's answer carries data. */
static inline bool fetches(uint8_t opcode) { return opcode == MLX5_OPCODE_RDMA_READ || is_atomic(opcode); }

/* bus.c: `address` is as the region's keys count. */
void load(struct region *region, uint64_t address, void *bytes, size_t len);
void store(struct region *region, uint64_t address, const void *bytes, size_t len);
/* A word as this NIC last wrote it, even if that write is still on the bus. */
uint64_t load_latest(struct region *region, uint64_t address, size_t width);
char *place(struct region *region, uint64_t address);
void forget_writes(struct region *region);

/* queues.c */
extern bool is_paused;
void watch_doorbells(struct pair *pair);
bool fetch_request(struct pair *pair);
void complete_request(struct pair *pair, uint8_t syndrome);
bool has_receive(struct pair *pair);
uint8_t complete_receive(struct pair *pair, const void *message, uint32_t len);
void flush(struct pair *pair);

/* wire.c */
int open_socket(uint32_t *number);
void start_nic(void);
void stop_nic(void);
void forget_nic(void);
