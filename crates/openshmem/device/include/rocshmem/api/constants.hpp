// The handles that a program names. They hold on both sides, and before the library has started.
#pragma once

#include "../device/variables.hpp"

namespace rocshmem {
namespace detail {

// A cast to a pointer is not a constant expression, so kernels could not use a plain constant.
struct WorldTeam {
    FERRYWIRE_HOST_DEVICE operator rocshmem_team_t() const {
        return reinterpret_cast<rocshmem_team_t>(ferrywire::device::WORLD_HANDLE);
    }
};

}  // namespace detail

FERRYWIRE_CONSTANT detail::WorldTeam ROCSHMEM_TEAM_WORLD{};
constexpr rocshmem_team_t ROCSHMEM_TEAM_INVALID = nullptr;
FERRYWIRE_CONSTANT rocshmem_ctx_t ROCSHMEM_CTX_INVALID{};

FERRYWIRE_HOST_DEVICE bool operator==(rocshmem_ctx_t a, rocshmem_ctx_t b) {
    return a.ctx_opaque == b.ctx_opaque && a.team_opaque == b.team_opaque;
}

FERRYWIRE_HOST_DEVICE bool operator!=(rocshmem_ctx_t a, rocshmem_ctx_t b) { return !(a == b); }

}  // namespace rocshmem
