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

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_linear_attention, Linear("linear_attention"),
                      (const attentile_linear_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_linear_attention_backward, Linear("linear_attention backward"),
                      (const attentile_linear_attention_args* args,
                       const attentile_linear_attention_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
