// Checks a linear attention call, once for all back ends.
#pragma once

#include "attentile/attentile.h"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"
#include "linear/problem.hpp"

namespace attentile {

// A valid call. Its constructors throw Failure on anything else. A gradient that has no element is
// absent from the problem.
class ValidatedLinear {
 public:
  explicit ValidatedLinear(const attentile_linear_attention_args* args);
  ValidatedLinear(const attentile_linear_attention_args* args,
                  const attentile_linear_attention_gradients* gradients);

  // memory() points into the object's own copies of the structs.
  ValidatedLinear(const ValidatedLinear&) = delete;
  ValidatedLinear& operator=(const ValidatedLinear&) = delete;

  const LinearProblem& problem() const { return problem_; }
  const LinearData& data() const { return data_; }
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return q().device(); }

  // The two tensors whose values can be wrong.
  Argument log_decay() const { return {"log_decay", &args_.log_decay}; }
  Argument key_lengths() const { return {"key_lengths", &args_.key_lengths}; }

 private:
  Argument q() const { return {"q", &args_.q}; }
  void validate();

  attentile_linear_attention_args args_;
  attentile_linear_attention_gradients gradients_;
  LinearProblem problem_;
  LinearData data_;
  CallMemory memory_;
};

}  // namespace attentile
