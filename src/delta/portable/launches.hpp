// The delta rule's chunked kernels for every card from Ampere on.
#pragma once

#include <cstddef>

#include "delta/gpu/call.hpp"
#include "delta/portable_plan.hpp"

namespace attentile::cuda::delta_kernels::portable {

// The chunks of a head are neighbours in every buffer of the workspace.
struct Launch {
  Call call;
  PortableDeltaPlan plan;
  std::byte* workspace;
  int first_head = 0;  // of the value heads of this round
  int heads = 0;

  ATTENTILE_HOST_DEVICE std::byte* part_of(int64_t buffer, int bytes, int head, int chunk) const {
    return workspace + buffer + (int64_t{head - first_head} * call.most_chunks + chunk) * bytes;
  }
  ATTENTILE_HOST_DEVICE std::byte* record(int head, int chunk) const {
    return part_of(plan.records_offset, plan.record.bytes, head, chunk);
  }
  ATTENTILE_HOST_DEVICE bool backward() const { return call.grad_out.present(); }
};

// In the order in which they run. The last two are only for a backward pass.
void launch_preparation(const Launch& launch, void* stream);
void launch_sweeps(const Launch& launch, void* stream);
void launch_gradients(const Launch& launch, void* stream);
void launch_key_gradients(const Launch& launch, void* stream);

}  // namespace attentile::cuda::delta_kernels::portable
