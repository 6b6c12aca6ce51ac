// rocSHMEM's interface, on ferrywire: for the host and for kernels, as HIP, CUDA or plain C++17.
#pragma once

#include "host.hpp"

#include "api/atomics.hpp"
#include "api/collectives.hpp"
#include "api/contexts.hpp"
#include "api/rma.hpp"
#include "api/waits.hpp"
#include "streams.hpp"
