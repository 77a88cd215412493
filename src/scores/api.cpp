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

using Scores = Operation<sparse_scores::Validated, LaunchScores>;

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_sparse_scores_count, Scores("sparse_scores count"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/true)
ATTENTILE_DEFINE_PASS(attentile_sparse_scores, Scores("sparse_scores"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/false)

}  // namespace attentile::api
