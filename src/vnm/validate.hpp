// Checks a call on V:N:M matrices, once for all back ends.
#pragma once

#include <array>
#include <functional>

#include "attentile/attentile.h"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"
#include "vnm/problem.hpp"

namespace attentile::vnm {

// One matrix of a call, under the names that errors give it.
struct MatrixArguments {
  const char* name = "";
  const attentile_vnm_matrix* given = nullptr;  // null if the call has no such matrix
  Argument values;
  Argument positions;
  Argument columns;
};

// A valid call. Its constructors throw Failure on anything else.
class Validated {
 public:
  Validated(Task task, const attentile_vnm_conversion_args* args);
  explicit Validated(const attentile_vnm_product_args* args);

  // memory() points into the object's own copy of the struct.
  Validated(const Validated&) = delete;
  Validated& operator=(const Validated&) = delete;

  const Problem& problem() const { return problem_; }
  const Operands& operands() const { return operands_; }  // with their pointers
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return matrices_[0].values.device(); }

  // Checks the contents of each pattern that the call reads. `on_host` gives the address of a
  // tensor's first element, in memory that stays readable until this returns.
  void check_patterns(const std::function<const void*(const Argument&)>& on_host) const;

 private:
  void validate();

  attentile_vnm_product_args args_{};
  std::array<MatrixArguments, 3> matrices_;
  Problem problem_;
  Operands operands_;
  CallMemory memory_;
};

}  // namespace attentile::vnm
