/* Each two-sided slot, called with the signature that the loaded version gives it. */
#include <unistd.h>

#include "host.h"

int device;
bool is_polled;
static void *context;

#define V(number) ((net_v##number *)table)
#define F ((flagcx_v1 *)table)
/* Calls a slot of whichever version is loaded, where all spell it alike. */
#define ANY(slot, ...)                                                                             \
    (version == FLAGCX ? F->slot(__VA_ARGS__)                                                      \
     : version == 6    ? V(6)->slot(__VA_ARGS__)                                                   \
     : version == 7    ? V(7)->slot(__VA_ARGS__)                                                   \
     : version == 8    ? V(8)->slot(__VA_ARGS__)                                                   \
     : version == 9    ? V(9)->slot(__VA_ARGS__)                                                   \
     : version == 10   ? V(10)->slot(__VA_ARGS__)                                                  \
     : version == 11   ? V(11)->slot(__VA_ARGS__)                                                  \
                       : V(12)->slot(__VA_ARGS__))

int net_init(void) {
    net_config config = {-1};
    int result = version == FLAGCX ? F->init()
                 : version < 10    ? V(6)->init(log_line)
                 : version == 10   ? V(10)->init(log_line, NULL)
                                   : V(11)->init(&context, 1, &config, log_line, NULL);
    if (result == SUCCESS) device = rank % 2 % net_devices();
    return result;
}

void net_finalize(void) {
    if (version >= 11) OK(version == 11 ? V(11)->finalize(context) : V(12)->finalize(context));
}

int net_devices(void) {
    int count = -1;
    OK(ANY(devices, &count));
    return count;
}

#define COPY_V6                                                                                    \
    all->name = it->name, all->pciPath = it->pciPath, all->guid = it->guid,                        \
    all->ptrSupport = it->ptrSupport, all->speed = it->speed, all->port = it->port,                \
    all->latency = it->latency, all->maxComms = it->maxComms, all->maxRecvs = it->maxRecvs
#define COPY_V7                                                                                    \
    COPY_V6, all->netDeviceType = it->netDeviceType, all->netDeviceVersion = it->netDeviceVersion
#define COPY_V8 COPY_V7, all->regIsGlobal = it->regIsGlobal
#define COPY_V9                                                                                    \
    COPY_V8, all->forceFlush = it->forceFlush, all->maxP2pBytes = it->maxP2pBytes,                 \
    all->maxCollBytes = it->maxCollBytes, memcpy(&all->vProps, &it->vProps, sizeof it->vProps)
#define COPY_V11 COPY_V9, all->maxMultiRequestSize = it->maxMultiRequestSize
#define COPY_V12 *all = *it
#define READ_AS(number)                                                                            \
    {                                                                                              \
        properties_v##number *it = (void *)raw;                                                    \
        COPY_V##number;                                                                            \
        size = sizeof *it;                                                                         \
    }

/* Fields that the version lacks are left as they are. */
int net_properties(int dev, properties_v12 *all) {
    _Alignas(8) unsigned char raw[2 * sizeof *all];
    memset(raw, UNTOUCHED, sizeof raw);
    int result = ANY(getProperties, dev, (void *)raw);
    if (result != SUCCESS) return result;
    size_t size;
    if (version == 6) READ_AS(6)
    else if (version == 7) READ_AS(7)
    else if (version <= 8) READ_AS(8)
    else if (version <= 10) READ_AS(9)
    else if (version == 11) READ_AS(11)
    else READ_AS(12)
    while (size < sizeof raw) EQUAL(raw[size++], UNTOUCHED);
    return SUCCESS;
}

int net_fuse(int *dev, int count, const int *members) {
    members_v12 wide = {.ndevs = count};
    memcpy(wide.devs, members, count * sizeof *members);
    members_v9 narrow;
    memcpy(&narrow, &wide, sizeof narrow);
    return version == 9    ? V(9)->makeVDevice(dev, &narrow)
           : version == 10 ? V(10)->makeVDevice(dev, &narrow)
           : version == 11 ? V(11)->makeVDevice(dev, &narrow)
                           : V(12)->makeVDevice(dev, &wide);
}

int net_listen(void *handle, void **comm) {
    return version == FLAGCX ? F->listen(device, handle, comm)
           : version <= 10   ? V(6)->listen(device, handle, comm)
                             : V(11)->listen(context, device, handle, comm);
}

int net_connect(void *handle, void **comm) {
    return version == FLAGCX ? F->connect(device, handle, comm)
           : version == 6    ? V(6)->connect(device, handle, comm)
           : version <= 9    ? V(7)->connect(device, handle, comm, NULL)
           : version == 10   ? V(10)->connect(device, rank ? &(net_config){-1} : NULL, handle, comm, NULL)
                             : V(11)->connect(context, device, handle, comm, NULL);
}

int net_accept(void *listener, void **comm) {
    void *device_comm = &device_comm;
    int result = version == FLAGCX ? F->accept(listener, comm)
                 : version == 6    ? V(6)->accept(listener, comm)
                                   : V(7)->accept(listener, comm, &device_comm);
    CHECK(device_comm == &device_comm);
    return result;
}

