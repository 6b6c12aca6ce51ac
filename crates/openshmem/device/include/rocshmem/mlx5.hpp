// The route on which a kernel writes work requests for an mlx5 NIC, and rings the doorbell itself.
//
// A context has one queue for each PE, so its requests to that PE take effect in order. Each call is
// one thread's, in any divergent path. `offset` counts from the start of the target's heap.
#pragma once

#include "mlx5/local.hpp"
#include "mlx5/post.hpp"

namespace ferrywire::device::mlx5 {

// The longest message that the NIC takes
constexpr u64 MOST_BYTES = 1 << 30;

FERRYWIRE_DEVICE Queue &queue_of(Context &context, int pe) { return static_cast<Queue *>(context.nic)[pe]; }

FERRYWIRE_DEVICE void move_in_place(Context &context, int pe, u32 opcode, u64 offset, Local local, u64 bytes) {
    for (u64 done = 0; done < bytes; done += MOST_BYTES) {
        u32 piece = bytes - done < MOST_BYTES ? bytes - done : MOST_BYTES;
        Request request = transfer(opcode, offset + done, {local.address + done, local.key}, piece);
        post(context.state, queue_of(context, pe), pe, request);
    }
}

// For memory that has no key. It takes a round trip for each piece.
FERRYWIRE_DEVICE void move_staged(Context &context, int pe, u32 opcode, u64 offset, char *buffer, u64 bytes) {
    Queue &queue = queue_of(context, pe);
    Stage stage(context.state);
    bool is_well = stage.exists();
    for (u64 done = 0; is_well && done < bytes; done += stage.size()) {
        u32 piece = bytes - done < stage.size() ? bytes - done : stage.size();
        if (opcode == WRITE) __builtin_memcpy(stage.bytes(), buffer + done, piece);
        post(context.state, queue, pe, transfer(opcode, offset + done, stage.local(), piece));
        is_well = drain(context.state, queue, pe);
        if (is_well && opcode == READ) __builtin_memcpy(buffer + done, stage.bytes(), piece);
    }
}

// True if the NIC uses `buffer` itself.
FERRYWIRE_DEVICE bool move(Context &context, int pe, u32 opcode, u64 offset, char *buffer, u64 bytes) {
    Local local{};
    bool has_key = find(shared_of(context.state), buffer, bytes, local);
    if (has_key) move_in_place(context, pe, opcode, offset, local, bytes);
    else move_staged(context, pe, opcode, offset, buffer, bytes);
    return has_key;
}

// `source` may be any memory, and `bytes` is not 0. True if it is in use until a quiet.
FERRYWIRE_DEVICE bool put(Context &context, int pe, u64 offset, const void *source, u64 bytes) {
    char *buffer = const_cast<char *>(static_cast<const char *>(source));
    if (bytes > MOST_INLINE_BYTES) return move(context, pe, WRITE, offset, buffer, bytes);
    post(context.state, queue_of(context, pe), pe, inline_write(offset, source, bytes));
    return false;
}

// `dest` may be any memory, and `bytes` is not 0. True if it has its bytes only after a quiet.
FERRYWIRE_DEVICE bool get(Context &context, int pe, u64 offset, void *dest, u64 bytes) {
    return move(context, pe, READ, offset, static_cast<char *>(dest), bytes);
}

FERRYWIRE_DEVICE void post_atomic(Context &context, int pe, Request request) {
    Queue &queue = queue_of(context, pe);
    // The target could otherwise apply it before it has read an earlier get's bytes. A fence on
    // every atomic would make each wait for the one before.
    u32 completed = doorbells_of(load<Relaxed, Device>(&queue.completed));
    if (is_before(completed, load<Relaxed, Device>(&queue.reads_until))) request.flags = AWAITS_READS;
    post(context.state, queue, pe, request);
}

FERRYWIRE_DEVICE u64 fetch(Context &context, int pe, u64 offset, u32 width, AtomicOp op, u64 value, u64 compare) {
    Stage stage(context.state);
    u64 old = 0;
    if (stage.exists()) {
        post_atomic(context, pe, atomic_request(offset, width, op, value, compare, stage.local()));
        if (drain(context.state, queue_of(context, pe), pe)) old = *reinterpret_cast<u64 *>(stage.bytes());
    }
    return width == 4 ? swap_bytes(u32(old)) : old;
}

// On an aligned word of 4 or 8 bytes. It waits only if it `fetches` the old value.
FERRYWIRE_DEVICE u64 atomic(Context &context, int pe, u64 offset, u32 width, AtomicOp op, u64 value, u64 compare,
                            bool fetches) {
    if (fetches) return fetch(context, pe, offset, width, op, value, compare);
    post_atomic(context, pe, atomic_request(offset, width, op, value, compare, sink(shared_of(context.state))));
    return 0;
}

FERRYWIRE_DEVICE void quiet(Context &context, int pe) { drain(context.state, queue_of(context, pe), pe); }

FERRYWIRE_DEVICE void quiet(Context &context) {
    for (int pe = 0; pe < context.state->n_pes; pe++) quiet(context, pe);
}

}  // namespace ferrywire::device::mlx5
