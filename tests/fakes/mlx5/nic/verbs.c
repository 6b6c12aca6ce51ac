/* The control path: what libibverbs and libmlx5 export. There is no post or poll function. */
#include "nic.h"

#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct region *regions;
struct pair *pairs;

static struct ibv_device devices[2] = {{.name = "mlx5_0"}, {.name = "mlx5_1"}};

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
    for (; pairs; pairs = pairs->next) close(pairs->socket);
    regions = NULL;
    forget_nic();
    release_lock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(take_lock, release_lock, in_child); }

static uint32_t power_of_two(uint32_t least) {
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

static void *zeroed(size_t len) { return memset(aligned_alloc(64, (len + 63) / 64 * 64), 0, len); }

/* Rings and doorbells have whole pages, as in libmlx5. */
static void *zeroed_pages(size_t len) {
    size_t page = getpagesize();
    return memset(aligned_alloc(page, (len + page - 1) / page * page), 0, len);
}

/* Doorbell records share pages with each other and with nothing else, as in libmlx5. */
static union record {
    __be32 words[16];
    union record *next;
} *free_records;

static __be32 *take_record(void) {
    take_lock();
    if (!free_records) {
        free_records = zeroed_pages(getpagesize());
        for (size_t index = 1; index < getpagesize() / sizeof(union record); index++) free_records[index - 1].next = &free_records[index];
    }
    union record *record = free_records;
    free_records = record->next;
    release_lock();
    return memset(record, 0, sizeof *record);
}

static void free_record(__be32 *words) {
    union record *record = (union record *)words;
    take_lock();
    record->next = free_records;
    free_records = record;
    release_lock();
}

bool is_switched_on(const char *variable, bool usually) {
    const char *value = getenv(variable);
    return value ? strcmp(value, "0") != 0 : usually;
}

static bool has_atomics(void) { return is_switched_on("TEST_NIC_ATOMICS", true); }

int nic_of(struct ibv_context *context) { return context->device - devices; }

int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device **list) {}
void ibv_ack_async_event(struct ibv_async_event *event) {}
void ibv_ack_cq_events(struct ibv_cq *queue, unsigned count) {}
bool mlx5dv_is_supported(struct ibv_device *device) { return true; }

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
    *count = 2;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct verbs_context *extended = zeroed(sizeof *extended);
    struct ibv_context *context = &extended->context;
    extended->sz = sizeof *extended;
    offer_domains(extended);
    context->abi_compat = __VERBS_ABI_IS_EXTENDED;
    context->device = device;
    context->cmd_fd = eventfd(0, EFD_CLOEXEC);
    context->async_fd = eventfd(0, EFD_CLOEXEC);
    start_nic();
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    stop_nic();
    close(context->cmd_fd);
    close(context->async_fd);
    free(verbs_get_ctx(context));
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    errno = EAGAIN;
    return -1;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){
        .max_mr_size = UINT64_MAX, .max_qp_wr = 8192, .max_sge = 8, .max_sge_rd = 8, .max_cqe = 1 << 20,
        .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1,
        .atomic_cap = has_atomics() ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *state) {
    *(struct ibv_port_attr *)state = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1,
        .max_msg_sz = 1 << 30, .pkey_tbl_len = 1, .lid = 1 + nic_of(context),
        .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1 + nic_of(context)}};
    return index == 0 ? 0 : EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    *key = 0xffff;
    return 0;
}

struct ibv_mr *add_region(struct ibv_pd *domain, void *address, size_t len, uint64_t iova, unsigned access, enum path path, bool is_on_amd) {
    static uint32_t last_key = 0x1000;
    REQUIRE(has_atomics() || !(access & IBV_ACCESS_REMOTE_ATOMIC), "a region asks for atomics, which this NIC lacks");
    struct region *region = zeroed(sizeof *region);
    take_lock();
    last_key++;
    *region = (struct region){
        .verbs = {.context = domain->context, .pd = domain, .addr = address, .length = len, .lkey = last_key, .rkey = last_key},
        .path = path, .is_on_amd = is_on_amd, .iova = iova, .access = access, .next = regions};
    regions = region;
    release_lock();
    return &region->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t len, uint64_t iova, unsigned access) {
    return add_region(domain, address, len, iova, access, TO_HOST, false);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    take_lock();
    struct region **link = &regions;
    while (&(*link)->verbs != region) link = &(*link)->next;
    forget_writes(*link);
    *link = (*link)->next;
    release_lock();
    free(region);
    return 0;
}

/* For tests: peers lose their rights to all that is registered now. */
void test_nic_revoke(void) {
    take_lock();
    for (struct region *region = regions; region; region = region->next) region->access &= IBV_ACCESS_LOCAL_WRITE;
    release_lock();
}

