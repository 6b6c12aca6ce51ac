// Opening, binding and closing: fabrics, domains, address vectors and endpoints.
#include <unistd.h>

#include "model.h"

// Newer than the headers may be.
enum { CUDA_API_PERMITTED = 10, SHARED_MEMORY_PERMITTED = 11, EFA_WRITE_IN_ORDER = 6 - (0xefa << 16) };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
struct endpoint *endpoints[MOST];
struct nic *nic_of_name[MOST];
struct nic nics[MOST_NICS] = {
    [0 ... MOST_NICS - 1] = {.knobs = {[PAGE_BUDGET] = 24 << 20, [MOST_ENDPOINTS] = 768}},
};

uint64_t simulated_count(int nic, enum count what) {
    LOCKED;
    return nics[nic].counts[what];
}

void simulated_set(int nic, enum knob what, uint64_t value) {
    LOCKED;
    nics[nic].knobs[what] = value;
    pthread_cond_broadcast(&changed);
}

void enter(struct domain *domain) {
    while (domain->is_locked) pthread_cond_wait(&changed, &lock);
}

// Before 2.5, a close waits for all that was sent, under the domain's lock. [efa_rdm_ep_wait_send]
static void wait_for_sends(struct endpoint *ep) {
    REQUIRE(!ep->staged);
    ep->domain->is_locked = true;
    while (ep->sent)
        if (!progress(ep)) pthread_cond_wait(&changed, &lock);
    ep->domain->is_locked = false;
    pthread_cond_broadcast(&changed);
}

static int close_endpoint(struct endpoint *ep) {
    struct nic *nic = ep->domain->nic;
    if (ep->bound_memories) return -FI_EBUSY;
    enter(ep->domain);
    if (is_efa() && is_before(2, 5)) wait_for_sends(ep);
    // Slingshot's close soon gives up, and nothing then stops a read. [txc_cleanup]
    for (struct operation *op = ep->sent; op; op = op->next) REQUIRE(is_efa() || op->kind != READ);
    drain_bus(nic);
    struct operation *lists[] = {ep->staged, ep->sent, ep->posted, ep->unexpected, ep->complete, ep->failed};
    for (int i = 0; i < 6; i++)
        while (lists[i]) discard(take(&lists[i]));
    nic->counts[IN_FLIGHT] -= ep->in_flight, nic->counts[PACKETS] -= ep->packets;
    nic->endpoints -= ep->enabled;
    endpoints[ep->name % MOST] = NULL;
    return 0;
}

static int close_object(struct fid *fid) {
    LOCKED;
    int code = fid->fclass == FI_CLASS_EP ? close_endpoint((void *)fid) : 0;
    if (fid->fclass == FI_CLASS_MR) forget_memory((void *)fid);
    if (fid->fclass == FI_CLASS_CQ) close(((struct queue *)fid)->descriptor);
    if (code == 0) free(fid);
    return code;
}

static int bind_object(struct fid *fid, struct fid *other, uint64_t flags) {
    LOCKED;
    if (other->fclass == FI_CLASS_CQ) {
        ((struct queue *)other)->endpoint = (void *)fid;
        ((struct endpoint *)fid)->queue = (void *)other;
    }
    if (fid->fclass != FI_CLASS_MR) return 0;
    // Memory belongs to one endpoint, which is enabled. [cxip_mr_bind]
    struct memory *mr = (void *)fid;
    if (mr->bound || mr->enabled || !((struct endpoint *)other)->enabled) return -FI_EINVAL;
    (mr->bound = (void *)other)->bound_memories++;
    return 0;
}

static int control(struct fid *fid, int command, void *argument) {
    LOCKED;
    if (command == FI_GETWAIT) return (*(int *)argument = ((struct queue *)fid)->descriptor) < 0 ? -FI_ENODATA : 0;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    if (fid->fclass == FI_CLASS_MR) return ((struct memory *)fid)->enabled = true, 0;
    // Each endpoint is a queue pair, and a NIC has few. [efa_base_ep_create_and_enable_qp]
    struct endpoint *ep = (void *)fid;
    struct nic *nic = ep->domain->nic;
    if (nic->endpoints >= nic->knobs[MOST_ENDPOINTS]) return -FI_ENOMEM;
    nic->endpoints++, ep->enabled = true;
    return 0;
}

void *object(size_t size, int class) {
    static struct fi_ops calls = {.close = close_object, .bind = bind_object, .control = control};
    struct fid *fid = calloc(1, size);
    fid->fclass = class, fid->ops = &calls;
    return fid;
}

static int get_name(fid_t fid, void *name, size_t *len) {
    memcpy(name, &((struct endpoint *)fid)->name, *len = 8);
    return 0;
}

static int get_option(fid_t fid, int level, int option, void *value, size_t *len) {
    *(bool *)value = profile->emulates_rma;
    return 0;
}

// [efa_rdm_ep_setopt]
static int set_option(fid_t fid, int level, int option, const void *value, size_t len) {
    struct endpoint *ep = (void *)fid;
    REQUIRE(len == sizeof(bool) && !ep->enabled);
    switch (option) {
    case CUDA_API_PERMITTED:
        if (!needs(FI_MR_HMEM)) return -FI_EINVAL;
        if (profile->lacks_gpudirect) return -FI_EOPNOTSUPP;
        ep->may_call_driver = *(bool *)value;
        return 0;
    case EFA_WRITE_IN_ORDER: return profile->splits_lines ? -FI_EOPNOTSUPP : 0;
    case SHARED_MEMORY_PERMITTED: return 0;
    default: return -FI_ENOPROTOOPT;
    }
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
    static struct fi_ops_ep options = {.getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm cm = {.getname = get_name};
    static uint64_t names;
    LOCKED;
    if (info->tx_attr->size > SEND_QUEUE || info->rx_attr->size > RECEIVE_QUEUE) return -FI_EINVAL;
    struct endpoint *ep = object(sizeof *ep, FI_CLASS_EP);
    while (endpoints[++names % MOST]) {}
    ep->fid.ops = &options, ep->fid.cm = &cm, ep->fid.tagged = &tagged_calls, ep->fid.rma = &rma_calls;
    ep->domain = (void *)domain, ep->name = names, endpoints[names % MOST] = ep;
    nic_of_name[names % MOST] = ep->domain->nic;
    ep->caps = info->caps, ep->may_call_driver = true, ep->send_queue = info->tx_attr->size;
    // A packet for each entry of both queues. [efa_rdm_ep_create_buffer_pools]
    ep->domain->nic->counts[PACKETS] += ep->packets = info->tx_attr->size + info->rx_attr->size;
    *out = &ep->fid;
    return 0;
}

static int insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *out, uint64_t flags, void *context) {
    LOCKED;
    memcpy(out, name, 8);
    // Another process's endpoint is out of reach.
    if (!nic_of_name[*out % MOST]) return 0;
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
    struct domain *domain = object(sizeof *domain, FI_CLASS_DOMAIN);
    domain->fid.ops = &calls, domain->fid.mr = &mr;
    domain->nic = &nics[atoi(strpbrk(info->domain_attr->name, "01234567"))];
    domain->has_shm = info->caps & FI_LOCAL_COMM;  // [efa_shm_info_create]
    *out = &domain->fid;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops_fabric calls = {.domain = open_domain, .trywait = try_wait};
    (*out = object(sizeof **out, FI_CLASS_FABRIC))->ops = &calls;
    return 0;
}
