// Stands in for src/base/cuda/ptx/vector_add.cuh.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

inline void add_to_global(float4* target, float4 terms) {
  *target = {target->x + terms.x, target->y + terms.y, target->z + terms.z, target->w + terms.w};
}

}  // namespace attentile::cuda
