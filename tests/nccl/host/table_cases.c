/* The tables themselves: properties, virtual devices, and the library's life. */
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include "host.h"

static void tables_have_their_headers_sizes(void) {
    const size_t sizes[] = {
        [FLAGCX] = sizeof(flagcx_v1), [6] = sizeof(net_v6),   [7] = sizeof(net_v7),
        [8] = sizeof(net_v8),         [9] = sizeof(net_v9),   [10] = sizeof(net_v10),
        [11] = sizeof(net_v11),       [12] = sizeof(net_v12), [13] = sizeof(rma_v13),
        [14] = sizeof(rma_v14),       [15] = sizeof(rma_v15), [16] = sizeof(rma_v16),
        [17] = sizeof(rma_v17),
    };
    Dl_info info;
    const ElfW(Sym) *symbol;
    CHECK(dladdr1(table, &info, (void **)&symbol, RTLD_DL_SYMENT));
    EQUAL(symbol->st_size, sizes[version]);
    CHECK(!strcmp(*(const char **)table, "ferrywire"));
}

static void properties_keep_to_the_contract(void) {
    OK(net_init());
    int devices = net_devices();
    CHECK(devices > 0);
    for (int dev = 0; dev < devices; dev++) {
        properties_v12 it = {0};
        OK(net_properties(dev, &it));
        CHECK(it.name[0] && it.speed > 0 && it.latency == 0 && it.maxComms >= 1024);
        EQUAL(it.ptrSupport, memory == HOST_MEMORY ? PTR_HOST : PTR_HOST | PTR_CUDA | PTR_DMABUF);
        EQUAL(it.maxRecvs, MAX_RECVS);
        CHECK(it.netDeviceType == 0 && it.netDeviceVersion == 0 && it.forceFlush == 0);
        if (version >= 8 || version == FLAGCX) EQUAL(it.regIsGlobal, 1);
        if (version >= 9) CHECK(it.vProps.ndevs == 1 && it.vProps.devs[0] == dev);
        if (version >= 9) CHECK(it.maxP2pBytes == 1 << 30 && it.maxCollBytes == 1 << 30);
        if (version >= 11) EQUAL(it.maxMultiRequestSize, 1);
        if (version >= 12) CHECK(it.railId == -1 && it.planeId == -1);
        if (version != FLAGCX) continue;
        flagcx_v1 *adaptor = table;
        int found = -1;
        OK(adaptor->getDevFromName(it.name, &found));
        EQUAL(found, dev);
        EQUAL(adaptor->getDevFromName("absent", &found), INVALID_ARGUMENT);
        CHECK(!adaptor->iput && !adaptor->iget && !adaptor->iputSignal);
    }
    EQUAL(net_properties(1000, &(properties_v12){0}), INVALID_ARGUMENT);
    EQUAL(net_properties(-1, &(properties_v12){0}), INVALID_ARGUMENT);
    net_finalize();
}

/* Fuses every second device from this rank's own on, so that two rails meet two others. */
void use_a_virtual_device(void) {
    int physical = net_devices(), members[4], count = 0, speed = 0;
    properties_v12 it;
    for (int dev = device; dev < physical && count < COUNT(members); dev += 2) {
        OK(net_properties(dev, &it));
        members[count++] = dev;
        speed += it.speed;
    }
    OK(net_fuse(&device, count, members));
    EQUAL(device, physical);
    EQUAL(net_devices(), physical + 1);
    OK(net_properties(device, &it));
    EQUAL(it.speed, speed);
    EQUAL(it.vProps.ndevs, count);
    CHECK(!memcmp(it.vProps.devs, members, count * sizeof *members));
    CHECK((strchr(it.name, '+') != NULL) == (count > 1));
}

static void a_virtual_device_carries_messages(void) {
    if (version < 9) return;
    OK(net_init());
    int physical = net_devices(), refused;
    use_a_virtual_device();
    EQUAL(net_fuse(&refused, 0, &physical), INVALID_USAGE);
    EQUAL(net_fuse(&refused, 1, &physical), INVALID_USAGE);
    EQUAL(net_fuse(&refused, 2, (int[]){0, 0}), INVALID_USAGE);
    ring it = ring_open();
    pass_round(it, largest, 1);
    ring_close(it);
    net_finalize();

    /* A host that loads the library anew counts physical devices; one that kept it does not ask. */
    OK(net_init());
    EQUAL(net_devices(), physical);
    OK(net_properties(physical, &(properties_v12){0}));
    net_finalize();
}

/* A joined thread is listed for a moment longer. */
static void await_threads(int count) {
    for (int tries = 0; count_entries("/proc/self/task") != count; tries++, usleep(1000))
        CHECK(tries < 5000);
}

static void no_thread_or_descriptor_outlives_the_library(void) {
    await_threads(1);
    int descriptors = count_entries("/proc/self/fd");
    for (int round = 0; round < 2; round++) {
        OK(net_init());
        ring it = ring_open();
        pass_round(it, 64, round);
        CHECK(count_entries("/proc/self/task") > 1);
        ring_close(it);
        net_finalize();
        unload_library();
        await_threads(1);
        EQUAL(count_entries("/proc/self/fd"), descriptors);
        load_library();
    }
}

static void only_the_last_finalize_ends_what_is_left_open(void) {
    if (version < 11) return;
    net_v11 *net = table;
    void *second, *listener, *comm;
    char handle[HANDLE_BYTES];
    OK(net_init());
    OK(net->init(&second, 2, NULL, log_line, NULL));
    ring it = ring_open();
    OK(net->finalize(second));
    pass_round(it, 64, 1);
    barrier();
    OK(net_listen(handle, &listener));
    OK(net_connect(handle, &comm));
    net_finalize();
    await_threads(1);
    ring_close(it);
    OK(net_close_listen(listener));
}

const test_case table_cases[] = {
    CASE(tables_have_their_headers_sizes),
    CASE(properties_keep_to_the_contract),
    CASE(a_virtual_device_carries_messages),
    CASE(no_thread_or_descriptor_outlives_the_library),
    CASE(only_the_last_finalize_ends_what_is_left_open),
    {0},
};
