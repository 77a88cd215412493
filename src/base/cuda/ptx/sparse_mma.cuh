// Products of a 2:4 matrix, 16 rows a warp and 32 columns of which 16 are stored.
//
// With g = lane / 4 and t = lane % 4, `a` in registers is laid out as a dense 16 x 16 matrix of the
// stored values. The metadata comes from the lanes in which t / 2 is kSelector: for the four groups
// from column 16 * (t % 2) on, the low half has row g's pairs of positions and the high half those
// of row g + 8.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/wgmma.cuh"

namespace attentile::cuda {

// D (16 x 8) += A times B (32 x 8). Word i of `b` holds rows 8 * i + 2 * t and the next.
template <typename Element, int kSelector>
ATTENTILE_DEVICE void sparse_multiply_add(float* d, const uint32_t* a, const uint32_t* b,
                                          uint32_t metadata) {
#define ATTENTILE_SPARSE_MMA(type)                                                              \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, "    \
      "%13;"                                                                                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), \
        "r"(metadata), "n"(kSelector))
  if constexpr (std::is_same_v<Element, Float16>) {
    ATTENTILE_SPARSE_MMA("f16");
  } else {
    ATTENTILE_SPARSE_MMA("bf16");
  }
#undef ATTENTILE_SPARSE_MMA
}

// Starts D (64 x N) += A times B (32 x N). `a` describes 16 stored values of each row, and `a` and
// `b` are as for Wgmma.
template <typename Element, int N, bool kTransposeB, int kSelector>
ATTENTILE_DEVICE void start_sparse_wgmma(float* d, uint32_t a, uint32_t b, uint32_t metadata) {
#define ATTENTILE_SPARSE_WGMMA(N, TYPE, A, B, METADATA, SELECTOR, TRANSPOSE_B)                    \
  asm volatile(                                                                                   \
      "{ .reg .pred add; .reg .b64 a, b;"                                                         \
      "  setp.eq.b32 add, 0, 0;"                                                                  \
      "  mov.b64 a, {" A                                                                          \
      ", 0x40000040};"                                                                            \
      "  mov.b64 b, {" B                                                                          \
      ", 0x40000040};"                                                                            \
      "  wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." TYPE "." TYPE                        \
      "  {" ATTENTILE_NAMES_##N "}, a, b, " METADATA ", " SELECTOR ", add, 1, 1, 0, " TRANSPOSE_B \
                                "; }"                                                             \
      : ATTENTILE_VALUES_##N                                                                      \
      : "r"(a), "r"(b), "r"(metadata), "n"(kSelector), "n"(int{kTransposeB}))
#define ATTENTILE_SPARSE_WGMMA_OF(TYPE)                                        \
  if constexpr (N == 64) {                                                     \
    ATTENTILE_SPARSE_WGMMA(64, TYPE, "%32", "%33", "%34", "%35", "%36");       \
  } else if constexpr (N == 128) {                                             \
    ATTENTILE_SPARSE_WGMMA(128, TYPE, "%64", "%65", "%66", "%67", "%68");      \
  } else {                                                                     \
    ATTENTILE_SPARSE_WGMMA(256, TYPE, "%128", "%129", "%130", "%131", "%132"); \
  }
  static_assert(N == 64 || N == 128 || N == 256);
  if constexpr (std::is_same_v<Element, Float16>) {
    ATTENTILE_SPARSE_WGMMA_OF("f16")
  } else {
    ATTENTILE_SPARSE_WGMMA_OF("bf16")
  }
#undef ATTENTILE_SPARSE_WGMMA_OF
#undef ATTENTILE_SPARSE_WGMMA
}

}  // namespace attentile::cuda
