// A stand-in libfabric.so.1 for one process. It delivers messages, applies writes and reports
// completions in random order, is often busy, and aborts when its caller breaks a rule of the
// modes that it demands. SIMULATED_FABRIC names a row of `profiles`.
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #rule), abort()))
#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define LOCKED int guard __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

enum { INJECT = 64, MAX_MESSAGE = 100000, MOST = 4096, NICS = 2 };
enum { BASIC = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };
static const uint64_t DMABUF = 1ULL << 40;

static const struct profile {
    const char *name, *provider;
    int minor, mr_mode;
    bool emulates_rma, caches_keys;
} profiles[] = {
    {"efa", "efa", 20, BASIC | FI_MR_HMEM},
    {"offsets", "efa", 20, 0},
    {"emulated", "efa", 20, BASIC, .emulates_rma = true},
    {"cached", "efa", 20, BASIC, .caches_keys = true},
    {"bound", "cxi", 20, FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ENDPOINT},
    {"unregistered", "opx", 20, 0},
    {"old", "efa", 9, BASIC},
}, *profile;

struct memory {
    struct fid_mr fid;
    struct fid_domain *domain;
    struct endpoint *bound;
    char *address, *reached_at;  // These differ for a GPU.
    size_t len;
    uint64_t access;
    bool enabled;
};

// Each is on one list: sent, posted, or complete. One of kind HELD is a write to a GPU that has
// been acknowledged, but lands only when a read follows it.
struct operation {
    struct operation *next;
    enum { SEND, RECEIVE, WRITE, READ, HELD } kind;
    uint64_t peer, tag, address, key;
    char *bytes;
    size_t len;
    struct fi_context2 *context;  // NULL: `bytes` is a copy, and nothing is reported.
    int error;
};

struct queue {
    struct fid_cq fid;
    struct endpoint *endpoint;
};

