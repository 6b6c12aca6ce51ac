/* Requests and facts as the header's own helpers and structures give them, to compare with. */
#include "nic.h"

struct reference {
    uint64_t remote_address;
    uint32_t remote_key, queue_pair, index, kind, segments, inline_len;
    const struct ibv_sge *list;
    const uint8_t *bytes;
    uint64_t addend;
    bool is_fenced;
};

/* Writes a request that asks for a completion, and returns how many of its bytes count. */
size_t reference_request(const struct reference *wanted, uint8_t *out) {
    static const uint8_t opcodes[] = {MLX5_OPCODE_RDMA_WRITE, MLX5_OPCODE_SEND, MLX5_OPCODE_RDMA_READ, MLX5_OPCODE_ATOMIC_FA};
    uint8_t opcode = opcodes[wanted->kind], *at = out + sizeof(struct mlx5_wqe_ctrl_seg);
    if (opcode != MLX5_OPCODE_SEND) {
        *(struct mlx5_wqe_raddr_seg *)at =
            (struct mlx5_wqe_raddr_seg){.raddr = htobe64(wanted->remote_address), .rkey = htobe32(wanted->remote_key)};
        at += sizeof(struct mlx5_wqe_raddr_seg);
    }
    if (opcode == MLX5_OPCODE_ATOMIC_FA) {
        *(struct mlx5_wqe_atomic_seg *)at = (struct mlx5_wqe_atomic_seg){.swap_add = htobe64(wanted->addend)};
        at += sizeof(struct mlx5_wqe_atomic_seg);
    }
    for (uint32_t index = 0; index < wanted->segments; index++, at += sizeof(struct mlx5_wqe_data_seg))
        mlx5dv_set_data_seg((void *)at, wanted->list[index].length, wanted->list[index].lkey, wanted->list[index].addr);
    if (wanted->inline_len) {
        ((struct mlx5_wqe_inl_data_seg *)at)->byte_count = htobe32(wanted->inline_len | MLX5_INLINE_SEG);
        at = mempcpy(at + sizeof(struct mlx5_wqe_inl_data_seg), wanted->bytes, wanted->inline_len);
    }
    uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE | (wanted->is_fenced ? MLX5_WQE_CTRL_FENCE : 0);
    mlx5dv_set_ctrl_seg((void *)out, wanted->index, opcode, 0, wanted->queue_pair, flags, (at - out + 15) / 16, 0, 0);
    return at - out;
}

#define QP(field) offsetof(struct mlx5dv_qp, field)
#define CQ(field) offsetof(struct mlx5dv_cq, field)
#define OBJECTS(field) offsetof(struct mlx5dv_obj, field)

const size_t reference_layout[] = {
    sizeof(struct mlx5dv_qp), QP(dbrec), QP(sq.buf), QP(sq.wqe_cnt), QP(sq.stride), QP(rq.buf), QP(bf.reg), QP(bf.size), QP(comp_mask),
    sizeof(struct mlx5dv_cq), CQ(buf), CQ(dbrec), CQ(cqe_cnt), CQ(cqe_size), CQ(cq_uar), CQ(cqn), CQ(comp_mask),
    sizeof(struct mlx5dv_obj), OBJECTS(qp.in), OBJECTS(qp.out), OBJECTS(cq.in), OBJECTS(cq.out), MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ};

#define STATUS(syndrome, status) {MLX5_CQE_SYNDROME_##syndrome##_ERR, IBV_WC_##status##_ERR}

const uint32_t reference_statuses[14][2] = {
    STATUS(LOCAL_LENGTH, LOC_LEN), STATUS(LOCAL_QP_OP, LOC_QP_OP), STATUS(LOCAL_PROT, LOC_PROT), STATUS(WR_FLUSH, WR_FLUSH),
    STATUS(MW_BIND, MW_BIND), STATUS(BAD_RESP, BAD_RESP), STATUS(LOCAL_ACCESS, LOC_ACCESS), STATUS(REMOTE_INVAL_REQ, REM_INV_REQ),
    STATUS(REMOTE_ACCESS, REM_ACCESS), STATUS(REMOTE_OP, REM_OP), STATUS(TRANSPORT_RETRY_EXC, RETRY_EXC),
    STATUS(RNR_RETRY_EXC, RNR_RETRY_EXC), STATUS(REMOTE_ABORTED, REM_ABORT), {0, IBV_WC_GENERAL_ERR}};
