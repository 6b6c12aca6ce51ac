/* Sizes and offsets on LP64, as measured on the headers of NCCL 2.30.7, of aws-ofi-nccl (for
 * ncclRma_v15_t) and of FlagCX, and as counted from NCCL's rma_v13.h, rma_v16.h and rma_v17.h. The
 * host does not build unless tables.h agrees with them, and its cases fail unless the library agrees
 * with tables.h. */
#include "tables.h"

#define SIZE(bytes) _Static_assert(sizeof(T) == bytes, "size");
#define AT(field, offset) _Static_assert(offsetof(T, field) == offset, #field);

/* ncclNetProperties_v6_t */
#define T properties_v6
SIZE(48) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(speed, 28) AT(port, 32)
AT(latency, 36) AT(maxComms, 40) AT(maxRecvs, 44)
#undef T

/* ncclNetProperties_v7_t */
#define T properties_v7
SIZE(56) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(speed, 28) AT(port, 32)
AT(latency, 36) AT(maxComms, 40) AT(maxRecvs, 44) AT(netDeviceType, 48) AT(netDeviceVersion, 52)
#undef T

/* ncclNetProperties_v8_t, flagcxNetProperties_v1_t */
#define T properties_v8
SIZE(64) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(regIsGlobal, 28)
AT(speed, 32) AT(port, 36) AT(latency, 40) AT(maxComms, 44) AT(maxRecvs, 48) AT(netDeviceType, 52)
AT(netDeviceVersion, 56)
#undef T

/* ncclNetProperties_v9_t, ncclNetProperties_v10_t */
#define T properties_v9
SIZE(104) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(regIsGlobal, 28)
AT(forceFlush, 32) AT(speed, 36) AT(port, 40) AT(latency, 44) AT(maxComms, 48) AT(maxRecvs, 52)
AT(netDeviceType, 56) AT(netDeviceVersion, 60) AT(vProps, 64) AT(maxP2pBytes, 88)
AT(maxCollBytes, 96)
#undef T

/* ncclNetProperties_v11_t */
#define T properties_v11
SIZE(112) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(regIsGlobal, 28)
AT(forceFlush, 32) AT(speed, 36) AT(port, 40) AT(latency, 44) AT(maxComms, 48) AT(maxRecvs, 52)
AT(netDeviceType, 56) AT(netDeviceVersion, 60) AT(vProps, 64) AT(maxP2pBytes, 88)
AT(maxCollBytes, 96) AT(maxMultiRequestSize, 104)
#undef T

/* ncclNetProperties_v12_t */
#define T properties_v12
SIZE(128) AT(name, 0) AT(pciPath, 8) AT(guid, 16) AT(ptrSupport, 24) AT(regIsGlobal, 28)
AT(forceFlush, 32) AT(speed, 36) AT(port, 40) AT(latency, 44) AT(maxComms, 48) AT(maxRecvs, 52)
AT(netDeviceType, 56) AT(netDeviceVersion, 60) AT(vProps, 64) AT(maxP2pBytes, 104)
AT(maxCollBytes, 112) AT(maxMultiRequestSize, 120) AT(railId, 124) AT(planeId, 126)
#undef T

/* ncclNetVDeviceProps_v9_t, ncclNetVDeviceProps_v10_t, ncclNetVDeviceProps_v11_t */
#define T members_v9
SIZE(20) AT(ndevs, 0) AT(devs, 4)
#undef T

/* ncclNetVDeviceProps_v12_t */
#define T members_v12
SIZE(36) AT(ndevs, 0) AT(devs, 4)
#undef T

/* ncclNetCommConfig_v10_t, ncclNetCommConfig_v11_t, ncclNetCommConfig_v12_t */
#define T net_config
SIZE(4) AT(trafficClass, 0)
#undef T

/* ncclRmaConfig_v14_t */
#define T rma_config
SIZE(12) AT(nContexts, 0) AT(trafficClass, 4) AT(rankStride, 8)
#undef T

/* ncclGinConfig_v13_t */
#define T rma_config_v13
SIZE(20) AT(nSignals, 0) AT(nCounters, 4) AT(nContexts, 8) AT(queueDepth, 12) AT(trafficClass, 16)
#undef T

/* ncclRmaConfig_v17_t */
#define T rma_config_v17
SIZE(24) AT(nContexts, 0) AT(trafficClass, 4) AT(peerArray, 8) AT(peerArrayCount, 16)
#undef T

/* ncclRmaProperties_v16_t */
#define T rma_properties
SIZE(1) AT(flushesAllPutsOnAnySignal, 0)
#undef T

/* ncclNet_v6_t */
#define T net_v6
SIZE(136) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128)
#undef T

