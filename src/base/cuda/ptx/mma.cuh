// The warp's matrix product, on every card since Ampere: D (16 x 8, float32) = A (16 x 16) times
// B (16 x 8), plus D.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

// `d` is four values, `a` four words and `b` two.
template <typename Element>
ATTENTILE_DEVICE void multiply_add(float* d, const uint32_t* a, const uint32_t* b) {
#define ATTENTILE_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, " \
      "%3};"                                                             \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Element, Float16>) {
    ATTENTILE_MMA("f16");
  } else {
    ATTENTILE_MMA("bf16");
  }
#undef ATTENTILE_MMA
}

// D (16 x 8) += A (16 x 8) times B (8 x 8), of TF32 numbers: float32 whose 13 lowest bits are
// ignored.

// With g = lane / 4 and t = lane % 4, `a` holds (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4),
// and `b` holds (t, g) and (t + 4, g). `d` is as in the 16-bit product.
ATTENTILE_DEVICE void multiply_add_tf32(float* d, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace attentile::cuda
