// The device variables, through which kernels find the library's state.
//
// Without relocatable device code, each translation unit is a module with variables of its own. So
// each one gives the library a function that fills them.
#pragma once

#include "../host.hpp"
#include "runtime.hpp"

// Unmangled, so that the library can find them in a module that is loaded at run time.
extern "C" {
FERRYWIRE_VARIABLE rocshmem::rocshmem_ctx_t ROCSHMEM_CTX_DEFAULT;
FERRYWIRE_VARIABLE rocshmem::rocshmem_ctx_t *rocshmem_ctx_array;
}

namespace rocshmem {
using ::rocshmem_ctx_array;
using ::ROCSHMEM_CTX_DEFAULT;
}  // namespace rocshmem

#ifdef FERRYWIRE_CAN_LAUNCH
namespace ferrywire::device {

static int fill_variables(const Symbols *symbols) {
    int error = FERRYWIRE_SET_VARIABLE(ROCSHMEM_CTX_DEFAULT, symbols->default_context);
    return error ? error : FERRYWIRE_SET_VARIABLE(rocshmem_ctx_array, symbols->context_array);
}

namespace {
[[maybe_unused]] struct Module {
    Module() { ferrywire_rocshmem_add_module(fill_variables); }
    ~Module() { ferrywire_rocshmem_remove_module(fill_variables); }
} this_module;
}  // namespace

}  // namespace ferrywire::device
#endif
