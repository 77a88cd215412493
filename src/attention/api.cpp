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

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_attention, Attention("attention"),
                      (const attentile_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_backward, Attention("attention backward"),
                      (const attentile_attention_args* args,
                       const attentile_attention_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
