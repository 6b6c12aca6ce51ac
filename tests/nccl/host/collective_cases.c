/* A ring all-reduce, pipelined through a few staging slots as NCCL's proxy does it. */
#include "host.h"

enum { STEPS = 8 };

static uint32_t contribution(int from, size_t index) { return (index + 1) * 2654435761u >> from; }

/* Sends one chunk of `values` and takes in another, in pieces of `piece` words. */
static void exchange(ring it, buffer *staging, size_t piece, const uint32_t *out, uint32_t *in,
                     size_t count, bool adds) {
    size_t pieces = (count + piece - 1) / piece, bytes = piece * sizeof *in;
    size_t sent = 0, sends_done = 0, posted = 0, received = 0;
    void *sends[STEPS], *receives[STEPS];
    uint32_t *landed = malloc(bytes);
    while (sends_done < pieces || received < pieces) {
        int done, len;
        if (posted < pieces && posted < received + STEPS) {
            size_t slot = STEPS + posted % STEPS;
            receives[posted++ % STEPS] = post_recv(it.recv, staging, slot * bytes, bytes, 0);
        }
        if (sent < pieces && sent < sends_done + STEPS) {
            size_t at = sent % STEPS * bytes, left = (count - sent * piece) * sizeof *out;
            len = left < bytes ? left : bytes;
            buffer_write(staging, at, out + sent * piece, len);
            OK(net_isend(it.send, staging->data + at, len, 0, staging->mr, &sends[sent % STEPS]));
            sent += sends[sent % STEPS] != NULL;
        }
        if (sends_done < sent) {
            OK(net_test(sends[sends_done % STEPS], &done, &len));
            sends_done += done;
        }
        OK(received < posted ? net_test(receives[received % STEPS], &done, &len) : (done = 0));
        if (!done) {
            relax();
            continue;
        }
        buffer_read(staging, (STEPS + received % STEPS) * bytes, landed, len);
        uint32_t *target = in + received++ * piece;
        for (size_t at = 0; at < len / sizeof *in; at++)
            target[at] = landed[at] + (adds ? target[at] : 0);
    }
    free(landed);
}

static void all_reduce(ring it, size_t chunk, size_t piece) {
    uint32_t *values = malloc(ranks * chunk * sizeof *values);
    for (size_t at = 0; at < ranks * chunk; at++) values[at] = contribution(rank, at);
    buffer staging = net_buffer(it.send, 2 * STEPS * piece * sizeof *values);
    /* The first half of the steps leaves each rank with one summed chunk; the rest spread them. */
    for (int step = 0; step < 2 * (ranks - 1); step++) {
        int out = (rank + 2 * ranks - step) % ranks, in = (out + ranks - 1) % ranks;
        exchange(it, &staging, piece, values + out * chunk, values + in * chunk, chunk,
                 step < ranks - 1);
    }
    for (size_t at = 0; at < ranks * chunk; at++) {
        uint32_t sum = 0;
        for (int from = 0; from < ranks; from++) sum += contribution(from, at);
        EQUAL(values[at], sum);
    }
    net_buffer_free(it.send, &staging);
    free(values);
}

static void a_ring_all_reduce_is_exact(void) {
    OK(net_init());
    ring it = ring_open();
    all_reduce(it, 41, 4);
    all_reduce(it, largest / sizeof(uint32_t) + 3, 6 * KiB);
    ring_close(it);
    net_finalize();
}

const test_case collective_cases[] = {CASE(a_ring_all_reduce_is_exact), {0}};
