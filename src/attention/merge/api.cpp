// The C ABI of merging partial attention.
#include "attention/merge/plan.hpp"
#include "attention/merge/validate.hpp"
#include "base/api/operation.hpp"

namespace attentile::api {

using Merge = Operation<ValidatedMerge>;

ATTENTILE_DEFINE_PASS(attentile_merge_attention, Merge("merge_attention"),
                      (const attentile_merge_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_merge_attention_backward, Merge("merge_attention backward"),
                      (const attentile_merge_attention_args* args,
                       const attentile_merge_attention_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
