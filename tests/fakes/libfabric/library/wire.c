// Posting operations, and carrying them out in random order.
#include "model.h"

// The NICs' own codes. [efa_errno.h, enum c_return_code]
enum { EFA_BAD_ADDRESS = 7, EFA_BAD_QUEUE_PAIR = 9, CXI_ENTRY_NOT_FOUND = 18 };

bool one_in(int n) {
    static unsigned seed = 1;
    return rand_r(&seed) % n == 0;
}

void discard(struct operation *op) {
    if (!op->context) free(op->bytes);
    free(op);
}

static struct operation *copy_of(struct operation op) {
    op.bytes = memcpy(malloc(op.len), op.bytes, op.len), op.context = NULL;
    return memcpy(malloc(sizeof op), &op, sizeof op);
}

void drain_bus(struct nic *nic) {
    struct operation *oldest_first = NULL;
    while (nic->on_the_bus) push(&oldest_first, take(&nic->on_the_bus));
    while (oldest_first) {
        memcpy(oldest_first->destination, oldest_first->bytes, oldest_first->len);
        discard(take(&oldest_first));
    }
}

static void store(struct nic *nic, char *to, bool is_on_gpu, char *from, size_t len) {
    if (!is_on_gpu) memcpy(to, from, len);
    else push(&nic->on_the_bus, copy_of((struct operation){.bytes = from, .destination = to, .len = len}));
}

// Takes the first of `list` that matches `op`. One of the two is a receive.
static struct operation *match(struct operation **list, struct operation *op) {
    for (struct operation **at = list; *at; at = &(*at)->next) {
        bool is_any = op->peer == FI_ADDR_UNSPEC || (*at)->peer == FI_ADDR_UNSPEC;
        if ((*at)->tag == op->tag && (is_any || (*at)->peer == op->peer)) return take(at);
    }
    return NULL;
}

static void fill(struct endpoint *ep, struct operation *receive, struct operation *message) {
    REQUIRE(message->len <= receive->len);
    memcpy(receive->bytes, message->bytes, receive->len = message->len);
    complete(ep, receive), discard(message);
}

static void deliver(struct endpoint *from, struct endpoint *to, struct operation *op) {
    if (op->kind == SEND) {
        struct operation *message = copy_of(*op);
        message->peer = from->name;
        struct operation *receive = match(&to->posted, message);
        receive ? fill(to, receive, message) : push(&to->unexpected, message);
        return;
    }
    char *remote;
    struct memory *mr = check_key(to, op, &remote);
    if (!mr) {
        // [to_fi_errno, proverr2errno]
        op->error = is_efa() ? FI_EINVAL : FI_EIO;
        op->provider_error = is_efa() ? EFA_BAD_ADDRESS : CXI_ENTRY_NOT_FOUND;
        return;
    }
    bool is_on_gpu = mr->reached_at != mr->address;
    // The library would copy these itself, and go on after the key is closed. [efa_rdm_mr_reg_impl]
    REQUIRE(!(profile->lacks_gpudirect && (is_on_gpu || op->is_on_gpu)));
    if (op->kind == READ ? is_on_gpu : op->is_on_gpu) drain_bus((op->kind == READ ? to : from)->domain->nic);
    if (op->kind == READ) store(from->domain->nic, op->bytes, op->is_on_gpu, remote, op->len);
    else store(to->domain->nic, remote, is_on_gpu, op->bytes, op->len);
}

bool progress(struct endpoint *ep) {
    struct nic *nic = ep->domain->nic;
    bool can_move = false, is_in_vain = false;
    for (struct operation **at = &ep->sent; *at;) {
        struct endpoint *to = endpoints[(*at)->peer % MOST];
        bool is_gone = !to || to->name != (*at)->peer;
        bool is_silent = to != ep && nic_of_name[(*at)->peer % MOST]->knobs[IS_SILENT];
        can_move |= !is_silent, is_in_vain |= is_silent;
        // Writes lag far behind, so that messages overtake them.
        if (is_silent || !one_in((*at)->kind == SEND ? 3 : 12)) {
            at = &(*at)->next;
            continue;
        }
        struct operation *op = take(at);
        if (is_gone) op->error = FI_ENOTCONN, op->provider_error = EFA_BAD_QUEUE_PAIR;
        else deliver(ep, to, op);
        ep->in_flight--, nic->counts[IN_FLIGHT]--;
        op->context ? complete(ep, op) : discard(op);
    }
    nic->counts[TURNS_IN_VAIN] += is_in_vain;
    return can_move;
}

