// What the parts of the simulated library share. Names in brackets are the functions of libfabric
// whose rules a part follows.
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #rule), abort()))
#define LOCKED int guard __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

enum { INJECT = 64, MAX_MESSAGE = 100000, MOST = 4096, MOST_NICS = 8 };
enum { SEND_QUEUE = 4096, RECEIVE_QUEUE = 8192 };

enum count { REGIONS, HELD_REGISTRATIONS, TRANSFERS, DOORBELLS, IN_FLIGHT, PACKETS, DRIVER_CALLS, TURNS_IN_VAIN, COUNTS };
enum knob { HOLDS_REGISTRATIONS, PAGE_BUDGET, MOST_ENDPOINTS, IS_SILENT, IS_BUSY_AFTER_MORE, KNOBS };

extern const struct profile {
    const char *name, *provider;
    int major, minor, mr_mode;
    bool emulates_rma, caches_keys, lacks_gpudirect, splits_lines;
} *profile;

struct nic {
    uint64_t counts[COUNTS], knobs[KNOBS], pages, endpoints;
    // Bytes for a GPU that the NIC has acknowledged. They land when it next reads from a GPU.
    struct operation *on_the_bus;
};

struct domain {
    struct fid_domain fid;
    struct nic *nic;
    bool has_shm;
    // An endpoint is closing, and holds the lock that all of the domain's endpoints need.
    bool is_locked;
};

struct memory {
    struct fid_mr fid;
    struct domain *domain;
    struct endpoint *bound;
    char *address, *reached_at;  // These differ for a GPU.
    size_t len;
    uint64_t access;
    bool enabled, needs_driver_call;
};

struct operation {
    struct operation *next;
    enum { SEND, RECEIVE, WRITE, READ } kind;
    uint64_t peer, tag, address, key;
    char *bytes, *destination;
    size_t len;
    struct fi_context2 *context;  // NULL: `bytes` is a copy, and nothing is reported.
    bool is_on_gpu;
    int error, provider_error;
};

struct queue {
    struct fid_cq fid;
    struct endpoint *endpoint;
    int descriptor;  // Or -1.
    bool is_armed;
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    struct queue *queue;
    uint64_t name, caps;
    size_t send_queue, packets, in_flight, bound_memories;
    bool enabled, may_call_driver;
    // Each operation is on one list. Those that are `staged` wait for a doorbell.
    struct operation *staged, *sent, *posted, *unexpected, *complete, *failed;
};

extern pthread_mutex_t lock;
extern pthread_cond_t changed;
extern struct nic nics[MOST_NICS];
// Both by name. The second is kept when the endpoint closes.
extern struct endpoint *endpoints[MOST];
extern struct nic *nic_of_name[MOST];

static inline void unlock(int *guard) { pthread_mutex_unlock(&lock); }
static inline bool needs(int mode) { return profile->mr_mode & mode; }
static inline bool is_efa(void) { return !strcmp(profile->provider, "efa"); }
static inline bool is_before(int major, int minor) {
    return FI_VERSION(profile->major, profile->minor) < FI_VERSION(major, minor);
}
static inline void push(struct operation **list, struct operation *op) { op->next = *list, *list = op; }
static inline struct operation *take(struct operation **at) {
    struct operation *op = *at;
    *at = op->next;
    return op;
}

// objects.c
void *object(size_t size, int class);
// Waits for the domain's lock.
void enter(struct domain *domain);
uint64_t simulated_count(int nic, enum count what);
void simulated_set(int nic, enum knob what, uint64_t value);

// memory.c
int register_memory(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out);
void forget_memory(struct memory *mr);
// The registration that lets `op` in, if `owner`'s NIC has one, and where its bytes are.
struct memory *check_key(struct endpoint *owner, struct operation *op, char **bytes);

// queue.c
int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);
int try_wait(struct fid_fabric *fabric, struct fid **queues, int count);
void complete(struct endpoint *ep, struct operation *op);

// wire.c
extern struct fi_ops_tagged tagged_calls;
extern struct fi_ops_rma rma_calls;
bool one_in(int n);
void discard(struct operation *op);
// Moves some of what the endpoint has sent. False if there was nothing that could move.
bool progress(struct endpoint *ep);
void drain_bus(struct nic *nic);
