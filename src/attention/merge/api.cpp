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

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_merge_attention, Merge("merge_attention"),
                      (const attentile_merge_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_merge_attention_backward, Merge("merge_attention backward"),
                      (const attentile_merge_attention_args* args,
                       const attentile_merge_attention_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
