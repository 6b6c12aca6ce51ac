/* The NIC's side of the queues: doorbells, requests and completion entries. */
#include "nic.h"

#include <sys/eventfd.h>

bool is_paused;
static bool wants_fences;
static int whole_requests;

/* For tests: stops the NIC from starting requests, or lets it go on. Once it has been used, an
 * atomic that is rung in behind an incomplete read must have a fence, as it could pass the read. */
void test_nic_pause(bool pause) {
    pthread_mutex_lock(&lock);
    is_paused = pause;
    wants_fences = true;
    pthread_mutex_unlock(&lock);
}

/* For tests: how many times more than 8 bytes have been seen in a doorbell. */
int test_nic_count_whole_requests(void) { return __atomic_load_n(&whole_requests, __ATOMIC_RELAXED); }

static uint64_t take_doorbell(uint64_t *doorbell) {
    return __atomic_load_n(doorbell, __ATOMIC_RELAXED) ? __atomic_exchange_n(doorbell, 0, __ATOMIC_ACQUIRE) : 0;
}

static uint32_t read_record(__be32 *record) { return be32toh(__atomic_load_n(record, __ATOMIC_ACQUIRE)); }

static void raise_event(struct completions *queue) {
    if (!queue->is_armed || (queue->written & 0xffffff) == queue->armed_at) return;
    queue->is_armed = false;
    queue->events++;
    eventfd_write(queue->verbs.channel->fd, 1);
}

void watch_doorbells(struct pair *pair) {
    for (int half = 0; half < 2; half++) {
        uint64_t *doorbell = &pair->doorbell[half * DOORBELL_HALF / 8], rung = take_doorbell(doorbell);
        /* A request's second word has its flags, so it is not zero if a completion is wanted. */
        if (take_doorbell(doorbell + 1)) {
            REQUIRE(pair->thread, "a whole request was written to a shared doorbell");
            __atomic_fetch_add(&whole_requests, 1, __ATOMIC_RELAXED);
        }
        if (!rung) continue;
        struct mlx5_wqe_ctrl_seg control;
        memcpy(&control, &rung, sizeof rung);
        REQUIRE(be32toh(control.qpn_ds) >> 8 == pair->verbs.qp_num, "a doorbell names another queue pair");
        pair->rung = read_record(&pair->record[MLX5_SND_DBR]);
        SANITIZE(acquire, &pair->record[MLX5_SND_DBR]);
        uint16_t named = be32toh(control.opmod_idx_opcode) >> 8;
        REQUIRE((int16_t)(pair->rung - named) > 0, "a doorbell rang before its record was written");
        REQUIRE((uint16_t)(pair->rung - pair->consumed) <= pair->memory.sq.wqe_cnt, "the send queue overflowed");
    }
    struct completions *queue = (struct completions *)pair->verbs.send_cq;
    uint64_t armed = be64toh(take_doorbell(&queue->page[MLX5_CQ_DOORBELL / 8]));
    if (armed) {
        REQUIRE((uint32_t)armed == queue->memory.cqn, "a doorbell names another completion queue");
        REQUIRE(armed >> 60 == (queue->events & 3), "an event was asked for out of sequence");
        REQUIRE(armed >> 32 == read_record(&queue->record[1]), "the record differs from the doorbell");
        queue->is_armed = true;
        queue->armed_at = armed >> 32 & 0xffffff;
        raise_event(queue);
    }
}

/* `entry` holds the last 64 bytes. A short message rides in the entry, as on the real NIC. */
static void write_entry(struct ibv_cq *verbs, struct mlx5_cqe64 entry, uint8_t opcode, const void *message, uint32_t len) {
    struct completions *queue = (struct completions *)verbs;
    uint32_t count = queue->memory.cqe_cnt, size = queue->memory.cqe_size;
    REQUIRE(((queue->written - read_record(&queue->record[0])) & 0xffffff) < count, "the completion queue overran");
    char *start = (char *)queue->memory.buf + (size_t)(queue->written % count) * size;
    struct mlx5_cqe64 *place = (struct mlx5_cqe64 *)(start + size) - 1;
    memcpy(place, &entry, offsetof(struct mlx5_cqe64, op_own));
    uint8_t last = opcode << 4 | (queue->written / count & MLX5_CQE_OWNER_MASK);
    if (message) {
        memcpy(len <= 32 ? (char *)place : start, message, len);
        last |= len <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
    }
    SANITIZE(release, &place->wqe_counter);
    __atomic_store_n(&place->op_own, last, __ATOMIC_RELEASE);
    queue->written++;
    raise_event(queue);
}

static void write_error(struct pair *pair, uint8_t opcode, uint16_t index, uint8_t syndrome) {
    union {
        struct mlx5_err_cqe error;
        struct mlx5_cqe64 entry;
    } both = {.error = {.syndrome = syndrome, .vendor_err_synd = 0x88, .wqe_counter = htobe16(index)}};
    write_entry(pair->verbs.send_cq, both.entry, opcode, NULL, 0);
    pair->verbs.state = IBV_QPS_ERR;
}

