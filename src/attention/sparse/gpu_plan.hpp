// How a GPU runs a call of attention to listed keys: its family of kernels, and the copies and
// passes around them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "attention/capabilities.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "attention/sparse/blocks_plan.hpp"
#include "attention/sparse/gpu_common_plan.hpp"
#include "attention/sparse/key_major_plan.hpp"
#include "attention/sparse/latent_plan.hpp"
#include "attention/sparse/portable_plan.hpp"
#include "attention/sparse/problem.hpp"
#include "attention/sparse/query_major_plan.hpp"

namespace attentile {

// In the order of kFamilies in gpu_plan.cpp.
using SparseKernels = std::variant<BlocksPlan, ListedLatentPlan, KeyMajorSparsePlan,
                                   QueryMajorSparsePlan, PortableSparsePlan>;

struct GpuSparsePlan {
  explicit GpuSparsePlan(const SparseAttentionProblem& problem) : staged(problem) {}

  // The problem as the kernels see it: with padded feature sizes, and the layouts of stand-ins.
  SparseAttentionProblem staged;
  std::vector<StagedOperand> copies;
  std::optional<SparseCommonPlan> common;  // absent if the call has no query
  SparseKernels kernels;
  // Why each family before the chosen one declined.
  std::array<Objection, std::variant_size_v<SparseKernels>> declined;
  int64_t workspace_bytes = 0;
};

}  // namespace attentile
