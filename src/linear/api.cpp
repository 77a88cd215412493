// The C ABI of linear attention.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "linear/cpu/run.hpp"
#include "linear/gpu/run.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile::api {
namespace {

struct LaunchLinear {
  void operator()(const ValidatedLinear& call, const CpuLinearPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_linear_attention(call, plan, workspace, context.threads());
  }

  void operator()(const ValidatedLinear& call, const GpuLinearPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_linear_attention(call, plan, workspace, context.queue());
  }
};

using Linear = Operation<ValidatedLinear, LaunchLinear>;
constexpr Linear kLinear("linear_attention");
constexpr Linear kLinearBackward("linear_attention backward");

}  // namespace
}  // namespace attentile::api

using attentile::api::kLinear;
using attentile::api::kLinearBackward;
using Args = attentile_linear_attention_args;
using Gradients = attentile_linear_attention_gradients;

attentile_status attentile_linear_attention(const Args* args, const attentile_context* context) {
  return kLinear.run(context, args);
}

attentile_status attentile_linear_attention_workspace(const Args* args,
                                                      const attentile_context* context,
                                                      size_t* bytes) {
  return kLinear.workspace(bytes, context, args);
}

attentile_status attentile_linear_attention_explain(const Args* args,
                                                    const attentile_context* context,
                                                    const char** text) {
  return kLinear.explain(text, context, args);
}

attentile_status attentile_linear_attention_backward(const Args* args, const Gradients* gradients,
                                                     const attentile_context* context) {
  return kLinearBackward.run(context, args, gradients);
}

attentile_status attentile_linear_attention_backward_workspace(const Args* args,
                                                               const Gradients* gradients,
                                                               const attentile_context* context,
                                                               size_t* bytes) {
  return kLinearBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_linear_attention_backward_explain(const Args* args,
                                                             const Gradients* gradients,
                                                             const attentile_context* context,
                                                             const char** text) {
  return kLinearBackward.explain(text, context, args, gradients);
}
