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

constexpr Operation<ValidatedCache, LaunchCache> kCache("attention_with_cache");

}  // namespace
}  // namespace attentile::api

using attentile::api::kCache;
using Args = attentile_attention_with_cache_args;

attentile_status attentile_attention_with_cache(const Args* args,
                                                const attentile_context* context) {
  return kCache.run(context, args);
}

attentile_status attentile_attention_with_cache_workspace(const Args* args,
                                                          const attentile_context* context,
                                                          size_t* bytes) {
  return kCache.workspace(bytes, context, args);
}

attentile_status attentile_attention_with_cache_explain(const Args* args,
                                                        const attentile_context* context,
                                                        const char** text) {
  return kCache.explain(text, context, args);
}
