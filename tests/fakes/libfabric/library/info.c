// Discovery, and the kinds of library and NIC that can be simulated.
#include "model.h"

enum { BASIC = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };

static const struct profile profiles[] = {
    {"efa", "efa", 2, 5, BASIC | FI_MR_HMEM},
    {"efa-2.1", "efa", 2, 1, BASIC | FI_MR_HMEM},
    {"efa-unordered", "efa", 2, 5, BASIC | FI_MR_HMEM, .splits_lines = true},
    {"efa-without-gpudirect", "efa", 2, 5, BASIC | FI_MR_HMEM, .lacks_gpudirect = true},
    {"offsets", "efa", 1, 20, 0},
    {"emulated", "efa", 1, 20, BASIC, .emulates_rma = true},
    {"cached", "efa", 1, 20, BASIC, .caches_keys = true},
    {"bound", "cxi", 1, 20, FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ENDPOINT},
    {"cxi", "cxi", 2, 1, FI_MR_ALLOCATED | FI_MR_ENDPOINT | FI_MR_HMEM},
    {"unregistered", "opx", 1, 20, 0},
    {"old", "efa", 1, 9, BASIC},
};
const struct profile *profile;

struct whole_info {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
    char name[16];
};

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    struct whole_info *copy = calloc(1, sizeof *copy);
    if (info) *copy = *(struct whole_info *)info;
    if (info) copy->fabric.prov_name = strdup(copy->fabric.prov_name), copy->domain.name = copy->name;
    copy->info.next = NULL, copy->info.tx_attr = &copy->tx, copy->info.rx_attr = &copy->rx;
    copy->info.ep_attr = &copy->ep, copy->info.domain_attr = &copy->domain;
    copy->info.fabric_attr = &copy->fabric;
    return &copy->info;
}

void fi_freeinfo(struct fi_info *info) {
    if (info->next) fi_freeinfo(info->next);
    free(info->fabric_attr->prov_name), free(info);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    // Only a caller that wants GPU memory has to register it. [efa_user_info_alter_rdm]
    int mr_mode = profile->mr_mode & ~(hints->caps & FI_HMEM ? 0 : FI_MR_HMEM);
    if (mr_mode & ~hints->domain_attr->mr_mode || !(hints->mode & FI_CONTEXT2)) return -FI_ENODATA;
    if (hints->caps & FI_HMEM && !needs(FI_MR_HMEM)) return -FI_ENODATA;
    int count = atoi(getenv("SIMULATED_NICS") ?: "2");
    REQUIRE(count <= MOST_NICS);
    for (int nic = 0; nic < count; nic++) {
        struct fi_info *info = *out = fi_dupinfo(NULL);
        info->caps = hints->caps, info->mode = FI_CONTEXT2, info->addr_format = FI_ADDR_EFA;
        if (!(hints->caps & FI_REMOTE_COMM)) info->caps |= FI_REMOTE_COMM | FI_LOCAL_COMM;
        info->tx_attr->inject_size = INJECT, info->ep_attr->max_msg_size = MAX_MESSAGE;
        info->tx_attr->size = SEND_QUEUE, info->rx_attr->size = RECEIVE_QUEUE;
        info->domain_attr->name = ((struct whole_info *)info)->name;
        sprintf(info->domain_attr->name, strcmp(profile->name, "cxi") ? "simulated%c-rdm" : "cxi%c", '0' + nic);
        info->domain_attr->mr_mode = mr_mode, info->domain_attr->mr_key_size = 4;
        info->domain_attr->ep_cnt = nics[nic].knobs[MOST_ENDPOINTS];
        info->fabric_attr->prov_name = strdup(profile->provider);
        out = &info->next;
    }
    return 0;
}

uint32_t fi_version(void) {
    for (profile = profiles; strcmp(profile->name, getenv("SIMULATED_FABRIC")); profile++)
        REQUIRE(profile + 1 < profiles + sizeof profiles / sizeof *profiles);
    return FI_VERSION(profile->major, profile->minor);
}

const char *fi_strerror(int code) { return strerror(code); }
