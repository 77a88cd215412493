// The C ABI of attention over a cache.
#include "attentile/attentile.h"
#include "attention/cached/plan.hpp"
#include "attention/cached/validate.hpp"
#include "attention/cpu/cached.hpp"
#include "attention/gpu/cached.hpp"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"

namespace attentile::api {
namespace {

struct LaunchCache {
  void operator()(const ValidatedCache& call, const CpuAttentionPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_with_cache(call.problem(), plan, call.data(), workspace, context.threads());
  }

  template <typename GpuPlan>
  void operator()(const ValidatedCache& call, const GpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_with_cache(call, plan, workspace, context.queue());
  }
};

using Cached = Operation<ValidatedCache, LaunchCache>;

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_attention_with_cache, Cached("attention_with_cache"),
                      (const attentile_attention_with_cache_args* args), args)

}  // namespace attentile::api
