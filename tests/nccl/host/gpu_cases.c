/* GPU memory, on the stand-in driver. DRIVER_COUNTS lists the driver's counters that a case reads. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

static uint64_t counted(void) {
    uint64_t (*count)(int) = gpu_function("test_gpu_count"), sum = 0;
    char *list = getenv("DRIVER_COUNTS");
    CHECK(count && list);
    while (*list) sum += count(strtol(list, &list, 10));
    return sum;
}

static void lose_routes(void) {
    setenv("TEST_GPU_DMABUF", "0", 1);
    setenv("TEST_GPU_PEER_MEMORY", "0", 1);
}

static buffer registered(void *comm, size_t len, bool is_on_gpu) {
    memory_kind of_gpu = memory;
    if (!is_on_gpu) memory = HOST_MEMORY;
    buffer it = net_buffer(comm, len);
    memory = of_gpu;
    return it;
}

/* Until the kernel stops, the driver blocks every copy, launch and wait. */
static void spin_kernel(bool spins) {
    void (*spin)(bool) = gpu_function("test_gpu_spin");
    CHECK(spin);
    spin(spins);
}

static void send_one(void *comm, const buffer *it, size_t at, size_t len, bool is_first) {
    void *request = NULL;
    /* Long enough, once, for a plugin that gives up waiting for the receiver. */
    for (int tries = !is_first ? 0 : len == 16 * KiB + 8 ? 30 : 2; tries > 0 && !request; tries--) {
        OK(net_isend(comm, it->data + at, len, 0, it->mr, &request));
        usleep(5000);
    }
    barrier();
    EQUAL(await_length(request ?: post_send(comm, it, at, len, 0)), len);
}

static void receive_one(void *comm, const buffer *it, size_t at, size_t len, bool is_first) {
    if (!is_first) barrier();
    /* NCCL offers a whole step, however short the message. */
    void *request = post_recv(comm, it, at, it->len - at, 0);
    if (is_first) barrier();
    EQUAL(await_length(request), len);
    OK(net_iflush(comm, it->data + at, len, it->mr, &request));
    if (request) OK(await_result(request, NULL));
}

/* A short message, an empty one and a long one, sent in reverse to one receive. */
enum { GROUP = 3, GROUP_BYTES = 8 + 20 * KiB };

static void pass_group(ring it, const buffer *own, size_t at) {
    size_t lens[GROUP] = {8, 0, GROUP_BYTES - 8}, rooms[GROUP] = {8, 8, GROUP_BYTES - 8};
    size_t places[GROUP] = {at, at + GROUP_BYTES, at + 8};
    if (rank == 0) {
        for (int tag = GROUP - 1; tag >= 0; tag--)
            EQUAL(await_length(post_send(it.send, own, places[tag], lens[tag], tag)), lens[tag]);
        return;
    }
    void *data[GROUP], *mrs[GROUP], *request;
    int sizes[GROUP];
    for (int tag = 0; tag < GROUP; tag++) data[tag] = own->data + places[tag], mrs[tag] = own->mr;
    OK(net_irecv(it.recv, GROUP, data, rooms, (int[]){0, 1, 2}, mrs, &request));
    OK(await_result(request, sizes));
    for (int tag = 0; tag < GROUP; tag++) EQUAL(sizes[tag], lens[tag]);
}

/* Rank 0 sends every size to rank 1, on a connection that has carried nothing yet. */
static void pass_every_size(bool from_gpu, bool to_gpu, bool is_sender_first) {
    const size_t longest = to_gpu ? largest : 128 * KiB;
    const size_t lens[] = {8, 0, 128, 4 * KiB, 16 * KiB, 16 * KiB + 8, 256 * KiB, longest};
    size_t total = GROUP_BYTES, at = 0;
    for (int which = 0; which < COUNT(lens); which++) total += lens[which];
    ring it = ring_open();
    void *comm = rank == 0 ? it.send : it.recv;
    buffer own = registered(comm, total + 8, rank == 0 ? from_gpu : to_gpu);
    if (rank == 0) buffer_fill(&own, 0, total, 1);

    uint64_t before = counted();
    spin_kernel(true);
    barrier();
    for (int which = 0; which < COUNT(lens); at += lens[which++]) {
        if (rank == 0) send_one(comm, &own, at, lens[which], is_sender_first);
        else receive_one(comm, &own, at, lens[which], !is_sender_first);
    }
    pass_group(it, &own, at);
    barrier();
    EQUAL(counted() - before, 0);
    spin_kernel(false);

    if (rank == 1) CHECK(buffer_holds(&own, 0, total, 1) && buffer_untouched(&own, total, 8));
    net_buffer_free(comm, &own);
    ring_close(it);
}

static void messages_pass_while_a_kernel_spins(void) {
    OK(net_init());
    for (int is_sender_first = 0; is_sender_first < 2; is_sender_first++) {
        pass_every_size(true, true, is_sender_first);
        pass_every_size(false, true, is_sender_first);
        pass_every_size(true, false, is_sender_first);
    }
    net_finalize();
}

