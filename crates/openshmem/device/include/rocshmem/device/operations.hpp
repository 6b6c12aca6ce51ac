// Point-to-point calls on bytes and words, as a kernel makes them.
//
// A group's call starts with a barrier, as any of its threads may have written the source, and ends
// with one, so that any of them may then send an atomic which follows the data.
#pragma once

#include "routes.hpp"

namespace ferrywire::device {

FERRYWIRE_DEVICE void quiet(rocshmem_ctx_t ctx) {
    fence<AcquireRelease, System>();
    if (Context *context = find_context(ctx)) complete(*context);
}

FERRYWIRE_DEVICE void quiet(rocshmem_ctx_t ctx, const int *members, u64 count) {
    fence<AcquireRelease, System>();
    for (u64 i = 0; i < count; i++) {
        Target target = locate(ctx, nullptr, 0, members[i]);
        if (target.context) complete(*target.context, target.pe);
    }
}

template <class Group>
FERRYWIRE_DEVICE void put(Group group, rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes, int pe,
                          bool is_blocking) {
    Target target = locate(ctx, dest, bytes, pe);
    if (!target.context) return;
    group.barrier();
    bool is_pending = start_put(place_in(group), target, source, bytes, is_blocking);
    if (is_blocking && is_pending && group.rank() == 0) complete(*target.context, target.pe);
    group.barrier();
}

template <class Group>
FERRYWIRE_DEVICE void get(Group group, rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes, int pe,
                          bool is_blocking) {
    Target target = locate(ctx, source, bytes, pe);
    if (!target.context) return;
    group.barrier();
    bool is_pending = start_get(place_in(group), target, dest, bytes);
    if (is_blocking && is_pending && group.rank() == 0) complete(*target.context, target.pe);
    group.barrier();
}

FERRYWIRE_DEVICE void put_value(rocshmem_ctx_t ctx, void *dest, u32 width, u64 value, int pe) {
    Target target = locate_word(ctx, dest, width, pe);
    if (!target.context) return;
    if (target.route() == Route::Mapped) return store_word(target.mapped(), width, value);
    u64 on_stack = value;
    post_put(alone(), target, &on_stack, width, false);  // Every route copies so small a source at once.
}

FERRYWIRE_DEVICE u64 get_value(rocshmem_ctx_t ctx, const void *source, u32 width, int pe) {
    Target target = locate_word(ctx, source, width, pe);
    if (!target.context) return 0;
    if (target.route() == Route::Mapped) return load_word<Relaxed>(target.mapped(), width);
    u64 value = 0;
    post_get(alone(), target, &value, width);  // A get into a stack is complete on return.
    return value;
}

FERRYWIRE_DEVICE u64 atomic(rocshmem_ctx_t ctx, void *word, u32 width, AtomicOp op, u64 value, u64 compare,
                            int pe, bool fetches) {
    Target target = locate_word(ctx, word, width, pe);
    if (!target.context) return 0;
    return width == 8 ? apply_atomic<u64>(target, op, value, compare, fetches)
                      : apply_atomic<u32>(target, op, value, compare, fetches);
}

template <class Group>
FERRYWIRE_DEVICE void put_signal(Group group, rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes,
                                 uint64_t *signal, u64 value, int signal_op, int pe, bool is_blocking) {
    Target data = locate(ctx, dest, bytes, pe), word = locate_word(ctx, signal, 8, pe);
    if (!data.context || !word.context) return;
    bool adds = signal_op == rocshmem::ROCSHMEM_SIGNAL_ADD;
    if (!adds && signal_op != rocshmem::ROCSHMEM_SIGNAL_SET) {
        return fail(data.state(), Cause::BadArgument, data.pe, signal_op);
    }
    group.barrier();
    bool is_pending = start_put(place_in(group), data, source, bytes, is_blocking);
    group.barrier();  // The signal follows every thread's share.
    if (group.rank() == 0) {
        apply_atomic<u64>(word, adds ? AtomicOp::Add : AtomicOp::Swap, value, 0, false);
        if (is_blocking && is_pending) complete(*data.context, data.pe);
    }
    group.barrier();
}

template <class Group> FERRYWIRE_DEVICE u64 fetch_signal(Group group, const uint64_t *signal) {
    return share(group, group.rank() == 0 ? load_word<Acquire>(signal, 8) : 0);
}

// Only the first thread writes `ctx`, which is in shared memory.
FERRYWIRE_DEVICE int create_context(Team *team, rocshmem_ctx_t *ctx) {
    Workgroup workgroup;
    workgroup.barrier();
    if (workgroup.rank() == 0) *ctx = team ? draw_context(team) : rocshmem_ctx_t{};
    workgroup.barrier();
    return team ? rocshmem::ROCSHMEM_SUCCESS : rocshmem::ROCSHMEM_ERROR;
}

FERRYWIRE_DEVICE void destroy_context(const rocshmem_ctx_t *ctx) {
    Workgroup workgroup;
    workgroup.barrier();
    if (workgroup.rank() == 0 && ctx->ctx_opaque) quiet(*ctx);
    workgroup.barrier();
}

}  // namespace ferrywire::device
