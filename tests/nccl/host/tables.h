/* The plugin interfaces as a host sees them. layout.c pins them to the upstream headers' numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS, SYSTEM_ERROR = 2, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR };
enum { PTR_HOST = 1, PTR_CUDA = 2, PTR_DMABUF = 4 };
enum { SIGNAL_INC = 1, SIGNAL_ADD = 2 };
enum { HANDLE_BYTES = 128, FLAGCX_HANDLE_BYTES = 56, MAX_REQUESTS = 32, MAX_RECVS = 8 };

typedef void (*logger)(int level, unsigned long flags, const char *file, int line,
                       const char *format, ...);
typedef struct { int trafficClass; } net_config;
typedef struct { int nContexts, trafficClass, rankStride; } rma_config;
typedef struct { int nSignals, nCounters, nContexts, queueDepth, trafficClass; } rma_config_v13;
typedef struct { int nContexts, trafficClass, *peerArray, peerArrayCount; } rma_config_v17;
typedef struct { bool flushesAllPutsOnAnySignal; } rma_properties;
typedef struct { int ndevs, devs[4]; } members_v9;
typedef struct { int ndevs, devs[8]; } members_v12;

#define IDENTITY char *name, *pciPath; uint64_t guid; int ptrSupport
#define LINK int speed, port; float latency; int maxComms, maxRecvs
#define OFFLOAD int netDeviceType, netDeviceVersion
#define FROM_V9(members)                                                                           \
    IDENTITY; int regIsGlobal, forceFlush; LINK; OFFLOAD;                                          \
    members vProps; size_t maxP2pBytes, maxCollBytes

typedef struct { IDENTITY; LINK; } properties_v6;
typedef struct { IDENTITY; LINK; OFFLOAD; } properties_v7;
typedef struct { IDENTITY; int regIsGlobal; LINK; OFFLOAD; } properties_v8;
typedef struct { FROM_V9(members_v9); } properties_v9;
typedef struct { FROM_V9(members_v9); int maxMultiRequestSize; } properties_v11;
typedef struct {
    FROM_V9(members_v12);
    int maxMultiRequestSize;
    int16_t railId, planeId;
} properties_v12;

#define DEVICES(properties)                                                                        \
    int (*devices)(int *count);                                                                    \
    int (*getProperties)(int dev, properties *)
#define LISTEN int (*listen)(int dev, void *handle, void **comm)
#define SETUP_V6                                                                                   \
    LISTEN;                                                                                        \
    int (*connect)(int dev, void *handle, void **comm);                                            \
    int (*accept)(void *listener, void **comm)
#define ACCEPT_V7 int (*accept)(void *listener, void **comm, void **device_comm)
#define SETUP_V7                                                                                   \
    LISTEN;                                                                                        \
    int (*connect)(int dev, void *handle, void **comm, void **device_comm);                        \
    ACCEPT_V7
#define DEREGISTER int (*deregMr)(void *comm, void *mr)
#define MEMORY(size_type)                                                                          \
    int (*regMr)(void *comm, void *data, size_type size, int type, void **mr);                     \
    int (*regMrDmaBuf)(void *comm, void *data, size_t, int type, uint64_t, int fd, void **mr);     \
    DEREGISTER
#define DATA_V6(size_type)                                                                         \
    int (*isend)(void *comm, void *data, size_type size, int tag, void *mr, void **request);       \
    int (*irecv)(void *comm, int n, void **data, size_type *, int *tags, void **mrs, void **request)
#define DATA_V10                                                                                   \
    int (*isend)(void *comm, void *data, size_t, int tag, void *mr, void *event, void **request);  \
    int (*irecv)(void *comm, int n, void **data, size_t *, int *tags, void **mrs, void **events,   \
                 void **request)
#define COMPLETION                                                                                 \
    int (*iflush)(void *comm, int n, void **data, int *sizes, void **mrs, void **request);         \
    int (*test)(void *request, int *done, int *sizes)
#define CLOSE int (*closeSend)(void *), (*closeRecv)(void *), (*closeListen)(void *)
#define OFFLOAD_SLOTS void *getDeviceMr, *irecvConsumed
#define FUSION(members) OFFLOAD_SLOTS; int (*makeVDevice)(int *dev, members *)
#define INIT_V6 const char *name; int (*init)(logger)

typedef struct {
    INIT_V6; DEVICES(properties_v6); SETUP_V6; MEMORY(int); DATA_V6(int); COMPLETION; CLOSE;
} net_v6;

typedef struct {
    INIT_V6; DEVICES(properties_v7); SETUP_V7; MEMORY(int); DATA_V6(int); COMPLETION; CLOSE;
    OFFLOAD_SLOTS;
} net_v7;

typedef struct {
    INIT_V6; DEVICES(properties_v8); SETUP_V7; MEMORY(size_t); DATA_V6(int); COMPLETION; CLOSE;
    OFFLOAD_SLOTS;
} net_v8;

typedef struct {
    INIT_V6; DEVICES(properties_v9); SETUP_V7; MEMORY(size_t); DATA_V6(size_t); COMPLETION; CLOSE;
    FUSION(members_v9);
} net_v9;

typedef struct {
    const char *name;
    int (*init)(logger, void *profiler);
    DEVICES(properties_v9);
    LISTEN;
    int (*connect)(int dev, net_config *, void *handle, void **comm, void **device_comm);
    ACCEPT_V7; MEMORY(size_t); DATA_V10; COMPLETION; CLOSE; FUSION(members_v9);
} net_v10;

#define NET_V11(properties, members)                                                               \
    const char *name;                                                                              \
    int (*init)(void **context, uint64_t id, net_config *, logger, void *profiler);                \
    DEVICES(properties);                                                                           \
    int (*listen)(void *context, int dev, void *handle, void **comm);                              \
    int (*connect)(void *context, int dev, void *handle, void **comm, void **device_comm);         \
    ACCEPT_V7; MEMORY(size_t); DATA_V10; COMPLETION; CLOSE; FUSION(members);                       \
    int (*finalize)(void *context);                                                                \
    void *setNetAttr

typedef struct { NET_V11(properties_v11, members_v9); } net_v11;
typedef struct { NET_V11(properties_v12, members_v12); } net_v12;

typedef struct {
    const char *name;
    int (*init)(void);
    DEVICES(properties_v8); SETUP_V6; CLOSE;
    int (*regMr)(void *comm, void *data, size_t, int type, int flags, void **mr);
    int (*regMrDmaBuf)(void *comm, void *data, size_t, int type, uint64_t, int fd, int flags,
                       void **mr);
    DEREGISTER; DATA_V10; COMPLETION;
    void *iput, *iget, *iputSignal;
    int (*getDevFromName)(char *name, int *dev);
} flagcx_v1;

#define MOVE                                                                                       \
    void *contexts, int context, uint64_t from_offset, void *from, size_t size,                    \
    uint64_t to_offset, void *to, uint32_t rank
#define RMA_SIGNAL MOVE, uint64_t offset, void *window, uint64_t value, uint32_t op
#define RMA_JOIN void *context, void *handles[], int ranks, int rank, void *listener, void **group
#define RMA_START                                                                                  \
    const char *name;                                                                              \
    int (*init)(void **context, uint64_t id, logger);                                              \
    int (*devices)(int *count)
#define RMA_QUERY int (*getRmaProperties)(void *group, rma_properties *)
#define RMA_LISTEN                                                                                 \
    int (*getProperties)(int dev, properties_v12 *);                                               \
    int (*listen)(void *context, int dev, void *handle, void **comm)
#define RMA_SETUP_V14                                                                              \
    RMA_LISTEN;                                                                                    \
    int (*connect)(RMA_JOIN);                                                                         \
    int (*createContext)(void *group, rma_config *, void **contexts)
/* The arguments are a registration's results. */
#define RMA_WINDOWS(...)                                                                           \
    int (*regMrSym)(void *group, void *data, size_t, int type, uint64_t flags, __VA_ARGS__);       \
    int (*regMrSymDmaBuf)(void *group, void *data, size_t, int type, uint64_t offset, int fd,      \
                          uint64_t flags, __VA_ARGS__);                                            \
    int (*deregMrSym)(void *group, void *window);                                                  \
    int (*destroyContext)(void *), (*closeColl)(void *), (*closeListen)(void *)
