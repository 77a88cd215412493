// A float32 number as the sum of two TF32 ones. TF32 has float32's range, so unlike float16 halves
// these need no scales, and no pass over a factor that is read only once.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda::products_kernels {

// The number itself serves as the high part, since the tensor cores ignore its 13 lowest bits.
ATTENTILE_DEVICE uint32_t low_part(uint32_t word) {
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000U));
}

}  // namespace attentile::cuda::products_kernels