bool fetch_request(struct pair *pair) {
    if (pair->has_request || pair->consumed == pair->rung) return pair->has_request;
    uint8_t bytes[16 * MLX5_SEND_WQE_BB] __attribute__((aligned(8))), *at = bytes;
    struct mlx5_wqe_ctrl_seg *control = (void *)bytes;
    struct request *request = &pair->request;
    size_t len = MLX5_SEND_WQE_BB;
    request->index = pair->consumed;
    for (size_t copied = 0; copied < len; copied += MLX5_SEND_WQE_BB, pair->consumed++) {
        REQUIRE(pair->consumed != pair->rung, "a request runs past the doorbell record");
        size_t block = pair->consumed % pair->memory.sq.wqe_cnt;
        SANITIZE(read_range, (char *)pair->memory.sq.buf + block * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
        memcpy(bytes + copied, (char *)pair->memory.sq.buf + block * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
        len = (be32toh(control->qpn_ds) & 0x3f) * 16;
    }
    REQUIRE(be32toh(control->qpn_ds) >> 8 == pair->verbs.qp_num, "a request names another queue pair");
    REQUIRE((uint16_t)(be32toh(control->opmod_idx_opcode) >> 8) == request->index, "a request has the wrong index");
    request->opcode = be32toh(control->opmod_idx_opcode) & 0xff;
    request->wants_completion = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    request->len = request->done = request->segments = 0;
    at += sizeof *control;
    if (request->opcode != MLX5_OPCODE_SEND) {
        REQUIRE(request->opcode == MLX5_OPCODE_RDMA_WRITE || fetches(request->opcode), "an unknown opcode");
        struct mlx5_wqe_raddr_seg *remote = (void *)at;
        request->address = be64toh(remote->raddr);
        request->key = be32toh(remote->rkey);
        at += sizeof *remote;
    }
    uint8_t modifier = be32toh(control->opmod_idx_opcode) >> 24;
    if (is_atomic(request->opcode)) at += parse_atomic(request->opcode, modifier, at, &request->atomic);
    else REQUIRE(modifier == 0, "a request has a modifier");
    if ((int16_t)(pair->behind_read - request->index) <= 0) pair->behind_read = request->index;
    else REQUIRE(!wants_fences || !is_atomic(request->opcode) || control->fm_ce_se & MLX5_WQE_CTRL_FENCE, "an atomic may pass a read");
    uint32_t count = at < bytes + len ? be32toh(((struct mlx5_wqe_inl_data_seg *)at)->byte_count) : 0;
    if (count & MLX5_INLINE_SEG) {
        request->segments = -1;
        request->len = count & ~MLX5_INLINE_SEG;
        at += sizeof(struct mlx5_wqe_inl_data_seg);
        REQUIRE(request->len <= pair->capacity.max_inline_data, "too many inline bytes");
        REQUIRE((at - bytes + request->len + 15) / 16 * 16 == len, "a request's length differs from its payload's");
        memcpy(request->bytes, at, request->len);
        at = bytes + len;
    }
    for (; at < bytes + len; at += sizeof(struct mlx5_wqe_data_seg)) {
        REQUIRE(request->segments < (int)pair->capacity.max_send_sge, "too many segments");
        struct mlx5_wqe_data_seg segment = request->segment[request->segments++] = *(struct mlx5_wqe_data_seg *)at;
        REQUIRE(segment.byte_count, "an empty segment, which means 2 GiB");
        request->len += be32toh(segment.byte_count);
    }
    REQUIRE(!is_atomic(request->opcode) || (request->segments == 1 && request->len == request->atomic.width), "an atomic's result is not one word");
    return pair->has_request = true;
}

void complete_request(struct pair *pair, uint8_t syndrome) {
    struct mlx5_cqe64 entry = {.wqe_counter = htobe16(pair->request.index)};
    if (syndrome)
        write_error(pair, MLX5_CQE_REQ_ERR, pair->request.index, syndrome);
    else if (pair->request.wants_completion)
        write_entry(pair->verbs.send_cq, entry, MLX5_CQE_REQ, NULL, 0);
    if (pair->request.opcode == MLX5_OPCODE_RDMA_READ) pair->behind_read = pair->rung;
    pair->has_request = pair->awaits_answer = false;
}

bool has_receive(struct pair *pair) { return (uint16_t)read_record(&pair->record[MLX5_RCV_DBR]) != pair->received; }

uint8_t complete_receive(struct pair *pair, const void *message, uint32_t len) {
    uint16_t index = pair->received++;
    struct mlx5_wqe_data_seg *segment = (void *)((char *)pair->memory.rq.buf + index % pair->memory.rq.wqe_cnt * pair->memory.rq.stride);
    REQUIRE(pair->memory.rq.stride == sizeof *segment || be32toh(segment[1].lkey) == MLX5_INVALID_LKEY, "a receive's list has no end");
    struct region *buffer = find_region(pair->verbs.pd, be32toh(segment->lkey), be64toh(segment->addr), len, IBV_ACCESS_LOCAL_WRITE);
    if (!buffer || len > be32toh(segment->byte_count)) {
        write_error(pair, MLX5_CQE_RESP_ERR, index, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
        return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    }
    bool rides = len <= ((struct completions *)pair->verbs.recv_cq)->memory.cqe_size / 2;
    if (!rides) store(buffer, be64toh(segment->addr), message, len);
    struct mlx5_cqe64 entry = {.byte_cnt = htobe32(len), .wqe_counter = htobe16(index)};
    write_entry(pair->verbs.recv_cq, entry, MLX5_CQE_RESP_SEND, rides ? message : NULL, len);
    return 0;
}

void flush(struct pair *pair) {
    while (fetch_request(pair)) complete_request(pair, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    while (has_receive(pair)) write_error(pair, MLX5_CQE_RESP_ERR, pair->received++, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
}
