// Completion queues, and waiting for them.
#include <sys/eventfd.h>

#include "model.h"

void complete(struct endpoint *ep, struct operation *op) {
    push(op->error ? &ep->failed : &ep->complete, op);
    if (ep->queue->is_armed) eventfd_write(ep->queue->descriptor, 1);
    ep->queue->is_armed = false;
}

static ssize_t read_queue(struct fid_cq *queue, void *entries, size_t most) {
    LOCKED;
    struct endpoint *ep = ((struct queue *)queue)->endpoint;
    enter(ep->domain);
    progress(ep);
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
    entry->op_context = op->context, entry->err = op->error, entry->prov_errno = op->provider_error;
    discard(op);
    return 1;
}

static const char *describe(struct fid_cq *queue, int code, const void *data, char *buffer, size_t len) {
    snprintf(buffer, len, "status %d", code);
    return buffer;
}

// Only a read that blocks takes the NIC's event and asks for the next. `fi_trywait` does neither.
// [efa_rdm_cq_sreadfrom, efa_rdm_cq_poll_events, util_wait_fd_run]
static ssize_t read_blocking(struct fid_cq *fid, void *entries, size_t most, const void *condition, int timeout) {
    struct queue *queue = (void *)fid;
    REQUIRE(queue->descriptor >= 0 && timeout >= 0 && most == 0);
    LOCKED;
    eventfd_t events;
    if (timeout == 0 || queue->endpoint->complete) return -FI_EAGAIN;
    if (eventfd_read(queue->descriptor, &events) == 0) queue->is_armed = true;
    return -FI_EAGAIN;
}

// [efa_rdm_trywait]
int try_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
    LOCKED;
    struct endpoint *ep = ((struct queue *)queues[0])->endpoint;
    REQUIRE(count == 1 && ep->queue->descriptor >= 0);
    enter(ep->domain);
    // A NIC goes on while its caller sleeps.
    while (progress(ep)) {}
    return ep->complete || ep->failed ? -FI_EAGAIN : 0;
}

int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    static struct fi_ops_cq calls = {
        .read = read_queue, .readerr = read_error, .sread = read_blocking, .strerror = describe};
    REQUIRE(attr->format == FI_CQ_FORMAT_MSG);
    // [efa_rdm_cq_configure_wait]
    bool can_wait = is_efa() && !is_before(2, 5) && !((struct domain *)domain)->has_shm;
    bool waits = attr->wait_obj != FI_WAIT_NONE;
    if (waits && !can_wait) return -FI_ENOSYS;
    struct queue *queue = object(sizeof *queue, FI_CLASS_CQ);
    queue->fid.ops = &calls, queue->is_armed = waits;
    queue->descriptor = waits ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1;
    *out = &queue->fid;
    return 0;
}
