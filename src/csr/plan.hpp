// Turns a call on CSR matrices into steps, on either kind of device.
#pragma once

#include <vector>

#include "base/planning.hpp"
#include "csr/problem.hpp"
#include "csr/steps.hpp"

namespace attentile::csr {

using Step = std::variant<Copy, Compress, Expand, Sort, Sample, SparseProduct, OperandGradient,
                          DenseProduct, SampledProduct>;

struct CpuPlan {
  const Problem& problem;
  InstructionSet instruction_set;
  int64_t workers;
  int64_t workspace_bytes = 0;

  std::vector<Step> steps(std::byte* workspace) const;
};

struct GpuPlan {
  const Problem& problem;
  int multiprocessors;
  int64_t workspace_bytes = 0;

  std::vector<Step> steps(std::byte* workspace) const;
};

ATTENTILE_DECLARE_PLANS(Validated, Problem, CpuPlan, GpuPlan);

}  // namespace attentile::csr
