// From a program's handles and addresses to the library's structures. Whatever is wrong with them is
// reported here, and the call then does nothing.
#pragma once

#include "group.hpp"
#include "variables.hpp"
#include "watch.hpp"

namespace ferrywire::device {

using rocshmem::rocshmem_ctx_t;
using rocshmem::rocshmem_team_t;

FERRYWIRE_DEVICE State *root_state() { return static_cast<Context *>(ROCSHMEM_CTX_DEFAULT.ctx_opaque)->state; }

// Null for the invalid context.
FERRYWIRE_DEVICE Context *find_context(rocshmem_ctx_t ctx) {
    if (!ctx.ctx_opaque) fail(root_state(), Cause::BadHandle, -1);
    return static_cast<Context *>(ctx.ctx_opaque);
}

// Null for the invalid team, which queries allow.
FERRYWIRE_DEVICE Team *team_of(rocshmem_team_t team) {
    return reinterpret_cast<u64>(team) == WORLD_HANDLE ? root_state()->world : reinterpret_cast<Team *>(team);
}

FERRYWIRE_DEVICE int pe_of(const Team &team, int member) { return team.start + member * team.stride; }

FERRYWIRE_DEVICE int translate(const Team *from, int member, const Team *to) {
    if (!from || !to || member < 0 || member >= from->size) return -1;
    int distance = pe_of(*from, member) - to->start;
    if (distance == 0) return 0;
    if (to->size == 1 || distance % to->stride) return -1;
    int index = distance / to->stride;
    return index > 0 && index < to->size ? index : -1;
}

FERRYWIRE_DEVICE u64 heap_offset(const State *state, const void *address) {
    return reinterpret_cast<u64>(address) - reinterpret_cast<u64>(state->heap);
}

FERRYWIRE_DEVICE bool is_in_heap(const State *state, const void *address, u64 bytes) {
    return bytes <= state->heap_bytes && heap_offset(state, address) <= state->heap_bytes - bytes;
}

FERRYWIRE_DEVICE bool require_symmetric(State *state, const void *address, u64 bytes) {
    if (bytes == 0 || is_in_heap(state, address, bytes)) return true;
    fail(state, Cause::NotSymmetric, -1, reinterpret_cast<u64>(address), bytes);
    return false;
}

// The bytes of `count` elements. A product that would wrap gives a size that no heap has.
template <class T> FERRYWIRE_HOST_DEVICE u64 bytes_of(u64 count) {
    return count > ~0ull / sizeof(T) ? ~0ull : count * sizeof(T);
}

// A place in some PE's heap, and the context by which to reach it.
struct Target {
    Context *context;  // Null if the call was at fault
    int pe;            // In the job's numbering
    u64 offset;

    FERRYWIRE_DEVICE State *state() const { return context->state; }
    FERRYWIRE_DEVICE Route route() const { return state()->peers[pe].route; }
    FERRYWIRE_DEVICE char *mapped() const { return state()->peers[pe].heap + offset; }
};

// `member` counts within the context's team.
FERRYWIRE_DEVICE Target locate(rocshmem_ctx_t ctx, const void *address, u64 bytes, int member) {
    Context *context = find_context(ctx);
    if (!context) return {};
    const Team &team = *static_cast<Team *>(ctx.team_opaque);
    if (member < 0 || member >= team.size) {
        fail(context->state, Cause::NoSuchPe, member);
        return {};
    }
    if (!require_symmetric(context->state, address, bytes)) return {};
    return {context, pe_of(team, member), heap_offset(context->state, address)};
}

FERRYWIRE_DEVICE Target locate_word(rocshmem_ctx_t ctx, const void *word, u32 width, int member) {
    Target target = locate(ctx, word, width, member);
    if (!target.context || target.offset % width == 0) return target;
    fail(target.state(), Cause::Misaligned, target.pe, reinterpret_cast<u64>(word), width);
    return {};
}

FERRYWIRE_DEVICE void *mapped_address(const void *address, int pe) {
    State *state = root_state();
    if (pe < 0 || pe >= state->n_pes || !is_in_heap(state, address, 1) || !state->peers[pe].heap) return nullptr;
    return state->peers[pe].heap + heap_offset(state, address);
}

// Workgroups take the pool's contexts in turn. Any number may share one, so the pool never runs out.
FERRYWIRE_DEVICE rocshmem_ctx_t draw_context(Team *team) {
    State *state = root_state();
    u32 pool = state->n_contexts - 1;
    u32 index = pool ? 1 + fetch_add<Relaxed, Device>(&state->contexts_drawn, 1) % pool : 0;
    return {&state->contexts[index], team};
}

}  // namespace ferrywire::device