// Checks the local memory, and finds where the NIC reaches it.
static void locate(struct endpoint *ep, struct operation *op, struct memory *mr) {
    static const uint64_t rights[] = {FI_SEND, FI_RECV, FI_WRITE, FI_READ};
    REQUIRE(mr && mr->domain == ep->domain && mr->access & rights[op->kind]);
    // Slingshot finds local memory by its address, so any registration will do. [cxip_rma_emit_dma]
    REQUIRE(!needs(FI_MR_LOCAL) || (mr->enabled && (!needs(FI_MR_ENDPOINT) || mr->bound == ep)));
    REQUIRE(op->bytes >= mr->address && op->bytes + op->len <= mr->address + mr->len);
    op->bytes = mr->reached_at + (op->bytes - mr->address), op->is_on_gpu = mr->reached_at != mr->address;
    // [efa_rdm_attempt_to_sync_memops_iov]
    if (ep->may_call_driver && mr->needs_driver_call)
        ep->domain->nic->counts[DRIVER_CALLS]++, mr->needs_driver_call = false;
}

static ssize_t start(struct fid_ep *fid, struct operation op, const struct iovec *iov, void **desc, uint64_t flags) {
    LOCKED;
    struct endpoint *ep = (void *)fid;
    struct nic *nic = ep->domain->nic;
    enter(ep->domain);
    op.bytes = iov->iov_base, op.len = iov->iov_len;
    REQUIRE(op.len <= (op.context ? MAX_MESSAGE : INJECT));
    REQUIRE(op.tag >> 48 == 0);
    if (op.context && (needs(FI_MR_LOCAL) || *desc)) locate(ep, &op, *desc);
    // A refusal rings no doorbell. [efa_rdm_ope_post_remote_write]
    if (one_in(5) || (op.kind != RECEIVE && ep->in_flight == ep->send_queue)) return -FI_EAGAIN;
    if (op.kind == WRITE && ep->staged && nic->knobs[IS_BUSY_AFTER_MORE]) return -FI_EAGAIN;
    struct operation *kept = op.context ? memcpy(malloc(sizeof op), &op, sizeof op) : copy_of(op);
    if (op.context) memset(op.context, 0, sizeof *op.context), op.context->internal[7] = kept;
    if (op.kind == RECEIVE) {
        struct operation *message = match(&ep->unexpected, kept);
        message ? fill(ep, kept, message) : push(&ep->posted, kept);
        return 0;
    }
    ep->in_flight++, nic->counts[IN_FLIGHT]++, nic->counts[TRANSFERS] += op.kind != SEND;
    push(&ep->staged, kept);
    // A read always rings. [efa_rdm_pke_read, efa_ibv_post_write]
    if (flags & FI_MORE && op.kind != READ) return 0;
    while (ep->staged) push(&ep->sent, take(&ep->staged));
    nic->counts[DOORBELLS]++;
    return 0;
}

static ssize_t send_tagged(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) {
    return start(ep, (struct operation){0, SEND, m->addr, m->tag, .context = m->context}, m->msg_iov, m->desc, flags);
}

static ssize_t receive_tagged(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) {
    uint64_t from = ((struct endpoint *)ep)->caps & FI_DIRECTED_RECV ? m->addr : FI_ADDR_UNSPEC;
    return start(ep, (struct operation){0, RECEIVE, from, m->tag, .context = m->context}, m->msg_iov, m->desc, flags);
}

static ssize_t inject(struct fid_ep *ep, const void *bytes, size_t len, fi_addr_t peer, uint64_t tag) {
    return start(ep, (struct operation){0, SEND, peer, tag}, &(struct iovec){(void *)bytes, len}, NULL, 0);
}

static ssize_t start_rma(struct fid_ep *ep, const struct fi_msg_rma *m, int kind, uint64_t flags) {
    REQUIRE(((struct endpoint *)ep)->caps & FI_RMA && !profile->emulates_rma && !profile->caches_keys);
    struct operation op = {0, kind, m->addr, 0, m->rma_iov->addr, m->rma_iov->key, .context = m->context};
    return start(ep, op, m->msg_iov, m->desc, flags);
}

static ssize_t write_rma(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    REQUIRE(flags & FI_DELIVERY_COMPLETE);
    return start_rma(ep, m, WRITE, flags);
}

static ssize_t read_rma(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    return start_rma(ep, m, READ, flags);
}

struct fi_ops_tagged tagged_calls = {.sendmsg = send_tagged, .recvmsg = receive_tagged, .inject = inject};
struct fi_ops_rma rma_calls = {.writemsg = write_rma, .readmsg = read_rma};
