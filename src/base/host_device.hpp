// What code shared by the host and the device needs, with no CUDA header.
#pragma once

// Always inlined: the CPU kernels are built once for each instruction set, and the linker must
// never hand one build's copy of a shared function to another.
#if defined(__CUDACC__)
#define ATTENTILE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ATTENTILE_HOST_DEVICE inline __attribute__((always_inline))
#endif

// For loops in warps that have few registers.
#if defined(__CUDA_ARCH__)
#define ATTENTILE_KEEP_ROLLED _Pragma("unroll 1")
#else
#define ATTENTILE_KEEP_ROLLED
#endif

namespace attentile {

template <typename T>
ATTENTILE_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
ATTENTILE_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
ATTENTILE_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <typename T>
ATTENTILE_HOST_DEVICE constexpr T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

template <typename T>
ATTENTILE_HOST_DEVICE constexpr T round_up(T count, T step) {
  return ceil_div(count, step) * step;
}

}  // namespace attentile
