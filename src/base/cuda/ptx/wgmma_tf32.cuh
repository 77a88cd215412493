// The warpgroup's product of TF32 numbers: D (64 x 64, float32) += A (64 x 8) times B (8 x 64).
#pragma once

#include <cstdint>

#include "base/cuda/ptx/wgmma.cuh"

namespace attentile::cuda {

// Each warp holds its 16 rows of A as for multiply_add_tf32. `b` is a descriptor as for Wgmma, of a
// tile whose rows are B's columns: this type cannot be transposed.
ATTENTILE_DEVICE void wgmma_tf32(float* d, const uint32_t* a, uint32_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred add; .reg .b64 b;"
      "  setp.ne.b32 add, %32, 0;"
      "  mov.b64 b, {%33, 0x40000040};"
      "  wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32"
      "  {" ATTENTILE_NAMES_64 "}, {%34, %35, %36, %37}, b, add, 1, 1; }"
      : ATTENTILE_VALUES_64
      : "r"(int{accumulate}), "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

}  // namespace attentile::cuda
