/* Atomics. The header names the masked ones, but has no structures for them: these layouts and byte
 * orders are the ones that NVSHMEM and UCX use. */
#include "nic.h"

bool is_atomic(uint8_t opcode) {
    return opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_MASKED_FA || opcode == MLX5_OPCODE_ATOMIC_MASKED_CS;
}

size_t parse_atomic(uint8_t opcode, uint8_t modifier, const uint8_t *at, struct atomic *atomic) {
    if (opcode == MLX5_OPCODE_ATOMIC_FA) {
        REQUIRE(modifier == 0, "a plain atomic has a modifier");
        *atomic = (struct atomic){.width = 8, .value = be64toh(((struct mlx5_wqe_atomic_seg *)at)->swap_add)};
        return sizeof(struct mlx5_wqe_atomic_seg);
    }
    REQUIRE(modifier == 8 || modifier == 9, "a masked atomic is not on 4 or 8 bytes");
    uint32_t width = 4 << (modifier - 8), count = opcode == MLX5_OPCODE_ATOMIC_MASKED_CS ? 4 : 2;
    uint64_t fields[4];
    for (uint32_t index = 0; index < count; index++)
        fields[index] = width == 4 ? be32toh(((__be32 *)at)[index]) : be64toh(((__be64 *)at)[index]);
    *atomic = count == 2 ? (struct atomic){.width = width, .value = fields[0], .boundaries = fields[1]}
                         : (struct atomic){.width = width, .swaps = true, .value = fields[0], .compare = fields[1],
                                           .swap_mask = fields[2], .compare_mask = fields[3]};
    return (count * width + 15) / 16 * 16;
}

static uint64_t result_of(const struct atomic *atomic, uint64_t old) {
    if (atomic->swaps) {
        bool matches = ((old ^ atomic->compare) & atomic->compare_mask) == 0;
        return matches ? (old & ~atomic->swap_mask) | (atomic->value & atomic->swap_mask) : old;
    }
    /* A boundary is a field's highest bit, whose carry is dropped. */
    uint64_t inner = ~atomic->boundaries;
    return ((old & inner) + (atomic->value & inner)) ^ ((old ^ atomic->value) & atomic->boundaries);
}

/* A read and then a write: atomic against this NIC's other atomics, and against nothing else. Linux
 * has 8-byte replies given in the host's order. Others stay big-endian. */
void apply_atomic(struct region *region, uint64_t address, const struct atomic *atomic, void *reply) {
    uint64_t old = load_latest(region, address, atomic->width), result = result_of(atomic, old);
    if (result != old) store(region, address, &result, atomic->width);
    memcpy(reply, atomic->width == 4 ? (void *)&(__be32){htobe32(old)} : &old, atomic->width);
}
