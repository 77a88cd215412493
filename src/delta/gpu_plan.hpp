// How a GPU runs the delta rule.
#pragma once

#include "base/planning.hpp"
#include "delta/problem.hpp"

namespace attentile {

struct GpuDeltaPlan {
  int64_t workspace_bytes = 0;
};

void run_delta(const GpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
               const cuda::Queue& queue);

}  // namespace attentile
