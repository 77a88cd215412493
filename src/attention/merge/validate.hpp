// Checks a call that merges partial attention, once for all back ends.
#pragma once

#include "attention/merge/problem.hpp"
#include "base/validation/validated_call.hpp"

namespace attentile {

class ValidatedMerge : public ValidatedCall<MergeProblem, MergeData> {
 public:
  explicit ValidatedMerge(const attentile_merge_attention_args* given_args,
                          IfBackward<attentile_merge_attention_gradients> given_gradients = {});
};

}  // namespace attentile
