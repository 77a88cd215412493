// The C ABI of sparse scores.
#include "base/api/operation.hpp"
#include "scores/plan.hpp"
#include "scores/validate.hpp"

namespace attentile::api {

using Scores = Operation<scores::Validated>;

ATTENTILE_DEFINE_PASS(attentile_sparse_scores_count, Scores("sparse_scores count"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/true)
ATTENTILE_DEFINE_PASS(attentile_sparse_scores, Scores("sparse_scores"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/false)

}  // namespace attentile::api
