// Checks a linear attention call, once for all back ends.
#pragma once

#include "base/validation/validated_call.hpp"
#include "linear/problem.hpp"

namespace attentile {

// A gradient that has no element is absent from the problem.
class ValidatedLinear : public ValidatedCall<LinearProblem, LinearData> {
 public:
  explicit ValidatedLinear(const attentile_linear_attention_args* given_args,
                           IfBackward<attentile_linear_attention_gradients> given_gradients = {});

  // Checks what the lengths, offsets and decays hold. A decay of NaN passes, and reaches the
  // output.
  void check_values(const OnHost& on_host) const;

 private:
  Argument log_decay_;
  Argument feature_log_decay_;
  Argument key_lengths_;
  Argument cu_seqlens_;
};

}  // namespace attentile
