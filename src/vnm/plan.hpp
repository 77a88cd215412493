// The plan of a call on V:N:M matrices: a few steps, most of which both devices share.
#pragma once

#include "base/planning.hpp"
#include "base/staging.hpp"
#include "vnm/cell_walk.hpp"
#include "vnm/problem.hpp"
#include "vnm/product.hpp"

namespace attentile::vnm {

// As it stands it ignores every step, which is how planning sizes the workspace.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(const CellWalk& /*walk*/) {}
  // `scratch` holds cpu_scratch_rows() for each of the workers. A GPU has neither.
  virtual void run(const Product& /*product*/, std::byte* /*scratch*/, int64_t /*workers*/) {}
  virtual void run(const NanRedo& /*redo*/) {}
  virtual void run(const StridedCopy& /*copy*/, void* /*caller*/, void* /*packed*/) {}
  // Lines for `explain`.
  virtual void note_copy(const char* /*name*/, const char* /*reason*/) {}
  virtual void note_hopper_declined(const char* /*reason*/) {}
};

struct Steps {
  Problem problem;
  Target target;
  int64_t workspace_bytes = 0;

  // Returns how much of the workspace the steps use.
  int64_t visit(const Operands& operands, std::byte* workspace, Runner& runner) const;
};

struct CpuPlan : Steps {};
struct GpuPlan : Steps {};

class Validated;

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu);
GpuPlan plan_for(const Problem& problem, const GpuTarget& target);
std::string describe(const Problem& problem);
std::string describe(const Steps& plan);
void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads);
void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue);

}  // namespace attentile::vnm
