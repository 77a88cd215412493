// The warpgroup matrix product: D (64 x N, float32) += A (64 x 16) times B (16 x N).
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

// Orders earlier writes to registers before the products that follow.
ATTENTILE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

ATTENTILE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
ATTENTILE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of a register across a fence or a wait.
ATTENTILE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
ATTENTILE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// `a` and `b` are the low words of matrix descriptors. The high word is always the same: the
// 128-byte swizzle, with 1024 bytes from one group of eight rows to the next.
template <int N>
struct Wgmma;

// Inline assembly cannot loop over operands, so each N is spelled out.
// clang-format off
#define ATTENTILE_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTENTILE_NAMES_64 ATTENTILE_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTENTILE_NAMES_80 ATTENTILE_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ATTENTILE_NAMES_96 ATTENTILE_NAMES_80 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ATTENTILE_NAMES_128 ATTENTILE_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTENTILE_NAMES_192 ATTENTILE_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ATTENTILE_NAMES_256 ATTENTILE_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on

#define ATTENTILE_EIGHT(i)                                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define ATTENTILE_VALUES_32 ATTENTILE_EIGHT(0), ATTENTILE_EIGHT(8)
#define ATTENTILE_VALUES_64 ATTENTILE_VALUES_32, ATTENTILE_EIGHT(16), ATTENTILE_EIGHT(24)
#define ATTENTILE_VALUES_80 ATTENTILE_VALUES_64, ATTENTILE_EIGHT(32)
#define ATTENTILE_VALUES_96 ATTENTILE_VALUES_80, ATTENTILE_EIGHT(40)
#define ATTENTILE_VALUES_128 ATTENTILE_VALUES_96, ATTENTILE_EIGHT(48), ATTENTILE_EIGHT(56)
#define ATTENTILE_VALUES_192                                                           \
  ATTENTILE_VALUES_128, ATTENTILE_EIGHT(64), ATTENTILE_EIGHT(72), ATTENTILE_EIGHT(80), \
      ATTENTILE_EIGHT(88)
#define ATTENTILE_VALUES_256                                                             \
  ATTENTILE_VALUES_192, ATTENTILE_EIGHT(96), ATTENTILE_EIGHT(104), ATTENTILE_EIGHT(112), \
      ATTENTILE_EIGHT(120)

#define ATTENTILE_WGMMA(N, TYPE, SET_UP, ACCUMULATE, B, OPERANDS, ...)                     \
  asm volatile("{ .reg .pred add; .reg .b64 a, b;" SET_UP "  setp.ne.b32 add, " ACCUMULATE \
               ", 0;"                                                                      \
               "  mov.b64 b, {" B                                                          \
               ", 0x40000040};"                                                            \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE           \
               "  {" ATTENTILE_NAMES_##N "}, " OPERANDS "; }"                              \
               : ATTENTILE_VALUES_##N                                                      \
               : "r"(int{accumulate}), "r"(b), "n"(int{kTransposeB}), __VA_ARGS__)

#define ATTENTILE_WGMMA_OF_ELEMENT(N, ...)          \
  if constexpr (std::is_same_v<Element, Float16>) { \
    ATTENTILE_WGMMA(N, "f16", __VA_ARGS__);         \
  } else {                                          \
    ATTENTILE_WGMMA(N, "bf16", __VA_ARGS__);        \
  }

// The arguments after N are the names of the operands that follow the accumulators.
#define ATTENTILE_DEFINE_WGMMA(N, ACCUMULATE, B, TRANSPOSE_B, A0, A1, A2, A3)                     \
  template <>                                                                                     \
  struct Wgmma<N> {                                                                               \
    template <typename Element, bool kTransposeA, bool kTransposeB>                               \
    static ATTENTILE_DEVICE void from_shared(float* d, uint32_t a, uint32_t b, bool accumulate) { \
      ATTENTILE_WGMMA_OF_ELEMENT(N, "mov.b64 a, {" A0 ", 0x40000040};", ACCUMULATE, B,            \
                                 "a, b, add, 1, 1, " A1 ", " TRANSPOSE_B, "r"(a),                 \
                                 "n"(int{kTransposeA}))                                           \
    }                                                                                             \
    template <typename Element, bool kTransposeB>                                                 \
    static ATTENTILE_DEVICE void from_registers(float* d, const uint32_t* a, uint32_t b,          \
                                                bool accumulate) {                                \
      ATTENTILE_WGMMA_OF_ELEMENT(N, "", ACCUMULATE, B,                                            \
                                 "{" A0 ", " A1 ", " A2 ", " A3 "}, b, add, 1, 1, " TRANSPOSE_B,  \
                                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                      \
    }                                                                                             \
  };

ATTENTILE_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
ATTENTILE_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
ATTENTILE_DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
ATTENTILE_DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
ATTENTILE_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
ATTENTILE_DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
ATTENTILE_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

// D (64 x 64) += A (64 x 8) times B (8 x 64), of TF32 numbers.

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
