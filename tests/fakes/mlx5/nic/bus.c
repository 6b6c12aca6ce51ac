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

char *place(struct region *region, uint64_t address) { return (char *)region->verbs.addr + (address - region->iova); }

static bool share_a_path(struct region *one, struct region *other) {
    return one->path == other->path && nic_of(one->verbs.context) == nic_of(other->verbs.context);
}

/* A word is stored once and whole. memcpy may store it twice, and so undo a waiter's reset. */
static void land(char *to, const void *bytes, size_t len) {
    uint64_t word = 0;
    if ((len != 4 && len != 8) || (uintptr_t)to % len) return (void)memcpy(to, bytes, len);
    memcpy(&word, bytes, len);
    if (len == 4) __atomic_store_n((uint32_t *)to, word, __ATOMIC_RELEASE);
    else __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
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
        land((*link)->to, (*link)->bytes, (*link)->len);
        drop(link);
    }
    memcpy(bytes, place(region, address), len);
}

void store(struct region *region, uint64_t address, const void *bytes, size_t len) {
    if (region->path == TO_HOST) return land(place(region, address), bytes, len);
    bool is_relaxed = region->access & IBV_ACCESS_RELAXED_ORDERING;
    struct posted **link = &writes;
    for (; *link; link = &(*link)->next)
        if (!is_relaxed && share_a_path((*link)->region, region)) (*link)->lets_reads_pass = false;
    struct posted *write = *link = malloc(sizeof *write + len);
    *write = (struct posted){region, place(region, address), len, is_relaxed && region->is_on_amd};
    memcpy(write->bytes, bytes, len);
}

uint64_t load_latest(struct region *region, uint64_t address, size_t width) {
    uint64_t word = 0;
    load(region, address, &word, width);
    for (struct posted *write = writes; write; write = write->next)
        if (write->to == place(region, address) && write->len == width) memcpy(&word, write->bytes, width);
    return word;
}

void forget_writes(struct region *region) {
    for (struct posted **link = &writes; *link;)
        if ((*link)->region == region) drop(link);
        else link = &(*link)->next;
}
