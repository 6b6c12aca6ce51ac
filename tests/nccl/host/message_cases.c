/* Sends, receives and registration. Every rank sends to the next and receives from the one before. */
#include <pthread.h>
#include <unistd.h>

#include "host.h"

enum { EAGER = 16 * KiB, GUARD = 64 };

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void flush(void *comm, const buffer *it, size_t at, int len) {
    void *request = &request;
    OK(net_iflush(comm, it->data + at, len, it->mr, &request));
    /* Without a request, FlagCX tests the finished receive again. */
    CHECK(request != &request && (request || version != FLAGCX));
    if (request) OK(await_result(request, NULL));
}

/* NCCL's RDMA transport cuts a message to its receive. Its sockets refuse one that is longer. */
static bool is_cut_short(void) {
    const char *transport = getenv("FERRYWIRE_TRANSPORTS");
    return strcmp(transport, "shm") && strcmp(transport, "tcp");
}

static void a_receive_may_be_longer_than_its_send_and_on_rdma_shorter(ring it) {
    const size_t pairs[][2] = {
        {1, 1},         {8, largest},           {EAGER, EAGER},       {EAGER, EAGER + 1},
        {9, 8},         {EAGER + 1, EAGER + 1}, {EAGER + 1, largest}, {largest - 3, largest - 3},
        {EAGER + 1, 8}, {largest, EAGER + 9},   {8, 0},               {largest, largest},
    };
    buffer out = net_buffer(it.send, largest + 1), in = net_buffer(it.recv, largest + 2 * GUARD);
    for (int round = 0; round < COUNT(pairs); round++) {
        size_t sent = pairs[round][0], room = pairs[round][1], landed = least(sent, room);
        buffer_fill(&out, 1, sent, round);
        buffer_set(&in, UNTOUCHED);
        void *receive = post_recv(it.recv, &in, GUARD - 1, room, round % 2);
        int reported = await_length(post_send(it.send, &out, 1, sent, round % 2));
        CHECK(reported == (int)sent || reported == (int)landed);
        if (sent > room && !is_cut_short()) {
            EQUAL(await_result(receive, NULL), INVALID_USAGE);
            CHECK(warned("message truncated"));
        } else {
            EQUAL(await_length(receive), landed);
            flush(it.recv, &in, GUARD - 1, landed);
            CHECK(buffer_holds(&in, GUARD - 1, landed, round));
        }
        CHECK(buffer_untouched(&in, 0, GUARD - 1));
        CHECK(buffer_untouched(&in, GUARD - 1 + landed, in.len - (GUARD - 1 + landed)));
    }
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
}

static void a_long_message_fails_its_group_at_once(void) {
    const size_t rooms[] = {8, EAGER + 1};
    ring it = ring_open();
    buffer out = net_buffer(it.send, 2 * EAGER), in = net_buffer(it.recv, 4 * EAGER);
    for (int round = 0; round < COUNT(rooms); round++) {
        void *data[] = {in.data, in.data + 2 * EAGER}, *mrs[] = {in.mr, in.mr}, *receive;
        size_t sizes[] = {8, rooms[round]};
        OK(net_irecv(it.recv, 2, data, sizes, (int[]){0, 1}, mrs, &receive));
        OK(await_result(post_send(it.send, &out, 0, rooms[round] + 1, 1), NULL));
        EQUAL(await_result(receive, NULL), INVALID_USAGE);
        CHECK(warned("with tag 1"));
        /* The group's other sender is not left waiting. */
        EQUAL(await_length(post_send(it.send, &out, 0, 8, 0)), 8);
    }
    barrier();
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
    ring_close(it);
}

