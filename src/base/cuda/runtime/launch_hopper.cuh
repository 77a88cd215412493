// Launches that use what Hopper added: clusters, and starting before the last kernel has ended.
#pragma once

#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda {

struct LaunchConfig {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  size_t shared_limit = 0;  // as in launch_kernel
  int cluster = 1;          // at most 8
  bool early = false;       // the kernel calls wait_for_earlier_kernels
};

template <auto kKernel, typename Parameters>
void launch_kernel(const LaunchConfig& launch, void* stream, const Parameters& parameters) {
  const void* const kernel = reinterpret_cast<const void*>(kKernel);
  if (launch.shared_limit > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(launch.shared_limit)),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = launch.early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(launch.blocks)),
                                  dim3(launch.threads),
                                  launch.shared_bytes,
                                  static_cast<cudaStream_t>(stream),
                                  attributes,
                                  launch.cluster > 1 ? 2U : 1U};
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace attentile::cuda
