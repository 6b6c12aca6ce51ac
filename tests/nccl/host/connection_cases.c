/* Listening, connecting, accepting and closing. */
#include <signal.h>

#include "host.h"

static int connect_result(void *handle, void **comm) {
    for (;; relax()) {
        int result = net_connect(handle, comm);
        if (result != SUCCESS || *comm) return result;
    }
}

static void *accepted(void *listener) {
    for (void *comm;; relax()) {
        OK(net_accept(listener, &comm));
        if (comm) return comm;
    }
}

static void check_own_connection(ring it) {
    buffer both = net_buffer(it.send, 16);
    buffer_fill(&both, 0, 8, 1);
    EQUAL(await_length(post_send(it.send, &both, 0, 8, 0)), 8);
    EQUAL(await_length(post_recv(it.recv, &both, 8, 8, 0)), 8);
    CHECK(buffer_holds(&both, 8, 8, 1));
    net_buffer_free(it.send, &both);
    ring_close(it);
}

static void one_thread_connects_to_itself_in_any_order_through_one_listener(void) {
    OK(net_init());
    char handle[HANDLE_BYTES], copy[HANDLE_BYTES];
    void *listener;
    memset(handle, UNTOUCHED, sizeof handle);
    OK(net_listen(handle, &listener));
    ring it = {.recv = &it};
    OK(net_accept(listener, &it.recv));
    CHECK(!it.recv);

    OK(connect_result(memcpy(copy, handle, sizeof copy), &it.send));
    it.recv = accepted(listener);
    check_own_connection(it);

    /* FlagCX keeps a pointer of its own after the part that it leaves to the plugin. */
    memset(handle + FLAGCX_HANDLE_BYTES, 0x55, 8);
    it = meet(listener, handle);
    OK(net_close_listen(listener));
    check_own_connection(it);
    for (int at = FLAGCX_HANDLE_BYTES; at < HANDLE_BYTES; at++) {
        EQUAL((uint8_t)copy[at], UNTOUCHED);
        EQUAL((uint8_t)handle[at], at < FLAGCX_HANDLE_BYTES + 8 ? 0x55 : UNTOUCHED);
    }
    net_finalize();
}

static void connect_returns_while_the_listener_is_frozen(void) {
    OK(net_init());
    char own[HANDLE_BYTES] = {0}, handles[MAX_RANKS][HANDLE_BYTES];
    void *listener, *comm;
    OK(net_listen(own, &listener));
    share_handles(own, handles);
    if (rank == 0) {
        signal_rank(1, SIGSTOP);
        for (int call = 0; call < 100; call++) {
            OK(net_connect(handles[1], &comm));
            CHECK(!comm);
        }
        signal_rank(1, SIGCONT);
    }
    ring it = meet(listener, handles[(rank + 1) % ranks]);
    OK(net_close_listen(listener));
    pass_round(it, 8, 1);
    ring_close(it);
    net_finalize();
}

static void only_a_good_handle_admits_its_holder(void) {
    enum { SECRET_AT = 24 };
    OK(net_init());
    char open[HANDLE_BYTES], closed[HANDLE_BYTES], foreign[HANDLE_BYTES] = {2, 0, 0x30, 0x39};
    void *listener, *other, *comm;
    OK(net_listen(open, &listener));
    OK(net_listen(closed, &other));
    OK(net_close_listen(other));
    EQUAL(connect_result(closed, &comm), REMOTE_ERROR);
    CHECK(!comm && warned("is closed"));
    EQUAL(connect_result(foreign, &comm), INVALID_USAGE);
    CHECK(!comm && warned("every rank must load this plugin"));
    open[SECRET_AT] ^= 1;
    EQUAL(connect_result(open, &comm), REMOTE_ERROR);
    OK(net_accept(listener, &comm));
    CHECK(!comm);
    OK(net_close_listen(listener));
    net_finalize();
}

static void a_message_outlives_a_sender_that_closed_before_the_accept(void) {
    OK(net_init());
    char own[HANDLE_BYTES] = {0}, handles[MAX_RANKS][HANDLE_BYTES];
    void *listener, *comm;
    OK(net_listen(own, &listener));
    share_handles(own, handles);
    OK(connect_result(handles[(rank + 1) % ranks], &comm));
    buffer it = net_buffer(comm, 2 * KiB);
    buffer_fill(&it, 0, KiB, 7);
    EQUAL(await_length(post_send(comm, &it, 0, KiB, 3)), KiB);
    OK(net_close_send(comm));
    barrier();
    comm = accepted(listener);
    EQUAL(await_length(post_recv(comm, &it, KiB, KiB, 3)), KiB);
    CHECK(buffer_holds(&it, KiB, KiB, 7));
    EQUAL(await_result(post_recv(comm, &it, KiB, KiB, 3), NULL), REMOTE_ERROR);
    net_buffer_free(comm, &it);
    OK(net_close_recv(comm));
    OK(net_close_listen(listener));
    net_finalize();
}

static void buffers_and_communicators_close_with_requests_unfinished(void) {
    OK(net_init());
    ring it = ring_open();
    buffer out = net_buffer(it.send, largest), in = net_buffer(it.recv, largest);
    for (int at = 0; at < MAX_REQUESTS; at++) post_recv(it.recv, &in, 0, largest, 0);
    for (int at = 0; at < MAX_REQUESTS; at++) post_send(it.send, &out, 0, largest, 0);
    net_buffer_free(it.send, &out);
    OK(net_dereg_mr(it.recv, in.mr));
    buffer_set(&in, UNTOUCHED);
    barrier();
    ring_close(it);
    CHECK(buffer_untouched(&in, 0, largest));
    buffer_free(&in);
    net_finalize();
}

static void a_communicator_of_the_wrong_kind_is_an_error(void) {
    OK(net_init());
    ring it = ring_open();
    void *request;
    int done;
    EQUAL(net_isend(it.recv, NULL, 0, 0, NULL, &request), INTERNAL_ERROR);
    CHECK(!request && warned("is not a SendComm"));
    EQUAL(net_accept(it.send, &request), INTERNAL_ERROR);
    EQUAL(net_close_send(it.recv), INTERNAL_ERROR);
    EQUAL(net_close_listen(NULL), INTERNAL_ERROR);
    EQUAL(net_test(it.send, &done, NULL), INTERNAL_ERROR);
    pass_round(it, 8, 1);
    ring_close(it);
    net_finalize();
}

const test_case connection_cases[] = {
    CASE(one_thread_connects_to_itself_in_any_order_through_one_listener),
    CASE(connect_returns_while_the_listener_is_frozen),
    CASE(only_a_good_handle_admits_its_holder),
    CASE(a_message_outlives_a_sender_that_closed_before_the_accept),
    CASE(buffers_and_communicators_close_with_requests_unfinished),
    CASE(a_communicator_of_the_wrong_kind_is_an_error),
    {0},
};
