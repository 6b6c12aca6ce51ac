/* The order in which a message's bytes land, as a kernel that polls them would see it.
 *
 * One page of the receive buffer is read-only. The fault stops the copy there, and by then every
 * earlier byte must have landed, and no later one. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

enum { LINE = 128, SENT = 7 };

static struct {
    const char *start, *end;
    char *page;
    size_t page_len;
    atomic_int faults, misplaced;
} watch;

static void inspect(int signal) {
    (void)signal;
    for (const char *at = watch.start; at < watch.end; at++)
        watch.misplaced += (*at == SENT) != (at < watch.page);
    watch.faults++;
    mprotect(watch.page, watch.page_len, PROT_READ | PROT_WRITE);
}

static void receive_watched(ring it, const buffer *out, buffer *in, size_t at, size_t len, size_t room) {
    buffer_set(in, UNTOUCHED);
    watch.start = in->data + at, watch.end = watch.start + len;
    watch.faults = watch.misplaced = 0;
    OK(mprotect(watch.page, watch.page_len, PROT_READ));
    void *receive = post_recv(it.recv, in, at, room, 0);
    EQUAL(await_length(post_send(it.send, out, 0, len, 0)), len);
    EQUAL(await_length(receive), len);
    EQUAL(watch.faults, 1);
    EQUAL(watch.misplaced, 0);
    CHECK(!memcmp(watch.start, out->data, len));
}

static void polled_lines_land_in_order(void) {
    enum { STEP = 600 * KiB, LEAD = 4 * KiB };
    OK(net_init());
    ring it = ring_open();
    buffer out = net_buffer(it.send, STEP), in = {.len = 2 * STEP};
    buffer_set(&out, SENT);
    in.data = mmap(NULL, in.len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(net_reg_mr(it.recv, in.data, in.len, PTR_HOST, &in.mr));
    watch.page_len = getpagesize(), watch.page = in.data + watch.page_len;
    signal(SIGSEGV, inspect);
    /* The order of memmove depends on where its two ends lie in their pages. */
    for (size_t lead = LINE; lead <= LEAD; lead += LINE) {
        size_t at = watch.page_len - lead;
        /* Releases before 2.24 give no hint. */
        is_polled = false;
        receive_watched(it, &out, &in, at, 6 * KiB, STEP);
        is_polled = true;
        receive_watched(it, &out, &in, at, 16 * KiB, 16 * KiB);
        receive_watched(it, &out, &in, at, 8 * KiB, STEP);
        receive_watched(it, &out, &in, at, 398 * KiB, STEP);
    }
    signal(SIGSEGV, SIG_DFL);
    barrier();
    OK(net_dereg_mr(it.recv, in.mr));
    net_buffer_free(it.send, &out);
    ring_close(it);
    net_finalize();
}

const test_case order_cases[] = {CASE(polled_lines_land_in_order), {0}};
