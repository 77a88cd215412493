// CUDA's keywords, variables and intrinsics for the host's compiler. Every kernel source starts
// with this file.
#pragma once

// The toolkit's headers must see a host build, and the kernels a device build.
#pragma push_macro("__CUDA_ARCH__")
#undef __CUDA_ARCH__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <vector_functions.h>
#pragma pop_macro("__CUDA_ARCH__")

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "emulator/machine.hpp"
#include "emulator/runtime.hpp"
#include "emulator/warp_intrinsics.hpp"

#undef __forceinline__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __forceinline__ inline
// The one storage class that is valid both after `extern` and alone in a function.
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __grid_constant__

template <typename Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters), dim3 blocks, dim3 threads,
                             void** arguments, size_t shared_bytes, cudaStream_t) {
  static_assert(sizeof(Parameters) <= 4096);
  return attentile::emulator::launch(blocks, threads, shared_bytes,
                                     [&] { kernel(*static_cast<Parameters*>(arguments[0])); });
}

// Blocks run one after another, so no kernel starts early and there are no clusters. Plans ask for
// none on a card with as few multiprocessors as this one has by default.
template <typename Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters),
                               const Parameters& parameters) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension) return cudaErrorNotSupported;
  }
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

// ---- The block ----

#define threadIdx (::attentile::emulator::position.thread)
#define blockIdx (::attentile::emulator::position.block)
#define blockDim (::attentile::emulator::position.threads)
#define gridDim (::attentile::emulator::position.blocks)

inline int __syncthreads_count(int vote) {
  return attentile::emulator::arrive_at_barrier(0, attentile::emulator::kAllThreads, true, vote);
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { attentile::emulator::fault("a trap"); }

// ---- Memory. One thread runs at a time, so every update is atomic. ----

#define ATTENTILE_ATOMIC(name, update)                      \
  template <typename T>                                     \
  T name(T* address, std::type_identity_t<T> value) {       \
    const T old = *address;                                 \
    return std::exchange(*address, static_cast<T>(update)); \
  }
ATTENTILE_ATOMIC(atomicAdd, old + value)
ATTENTILE_ATOMIC(atomicSub, old - value)
ATTENTILE_ATOMIC(atomicExch, value)
ATTENTILE_ATOMIC(atomicMin, value < old ? value : old)
ATTENTILE_ATOMIC(atomicMax, value > old ? value : old)
ATTENTILE_ATOMIC(atomicAnd, old& value)
ATTENTILE_ATOMIC(atomicOr, old | value)
ATTENTILE_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATTENTILE_ATOMIC

template <typename T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return *address == expected ? std::exchange(*address, value) : *address;
}

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return attentile::emulator::shared_address_of(pointer);
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}
#define __ldcg __ldg
#define __ldcs __ldg

template <typename T>
void __stcs(T* address, std::type_identity_t<T> value) {
  *address = value;
}
#define __stcg __stcs

// ---- Bits and numbers ----

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}

template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return a < b || a != a ? b : a;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __clzll(unsigned long long bits) { return std::countl_zero(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{high} << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  }
  return result;
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
#define __expf expf
#define __logf logf
#define __log2f log2f
