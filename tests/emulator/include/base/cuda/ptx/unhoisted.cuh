// Stands in for src/base/cuda/ptx/unhoisted.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

inline int unhoisted(int value) { return value; }

inline int64_t unhoisted(int64_t value) { return value; }

}  // namespace attentile::cuda
