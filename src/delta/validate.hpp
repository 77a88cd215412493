// Checks a call of the delta rule, once for all back ends.
#pragma once

#include "base/validation/validated_call.hpp"
#include "delta/problem.hpp"

namespace attentile {

// A gradient that has no element is absent from the problem.
class ValidatedDelta : public ValidatedCall<DeltaProblem, DeltaData> {
 public:
  // Checks what the offsets, indices and gates hold. A gate of NaN passes, and reaches the output.
  void check_values(const OnHost& on_host) const;
};

}  // namespace attentile
