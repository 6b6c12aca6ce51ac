/*
 * A prefill server writes two blocks into a decode server's cache, under a lease. Decode learns of
 * it in an event loop. Both are in one process here. It is C, and also C++.
 *
 *     export PKG_CONFIG_PATH=$(ferrywire paths pkg_config)
 *     cc examples/transfer.c $(pkg-config --cflags --libs ferrywire) && ./a.out
 */
#include <ferrywire.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 4096, REQUEST = 7 };

static void check(ferrywire_status status) {
    if (status != FERRYWIRE_OK) {
        fprintf(stderr, "%s\n", ferrywire_last_error().message);
        exit(1);
    }
}

static void prefill(const char *address, const uint8_t *lease_id) {
    static char computed[2 * BLOCK];
    ferrywire_engine *engine;
    ferrywire_region *local;
    ferrywire_peer *peer;
    ferrywire_remote *remote;
    ferrywire_transfer *transfer;

    memset(computed, 42, sizeof computed);
    check(ferrywire_engine_new(NULL, 0, &engine));
    /* A GPU's pointer works here too. */
    check(ferrywire_register(engine, NULL, computed, sizeof computed, FERRYWIRE_LOCAL, &local));
    check(ferrywire_connect(engine, address, NULL, &peer));
    check(ferrywire_lookup(peer, "kv", &remote));

    ferrywire_block blocks[] = {{0, 9 * BLOCK, BLOCK}, {BLOCK, 40 * BLOCK, BLOCK}};
    ferrywire_batch batch = {local, remote, blocks, 2};
    ferrywire_options options;
    memset(&options, 0, sizeof options);
    options.lease = lease_id;
    check(ferrywire_write(peer, &batch, 1, &options, &transfer));
    check(ferrywire_transfer_wait(transfer, FERRYWIRE_FOREVER, NULL));

    ferrywire_transfer_free(transfer);
    ferrywire_remote_free(remote);
    ferrywire_peer_free(peer);
    ferrywire_region_free(local);
    ferrywire_engine_free(engine);
}

int main(void) {
    ferrywire_setting listen = {"listen", "127.0.0.1:0"};
    ferrywire_engine *engine;
    ferrywire_region *cache;
    ferrywire_lease *lease;
    ferrywire_queue *queue;
    ferrywire_completion done;
    ferrywire_status status;

    check(ferrywire_engine_new(&listen, 1, &engine));
    check(ferrywire_allocate(engine, "kv", 64 * BLOCK, FERRYWIRE_READ_WRITE, &cache));
    check(ferrywire_queue_new(&queue));
    check(ferrywire_lease_new(engine, &lease));
    check(ferrywire_queue_add_lease(queue, REQUEST, lease));

    prefill(ferrywire_engine_address(engine), ferrywire_lease_id(lease));

    struct pollfd ready = {ferrywire_queue_fd(queue), POLLIN, 0};
    while ((status = ferrywire_queue_pop(queue, 0, &done)) == FERRYWIRE_TIMEOUT) {
        poll(&ready, 1, -1);
    }
    check(status);
    check(done.status);
    const char *bytes = (const char *)ferrywire_region_address(cache);
    printf("request %d: %d bytes, %d %d\n", (int)done.key, (int)done.bytes, bytes[9 * BLOCK],
           bytes[40 * BLOCK]);

    ferrywire_lease_free(lease); /* The blocks may now serve another request. */
    ferrywire_queue_free(queue);
    ferrywire_region_free(cache);
    ferrywire_engine_free(engine);
    return 0;
}
