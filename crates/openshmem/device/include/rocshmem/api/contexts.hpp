// Contexts, the order of their calls, and queries about PEs and teams.
#pragma once

#include "../device/operations.hpp"
#include "constants.hpp"
#include "forms.hpp"

namespace rocshmem {

// ---- Contexts, by a whole workgroup. `ctx` is in shared memory, and options change nothing. ----

FERRYWIRE_DEVICE int rocshmem_wg_team_create_ctx(rocshmem_team_t team, long, rocshmem_ctx_t *ctx) {
    return detail::device::create_context(detail::device::team_of(team), ctx);
}

FERRYWIRE_DEVICE int rocshmem_wg_ctx_create(int64_t options, rocshmem_ctx_t *ctx) {
    return rocshmem_wg_team_create_ctx(ROCSHMEM_TEAM_WORLD, options, ctx);
}

FERRYWIRE_DEVICE int rocshmem_wg_ctx_create(rocshmem_ctx_t *ctx) { return rocshmem_wg_ctx_create(0, ctx); }
FERRYWIRE_DEVICE void rocshmem_wg_ctx_destroy(rocshmem_ctx_t *ctx) { detail::device::destroy_context(ctx); }

// Deprecated in rocSHMEM: a workgroup needs no set-up.
FERRYWIRE_DEVICE void rocshmem_wg_init() {}
FERRYWIRE_DEVICE void rocshmem_wg_finalize() {}
FERRYWIRE_DEVICE void rocshmem_wg_init_thread(int, int *provided) { *provided = ROCSHMEM_THREAD_MULTIPLE; }

// ---- Order. In a kernel, a fence is a quiet. ----

FERRYWIRE_HOST_DEVICE void rocshmem_ctx_quiet(rocshmem_ctx_t ctx) {
    FERRYWIRE_EITHER(detail::device::quiet(ctx), detail::host::quiet(ctx));
}

FERRYWIRE_HOST_DEVICE void rocshmem_quiet() { rocshmem_ctx_quiet(detail::default_context()); }

FERRYWIRE_DEVICE_CALL(void, pe_quiet, (const int *target_pes, size_t npes),
                      detail::device::quiet(ctx, target_pes, npes))

FERRYWIRE_HOST_DEVICE void rocshmem_ctx_fence(rocshmem_ctx_t ctx) {
    FERRYWIRE_EITHER(detail::device::quiet(ctx), detail::host::fence(ctx));
}

FERRYWIRE_CALL(void, fence, (int pe), FERRYWIRE_EITHER(detail::device::quiet(ctx, &pe, 1),
                                                       (void(pe), detail::host::fence(ctx))))

#ifdef __HIP__
// One for each side, because clang then prefers it to `rocshmem_fence(int)` when a program binds a
// reference to the bare name, as DeepEP does.
FERRYWIRE_DEVICE void rocshmem_fence() { rocshmem_ctx_fence(detail::default_context()); }
inline void rocshmem_fence() { rocshmem_ctx_fence(detail::default_context()); }
#else
FERRYWIRE_HOST_DEVICE void rocshmem_fence() { rocshmem_ctx_fence(detail::default_context()); }
#endif

FERRYWIRE_DEVICE void rocshmem_threadfence_system() {
    detail::device::fence<detail::device::AcquireRelease, detail::device::System>();
}

FERRYWIRE_DEVICE void rocshmem_ctx_threadfence_system(rocshmem_ctx_t) { rocshmem_threadfence_system(); }

// ---- Queries. Those about an invalid team or context give -1. ----

namespace detail {
FERRYWIRE_DEVICE int member_in(const device::Team *team) { return team ? team->my_pe : -1; }
FERRYWIRE_DEVICE int size_of(const device::Team *team) { return team ? team->size : -1; }
}  // namespace detail

FERRYWIRE_HOST_DEVICE int rocshmem_my_pe() {
    return FERRYWIRE_EITHER(detail::device::root_state()->my_pe, detail::host::my_pe());
}

FERRYWIRE_HOST_DEVICE int rocshmem_n_pes() {
    return FERRYWIRE_EITHER(detail::device::root_state()->n_pes, detail::host::n_pes());
}

FERRYWIRE_HOST_DEVICE int rocshmem_ctx_my_pe(rocshmem_ctx_t ctx) {
    return FERRYWIRE_EITHER(detail::member_in(static_cast<detail::device::Team *>(ctx.team_opaque)),
                            detail::host::ctx_my_pe(ctx));
}

FERRYWIRE_HOST_DEVICE int rocshmem_ctx_n_pes(rocshmem_ctx_t ctx) {
    return FERRYWIRE_EITHER(detail::size_of(static_cast<detail::device::Team *>(ctx.team_opaque)),
                            detail::host::ctx_n_pes(ctx));
}

FERRYWIRE_HOST_DEVICE int rocshmem_team_my_pe(rocshmem_team_t team) {
    return FERRYWIRE_EITHER(detail::member_in(detail::device::team_of(team)), detail::host::team_my_pe(team));
}

FERRYWIRE_HOST_DEVICE int rocshmem_team_n_pes(rocshmem_team_t team) {
    return FERRYWIRE_EITHER(detail::size_of(detail::device::team_of(team)), detail::host::team_n_pes(team));
}

FERRYWIRE_HOST_DEVICE int rocshmem_team_translate_pe(rocshmem_team_t src_team, int src_pe, rocshmem_team_t dest_team) {
    return FERRYWIRE_EITHER(
        detail::device::translate(detail::device::team_of(src_team), src_pe, detail::device::team_of(dest_team)),
        detail::host::team_translate_pe(src_team, src_pe, dest_team));
}

FERRYWIRE_HOST_DEVICE void *rocshmem_ptr(const void *dest, int pe) {
    return FERRYWIRE_EITHER(detail::device::mapped_address(dest, pe), detail::host::ptr(dest, pe));
}

}  // namespace rocshmem