int net_reg_mr(void *comm, void *data, size_t len, int type, void **mr) {
    return version == FLAGCX ? F->regMr(comm, data, len, type, 0, mr)
           : version <= 7    ? V(6)->regMr(comm, data, len, type, mr)
                             : V(8)->regMr(comm, data, len, type, mr);
}

int net_reg_dmabuf(void *comm, void *data, size_t len, uint64_t offset, int fd, void **mr) {
    return version == FLAGCX ? F->regMrDmaBuf(comm, data, len, PTR_CUDA, offset, fd, 0, mr)
                             : V(6)->regMrDmaBuf(comm, data, len, PTR_CUDA, offset, fd, mr);
}

int net_isend(void *comm, void *data, size_t len, int tag, void *mr, void **request) {
    return version == FLAGCX ? F->isend(comm, data, len, tag, mr, NULL, request)
           : version <= 8    ? V(6)->isend(comm, data, len, tag, mr, request)
           : version == 9    ? V(9)->isend(comm, data, len, tag, mr, request)
                             : V(10)->isend(comm, data, len, tag, mr, NULL, request);
}

int net_irecv(void *comm, int n, void **data, size_t *sizes, int *tags, void **mrs, void **request) {
    int narrow[2 * MAX_RECVS];
    for (int at = 0; at < n; at++) narrow[at] = sizes[at];
    void *const hint = (void *)1, *const before = is_polled ? hint : request;
    *request = before;
    int result = version == FLAGCX ? F->irecv(comm, n, data, sizes, tags, mrs, NULL, request)
                 : version <= 8    ? V(6)->irecv(comm, n, data, narrow, tags, mrs, request)
                 : version == 9    ? V(9)->irecv(comm, n, data, sizes, tags, mrs, request)
                                   : V(10)->irecv(comm, n, data, sizes, tags, mrs, NULL, request);
    CHECK(*request != before);
    return result;
}

int net_iflush(void *comm, void *data, int len, void *mr, void **request) {
    return ANY(iflush, comm, 1, &data, &len, &mr, request);
}

int net_dereg_mr(void *comm, void *mr) { return ANY(deregMr, comm, mr); }
int net_test(void *request, int *done, int *sizes) { return ANY(test, request, done, sizes); }
int net_close_send(void *comm) { return ANY(closeSend, comm); }
int net_close_recv(void *comm) { return ANY(closeRecv, comm); }
int net_close_listen(void *comm) { return ANY(closeListen, comm); }

ring meet(void *listener, void *handle) {
    ring it = {0};
    for (; !it.send || !it.recv; relax()) {
        if (!it.send) OK(net_connect(handle, &it.send));
        if (!it.recv) OK(net_accept(listener, &it.recv));
    }
    return it;
}

ring ring_open(void) {
    char own[HANDLE_BYTES] = {0}, handles[MAX_RANKS][HANDLE_BYTES];
    void *listener;
    OK(net_listen(own, &listener));
    share_handles(own, handles);
    ring it = meet(listener, handles[(rank + 1) % ranks]);
    OK(net_close_listen(listener));
    return it;
}

void ring_close(ring it) {
    OK(net_close_send(it.send));
    OK(net_close_recv(it.recv));
}

buffer net_buffer(void *comm, size_t len) {
    buffer it = buffer_new(len, memory);
    if (memory == GPU_DMABUF) {
        uint64_t offset;
        int fd = buffer_export(&it, &offset);
        OK(net_reg_dmabuf(comm, it.data, len, offset, fd, &it.mr));
        close(fd);
    } else {
        OK(net_reg_mr(comm, it.data, len, memory == GPU_MEMORY ? PTR_CUDA : PTR_HOST, &it.mr));
    }
    CHECK(it.mr);
    return it;
}

void net_buffer_free(void *comm, buffer *it) {
    OK(net_dereg_mr(comm, it->mr));
    buffer_free(it);
}

bool sends_wait(void) {
    properties_v12 it;
    OK(net_properties(device, &it));
    return version != FLAGCX && (it.ptrSupport & PTR_CUDA);
}

void *post_send(void *comm, const buffer *it, size_t at, size_t len, int tag) {
    for (void *request;; relax()) {
        OK(net_isend(comm, it->data + at, len, tag, it->mr, &request));
        if (request) return request;
    }
}

void *post_recv(void *comm, const buffer *it, size_t at, size_t len, int tag) {
    void *data = it->data + at, *mr = it->mr, *request;
    OK(net_irecv(comm, 1, &data, &len, &tag, &mr, &request));
    CHECK(request);
    return request;
}

int await_result(void *request, int *sizes) {
    for (int done;; relax()) {
        int result = net_test(request, &done, sizes);
        if (result != SUCCESS || done) return result;
    }
}

int await_length(void *request) {
    int sizes[2] = {-1, -1};
    OK(await_result(request, sizes));
    EQUAL(sizes[1], -1);
    return sizes[0];
}

void pass_round(ring it, size_t len, unsigned seed) {
    buffer out = net_buffer(it.send, len), in = net_buffer(it.recv, len);
    buffer_fill(&out, 0, len, seed + rank);
    void *receive = post_recv(it.recv, &in, 0, len, 0);
    EQUAL(await_length(post_send(it.send, &out, 0, len, 0)), len);
    EQUAL(await_length(receive), len);
    CHECK(buffer_holds(&in, 0, len, seed + (rank + ranks - 1) % ranks));
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
}
