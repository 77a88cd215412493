// Picks a kernel's instantiation and launches it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/runtime/check.hpp"
#include "base/cuda/runtime/device.hpp"
#include "base/element_type.hpp"

namespace attentile::cuda {

// The build fails if a kernel spills registers, unless MaySpill is among its template arguments.
// That is for general kernels, whose rarely used options would otherwise shrink their tiles.
struct MaySpill;
template <bool kGeneral>
using SpillPolicy = std::conditional_t<kGeneral, MaySpill, void>;

#ifdef ATTENTILE_WITHOUT_KERNELS
// In a build for other cards, Hopper's files are compiled for their host code alone. No plan
// reaches these, and since they do not instantiate `run`, they leave out its kernels.
void with_element(ElementType /*type*/, auto /*run*/) {
  fail(Fault::internal_error, "this build has no kernels for Hopper");
}
void with_any_element(ElementType type, auto run) { with_element(type, run); }
#else
// Calls run<Element>() with the type of a 16-bit tensor.
template <typename Run>
void with_element(ElementType type, Run run) {
  if (type == ElementType::bfloat16) return run.template operator()<BFloat16>();
#ifdef ATTENTILE_ONLY_BFLOAT16
  fail(Fault::unsupported, "this development build has bfloat16 kernels only");
#else
  run.template operator()<Float16>();
#endif
}

// The same, for float32 too.
template <typename Run>
void with_any_element(ElementType type, Run run) {
  if (type == ElementType::float32) return run.template operator()<float>();
  with_element(type, run);
}
#endif

template <typename Run>
void with_flag(bool flag, Run run) {
  flag ? run.template operator()<true>() : run.template operator()<false>();
}

// Calls run<index>(), where the index is below kCount.
template <int kCount, typename Run>
void with_index(int index, Run run) {
  if constexpr (kCount > 0) {
    index == kCount - 1 ? run.template operator()<kCount - 1>()
                        : with_index<kCount - 1>(index, run);
  }
}

// Calls run<Element, index>().
template <int kCount, typename Run>
void with_kernel(ElementType type, int index, Run run) {
  with_element(type, [&]<typename Element>() {
    with_index<kCount>(index, [&]<int kIndex>() { run.template operator()<Element, kIndex>(); });
  });
}

struct LaunchConfig {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  // It must not differ from call to call: it is a setting of the kernel, which another thread may
  // be about to launch.
  size_t shared_limit = 0;
  // Only Hopper has these two.
  int cluster = 1;     // at most 8
  bool early = false;  // starts before the last kernel ends, and calls wait_for_earlier_kernels
};

// kSharedBytes is for a kernel whose shared memory has one size.
template <auto kKernel, size_t kSharedBytes = 0, typename Parameters>
void launch_kernel(LaunchConfig launch, void* stream, const Parameters& parameters) {
  static_assert(kSharedBytes <= 227 * 1024, "more shared memory than any card has");
  if constexpr (kSharedBytes > 0) launch.shared_bytes = launch.shared_limit = kSharedBytes;
  // The setting belongs to a context, so a process that takes turns between GPUs repeats it.
  static std::atomic<uint64_t> reserved_in = ~uint64_t{0};
  if (launch.shared_limit > 0 && reserved_in != current_context_id()) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(launch.shared_limit)),
          "reserving shared memory");
    reserved_in = current_context_id();
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = launch.early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  const dim3 blocks(static_cast<unsigned>(launch.blocks));
  const dim3 threads(launch.threads);
  const cudaLaunchConfig_t config{blocks,
                                  threads,
                                  launch.shared_bytes,
                                  static_cast<cudaStream_t>(stream),
                                  attributes,
                                  launch.cluster > 1 ? 2U : 1U};
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  check(launch.early || launch.cluster > 1 ? cudaLaunchKernelEx(&config, kKernel, parameters)
                                           : cudaLaunchKernel(kKernel, blocks, threads, arguments,
                                                              launch.shared_bytes, config.stream),
        "launching a kernel");
}

template <auto kKernel, size_t kSharedBytes = 0, typename Parameters>
void launch_kernel(int64_t blocks, int threads, void* stream, const Parameters& parameters) {
  launch_kernel<kKernel, kSharedBytes>({blocks, threads}, stream, parameters);
}

}  // namespace attentile::cuda