struct region *find_region(struct ibv_pd *domain, uint32_t key, uint64_t address, uint64_t len, unsigned access) {
    for (struct region *region = regions; region; region = region->next) {
        uint64_t offset = address - region->iova, size = region->verbs.length;
        if (region->verbs.lkey == key && region->verbs.pd == domain && (region->access & access) == access &&
            offset <= size && len <= size - offset)
            return region;
    }
    return NULL;
}

/* A channel serves one completion queue. */
struct channel {
    struct ibv_comp_channel verbs;
    struct ibv_cq *queue;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = zeroed(sizeof *channel);
    channel->verbs.fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **context) {
    eventfd_t one;
    *queue = ((struct channel *)channel)->queue;
    return eventfd_read(channel->fd, &one);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int least, void *user, struct ibv_comp_channel *channel, int vector) {
    struct completions *queue = zeroed(sizeof *queue);
    queue->record = take_record();
    uint32_t count = power_of_two(least + 1), size = context->device == &devices[0] ? 64 : 128;
    char *ring = zeroed_pages((size_t)count * size);
    for (uint32_t index = 1; index <= count; index++)
        ((struct mlx5_cqe64 *)(ring + index * size) - 1)->op_own = MLX5_CQE_INVALID << 4;
    queue->verbs = (struct ibv_cq){.context = context, .channel = channel, .cqe = count - 1};
    queue->memory = (struct mlx5dv_cq){
        .buf = ring, .dbrec = queue->record, .cqe_cnt = count, .cqe_size = size, .cq_uar = queue->page, .cqn = channel ? channel->fd : 0};
    if (channel) ((struct channel *)channel)->queue = &queue->verbs;
    return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *queue) {
    free(((struct completions *)queue)->memory.buf);
    free_record(((struct completions *)queue)->record);
    free(queue);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    struct pair *pair = zeroed(sizeof *pair);
    pair->record = take_record();
    pair->doorbell = zeroed_pages(2 * DOORBELL_HALF);
    pair->thread = ((struct domain *)domain)->thread;
    if (pair->thread) {
        REQUIRE(!pair->thread->has_pair, "two queue pairs have one thread domain");
        pair->thread->has_pair = true;
    }
    struct ibv_qp_cap capacity = pair->capacity = wanted->cap;
    size_t inline_len = sizeof(struct mlx5_wqe_inl_data_seg) + capacity.max_inline_data;
    size_t list_len = capacity.max_send_sge * sizeof(struct mlx5_wqe_data_seg);
    size_t longest = sizeof(struct mlx5_wqe_ctrl_seg) + sizeof(struct mlx5_wqe_raddr_seg) + (inline_len > list_len ? inline_len : list_len);
    uint32_t blocks = power_of_two(capacity.max_send_wr * ((longest + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB));
    uint32_t slots = power_of_two(capacity.max_recv_wr), stride = domain->context->device == &devices[0] ? 16 : 32;
    pair->verbs = (struct ibv_qp){
        .context = domain->context, .qp_context = wanted->qp_context, .pd = ((struct domain *)domain)->protection,
        .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq, .qp_type = wanted->qp_type};
    pair->memory = (struct mlx5dv_qp){
        .dbrec = pair->record,
        .sq = {zeroed_pages((size_t)blocks * MLX5_SEND_WQE_BB), blocks, MLX5_SEND_WQE_BB},
        .rq = {zeroed((size_t)slots * stride), slots, stride},
        .bf = {pair->doorbell, DOORBELL_HALF}};
    take_lock();
    pair->socket = open_socket(&pair->verbs.qp_num);
    pair->next = pairs;
    pairs = pair;
    release_lock();
    return &pair->verbs;
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *change, int mask) {
    take_lock();
    if (mask & IBV_QP_DEST_QPN) ((struct pair *)verbs)->peer = change->dest_qp_num;
    if (mask & IBV_QP_ACCESS_FLAGS) ((struct pair *)verbs)->access = change->qp_access_flags;
    verbs->state = change->qp_state;
    release_lock();
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct pair *pair = (struct pair *)verbs, **link = &pairs;
    take_lock();
    while (*link != pair) link = &(*link)->next;
    *link = pair->next;
    close(pair->socket);
    release_lock();
    if (pair->thread) pair->thread->has_pair = false;
    free_record(pair->record);
    free(pair->doorbell);
    free(pair->memory.sq.buf);
    free(pair->memory.rq.buf);
    free(pair);
    return 0;
}

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t kinds) {
    if (kinds & MLX5DV_OBJ_QP) *objects->qp.out = ((struct pair *)objects->qp.in)->memory;
    if (kinds & MLX5DV_OBJ_CQ) *objects->cq.out = ((struct completions *)objects->cq.in)->memory;
    return 0;
}
