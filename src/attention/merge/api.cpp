// The C ABI of merging partial attention.
#include "attentile/attentile.h"
#include "attention/merge/cpu/run.hpp"
#include "attention/merge/gpu/run.hpp"
#include "attention/merge/plan.hpp"
#include "attention/merge/validate.hpp"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"

namespace attentile::api {
namespace {

struct LaunchMerge {
  void operator()(const ValidatedMerge& call, const CpuMergePlan& plan, std::byte* /*workspace*/,
                  const Context& context) const {
    cpu::run_merge(call.problem(), plan, call.data(), context.threads());
  }

  void operator()(const ValidatedMerge& call, const GpuMergePlan& plan, std::byte* /*workspace*/,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_merge(call.problem(), plan, call.data(), context.queue());
  }
};

using Merge = Operation<ValidatedMerge, LaunchMerge>;
constexpr Merge kMerge("merge_attention");
constexpr Merge kMergeBackward("merge_attention backward");

}  // namespace
}  // namespace attentile::api

using attentile::api::kMerge;
using attentile::api::kMergeBackward;
using Args = attentile_merge_attention_args;
using Gradients = attentile_merge_attention_gradients;

attentile_status attentile_merge_attention(const Args* args, const attentile_context* context) {
  return kMerge.run(context, args);
}

attentile_status attentile_merge_attention_workspace(const Args* args,
                                                     const attentile_context* context,
                                                     size_t* bytes) {
  return kMerge.workspace(bytes, context, args);
}

attentile_status attentile_merge_attention_explain(const Args* args,
                                                   const attentile_context* context,
                                                   const char** text) {
  return kMerge.explain(text, context, args);
}

attentile_status attentile_merge_attention_backward(const Args* args, const Gradients* gradients,
                                                    const attentile_context* context) {
  return kMergeBackward.run(context, args, gradients);
}

attentile_status attentile_merge_attention_backward_workspace(const Args* args,
                                                              const Gradients* gradients,
                                                              const attentile_context* context,
                                                              size_t* bytes) {
  return kMergeBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_merge_attention_backward_explain(const Args* args,
                                                            const Gradients* gradients,
                                                            const attentile_context* context,
                                                            const char** text) {
  return kMergeBackward.explain(text, context, args, gradients);
}