static void sends_may_all_be_posted_before_any_receive(ring it) {
    const size_t lens[] = {EAGER + 1, 8, 2 * EAGER, 0, EAGER}, stride = 2 * EAGER;
    buffer out = net_buffer(it.send, COUNT(lens) * stride), in = net_buffer(it.recv, stride);
    void *sends[COUNT(lens)];
    for (int at = 0; at < COUNT(lens); at++) {
        buffer_fill(&out, at * stride, lens[at], at);
        sends[at] = post_send(it.send, &out, at * stride, lens[at], 5);
    }
    barrier();
    for (int at = 0; at < COUNT(lens); at++) {
        EQUAL(await_length(post_recv(it.recv, &in, 0, stride, 5)), lens[at]);
        CHECK(buffer_holds(&in, 0, lens[at], at));
    }
    for (int at = 0; at < COUNT(lens); at++) EQUAL(await_length(sends[at]), lens[at]);
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
}

static void empty_messages_need_no_memory_handle(ring it) {
    const buffer none = {0}, unrelated = {.data = (char *)16, .mr = (void *)24};
    void *first = post_recv(it.recv, &none, 0, 0, 0), *second = post_recv(it.recv, &unrelated, 0, 0, 0);
    EQUAL(await_length(post_send(it.send, &unrelated, 0, 0, 0)), 0);
    OK(await_result(post_send(it.send, &none, 0, 0, 0), NULL));
    EQUAL(await_length(second), 0);
    EQUAL(await_length(first), 0);
    flush(it.recv, &unrelated, 0, 0);
}

enum { GROUPS = 3, SLOT = EAGER + 100 };

static size_t grouped_len(int group, int tag) {
    const size_t lens[] = {SLOT, 0, 1 + tag, EAGER};
    return lens[(group + tag) % COUNT(lens)];
}

static void grouped_receives_match_by_tag_in_posting_order(ring it) {
    const int tags[MAX_RECVS] = {3, 0, 7, -1, 1 << 30, 5, 2, 6};
    buffer out = net_buffer(it.send, GROUPS * MAX_RECVS * SLOT), in = net_buffer(it.recv, out.len);
    void *receives[GROUPS], *sends[GROUPS * MAX_RECVS];
    for (int group = 0; group < GROUPS; group++) {
        void *data[MAX_RECVS], *mrs[MAX_RECVS];
        size_t sizes[MAX_RECVS];
        int rotated[MAX_RECVS];
        for (int at = 0; at < MAX_RECVS; at++) {
            int which = (at + group) % MAX_RECVS;
            data[at] = in.data + (group * MAX_RECVS + which) * SLOT;
            mrs[at] = in.mr, sizes[at] = SLOT, rotated[at] = tags[which];
        }
        OK(net_irecv(it.recv, MAX_RECVS, data, sizes, rotated, mrs, &receives[group]));
        CHECK(receives[group]);
    }
    /* Each tag's messages go together, so later groups fill before the first is whole. */
    for (int which = MAX_RECVS - 1; which >= 0; which--)
        for (int group = 0; group < GROUPS; group++) {
            int slot = group * MAX_RECVS + which, len = grouped_len(group, which);
            buffer_fill(&out, slot * SLOT, len, slot);
            sends[slot] = post_send(it.send, &out, slot * SLOT, len, tags[which]);
        }
    for (int group = GROUPS - 1; group >= 0; group--) {
        int sizes[MAX_RECVS + 1] = {[MAX_RECVS] = -1};
        OK(await_result(receives[group], sizes));
        EQUAL(sizes[MAX_RECVS], -1);
        for (int at = 0; at < MAX_RECVS; at++) {
            int which = (at + group) % MAX_RECVS, slot = group * MAX_RECVS + which;
            EQUAL(sizes[at], grouped_len(group, which));
            CHECK(buffer_holds(&in, slot * SLOT, sizes[at], slot));
            EQUAL(await_length(sends[slot]), sizes[at]);
        }
    }
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
}

