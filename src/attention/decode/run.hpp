// The forward pass for few queries on a GPU, with the keys split among blocks.
#pragma once

#include <cstddef>

#include "attention/cached/cache_index.hpp"
#include "attention/plans/decode_plan.hpp"
#include "base/cuda/runtime/device.hpp"

namespace attentile::cuda {

// `cache` is absent for a dense call.
void run_decode(const AttentionProblem& problem, const GpuDecodePlan& plan,
                const AttentionData& data, const CacheIndex& cache, std::byte* workspace,
                const Queue& queue);

}  // namespace attentile::cuda
