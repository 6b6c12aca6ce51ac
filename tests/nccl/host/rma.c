/* The one-sided tables behind one set of calls. */
#include <unistd.h>

#include "host.h"

void *rma_listen(rma_job *job, char handles[][HANDLE_BYTES]) {
    char own[HANDLE_BYTES] = {0};
    void *listener;
    int devices;
    OK(RMA_TABLE->init(&job->context, 1, log_line));
    OK(RMA_TABLE->devices(&devices));
    OK(RMA_TABLE->listen(job->context, rank % 2 % devices, own, &listener));
    share_handles(own, handles);
    return listener;
}

int rma_connect(rma_job *job, void *listener, char handles[][HANDLE_BYTES]) {
    void *pointers[MAX_RANKS];
    for (int other = 0; other < ranks; other++) pointers[other] = handles[other];
    /* NCCL passes the net plugin's context here, which may be another library's. */
    int result = RMA_TABLE->connect((void *)8, pointers, ranks, rank, listener, &job->group);
    OK(RMA_TABLE->closeListen(listener));
    return result;
}

rma_job rma_open(int contexts) {
    rma_job job;
    char handles[MAX_RANKS][HANDLE_BYTES];
    OK(rma_connect(&job, rma_listen(&job, handles), handles));
    OK(RMA_TABLE->createContext(job.group, &(rma_config){contexts, -1, 1}, &job.contexts));
    return job;
}

void rma_close(rma_job job) {
    barrier();
    OK(RMA_TABLE->destroyContext(job.contexts));
    OK(RMA_TABLE->closeColl(job.group));
    OK(RMA_TABLE->finalize(job.context));
}

buffer rma_register(rma_job job, buffer it) {
    int type = it.kind == HOST_MEMORY ? PTR_HOST : PTR_CUDA;
    if (it.kind == GPU_DMABUF) {
        uint64_t offset;
        int fd = buffer_export(&it, &offset);
        OK(RMA_TABLE->regMrSymDmaBuf(job.group, it.data, it.len, type, offset, fd, 0, &it.mr));
        close(fd);
    } else {
        OK(RMA_TABLE->regMrSym(job.group, it.data, it.len, type, 0, &it.mr));
    }
    CHECK(it.mr);
    return it;
}

buffer rma_window(rma_job job, size_t len, memory_kind kind) {
    return rma_register(job, buffer_new(len, kind));
}

void rma_window_free(rma_job job, buffer *it) {
    OK(RMA_TABLE->deregMrSym(job.group, it->mr));
    buffer_free(it);
}

#define MOVE_OF(it)                                                                                \
    job.contexts, it.context, it.from_offset, it.from ? it.from->mr : NULL, it.len, it.to_offset,  \
    it.to ? it.to->mr : NULL, it.rank

int rma_try_put(rma_job job, rma_operation it, void **request) {
    if (!it.signals) return RMA_TABLE->iput(MOVE_OF(it), request);
    return RMA_TABLE->iputSignal(MOVE_OF(it), it.signal_offset, it.signals->mr, it.value, it.op,
                                 !it.is_weak, request);
}

void *rma_put(rma_job job, rma_operation it) {
    void *request;
    OK(rma_try_put(job, it, &request));
    CHECK(request);
    return request;
}

void *rma_get(rma_job job, rma_operation it) {
    void *request;
    OK(RMA_TABLE->iget(MOVE_OF(it), &request));
    CHECK(request);
    return request;
}

int rma_await(rma_job job, void *request) {
    for (int done;; relax()) {
        int result = RMA_TABLE->test(job.group, request, &done);
        if (result != SUCCESS || done) return result;
    }
}
