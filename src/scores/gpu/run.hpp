// Sparse scores on a GPU.
#pragma once

#include <cstddef>

#include "base/cuda/runtime/device.hpp"
#include "scores/plan.hpp"
#include "scores/validate.hpp"

namespace attentile::cuda {

void run_sparse_scores(const sparse_scores::Validated& call, const sparse_scores::GpuPlan& plan,
                       std::byte* workspace, const Queue& queue);

}  // namespace attentile::cuda
