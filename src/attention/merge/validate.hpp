// Checks a call that merges partial attention, once for all back ends.
#pragma once

#include "attentile/attentile.h"
#include "attention/merge/problem.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"

namespace attentile {

// A valid call. Its constructors throw Failure on anything else.
class ValidatedMerge {
 public:
  explicit ValidatedMerge(const attentile_merge_attention_args* args);
  ValidatedMerge(const attentile_merge_attention_args* args,
                 const attentile_merge_attention_gradients* gradients);

  // memory() points into the object's own copies of the structs.
  ValidatedMerge(const ValidatedMerge&) = delete;
  ValidatedMerge& operator=(const ValidatedMerge&) = delete;

  const MergeProblem& problem() const { return problem_; }
  const MergeData& data() const { return data_; }
  DeviceId device() const { return device_; }
  const CallMemory& memory() const { return memory_; }

 private:
  void validate(Pass pass);

  attentile_merge_attention_args args_;
  attentile_merge_attention_gradients gradients_{};
  MergeProblem problem_;
  MergeData data_;
  DeviceId device_;
  CallMemory memory_;
};

}  // namespace attentile