/* The rank with no GPU has to wait for advertisements, and to make them. */
static void a_peer_without_gpu_support_spares_the_driver(void) {
    if (rank == 0) lose_routes();
    OK(net_init());
    EQUAL(sends_wait(), rank);
    ring it = ring_open();
    buffer own = registered(it.send, 16, rank == 1);
    buffer_fill(&own, 0, 8, rank);
    uint64_t before = counted();
    spin_kernel(true);
    void *receive = post_recv(it.recv, &own, 8, 8, 0);
    EQUAL(await_length(post_send(it.send, &own, 0, 8, 0)), 8);
    EQUAL(await_length(receive), 8);
    EQUAL(counted() - before, 0);
    spin_kernel(false);
    CHECK(buffer_holds(&own, 8, 8, 1 - rank));
    barrier();
    net_buffer_free(it.send, &own);
    ring_close(it);
    net_finalize();
}

/* BREAK_RAIL takes down the only rail. The socket that the connection began on still works. */
static void losing_every_rail_fails_and_stages_nothing(void) {
    OK(net_init());
    ring it = ring_open();
    pass_round(it, 8, 1);
    buffer own = net_buffer(it.send, 16);
    uint64_t before = counted();
    spin_kernel(true);
    barrier();
    if (rank == 0) OK(system(getenv("BREAK_RAIL")));
    barrier();
    void *receive = post_recv(it.recv, &own, 8, 8, 0);
    EQUAL(await_result(post_send(it.send, &own, 0, 8, 0), NULL), REMOTE_ERROR);
    EQUAL(await_result(receive, NULL), REMOTE_ERROR);
    EQUAL(counted() - before, 0);
    spin_kernel(false);
    barrier();
    if (rank == 0) OK(system(getenv("MEND_RAIL")));
    net_buffer_free(it.send, &own);
    ring_close(it);
    net_finalize();
}

/* On the simulated libfabric, which joins the NICs of one process only. NIC 0 is beside the GPU. */
static void a_fused_efa_has_gpu_memory_on_its_far_nic_and_spares_the_driver(void) {
    enum { NEAR = 0, FAR = 4, REGIONS = 0, DRIVER_CALLS = 6, LEN = 40 * KiB };
    OK(net_init());
    uint64_t (*of_nic)(int, int) = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "simulated_count");
    OK(net_fuse(&device, 2, (int[]){NEAR, FAR}));
    ring it = ring_open();
    uint64_t regions = of_nic(FAR, REGIONS);
    buffer own = net_buffer(it.send, 2 * LEN);
    EQUAL(of_nic(FAR, REGIONS), regions + 1);

    buffer_fill(&own, 0, LEN, 1);
    uint64_t before = counted();
    spin_kernel(true);
    void *receive = post_recv(it.recv, &own, LEN, LEN, 0);
    EQUAL(await_length(post_send(it.send, &own, 0, LEN, 0)), LEN);
    EQUAL(await_length(receive), LEN);
    EQUAL(counted() - before + of_nic(NEAR, DRIVER_CALLS) + of_nic(FAR, DRIVER_CALLS), 0);
    spin_kernel(false);
    CHECK(buffer_holds(&own, LEN, LEN, 1));
    net_buffer_free(it.send, &own);
    ring_close(it);
    net_finalize();
}

/* Prints the kinds of pointer that the device takes, and what registering GPU memory gives. With
 * LOSE_ROUTES, no NIC reaches the GPU any more by then. */
static void describe_gpu_support(void) {
    OK(net_init());
    properties_v12 properties;
    OK(net_properties(device, &properties));
    printf("%s takes %d", properties.name, properties.ptrSupport);
    if (!getenv("GPU_IS_AMD")) {
        if (getenv("LOSE_ROUTES")) lose_routes();
        ring it = ring_open();
        buffer own = buffer_new(64, GPU_MEMORY);
        printf(", regMr %d", net_reg_mr(it.send, own.data, own.len, PTR_CUDA, &own.mr));
        net_buffer_free(it.send, &own);
        ring_close(it);
    }
    printf(", counted %s\n", counted() == 0 ? "none" : counted() == 1 ? "one" : "several");
    net_finalize();
}

/* On a chip that no loaded driver knows, as on one with no driver, FlagCX is left to copy. */
static void another_chips_memory_is_declined(void) {
    OK(net_init());
    ring it = ring_open();
    void *foreign = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *mr = &mr;
    OK(net_reg_mr(it.send, foreign, 4096, PTR_CUDA, &mr));
    CHECK(!mr);
    pass_round(it, 8, 1);
    ring_close(it);
    net_finalize();
}

const test_case gpu_cases[] = {
    CASE(messages_pass_while_a_kernel_spins),
    CASE(a_peer_without_gpu_support_spares_the_driver),
    CASE(losing_every_rail_fails_and_stages_nothing),
    CASE(a_fused_efa_has_gpu_memory_on_its_far_nic_and_spares_the_driver),
    CASE(describe_gpu_support),
    CASE(another_chips_memory_is_declined),
    {0},
};
