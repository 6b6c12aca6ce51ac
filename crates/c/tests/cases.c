/* The cases of the C API, each in a process of its own. The argument is the transport. */
#include <errno.h>
#include <ferrywire.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition,         \
                            ferrywire_last_error().message),                                       \
                    exit(1)))
#define OK(call) CHECK((call) == FERRYWIRE_OK)
#define FAILS(call, wanted, words)                                                                 \
    CHECK((call) == (wanted) && ferrywire_last_error().status == (wanted) &&                       \
          strstr(ferrywire_last_error().message, words))
#define INVALID(call, words) FAILS(call, FERRYWIRE_INVALID, words)

/* The stand-in GPU driver's. */
void *test_gpu_create_stream(int gpu);
void *test_gpu_queue_write(int gpu, void *stream, uintptr_t to, const void *bytes, size_t len);
void test_gpu_release_write(void *write);

enum { SIZE = 1 << 16 };

static const char *transport;
static unsigned char source[SIZE], target[SIZE];
static ferrywire_engine *near, *far;
static ferrywire_region *local, *owned;
static ferrywire_peer *peer;
static ferrywire_remote *remote;

static ferrywire_engine *start_engine(void) {
    ferrywire_setting setting = {"transports", transport};
    ferrywire_engine *engine;
    OK(ferrywire_engine_new(&setting, 1, &engine));
    return engine;
}

static void connect_pair(void) {
    for (int at = 0; at < SIZE; at++) source[at] = (unsigned char)(at % 251 + 1);
    near = start_engine();
    far = start_engine();
    OK(ferrywire_register(near, NULL, source, SIZE, FERRYWIRE_LOCAL, &local));
    OK(ferrywire_register(far, "kv", target, SIZE, FERRYWIRE_READ_WRITE, &owned));
    OK(ferrywire_connect(near, ferrywire_engine_address(far), NULL, &peer));
    OK(ferrywire_lookup(peer, "kv", &remote));
    CHECK(!strcmp(ferrywire_peer_transport(peer), transport));
}

static ferrywire_status write_one(ferrywire_region *from, uint64_t length,
                                  const ferrywire_options *options, ferrywire_transfer **transfer) {
    ferrywire_block block = {0, 0, length};
    return ferrywire_write(peer, &(ferrywire_batch){from, remote, &block, 1}, 1, options, transfer);
}

static ferrywire_status finish(ferrywire_transfer *transfer) {
    ferrywire_status status = ferrywire_transfer_wait(transfer, FERRYWIRE_FOREVER, NULL);
    ferrywire_transfer_free(transfer);
    return status;
}

static ferrywire_completion next_in_event_loop(ferrywire_queue *queue) {
    ferrywire_completion done;
    while (ferrywire_queue_pop(queue, 0, &done) == FERRYWIRE_TIMEOUT) {
        CHECK(poll(&(struct pollfd){ferrywire_queue_fd(queue), POLLIN, 0}, 1, 60000) == 1);
    }
    return done;
}

