/* The gather/scatter kernel: one launch makes a whole list of copies.
 *
 * `tools/kernels` compiles this into copy.ptx and copy.hipfb, which the library embeds. The
 * stand-in drivers compile it for the host. src/copy/kernel.rs writes the list and launches it. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u64 u64x2 __attribute__((vector_size(16)));

/* The threads of a block. */
#define THREADS 512
/* A thread starts this many loads before its first store, to hide the latency of PCIe. */
#define DEPTH 8

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define THREAD_IN_GRID (__nvvm_read_ptx_sreg_ctaid_x() * THREADS + __nvvm_read_ptx_sreg_tid_x())
#elif defined(__AMDGCN__)
#define KERNEL \
    __attribute__((amdgpu_kernel, amdgpu_flat_work_group_size(1, THREADS), visibility("protected")))
#define THREAD_IN_GRID (__builtin_amdgcn_workgroup_id_x() * THREADS + __builtin_amdgcn_workitem_id_x())
#endif

/* The `type` at an address in global memory. */
#ifndef AT
#define AT(type, address) (*(__attribute__((address_space(1))) type *)(address))
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

/* Neighbouring threads share a piece. This is one thread's place among them. */
typedef struct {
    u32 lane, lanes;
} group;

INLINE void copy_few_bytes(u64 from, u64 to, u32 len, group g) {
    _Pragma("GCC unroll 1") for (u32 at = g.lane; at < len; at += g.lanes)
        AT(u8, to + at) = AT(u8, from + at);
}

/* Copies in words of `type`, between addresses that are equally far from a word boundary. */
#define DEFINE_COPY(type)                                                          \
    INLINE void copy_##type(u64 from, u64 to, u32 len, group g) {                  \
        u32 head = -to % sizeof(type) < len ? -to % sizeof(type) : len;            \
        u32 end = len - (len - head) % sizeof(type);                               \
        u32 step = g.lanes * sizeof(type);                                         \
        for (u32 at = head + g.lane * sizeof(type); at < end; at += DEPTH * step) { \
            type words[DEPTH] = {0};                                               \
            UNROLLED for (u32 i = 0; i < DEPTH; i++)                               \
                if (at + i * step < end) words[i] = AT(type, from + at + i * step); \
            UNROLLED for (u32 i = 0; i < DEPTH; i++)                               \
                if (at + i * step < end) AT(type, to + at + i * step) = words[i];  \
        }                                                                          \
        copy_few_bytes(from, to, head, g);                                         \
        copy_few_bytes(from + end, to + end, len - end, g);                        \
    }

DEFINE_COPY(u64x2)
DEFINE_COPY(u32)
DEFINE_COPY(u16)
DEFINE_COPY(u8)

/* A piece is its source and its destination, whose top bytes hold the low and the high byte of its
 * length. The list is in host memory, and this way a piece takes one read across the bus. */
INLINE void copy_piece(u64x2 piece, group g) {
    u64 from = piece[0] << 8 >> 8, to = piece[1] << 8 >> 8;
    u32 len = piece[0] >> 56 | piece[1] >> 56 << 8;
    if ((from ^ to) % 16 == 0) copy_u64x2(from, to, len, g);
    else if ((from ^ to) % 4 == 0) copy_u32(from, to, len, g);
    else if ((from ^ to) % 2 == 0) copy_u16(from, to, len, g);
    else copy_u8(from, to, len, g);
}

/* The grid is `groups` groups of `1 << lanes_log2` threads, which take the pieces in turn. */
KERNEL void ferrywire_copy(u64 list, u32 count, u32 groups, u32 lanes_log2) {
    u32 thread = THREAD_IN_GRID, lanes = 1u << lanes_log2, index = thread >> lanes_log2;
    group g = {thread & (lanes - 1), lanes};
    if (index >= count) return;
    u64x2 next = AT(u64x2, list + index * sizeof next);
    while (index < count) {
        u64x2 piece = next;
        index += groups;
        /* Asked for now, it arrives while this piece is copied. */
        if (index < count) next = AT(u64x2, list + index * sizeof next);
        copy_piece(piece, g);
    }
}
