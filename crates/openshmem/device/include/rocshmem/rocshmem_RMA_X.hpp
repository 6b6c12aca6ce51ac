// rocSHMEM declares its wave and workgroup transfers here, and DeepEP includes it by name.
#pragma once

#include "rocshmem.hpp"
