// The plan of a call on V:N:M matrices: a few steps, most of which both devices share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "base/staging.hpp"
#include "base/target.hpp"
#include "vnm/passes.hpp"
#include "vnm/problem.hpp"
#include "vnm/product.hpp"

namespace attentile::vnm {

class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(const CellWalk& pass) = 0;
  // `scratch` holds cpu_scratch_rows() for each of the workers. A GPU has neither.
  virtual void run(const Product& product, std::byte* scratch, int64_t workers) = 0;
  virtual void run(const Mending& /*mending*/) {}
  virtual void run(const StridedCopy& /*copy*/, void* /*caller*/, void* /*packed*/) {}
  // A line for `explain`.
  virtual void note(const char* /*label*/, const char* /*subject*/, const char* /*text*/) {}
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

std::variant<CpuPlan, GpuPlan> plan_call(const Problem& problem, const Target& target);

// Lines of "name: value", each ended by a newline.
std::string describe(const Problem& problem);
std::string describe(const Steps& plan);

}  // namespace attentile::vnm