static void batches_move_and_notify(void) {
    ferrywire_region *second;
    ferrywire_remote *other;
    ferrywire_transfer *transfer;
    ferrywire_notification *note;
    ferrywire_peer *back;
    ferrywire_stats stats;
    ferrywire_status status;
    uint64_t bytes;

    connect_pair();
    OK(ferrywire_allocate(far, NULL, 100, FERRYWIRE_READ_WRITE, &second));
    OK(ferrywire_lookup(peer, ferrywire_region_name(second), &other));
    CHECK(ferrywire_remote_length(other) == 100 && ferrywire_region_length(second) == 100);
    CHECK(ferrywire_notification_wait(far, 0, &note) == FERRYWIRE_TIMEOUT && !note);

    ferrywire_block blocks[] = {{1, 30000, 20000}, {7, 5, 3}, {50, 10, 90}};
    ferrywire_batch batches[] = {{local, remote, blocks, 2}, {local, other, blocks + 2, 1}};
    ferrywire_options options = {.notify = "a\0b", .notify_length = 3};
    OK(ferrywire_write(peer, batches, 2, &options, &transfer));
    OK(ferrywire_notification_wait(far, 60, &note));
    CHECK(!memcmp(target + 30000, source + 1, 20000) && !memcmp(target + 5, source + 7, 3));
    CHECK(!memcmp((char *)ferrywire_region_address(second) + 10, source + 50, 90) && !target[8]);
    CHECK(ferrywire_notification_length(note) == 3);
    CHECK(!memcmp(ferrywire_notification_data(note), "a\0b", 3));
    while ((status = ferrywire_transfer_wait(transfer, 0, &bytes)) == FERRYWIRE_TIMEOUT) {}
    CHECK(status == FERRYWIRE_OK && bytes == 20093);

    OK(ferrywire_notification_peer(note, &back));
    CHECK(ferrywire_peer_id(back) == ferrywire_peer_id(peer));
    CHECK(!strcmp(ferrywire_peer_address(back), ferrywire_engine_address(near)));

    memset(source, 0, SIZE);
    OK(ferrywire_read(peer, batches, 1, NULL, &transfer));
    OK(ferrywire_engine_drain(near, FERRYWIRE_FOREVER));
    OK(finish(transfer));
    CHECK(source[0] == 0 && source[1] == 2 && source[20000] == 20000 % 251 + 1);
    OK(ferrywire_peer_stats(peer, &stats));
    CHECK(stats.bytes_written == 20093 && stats.bytes_read == 20003 && stats.latency_p99 > 0);
}

static void freeing_takes_memory_back(void) {
    ferrywire_lease *lease;
    ferrywire_queue *queue;
    ferrywire_transfer *transfer;
    uint8_t id[FERRYWIRE_LEASE_ID_SIZE];
    uint64_t bytes;

    connect_pair();
    OK(ferrywire_queue_new(&queue));
    OK(ferrywire_lease_new(far, &lease));
    OK(ferrywire_queue_add_lease(queue, 1, lease));
    CHECK(ferrywire_lease_wait(lease, 0, NULL) == FERRYWIRE_TIMEOUT);
    memcpy(id, ferrywire_lease_id(lease), sizeof id);
    ferrywire_lease_free(lease);
    OK(write_one(local, SIZE, &(ferrywire_options){.lease = id}, &transfer));
    FAILS(finish(transfer), FERRYWIRE_CLOSED, "lease");
    CHECK(next_in_event_loop(queue).status == FERRYWIRE_CLOSED && !target[0]);

    OK(ferrywire_lease_new(far, &lease));
    OK(write_one(local, 8, &(ferrywire_options){.lease = ferrywire_lease_id(lease)}, &transfer));
    OK(ferrywire_lease_wait(lease, FERRYWIRE_FOREVER, &bytes));
    CHECK(bytes == 8 && target[7] == 8);
    OK(ferrywire_lease_close(lease));

    ferrywire_region_free(owned);
    ferrywire_status status = write_one(local, SIZE, NULL, &transfer);
    CHECK((status ? status : finish(transfer)) == FERRYWIRE_CLOSED && !target[8]);

    /* The other handles outlive their engine. */
    ferrywire_engine_free(near);
    CHECK(ferrywire_notify(peer, "", 0, &transfer) == FERRYWIRE_CLOSED && !transfer);
    ferrywire_peer_free(peer);
    ferrywire_region_free(local);
}

