// The C ABI of softmax attention.
#include "attentile/attentile.h"
#include "attention/cpu/dense.hpp"
#include "attention/decode/run.hpp"
#include "attention/gpu/dense.hpp"
#include "attention/plan.hpp"
#include "attention/validate.hpp"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"

namespace attentile::api {
namespace {

struct LaunchAttention {
  void operator()(const ValidatedAttention& call, const CpuAttentionPlan& plan,
                  std::byte* workspace, const Context& context) const {
    cpu::run_attention(call.problem(), plan, call.data(), workspace, context.threads());
  }

  void operator()(const ValidatedAttention& call, const GpuAttentionPlan& plan,
                  std::byte* workspace, const Context& context) const {
    if constexpr (kWithCuda) {
      cuda::run_attention(plan, call.data(), workspace, context.queue());
    }
  }

  void operator()(const ValidatedAttention& call, const GpuDecodePlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) {
      cuda::run_decode(call.problem(), plan, call.data(), {}, workspace, context.queue());
    }
  }
};

using Attention = Operation<ValidatedAttention, LaunchAttention>;
constexpr Attention kForward("attention");
constexpr Attention kBackward("attention backward");

}  // namespace
}  // namespace attentile::api

using attentile::api::kBackward;
using attentile::api::kForward;

attentile_status attentile_attention(const attentile_attention_args* args,
                                     const attentile_context* context) {
  return kForward.run(context, args);
}

attentile_status attentile_attention_workspace(const attentile_attention_args* args,
                                               const attentile_context* context, size_t* bytes) {
  return kForward.workspace(bytes, context, args);
}

attentile_status attentile_attention_explain(const attentile_attention_args* args,
                                             const attentile_context* context, const char** text) {
  return kForward.explain(text, context, args);
}

attentile_status attentile_attention_backward(const attentile_attention_args* args,
                                              const attentile_attention_gradients* gradients,
                                              const attentile_context* context) {
  return kBackward.run(context, args, gradients);
}

attentile_status attentile_attention_backward_workspace(
    const attentile_attention_args* args, const attentile_attention_gradients* gradients,
    const attentile_context* context, size_t* bytes) {
  return kBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_attention_backward_explain(
    const attentile_attention_args* args, const attentile_attention_gradients* gradients,
    const attentile_context* context, const char** text) {
  return kBackward.explain(text, context, args, gradients);
}
