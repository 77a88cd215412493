// Checks a call that selects keys, once for all back ends.
#pragma once

#include "base/validation/validated_call.hpp"
#include "select/problem.hpp"

namespace attentile::selection {

class Validated : public ValidatedCall<Problem> {
 public:
  explicit Validated(const attentile_sparse_select_args* given);
};

// That of the result. It checks what that depends on.
Shape indices_shape(const Argument& q, const Argument& k, const Argument& weights, int64_t top_k);

}  // namespace attentile::selection
