// float32 on the tensor cores, for factors that may hold infinities.
#pragma once

#include <cfloat>
#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda::select_kernels {

// Four float32 numbers, each as the sum of two TF32 ones. An infinity lies in the low part alone,
// which meets only high parts, and so makes NaN only where it should.
struct Tf32Parts {
  uint32_t high[4];
  uint32_t low[4];

  ATTENTILE_DEVICE void split_high() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float whole = __uint_as_float(high[i]);
      high[i] = __float_as_uint(fminf(fmaxf(whole, -FLT_MAX), FLT_MAX)) & 0xffffe000U;
      low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
    }
  }
};

}  // namespace attentile::cuda::select_kernels
