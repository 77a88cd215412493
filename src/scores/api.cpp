// The C ABI of sparse scores.
#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "scores/plan.hpp"
#include "scores/validate.hpp"

namespace attentile::api {

using Scores = Operation<scores::Validated>;

ATTENTILE_DEFINE_PASS(attentile_sparse_scores_count, Scores("sparse_scores count"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/true)
ATTENTILE_DEFINE_PASS(attentile_sparse_scores, Scores("sparse_scores"),
                      (const attentile_sparse_scores_args* args), args, /*counts=*/false)

ATTENTILE_API attentile_status attentile_sparse_scores_result(attentile_sparse_scores_args* args,
                                                              attentile_tensor* result) {
  return describe_result("sparse_scores", args, result, [&](const auto& known) {
    if (known.size < offsetof(attentile_sparse_scores_args, entries)) refuse_result();
    const Argument q = input("q", known.q), k = input("k", known.k);
    const Shape shape =
        batch_and_heads(q, {q, k}).followed_by({q.size_from_end(1), k.size_from_end(1)});
    return describe_csr(args->out, result, q, shape, known.entries == nullptr ? 0 : *known.entries);
  });
}

}  // namespace attentile::api
