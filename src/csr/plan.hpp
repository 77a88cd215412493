// Turns a call on CSR matrices into steps, on either kind of device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/target.hpp"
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

std::variant<CpuPlan, GpuPlan> plan_call(const Problem& problem, const Target& target);

// Lines of "name: value", each ended by a newline.
std::string describe(const Problem& problem);
std::string describe(const CpuPlan& plan);
std::string describe(const GpuPlan& plan);

}  // namespace attentile::csr
