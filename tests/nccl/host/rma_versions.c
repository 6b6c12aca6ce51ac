/* Every one-sided table in the form of v14, much as NCCL adapts the older ones to its newest. */
#include "host.h"

volatile uint32_t abort_flag;

#define AS(number) ((rma_v##number *)table)
#define MOVED contexts, context, from_offset, from, size, to_offset, to, rank
#define SIGNALLED MOVED, offset, window, value, op
/* An operation of a version that has flags. */
#define FLAGGED(slot) (version == 15 ? AS(15)->slot : version == 16 ? AS(16)->slot : AS(17)->slot)

static int put_with_flags(MOVE, void **request) { return FLAGGED(iput)(MOVED, 0, request); }
static int get_with_flags(MOVE, void **request) { return FLAGGED(iget)(MOVED, 0, request); }

static int signal_with_flags(RMA_SIGNAL, bool is_strong, void **request) {
    return FLAGGED(iputSignal)(SIGNALLED, is_strong, 0, request);
}

static int signal_v13(RMA_SIGNAL, bool is_strong, void **request) {
    return AS(13)->iputSignal(SIGNALLED, request);
}

static int create_context_v13(void *group, rma_config *config, void **contexts) {
    rma_config_v13 older = {.nContexts = config->nContexts, .trafficClass = config->trafficClass};
    return AS(13)->createContext(group, &older, contexts, &(void *){0});
}

static int register_v13(void *group, void *data, size_t len, int type, uint64_t flags, void **window) {
    void *for_kernels = NULL;
    int result = AS(13)->regMrSym(group, data, len, type, flags, window, &for_kernels);
    CHECK(for_kernels == *window);
    return result;
}

static int register_dmabuf_v13(void *group, void *data, size_t len, int type, uint64_t offset, int fd,
                               uint64_t flags, void **window) {
    void *for_kernels = NULL;
    int result = AS(13)->regMrSymDmaBuf(group, data, len, type, offset, fd, flags, window, &for_kernels);
    CHECK(for_kernels == *window);
    return result;
}

static int connect_v17(RMA_JOIN) {
    return AS(17)->connect(context, handles, ranks, rank, listener, group, &abort_flag);
}

static int create_context_v17(void *group, rma_config *config, void **contexts) {
    int peers[MAX_RANKS];
    for (int other = 0; other < ranks; other++) peers[other] = other;
    rma_config_v17 newer = {config->nContexts, config->trafficClass, peers, ranks};
    return AS(17)->createContext(group, &newer, contexts);
}

#define TAKE(number, slot) .slot = AS(number)->slot
#define COMMON(n)                                                                                  \
    TAKE(n, init), TAKE(n, devices), TAKE(n, getProperties), TAKE(n, listen), TAKE(n, deregMrSym), \
    TAKE(n, destroyContext), TAKE(n, closeColl), TAKE(n, closeListen), TAKE(n, iflush),            \
    TAKE(n, test), TAKE(n, rmaProgress), TAKE(n, queryLastError), TAKE(n, finalize)
#define FROM_V15(n)                                                                                \
    COMMON(n), TAKE(n, regMrSym), TAKE(n, regMrSymDmaBuf), .iput = put_with_flags,                 \
    .iputSignal = signal_with_flags, .iget = get_with_flags

const rma_v14 *rma_table(void) {
    static _Thread_local rma_v14 it;
    switch (version) {
    case 13:
        it = (rma_v14){COMMON(13), TAKE(13, connect), TAKE(13, iput), TAKE(13, iget),
                       .createContext = create_context_v13, .regMrSym = register_v13,
                       .regMrSymDmaBuf = register_dmabuf_v13, .iputSignal = signal_v13};
        break;
    case 14: return table;
    case 15: it = (rma_v14){FROM_V15(15), TAKE(15, connect), TAKE(15, createContext)}; break;
    case 16: it = (rma_v14){FROM_V15(16), TAKE(16, connect), TAKE(16, createContext)}; break;
    default: it = (rma_v14){FROM_V15(17), .connect = connect_v17, .createContext = create_context_v17};
    }
    return &it;
}