struct endpoint {
    struct fid_ep fid;
    struct fid_domain *domain;
    uint64_t name;
    int bound_memories;
    struct operation *sent, *posted, *complete, *failed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct endpoint *endpoints[MOST];
static struct memory *memories[MOST];
static uint64_t names;
static unsigned seed = 1;

static void unlock(int *guard) { pthread_mutex_unlock(&lock); }
static bool one_in(int n) { return rand_r(&seed) % n == 0; }
static bool needs(int mode) { return profile->mr_mode & mode; }
static void push(struct operation **list, struct operation *op) { op->next = *list, *list = op; }

static struct operation *take(struct operation **at) {
    struct operation *op = *at;
    *at = op->next;
    return op;
}

static void discard(struct operation *op) {
    if (!op->context) free(op->bytes);
    free(op);
}

static int close_object(struct fid *fid) {
    LOCKED;
    if (fid->fclass == FI_CLASS_EP) {
        struct endpoint *ep = (void *)fid;
        if (ep->bound_memories) return -FI_EBUSY;
        struct operation *lists[] = {ep->sent, ep->posted, ep->complete, ep->failed};
        for (int i = 0; i < 4; i++)
            while (lists[i]) discard(take(&lists[i]));
        endpoints[ep->name % MOST] = NULL;
    }
    for (int i = 0; fid->fclass == FI_CLASS_MR && i < MOST; i++) {
        if (memories[i] != (void *)fid) continue;
        if (memories[i]->bound) memories[i]->bound->bound_memories--;
        memories[i] = NULL;
    }
    free(fid);
    return 0;
}

static int bind_object(struct fid *fid, struct fid *other, uint64_t flags) {
    if (other->fclass == FI_CLASS_CQ) ((struct queue *)other)->endpoint = (void *)fid;
    if (fid->fclass == FI_CLASS_MR) (((struct memory *)fid)->bound = (void *)other)->bound_memories++;
    return 0;
}

static int control(struct fid *fid, int command, void *argument) {
    if (fid->fclass == FI_CLASS_MR) ((struct memory *)fid)->enabled = true;
    return command == FI_ENABLE ? 0 : -FI_ENOSYS;
}

static void *object(size_t size, int class) {
    static struct fi_ops calls = {.close = close_object, .bind = bind_object, .control = control};
    struct fid *fid = calloc(1, size);
    fid->fclass = class, fid->ops = &calls;
    return fid;
}

static void *gpu_function(const char *name) {
    return dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
}

static int register_memory(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags,
                           struct fid_mr **out) {
    LOCKED;
    char *address = attr->mr_iov->iov_base, *reached_at = address;
    size_t len = attr->mr_iov->iov_len;
    if (flags & DMABUF) {
        const struct { int fd; uint64_t offset; size_t len; char *base; } *buffer = (void *)attr->mr_iov;
        char *(*reach)(int, uint64_t, size_t) = gpu_function("test_gpu_dma_by_descriptor");
        address = buffer->base + buffer->offset, len = buffer->len;
        reached_at = reach(buffer->fd, buffer->offset, len);
    } else if (attr->iface == FI_HMEM_CUDA) {
        reached_at = ((char *(*)(char *, size_t))gpu_function("test_gpu_dma_by_address"))(address, len);
    }
    if (!reached_at) return -FI_EFAULT;
    struct memory *mr = object(sizeof *mr, FI_CLASS_MR);
    mr->domain = (void *)domain, mr->address = address, mr->reached_at = reached_at, mr->len = len;
    mr->access = attr->access, mr->enabled = !needs(FI_MR_ENDPOINT), mr->fid.mem_desc = mr;
    int slot = 0;
    while (memories[slot]) REQUIRE(++slot < MOST);
    memories[slot] = mr;
    // As on a NIC, a closed key soon comes back.
    static unsigned char uses[MOST];
    mr->fid.key = needs(FI_MR_PROV_KEY) ? slot << 2 | uses[slot]++ % 4 : attr->requested_key;
    if (profile->caches_keys) mr->fid.key = (uintptr_t)address;
    *out = &mr->fid;
    return 0;
}

// Checks a key as the owner's NIC would, and moves the bytes. True: they are held back.
static bool access_remote(struct endpoint *owner, struct operation *op) {
    for (int i = 0; i < MOST; i++) {
        struct memory *mr = memories[i];
        if (!mr || mr->domain != owner->domain || mr->fid.key != op->key) continue;
        uint64_t offset = op->address - (needs(FI_MR_VIRT_ADDR) ? (uintptr_t)mr->address : 0);
        uint64_t right = op->kind == READ ? FI_REMOTE_READ : FI_REMOTE_WRITE;
        if (offset > mr->len || op->len > mr->len - offset || !(mr->access & right)) break;
        if (op->kind == WRITE && mr->reached_at != mr->address) return true;
        char *remote = mr->reached_at + offset;
        memcpy(op->kind == READ ? op->bytes : remote, op->kind == READ ? remote : op->bytes, op->len);
        return false;
    }
    op->error = FI_EACCES;
    return false;
}

static struct operation *copy_of(struct operation op) {
    op.bytes = memcpy(malloc(op.len), op.bytes, op.len), op.context = NULL;
    return memcpy(malloc(sizeof op), &op, sizeof op);
}

static bool deliver(struct endpoint *to, struct operation *op) {
    if (op->kind == SEND) {
        struct operation **at = &to->posted;
        while (*at && ((*at)->kind != RECEIVE || (*at)->tag != op->tag)) at = &(*at)->next;
        if (!*at) return false;
        struct operation *receive = take(at);
        REQUIRE(op->len <= receive->len);
        memcpy(receive->bytes, op->bytes, receive->len = op->len);
        push(&to->complete, receive);
        return true;
    }
    for (struct operation **at = &to->posted; op->kind == READ && *at;) {
        if ((*at)->kind != HELD) at = &(*at)->next;
        else access_remote(to, *at), discard(take(at));
    }
    if (access_remote(to, op)) push(&to->posted, copy_of(*op)), to->posted->kind = HELD;
    return true;
}

static ssize_t read_queue(struct fid_cq *queue, void *entries, size_t most) {
    LOCKED;
    struct endpoint *ep = ((struct queue *)queue)->endpoint;
    for (struct operation **at = &ep->sent; *at;) {
        struct endpoint *to = endpoints[(*at)->peer % MOST];
        if (!to || to->name != (*at)->peer) (*at)->error = FI_ECONNRESET;
        // Writes lag far behind, so that messages overtake them.
        if (!(*at)->error && !(one_in((*at)->kind == SEND ? 3 : 12) && deliver(to, *at))) {
            at = &(*at)->next;
        } else if ((*at)->context) {
            struct operation *op = take(at);
            push(op->error ? &ep->failed : &ep->complete, op);
        } else {
            discard(take(at));
        }
    }
    size_t count = 0;
    for (struct operation **at = &ep->complete; *at && count < most;) {
        if (!one_in(2)) {
            at = &(*at)->next;
            continue;
        }
        struct operation *op = take(at);
        REQUIRE(op->context->internal[7] == op);
        ((struct fi_cq_msg_entry *)entries)[count++] = (struct fi_cq_msg_entry){op->context, 0, op->len};
        discard(op);
    }
    return count ? (ssize_t)count : ep->failed ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry, uint64_t flags) {
    LOCKED;
    struct operation *op = take(&((struct queue *)queue)->endpoint->failed);
    entry->op_context = op->context, entry->err = op->error;
    discard(op);
    return 1;
}

static ssize_t start(struct fid_ep *fid, struct operation op, const struct iovec *iov, void **desc) {
    static const uint64_t rights[] = {FI_SEND, FI_RECV, FI_WRITE, FI_READ};
    LOCKED;
    struct endpoint *ep = (void *)fid;
    op.bytes = iov->iov_base, op.len = iov->iov_len;
    REQUIRE(op.len <= (op.context ? MAX_MESSAGE : INJECT));
    REQUIRE(op.tag >> 48 == 0);
    if (op.context && needs(FI_MR_LOCAL)) {
        struct memory *mr = *desc;
        REQUIRE(mr && mr->enabled && mr->domain == ep->domain && mr->access & rights[op.kind]);
        REQUIRE(!needs(FI_MR_ENDPOINT) || mr->bound == ep);
        REQUIRE(op.bytes >= mr->address && op.bytes + op.len <= mr->address + mr->len);
        op.bytes = mr->reached_at + (op.bytes - mr->address);
    }
    if (one_in(5)) return -FI_EAGAIN;
    struct operation *kept = op.context ? memcpy(malloc(sizeof op), &op, sizeof op) : copy_of(op);
    if (op.context) memset(op.context, 0, sizeof *op.context), op.context->internal[7] = kept;
    push(op.kind == RECEIVE ? &ep->posted : &ep->sent, kept);
    return 0;
}

static ssize_t send_tagged(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) {
    return start(ep, (struct operation){0, SEND, m->addr, m->tag, .context = m->context}, m->msg_iov, m->desc);
}

static ssize_t receive_tagged(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) {
    return start(ep, (struct operation){0, RECEIVE, 0, m->tag, .context = m->context}, m->msg_iov, m->desc);
}

static ssize_t inject(struct fid_ep *ep, const void *bytes, size_t len, fi_addr_t peer, uint64_t tag) {
    return start(ep, (struct operation){0, SEND, peer, tag}, &(struct iovec){(void *)bytes, len}, NULL);
}

static ssize_t start_rma(struct fid_ep *ep, const struct fi_msg_rma *m, int kind) {
    REQUIRE(!profile->emulates_rma && !profile->caches_keys && !needs(FI_MR_ENDPOINT));
    struct operation op = {0, kind, m->addr, 0, m->rma_iov->addr, m->rma_iov->key, .context = m->context};
    return start(ep, op, m->msg_iov, m->desc);
}

static ssize_t write_rma(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    REQUIRE(flags & FI_DELIVERY_COMPLETE);
    return start_rma(ep, m, WRITE);
}

static ssize_t read_rma(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    return start_rma(ep, m, READ);
}

static int get_name(fid_t fid, void *name, size_t *len) {
    memcpy(name, &((struct endpoint *)fid)->name, *len = 8);
    return 0;
}

static int get_option(fid_t fid, int level, int option, void *value, size_t *len) {
    *(bool *)value = profile->emulates_rma;
    return 0;
}

static int set_option(fid_t fid, int level, int option, const void *value, size_t len) { return 0; }

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
    static struct fi_ops_ep options = {.getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm cm = {.getname = get_name};
    static struct fi_ops_tagged tagged = {.sendmsg = send_tagged, .recvmsg = receive_tagged, .inject = inject};
    static struct fi_ops_rma rma = {.writemsg = write_rma, .readmsg = read_rma};
    LOCKED;
    struct endpoint *ep = object(sizeof *ep, FI_CLASS_EP);
    while (endpoints[++names % MOST]) {}
    ep->fid.ops = &options, ep->fid.cm = &cm, ep->fid.tagged = &tagged, ep->fid.rma = &rma;
    ep->domain = domain, ep->name = names, endpoints[names % MOST] = ep;
    *out = &ep->fid;
    return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    static struct fi_ops_cq calls = {.read = read_queue, .readerr = read_error};
    REQUIRE(attr->format == FI_CQ_FORMAT_MSG);
    if (attr->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    (*out = object(sizeof(struct queue), FI_CLASS_CQ))->ops = &calls;
    return 0;
}

static int insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *out, uint64_t flags, void *context) {
    memcpy(out, name, 8);
    return 1;
}

static int open_peers(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context) {
    static struct fi_ops_av calls = {.insert = insert};
    (*out = object(sizeof **out, FI_CLASS_AV))->ops = &calls;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    static struct fi_ops_domain calls = {.av_open = open_peers, .cq_open = open_queue, .endpoint = open_endpoint};
    static struct fi_ops_mr mr = {.regattr = register_memory};
    *out = object(sizeof **out, FI_CLASS_DOMAIN);
    (*out)->ops = &calls, (*out)->mr = &mr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops_fabric calls = {.domain = open_domain};
    (*out = object(sizeof **out, FI_CLASS_FABRIC))->ops = &calls;
    return 0;
}

struct whole_info {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
};

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    struct whole_info *copy = NEW(struct whole_info);
    if (info) *copy = *(struct whole_info *)info;
    if (info) copy->fabric.prov_name = strdup(copy->fabric.prov_name);
    copy->info.next = NULL, copy->info.tx_attr = &copy->tx, copy->info.rx_attr = &copy->rx;
    copy->info.ep_attr = &copy->ep, copy->info.domain_attr = &copy->domain;
    copy->info.fabric_attr = &copy->fabric;
    return &copy->info;
}

