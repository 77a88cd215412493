// Stands in for src/base/cuda/ptx/bulk_order.cuh.
#pragma once

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

inline void wait_for_bulk_writes() { wait_for_bulk_reads(); }
inline void fence_global_writes() {}

}  // namespace attentile::cuda
