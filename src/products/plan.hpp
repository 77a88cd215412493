// The plan of a pass of products on either kind of device.
#pragma once

#include <array>
#include <optional>

#include "base/planning.hpp"
#include "products/hopper_plan.hpp"
#include "products/problem.hpp"
#include "products/schedule.hpp"

namespace attentile::products {

// A CPU worker takes the left factor in pieces of this size, which stay in its first-level cache.
inline constexpr int64_t kStripRows = 48;
inline constexpr int64_t kPieceTerms = 128;

// A task is `rows` x `columns` of one item. It packs the right factor `terms` at a time.
struct CpuBlocking {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t terms = 0;
  int64_t workers = 1;
  bool one_pass = false;     // one packing covers every term, so only a strip's sums are kept
  bool compensated = false;  // the sums are long enough to need Kahan's summation

  // A worker's scratch memory, in elements of the wide type.
  int64_t pitch = 0;  // of the packed right factor and of the sums
  int64_t right_offset = 0;
  int64_t sums_offset = 0;
  int64_t sums_size = 0;
  int64_t scratch_size = 0;
};

struct CpuPlan {
  Problem problem;
  InstructionSet instruction_set = InstructionSet::baseline;
  std::array<CpuBlocking, kMaxProducts> blockings;
  int64_t workspace_bytes = 0;  // the products use it one after the other
};

struct GpuPlan {
  Problem problem;
  // Each product runs on the Hopper kernel, or else on the portable one with its schedule.
  std::array<std::optional<HopperKernel>, kMaxProducts> hopper_kernels;
  std::array<const char*, kMaxProducts> hopper_objections{};
  std::array<Schedule, kMaxProducts> schedules;
  int64_t workspace_bytes = 0;
};

ATTENTILE_DECLARE_PLANS(Validated, Problem, CpuPlan, GpuPlan);

}  // namespace attentile::products
