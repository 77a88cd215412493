// Checks a call on V:N:M matrices, once for all back ends.
#pragma once

#include <array>

#include "base/validation/validated_call.hpp"
#include "vnm/problem.hpp"

namespace attentile::vnm {

// One matrix of a call, under the names that errors give it.
struct MatrixArguments {
  const char* name = "";
  Argument values;
  Argument positions;
  Argument columns;
};

// Its data are the problem's operands with their pointers.
class Validated : public ValidatedCall<Problem, Operands> {
 public:
  Validated(Task task, const attentile_vnm_conversion_args* args);
  explicit Validated(const attentile_vnm_product_args* args);

  // Checks the positions and columns that the call reads. It needs both on the host at once.
  void check_values(const OnHost& on_host) const;

 private:
  void validate(const std::array<const attentile_vnm_matrix*, 3>& given);

  std::array<MatrixArguments, 3> matrices_;  // a, b and out
};

}  // namespace attentile::vnm