static void full_communicators_push_back_with_a_null_request(ring it) {
    enum { SENDS = MAX_REQUESTS * MAX_RECVS };
    buffer out = net_buffer(it.send, SENDS * 8), in = net_buffer(it.recv, SENDS * 8);
    buffer_fill(&out, 0, out.len, 1);
    void *receives[MAX_REQUESTS + 1], *sends[SENDS], *refused;
    for (int at = 0; at <= MAX_REQUESTS; at++) {
        void *data[MAX_RECVS], *mrs[MAX_RECVS];
        size_t sizes[MAX_RECVS];
        int tags[MAX_RECVS];
        for (int tag = 0; tag < MAX_RECVS; tag++) {
            data[tag] = in.data + (at % MAX_REQUESTS * MAX_RECVS + tag) * 8;
            mrs[tag] = in.mr, sizes[tag] = 8, tags[tag] = tag;
        }
        OK(net_irecv(it.recv, MAX_RECVS, data, sizes, tags, mrs, &receives[at]));
        CHECK((receives[at] != NULL) == (at < MAX_REQUESTS));
    }
    for (int at = 0; at < SENDS; at++) sends[at] = post_send(it.send, &out, at * 8, 8, at % MAX_RECVS);
    OK(net_isend(it.send, out.data, 8, 0, out.mr, &refused));
    CHECK(!refused);
    for (int at = 0; at < SENDS; at++) EQUAL(await_length(sends[at]), 8);
    for (int at = 0; at < MAX_REQUESTS; at++) OK(await_result(receives[at], NULL));
    CHECK(buffer_holds(&in, 0, in.len, 1));
    net_buffer_free(it.send, &out);
    net_buffer_free(it.recv, &in);
    /* What was pushed back left nothing behind to take this message. */
    pass_round(it, 8, 2);
}

/* More than the engine leaves unanswered, to a peer whose host makes no calls meanwhile. */
static void a_finished_sends_buffer_may_be_reused_at_once(ring it) {
    enum { SENDS = 300 };
    buffer own = net_buffer(it.send, 8);
    for (int at = 0; at < SENDS; at++) {
        buffer_fill(&own, 0, 8, at);
        EQUAL(await_length(post_send(it.send, &own, 0, 8, 0)), 8);
    }
    barrier();
    for (int at = 0; at < SENDS; at++) {
        EQUAL(await_length(post_recv(it.recv, &own, 0, 8, 0)), 8);
        CHECK(buffer_holds(&own, 0, 8, at));
    }
    net_buffer_free(it.send, &own);
}

static void a_registration_serves_every_communicator_and_may_overlap_others(ring it) {
    enum { PART = 2 * EAGER };
    buffer whole = net_buffer(it.send, 3 * PART), inner = whole;
    int type = memory == HOST_MEMORY ? PTR_HOST : PTR_CUDA;
    OK(net_reg_mr(it.send, whole.data + PART, 2 * PART, type, &inner.mr));
    OK(net_dereg_mr(it.recv, whole.mr));
    ring other = ring_open();
    buffer_fill(&inner, PART, PART, 4);
    void *receive = post_recv(other.recv, &inner, 2 * PART, PART, 0);
    EQUAL(await_length(post_send(other.send, &inner, PART, PART, 0)), PART);
    EQUAL(await_length(receive), PART);
    CHECK(buffer_holds(&inner, 2 * PART, PART, 4) && buffer_untouched(&inner, 0, PART));
    ring_close(other);
    net_buffer_free(it.send, &inner);
}

