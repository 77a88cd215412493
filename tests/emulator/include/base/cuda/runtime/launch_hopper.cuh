// Stands in for src/base/cuda/runtime/launch_hopper.cuh. Blocks run one after another, so there are
// no clusters; plans ask for none on a card with as few multiprocessors as this one has by default.
#pragma once

#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda {

struct LaunchConfig {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  size_t shared_limit = 0;
  int cluster = 1;
  bool early = false;
};

template <auto kKernel, typename Parameters>
void launch_kernel(const LaunchConfig& launch, void* stream, const Parameters& parameters) {
  if (launch.cluster != 1) fail(Fault::unsupported, "the emulator has no clusters");
  launch_kernel<kKernel>(launch.blocks, launch.threads, launch.shared_bytes, launch.shared_limit,
                         stream, parameters);
}

}  // namespace attentile::cuda
