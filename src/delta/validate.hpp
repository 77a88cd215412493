// Checks a call of the delta rule, once for all back ends.
#pragma once

#include "base/validation/validated_call.hpp"
#include "delta/problem.hpp"

namespace attentile {

// A gradient that has no element is absent from the problem.
class ValidatedDelta : public ValidatedCall<DeltaProblem, DeltaData> {
 public:
  explicit ValidatedDelta(const attentile_delta_rule_args* given_args,
                          IfBackward<attentile_delta_rule_gradients> given_gradients = {});
  explicit ValidatedDelta(const attentile_delta_rule_with_states_args* given_args);

  // Checks what the offsets, indices and gates hold. A gate of NaN passes, and reaches the output.
  void check_values(const OnHost& on_host) const;

 private:
  void take(const DeltaOperands<TensorUse>& uses);
  void finish(const DeltaOperands<TensorUse>& uses, const auto& args);

  DeltaOperands<Argument> given_;
};

}  // namespace attentile