static void wrong_buffers_are_refused_and_nothing_is_posted(ring it) {
    buffer own = net_buffer(it.send, 64);
    void *request, *mr, *data[MAX_RECVS + 1] = {own.data, own.data + 60};
    void *mrs[MAX_RECVS + 1] = {own.mr, own.mr};
    size_t sizes[MAX_RECVS + 1] = {8, 8};
    int tags[MAX_RECVS + 1] = {0};
    EQUAL(net_isend(it.send, own.data + 1, 64, 0, own.mr, &request), INVALID_ARGUMENT);
    CHECK(warned("are not within the 64 registered"));
    EQUAL(net_isend(it.send, own.data - 1, 8, 0, own.mr, &request), INVALID_ARGUMENT);
    EQUAL(net_isend(it.send, own.data, -1, 0, own.mr, &request), INVALID_ARGUMENT);
    EQUAL(net_isend(it.send, own.data, 8, 0, NULL, &request), INTERNAL_ERROR);
    EQUAL(net_irecv(it.recv, 2, data, sizes, tags, mrs, &request), INVALID_ARGUMENT);
    EQUAL(net_irecv(it.recv, 0, data, sizes, tags, mrs, &request), INTERNAL_ERROR);
    EQUAL(net_irecv(it.recv, MAX_RECVS + 1, data, sizes, tags, mrs, &request), INTERNAL_ERROR);
    EQUAL(net_reg_mr(it.send, NULL, 8, PTR_HOST, &mr), INVALID_ARGUMENT);
    EQUAL(net_reg_mr(it.send, own.data, 8, 9, &mr), INVALID_ARGUMENT);
    /* RCCL passes -1 for a buffer of several segments. */
    if (version != FLAGCX) EQUAL(net_reg_dmabuf(it.send, own.data, 8, 0, -1, &mr), INVALID_ARGUMENT);
    if (memory == HOST_MEMORY) {
        /* With no driver, FlagCX wants success and no handle, and then copies through the host. */
        int result = version == FLAGCX ? SUCCESS : INVALID_USAGE;
        mr = &mr;
        EQUAL(net_reg_mr(it.send, own.data, 8, PTR_CUDA, &mr), result);
        CHECK(!mr);
        EQUAL(net_reg_dmabuf(it.send, own.data, 8, 0, STDIN_FILENO, &mr), result);
    }
    if (memory == GPU_DMABUF) {
        uint64_t offset;
        int fd = buffer_export(&own, &offset);
        int result = net_reg_dmabuf(it.send, own.data, 64, offset + MiB, fd, &mr);
        EQUAL(result, version == FLAGCX ? SUCCESS : SYSTEM_ERROR);
        close(fd);
    }
    CHECK(!request && !mr);
    net_buffer_free(it.send, &own);
    pass_round(it, 8, 1);
}

static atomic_bool is_serving;

static void *serve(void *comm) {
    do {
        buffer it = net_buffer(comm, KiB);
        net_buffer_free(comm, &it);
        relax();
    } while (is_serving);
    return NULL;
}

static void a_service_thread_registers_beside_the_progress_thread(ring it) {
    pthread_t service;
    is_serving = true;
    OK(pthread_create(&service, NULL, serve, it.send));
    for (int round = 0; round < 6; round++) pass_round(it, round % 2 ? 8 : 2 * EAGER, round);
    is_serving = false;
    OK(pthread_join(service, NULL));
}

/* The cases share one connection, as each leaves it with nothing in flight. */
static void messages_keep_to_the_contract(void) {
    OK(net_init());
    ring it = ring_open();
    /* A receive that failed keeps its place, so this one has a connection to itself. */
    ring own = ring_open();
    a_receive_may_be_longer_than_its_send_and_on_rdma_shorter(own);
    barrier();
    ring_close(own);
    if (!is_cut_short()) a_long_message_fails_its_group_at_once();
    if (!sends_wait()) sends_may_all_be_posted_before_any_receive(it);
    empty_messages_need_no_memory_handle(it);
    grouped_receives_match_by_tag_in_posting_order(it);
    full_communicators_push_back_with_a_null_request(it);
    if (!sends_wait()) a_finished_sends_buffer_may_be_reused_at_once(it);
    a_registration_serves_every_communicator_and_may_overlap_others(it);
    wrong_buffers_are_refused_and_nothing_is_posted(it);
    a_service_thread_registers_beside_the_progress_thread(it);
    ring_close(it);
    net_finalize();
}

const test_case message_cases[] = {CASE(messages_keep_to_the_contract), {0}};