/* The arguments are what follows an operation's own. */
#define RMA_OPERATIONS(...)                                                                        \
    int (*iput)(MOVE, __VA_ARGS__);                                                                \
    int (*iputSignal)(RMA_SIGNAL, bool is_strong, __VA_ARGS__);                                        \
    int (*iget)(MOVE, __VA_ARGS__)
#define RMA_END                                                                                    \
    int (*iflush)(void *contexts, int context, void *window, uint32_t rank, void **request);       \
    int (*test)(void *group, void *request, int *done);                                            \
    int (*rmaProgress)(void *contexts);                                                            \
    int (*queryLastError)(void *contexts, bool *has_error);                                        \
    int (*finalize)(void *context)
#define RMA_REST_V15                                                                               \
    RMA_WINDOWS(void **window); RMA_OPERATIONS(uint32_t flags, void **request); RMA_END

typedef struct {
    RMA_START; RMA_LISTEN;
    int (*connect)(RMA_JOIN);
    int (*createContext)(void *group, rma_config_v13 *, void **contexts, void **for_kernels);
    RMA_WINDOWS(void **window, void **for_kernels);
    int (*iput)(MOVE, void **request);
    int (*iputSignal)(RMA_SIGNAL, void **request);
    int (*iget)(MOVE, void **request);
    RMA_END;
} rma_v13;

typedef struct {
    RMA_START; RMA_SETUP_V14; RMA_WINDOWS(void **window); RMA_OPERATIONS(void **request); RMA_END;
} rma_v14;

typedef struct { RMA_START; RMA_SETUP_V14; RMA_REST_V15; } rma_v15;
typedef struct { RMA_START; RMA_QUERY; RMA_SETUP_V14; RMA_REST_V15; } rma_v16;

typedef struct {
    RMA_START; RMA_QUERY; RMA_LISTEN;
    int (*connect)(RMA_JOIN, volatile uint32_t *abort_flag);
    int (*createContext)(void *group, rma_config_v17 *, void **contexts);
    RMA_REST_V15;
} rma_v17;
