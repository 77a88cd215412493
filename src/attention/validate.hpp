// Checks a softmax attention call, once for all back ends.
#pragma once

#include "attentile/attentile.h"
#include "attention/problem.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"

namespace attentile {

// A valid call. Its constructors throw Failure on anything else, and allocate nothing otherwise.
// A gradient that has no element is absent from the problem.
class ValidatedAttention {
 public:
  explicit ValidatedAttention(const attentile_attention_args* args);
  ValidatedAttention(const attentile_attention_args* args,
                     const attentile_attention_gradients* gradients);

  // memory() points into the object's own copies of the structs.
  ValidatedAttention(const ValidatedAttention&) = delete;
  ValidatedAttention& operator=(const ValidatedAttention&) = delete;

  const AttentionProblem& problem() const { return problem_; }
  const AttentionData& data() const { return data_; }
  DeviceId device() const { return device_; }
  const CallMemory& memory() const { return memory_; }

 private:
  void validate(Pass pass);

  attentile_attention_args args_;
  attentile_attention_gradients gradients_;
  AttentionProblem problem_;
  AttentionData data_;
  DeviceId device_;
  CallMemory memory_;
};

// The caller's structs, with the fields that they lack as zero.
attentile_attention_args read_attention_args(const attentile_attention_args* args);
attentile_attention_gradients read_attention_gradients(const attentile_attention_gradients* given);

}  // namespace attentile