/* ncclNet_v7_t */
#define T net_v7
SIZE(152) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144)
#undef T

/* ncclNet_v8_t */
#define T net_v8
SIZE(152) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144)
#undef T

/* ncclNet_v9_t */
#define T net_v9
SIZE(160) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144) AT(makeVDevice, 152)
#undef T

/* ncclNet_v10_t */
#define T net_v10
SIZE(160) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144) AT(makeVDevice, 152)
#undef T

/* ncclNet_v11_t */
#define T net_v11
SIZE(176) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144) AT(makeVDevice, 152)
AT(finalize, 160) AT(setNetAttr, 168)
#undef T

/* ncclNet_v12_t */
#define T net_v12
SIZE(176) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(regMr, 56) AT(regMrDmaBuf, 64) AT(deregMr, 72) AT(isend, 80)
AT(irecv, 88) AT(iflush, 96) AT(test, 104) AT(closeSend, 112) AT(closeRecv, 120)
AT(closeListen, 128) AT(getDeviceMr, 136) AT(irecvConsumed, 144) AT(makeVDevice, 152)
AT(finalize, 160) AT(setNetAttr, 168)
#undef T

/* ncclRma_v13_t, whose rmaProgress is called ginProgress */
#define T rma_v13
SIZE(168) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(createContext, 48) AT(regMrSym, 56) AT(regMrSymDmaBuf, 64) AT(deregMrSym, 72)
AT(destroyContext, 80) AT(closeColl, 88) AT(closeListen, 96) AT(iput, 104) AT(iputSignal, 112)
AT(iget, 120) AT(iflush, 128) AT(test, 136) AT(rmaProgress, 144) AT(queryLastError, 152)
AT(finalize, 160)
#undef T

/* ncclRma_v14_t */
#define T rma_v14
SIZE(168) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(createContext, 48) AT(regMrSym, 56) AT(regMrSymDmaBuf, 64) AT(deregMrSym, 72)
AT(destroyContext, 80) AT(closeColl, 88) AT(closeListen, 96) AT(iput, 104) AT(iputSignal, 112)
AT(iget, 120) AT(iflush, 128) AT(test, 136) AT(rmaProgress, 144) AT(queryLastError, 152)
AT(finalize, 160)
#undef T

/* ncclRma_v15_t */
#define T rma_v15
SIZE(168) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(createContext, 48) AT(regMrSym, 56) AT(regMrSymDmaBuf, 64) AT(deregMrSym, 72)
AT(destroyContext, 80) AT(closeColl, 88) AT(closeListen, 96) AT(iput, 104) AT(iputSignal, 112)
AT(iget, 120) AT(iflush, 128) AT(test, 136) AT(rmaProgress, 144) AT(queryLastError, 152)
AT(finalize, 160)
#undef T

/* ncclRma_v16_t */
#define T rma_v16
SIZE(176) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getRmaProperties, 24) AT(getProperties, 32)
AT(listen, 40) AT(connect, 48) AT(createContext, 56) AT(regMrSym, 64) AT(regMrSymDmaBuf, 72)
AT(deregMrSym, 80) AT(destroyContext, 88) AT(closeColl, 96) AT(closeListen, 104) AT(iput, 112)
AT(iputSignal, 120) AT(iget, 128) AT(iflush, 136) AT(test, 144) AT(rmaProgress, 152)
AT(queryLastError, 160) AT(finalize, 168)
#undef T

/* ncclRma_v17_t */
#define T rma_v17
SIZE(176) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getRmaProperties, 24) AT(getProperties, 32)
AT(listen, 40) AT(connect, 48) AT(createContext, 56) AT(regMrSym, 64) AT(regMrSymDmaBuf, 72)
AT(deregMrSym, 80) AT(destroyContext, 88) AT(closeColl, 96) AT(closeListen, 104) AT(iput, 112)
AT(iputSignal, 120) AT(iget, 128) AT(iflush, 136) AT(test, 144) AT(rmaProgress, 152)
AT(queryLastError, 160) AT(finalize, 168)
#undef T

/* flagcxNetAdaptor_v1 */
#define T flagcx_v1
SIZE(168) AT(name, 0) AT(init, 8) AT(devices, 16) AT(getProperties, 24) AT(listen, 32)
AT(connect, 40) AT(accept, 48) AT(closeSend, 56) AT(closeRecv, 64) AT(closeListen, 72) AT(regMr, 80)
AT(regMrDmaBuf, 88) AT(deregMr, 96) AT(isend, 104) AT(irecv, 112) AT(iflush, 120) AT(test, 128)
AT(iput, 136) AT(iget, 144) AT(iputSignal, 152) AT(getDevFromName, 160)
#undef T