void fi_freeinfo(struct fi_info *info) {
    if (info->next) fi_freeinfo(info->next);
    free(info->fabric_attr->prov_name), free(info);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    static char *domains[NICS] = {"simulated0-rdm", "simulated1-rdm"};
    if (profile->mr_mode & ~hints->domain_attr->mr_mode || !(hints->mode & FI_CONTEXT2)) return -FI_ENODATA;
    if (hints->caps & FI_HMEM && !needs(FI_MR_HMEM)) return -FI_ENODATA;
    for (int nic = 0; nic < NICS; nic++) {
        struct fi_info *info = *out = fi_dupinfo(NULL);
        info->caps = hints->caps, info->mode = FI_CONTEXT2, info->addr_format = FI_ADDR_EFA;
        info->tx_attr->inject_size = INJECT, info->ep_attr->max_msg_size = MAX_MESSAGE;
        info->domain_attr->name = domains[nic], info->domain_attr->mr_mode = profile->mr_mode;
        info->fabric_attr->prov_name = strdup(profile->provider);
        out = &info->next;
    }
    return 0;
}

uint32_t fi_version(void) {
    for (profile = profiles; strcmp(profile->name, getenv("SIMULATED_FABRIC")); profile++)
        REQUIRE(profile + 1 < profiles + sizeof profiles / sizeof *profiles);
    return FI_VERSION(1, profile->minor);
}

const char *fi_strerror(int code) { return strerror(code); }