static void a_queue_gives_everything(void) {
    ferrywire_queue *queue, *sent;
    ferrywire_transfer *transfer;
    ferrywire_completion done;

    connect_pair();
    OK(ferrywire_queue_new(&queue));
    OK(ferrywire_queue_new(&sent));
    OK(ferrywire_queue_watch_notifications(queue, 1, far));
    for (char number = 0; number < 20; number++) {
        OK(ferrywire_notify(peer, &number, 1, &transfer));
        OK(ferrywire_queue_add_transfer(sent, 1u << number, transfer));
        ferrywire_transfer_free(transfer);
    }
    uint64_t keys = 0;
    for (char number = 0; number < 20; number++) {
        done = next_in_event_loop(queue);
        CHECK(done.key == 1 && !memcmp(ferrywire_notification_data(done.notification), &number, 1));
        ferrywire_notification_free(done.notification);
        OK(ferrywire_queue_pop(sent, FERRYWIRE_FOREVER, &done));
        OK(done.status);
        keys += done.key;
    }
    CHECK(keys == (1u << 20) - 1 && ferrywire_queue_pop(sent, 0.001, &done) == FERRYWIRE_TIMEOUT);

    ferrywire_engine *third = start_engine();
    OK(ferrywire_queue_watch_peers(queue, 2, third));
    OK(ferrywire_connect(third, ferrywire_engine_address(far), NULL, &peer));
    uint64_t id = ferrywire_peer_id(peer);
    done = next_in_event_loop(queue);
    CHECK(done.key == 2 && done.status == FERRYWIRE_OK && ferrywire_peer_id(done.peer) == id);
    OK(ferrywire_peer_close(peer));
    done = next_in_event_loop(queue);
    CHECK(done.status == FERRYWIRE_CLOSED && ferrywire_peer_id(done.peer) == id);

    ferrywire_engine_free(far);
    done = next_in_event_loop(queue);
    CHECK(done.key == 1 && done.status == FERRYWIRE_CLOSED && !done.notification);
    ferrywire_queue_free(queue);
}

static void a_killed_peer_is_named(void) {
    char address[64];
    int ends[2];
    ferrywire_transfer *transfer;
    ferrywire_stats stats;

    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        alarm(120);
        snprintf(address, sizeof address, "%s", ferrywire_engine_address(start_engine()));
        CHECK(write(ends[1], address, sizeof address) == sizeof address);
        pause();
    }
    CHECK(read(ends[0], address, sizeof address) == sizeof address);
    OK(ferrywire_connect(start_engine(), address, NULL, &peer));
    OK(ferrywire_peer_status(peer));
    kill(child, SIGSTOP);
    waitpid(child, NULL, WUNTRACED);
    ferrywire_status sent = ferrywire_notify(peer, NULL, 0, &transfer);
    ferrywire_status waited = ferrywire_transfer_wait(transfer, 0.02, NULL);
    ferrywire_status counted = ferrywire_peer_stats(peer, &stats);
    kill(child, SIGKILL);
    CHECK(!sent && waited == FERRYWIRE_TIMEOUT && !counted && stats.oldest >= 0.02);
    CHECK(finish(transfer) == FERRYWIRE_PEER_LOST);
    ferrywire_error error = ferrywire_last_error();
    CHECK(error.cause == FERRYWIRE_CAUSE_HUNG_UP && !strcmp(error.peer, address));
}

