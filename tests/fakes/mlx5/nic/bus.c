/* The PCI bus. A write to a GPU stays on it for as long as the ordering rules allow:
 *
 * - a read by the same NIC, along the same path, pushes it home;
 * - but on an AMD GPU a read passes a relaxed write, until a strictly ordered write has followed
 *   that. RCCL's flush is made for this. */
#include "nic.h"

struct posted {
    struct region *region;
    char *to;
    size_t len;
    bool lets_reads_pass;
    struct posted *next;
    char bytes[];
};

/* Oldest first. */
static struct posted *writes;

static char *place(struct region *region, uint64_t address) { return (char *)region->verbs.addr + (address - region->iova); }

static bool share_a_path(struct region *one, struct region *other) {
    return one->path == other->path && nic_of(one->verbs.context) == nic_of(other->verbs.context);
}

static void drop(struct posted **link) {
    struct posted *write = *link;
    *link = write->next;
    free(write);
}

void load(struct region *region, uint64_t address, void *bytes, size_t len) {
    for (struct posted **link = &writes; *link;) {
        if (!share_a_path((*link)->region, region) || (*link)->lets_reads_pass) {
            link = &(*link)->next;
            continue;
        }
        memcpy((*link)->to, (*link)->bytes, (*link)->len);
        drop(link);
    }
    memcpy(bytes, place(region, address), len);
}

void store(struct region *region, uint64_t address, const void *bytes, size_t len) {
    if (region->path == TO_HOST) return (void)memcpy(place(region, address), bytes, len);
    bool is_relaxed = region->access & IBV_ACCESS_RELAXED_ORDERING;
    struct posted **link = &writes;
    for (; *link; link = &(*link)->next)
        if (!is_relaxed && share_a_path((*link)->region, region)) (*link)->lets_reads_pass = false;
    struct posted *write = *link = malloc(sizeof *write + len);
    *write = (struct posted){region, place(region, address), len, is_relaxed && region->is_on_amd};
    memcpy(write->bytes, bytes, len);
}

/* A read and then a write: atomic against this NIC's other atomics, and against nothing else. */
uint64_t fetch_and_add(struct region *region, uint64_t address, uint64_t addend) {
    uint64_t old;
    load(region, address, &old, sizeof old);
    for (struct posted *write = writes; write; write = write->next)
        if (write->to == place(region, address) && write->len == sizeof old) memcpy(&old, write->bytes, sizeof old);
    store(region, address, &(uint64_t){old + addend}, sizeof old);
    return old;
}

void forget_writes(struct region *region) {
    for (struct posted **link = &writes; *link;)
        if ((*link)->region == region) drop(link);
        else link = &(*link)->next;
}
