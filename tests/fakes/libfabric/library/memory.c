// Registrations, and the checks that a NIC makes of their keys.
#include <dlfcn.h>

#include "model.h"

// Newer than the headers may be.
static const uint64_t DMABUF = 1ULL << 40;

static struct memory *memories[MOST];
static int slots_used;

static void *gpu_function(const char *name) {
    return dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
}

static uint64_t pages_of(size_t len) { return (len + 4095) / 4096; }
static bool is_region(uint64_t access) { return access & (FI_REMOTE_READ | FI_REMOTE_WRITE); }

int register_memory(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    LOCKED;
    struct domain *domain = (void *)fid;
    struct nic *nic = domain->nic;
    nic->counts[HELD_REGISTRATIONS]++;
    while (is_region(attr->access) && nic->knobs[HOLDS_REGISTRATIONS]) pthread_cond_wait(&changed, &lock);
    nic->counts[HELD_REGISTRATIONS]--;

    char *address = attr->mr_iov->iov_base, *reached_at = address;
    size_t len = attr->mr_iov->iov_len;
    if (flags & DMABUF) {
        const struct { int fd; uint64_t offset; size_t len; char *base; } *buffer = (void *)attr->mr_iov;
        char *(*reach)(int, uint64_t, size_t) = gpu_function("test_gpu_dma_by_descriptor");
        address = buffer->base + buffer->offset, len = buffer->len;
        reached_at = reach(buffer->fd, buffer->offset, len);
    } else if (attr->iface == FI_HMEM_CUDA) {
        reached_at = ((char *(*)(char *, size_t))gpu_function("test_gpu_dma_by_address"))(address, len);
    }
    if (!reached_at) return -FI_EFAULT;
    if (nic->pages + pages_of(len) > nic->knobs[PAGE_BUDGET]) return -FI_ENOMEM;
    // A chosen key fits `mr_key_size`, and is the domain's only one. [cxip_mr_domain_insert]
    for (int i = 0; !needs(FI_MR_PROV_KEY) && is_region(attr->access) && i < slots_used; i++)
        if (memories[i] && memories[i]->domain == domain && memories[i]->fid.key == attr->requested_key)
            return -FI_ENOKEY;
    if (!needs(FI_MR_PROV_KEY) && attr->requested_key >> 32) return -FI_EKEYREJECTED;

    struct memory *mr = object(sizeof *mr, FI_CLASS_MR);
    mr->domain = domain, mr->address = address, mr->reached_at = reached_at, mr->len = len;
    mr->access = attr->access, mr->enabled = !needs(FI_MR_ENDPOINT), mr->fid.mem_desc = mr;
    mr->needs_driver_call = attr->iface == FI_HMEM_CUDA;
    nic->pages += pages_of(len), nic->counts[REGIONS] += is_region(mr->access);
    int slot = 0;
    while (memories[slot]) REQUIRE(++slot < MOST);
    memories[slot] = mr, slots_used += slot == slots_used;
    // As on a NIC, a closed key soon comes back.
    static unsigned char uses[MOST];
    mr->fid.key = needs(FI_MR_PROV_KEY) ? (uint64_t)(slot << 2 | uses[slot]++ % 4) : attr->requested_key;
    if (profile->caches_keys) mr->fid.key = (uintptr_t)address;
    *out = &mr->fid;
    return 0;
}

void forget_memory(struct memory *mr) {
    struct nic *nic = mr->domain->nic;
    if (mr->reached_at != mr->address) drain_bus(nic);
    nic->pages -= pages_of(mr->len), nic->counts[REGIONS] -= is_region(mr->access);
    if (mr->bound) mr->bound->bound_memories--;
    for (int i = 0; i < slots_used; i++)
        if (memories[i] == mr) memories[i] = NULL;
}

struct memory *check_key(struct endpoint *owner, struct operation *op, char **bytes) {
    uint64_t right = op->kind == READ ? FI_REMOTE_READ : FI_REMOTE_WRITE;
    for (int i = 0; i < slots_used; i++) {
        struct memory *mr = memories[i];
        if (!mr || mr->domain != owner->domain || mr->fid.key != op->key || !(mr->access & right)) continue;
        uint64_t offset = op->address - (needs(FI_MR_VIRT_ADDR) ? (uintptr_t)mr->address : 0);
        if (offset > mr->len || op->len > mr->len - offset) break;
        if (!mr->enabled || (mr->bound && mr->bound != owner)) break;
        *bytes = mr->reached_at + offset;
        return mr;
    }
    return NULL;
}
