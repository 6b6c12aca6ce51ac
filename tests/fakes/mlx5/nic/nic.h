/* The software NIC's objects. One lock covers them all. */
#pragma once

#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

struct region {
    struct ibv_mr verbs;
    uint64_t iova;
    unsigned access;
    struct region *next;
};

struct completions {
    struct ibv_cq verbs;
    struct mlx5dv_cq memory;
    __be32 record[2];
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
    uint32_t key;
    int segments; /* -1 when the payload is inline */
    struct mlx5_wqe_data_seg segment[MOST_SEGMENTS];
    uint8_t bytes[1024];
};

struct pair {
    struct ibv_qp verbs;
    struct mlx5dv_qp memory;
    __be32 record[2];
    uint64_t doorbell[2 * DOORBELL_HALF / 8];
    struct ibv_qp_cap capacity;
    int socket;
    uint32_t peer;
    /* Blocks rung in and consumed, and receives consumed. */
    uint16_t rung, consumed, received;
    struct request request;
    bool has_request, awaits_answer;
    struct pair *next;
};

extern pthread_mutex_t lock;
extern struct region *regions;
extern struct pair *pairs;

/* verbs.c */
void *translate(struct ibv_pd *domain, uint32_t key, uint64_t address, uint64_t len, unsigned access);

/* queues.c */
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
