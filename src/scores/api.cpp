// The C ABI of sparse scores.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "scores/cpu/run.hpp"
#include "scores/gpu/run.hpp"

namespace attentile::api {
namespace {

struct LaunchScores {
  void operator()(const sparse_scores::Validated& call, const sparse_scores::CpuPlan& plan,
                  std::byte* workspace, const Context& context) const {
    cpu::run_sparse_scores(call, plan, workspace, context.threads());
  }

  void operator()(const sparse_scores::Validated& call, const sparse_scores::GpuPlan& plan,
                  std::byte* workspace, const Context& context) const {
    if constexpr (kWithCuda) cuda::run_sparse_scores(call, plan, workspace, context.queue());
  }
};

template <bool kCounts>
struct ScoresCall : sparse_scores::Validated {
  explicit ScoresCall(const attentile_sparse_scores_args* args) : Validated(args, kCounts) {}
};

constexpr Operation<ScoresCall<true>, LaunchScores> kScoresCount("sparse_scores count");
constexpr Operation<ScoresCall<false>, LaunchScores> kScores("sparse_scores");

}  // namespace
}  // namespace attentile::api

using attentile::api::kScores;
using attentile::api::kScoresCount;
using Args = attentile_sparse_scores_args;

attentile_status attentile_sparse_scores_count(const Args* args, const attentile_context* context) {
  return kScoresCount.run(context, args);
}

attentile_status attentile_sparse_scores_count_workspace(const Args* args,
                                                         const attentile_context* context,
                                                         size_t* bytes) {
  return kScoresCount.workspace(bytes, context, args);
}

attentile_status attentile_sparse_scores_count_explain(const Args* args,
                                                       const attentile_context* context,
                                                       const char** text) {
  return kScoresCount.explain(text, context, args);
}

attentile_status attentile_sparse_scores(const Args* args, const attentile_context* context) {
  return kScores.run(context, args);
}

attentile_status attentile_sparse_scores_workspace(const Args* args,
                                                   const attentile_context* context,
                                                   size_t* bytes) {
  return kScores.workspace(bytes, context, args);
}

attentile_status attentile_sparse_scores_explain(const Args* args, const attentile_context* context,
                                                 const char** text) {
  return kScores.explain(text, context, args);
}