static void bad_arguments_are_errors(void) {
    ferrywire_engine *engine;
    ferrywire_region *region;
    ferrywire_peer *other;
    ferrywire_remote *absent;
    ferrywire_transfer *transfer;
    ferrywire_notification *note;
    ferrywire_lease *lease;
    ferrywire_queue *queue;
    ferrywire_completion done;
    ferrywire_stats stats;

    connect_pair();
    const char *address = ferrywire_engine_address(far);
    INVALID(ferrywire_engine_new(NULL, 0, NULL), "`result` is NULL");
    INVALID(ferrywire_engine_new(NULL, 1, &engine), "`settings` is NULL");
    INVALID(ferrywire_engine_new(&(ferrywire_setting){"token", NULL}, 1, &engine), "`value`");
    INVALID(ferrywire_engine_new(&(ferrywire_setting){"tokn", "x"}, 1, &engine), "tokn");
    FAILS(ferrywire_engine_new(&(ferrywire_setting){"listen", address}, 1, &engine),
          FERRYWIRE_SYSTEM, address);
    CHECK(ferrywire_last_error().os_error == EADDRINUSE && !engine);

    INVALID(ferrywire_register(NULL, "a", source, 8, FERRYWIRE_LOCAL, &region), "`engine`");
    INVALID(ferrywire_register(near, "a", NULL, 8, FERRYWIRE_LOCAL, &region), "not memory");
    INVALID(ferrywire_register(near, "\xff", source, 8, FERRYWIRE_LOCAL, &region), "UTF-8");
    INVALID(ferrywire_allocate(near, "a", 8, 3, &region), "3 is no ferrywire_access");
    INVALID(ferrywire_allocate_on_gpu(near, "a", 8, FERRYWIRE_LOCAL, -1, &region), "GPU's number");
    CHECK(ferrywire_allocate(near, "a", UINT64_MAX, FERRYWIRE_LOCAL, &region) && !region);

    INVALID(ferrywire_connect(near, NULL, NULL, &other), "`address`");
    FAILS(ferrywire_connect(near, address, "wrong", &other), FERRYWIRE_ACCESS_DENIED, "token");
    FAILS(ferrywire_lookup(peer, "absent", &absent), FERRYWIRE_NOT_FOUND, "absent");

    ferrywire_block block = {0, 0, 8};
    ferrywire_batch batches[] = {{local, remote, &block, 1}, {local, NULL, &block, 1}};
    INVALID(ferrywire_write(peer, batches, 1, NULL, NULL), "`result`");
    INVALID(ferrywire_write(peer, batches, 2, NULL, &transfer), "`remote`");
    INVALID(ferrywire_write(peer, batches, SIZE_MAX, NULL, &transfer), "cannot be an array");
    INVALID(ferrywire_read(peer, NULL, 1, NULL, &transfer), "`batches`");
    INVALID(ferrywire_read(NULL, batches, 1, NULL, &transfer), "`peer`");
    INVALID(write_one(NULL, 8, NULL, &transfer), "`local`");
    INVALID(write_one(owned, 8, NULL, &transfer), "another engine");
    INVALID(write_one(local, SIZE + 1, NULL, &transfer), "65537");
    INVALID(write_one(local, 8, &(ferrywire_options){.notify_length = 1}, &transfer), "`notify`");
    OK(ferrywire_write(peer, NULL, 0, NULL, &transfer));
    INVALID(ferrywire_transfer_wait(transfer, NAN, NULL), "timeout");
    INVALID(ferrywire_transfer_wait(transfer, -2, NULL), "timeout");
    OK(ferrywire_transfer_wait(transfer, INFINITY, NULL));
    CHECK(!target[0]);
    OK(ferrywire_notify(peer, "", 0, &transfer));
    OK(ferrywire_notification_wait(far, 1e19, &note));
    OK(ferrywire_engine_drain(near, 1e19));

    OK(ferrywire_queue_new(&queue));
    ferrywire_status statuses[] = {
        ferrywire_engine_drain(NULL, 0),
        ferrywire_engine_close(NULL),
        ferrywire_region_close(NULL),
        ferrywire_peer_status(NULL),
        ferrywire_peer_stats(NULL, &stats),
        ferrywire_peer_stats(peer, NULL),
        ferrywire_peer_close(NULL),
        ferrywire_lookup(NULL, "kv", &absent),
        ferrywire_lookup(peer, NULL, &absent),
        ferrywire_transfer_wait(NULL, 0, NULL),
        ferrywire_transfer_cancel(NULL),
        ferrywire_notify(peer, NULL, 1, &transfer),
        ferrywire_notification_wait(NULL, 0, &note),
        ferrywire_notification_peer(NULL, &other),
        ferrywire_lease_new(NULL, &lease),
        ferrywire_lease_wait(NULL, 0, NULL),
        ferrywire_lease_close(NULL),
        ferrywire_queue_new(NULL),
        ferrywire_queue_add_transfer(queue, 0, NULL),
        ferrywire_queue_add_lease(queue, 0, NULL),
        ferrywire_queue_watch_notifications(NULL, 0, far),
        ferrywire_queue_watch_peers(queue, 0, NULL),
        ferrywire_queue_pop(NULL, 0, &done),
        ferrywire_queue_pop(queue, 0, NULL),
        ferrywire_set_logger(NULL, NULL),
    };
    for (size_t at = 0; at < sizeof statuses / sizeof *statuses; at++) {
        CHECK(statuses[at] == FERRYWIRE_INVALID);
    }
    CHECK(!ferrywire_engine_address(NULL) && !ferrywire_region_address(NULL));
    CHECK(!ferrywire_region_name(NULL) && !ferrywire_peer_address(NULL));
    CHECK(!ferrywire_lease_id(NULL) && !ferrywire_notification_data(NULL));
    CHECK(ferrywire_queue_fd(NULL) == -1);
    ferrywire_engine_free(NULL);
    ferrywire_transfer_free(NULL);
}

