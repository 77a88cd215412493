// A call of attention to listed keys as one launch sees it.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "attention/sparse/gpu/lists.hpp"
#include "attention/sparse/gpu_common_plan.hpp"

namespace attentile::cuda::listed {

// dK and dV in float32, or in float64 for a float32 call, with the tensors' own heads. Kernels find
// them zeroed, and dK is multiplied by the scale as it is rounded. Either is absent if its gradient
// is.
struct KeySums {
  GlobalRows keys;
  GlobalRows values;
};

struct Arguments {
  const LaunchArguments& dense;
  const SparseAttentionProblem& problem;  // staged, as dense.problem is
  const SparseCommonPlan& plan;
  Lists lists;
  InverseLists inverse;
  KeySums sums;

  // Item, query head, query, key: the caller's own, for the families that do not scan it.
  Strided<const uint8_t> mask() const {
    return dense.view<const uint8_t>(dense.data.mask, problem.dense.layouts.mask);
  }
};

}  // namespace attentile::cuda::listed