static void count_connections(void *context, int level, const char *line) {
    if (level == 7 && !strncmp(line, "peer 127.0.0.1:", 15) && strstr(line, "connected over")) {
        __atomic_fetch_add((int *)context, 1, __ATOMIC_RELAXED);
    }
}

static void the_log_goes_to_the_program(void) {
    static int count;
    setenv("FERRYWIRE_LOG", "debug", 1);
    OK(ferrywire_set_logger(count_connections, &count));
    connect_pair();
    CHECK(__atomic_load_n(&count, __ATOMIC_RELAXED) > 0);
    INVALID(ferrywire_set_logger(count_connections, &count), "once");
}

static void a_transfer_waits_for_its_stream(void) {
    ferrywire_region *allocated, *registered;
    ferrywire_transfer *transfer, *other;

    connect_pair();
    OK(ferrywire_allocate_on_gpu(near, NULL, 8, FERRYWIRE_LOCAL, 0, &allocated));
    void *device = ferrywire_region_address(allocated);
    OK(ferrywire_register(near, NULL, device, 8, FERRYWIRE_LOCAL, &registered));
    void *streams[] = {NULL, test_gpu_create_stream(0)};
    for (unsigned char round = 1; round <= 2; round++) {
        ferrywire_options options = {.stream = streams[round - 1]};
        void *held = test_gpu_queue_write(0, options.stream, (uintptr_t)device, &round, 1);
        OK(write_one(registered, 1, options.stream ? &options : NULL, &transfer));
        CHECK(ferrywire_transfer_wait(transfer, 0.05, NULL) == FERRYWIRE_TIMEOUT);

        OK(write_one(registered, 1, &options, &other));
        OK(ferrywire_transfer_cancel(other));
        CHECK(finish(other) == FERRYWIRE_CANCELLED);
        options.ignore_stream = true;
        OK(write_one(registered, 1, &options, &other));
        OK(finish(other));
        CHECK(target[0] == round - 1);

        test_gpu_release_write(held);
        OK(finish(transfer));
        CHECK(target[0] == round);
    }
}

int main(int count, char **arguments) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(batches_move_and_notify),         CASE(freeing_takes_memory_back),
        CASE(a_queue_gives_everything),        CASE(a_killed_peer_is_named),
        CASE(bad_arguments_are_errors),        CASE(the_log_goes_to_the_program),
        CASE(a_transfer_waits_for_its_stream),
    };
    CHECK(count == 2);
    transport = arguments[1];
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            alarm(120);
            cases[at].run();
            exit(0);
        }
        if (waitpid(child, &status, 0) != child || status != 0) {
            fprintf(stderr, "%s failed, with the wait status %d\n", cases[at].name, status);
            return 1;
        }
    }
    return 0;
}
