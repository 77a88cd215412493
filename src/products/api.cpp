// The C ABI of the score products.
#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "products/matmul_axes.hpp"
#include "products/plan.hpp"
#include "products/validate.hpp"

namespace attentile::api {

using Products = Operation<products::Validated>;

ATTENTILE_DEFINE_PASS(attentile_attention_scores, Products("attention_scores"),
                      (const attentile_attention_scores_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_scores_backward, Products("attention_scores backward"),
                      (const attentile_attention_scores_args* args,
                       const attentile_attention_scores_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_triangular_matmul, Products("triangular_matmul"),
                      (const attentile_triangular_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_triangular_matmul_backward, Products("triangular_matmul backward"),
                      (const attentile_triangular_matmul_args* args,
                       const attentile_triangular_matmul_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_batched_matmul, Products("batched_matmul"),
                      (const attentile_batched_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_batched_matmul_backward, Products("batched_matmul backward"),
                      (const attentile_batched_matmul_args* args,
                       const attentile_batched_matmul_gradients* gradients),
                      args, gradients)

ATTENTILE_API attentile_status
attentile_attention_scores_result(attentile_attention_scores_args* args, attentile_tensor* result) {
  return describe_result("attention_scores", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    const Argument q = input("q", known.q), k = input("k", known.k);
    const Shape items = batch_and_heads(q, {q, k});
    return row_major(q, items.followed_by({q.size_from_end(1), k.size_from_end(1)}), q.type());
  });
}

ATTENTILE_API attentile_status attentile_triangular_matmul_result(
    attentile_triangular_matmul_args* args, attentile_tensor* result) {
  return describe_result("triangular_matmul", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    const Argument p = input("p", known.p), v = input("v", known.v);
    const int64_t rows = p.size_from_end(known.transpose != 0 ? 0 : 1);
    return in_order_of(v, batch_and_heads(p, {p, v}).followed_by({rows, v.size_from_end(0)}));
  });
}

ATTENTILE_API attentile_status attentile_batched_matmul_result(attentile_batched_matmul_args* args,
                                                               attentile_tensor* result) {
  return describe_result("batched_matmul", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    const Argument x = input("x", known.x), y = input("y", known.y);
    for (const Argument& factor : {x, y}) require_rank(factor, 2, "[..., rows, columns]");
    const products::MatmulAxes axes = products::read_matmul_axes(known, x, y);
    const Shape shape =
        axes.batch.followed_by({x.size_from_end(axes.x.row), y.size_from_end(axes.y.row)});
    return row_major(x, shape, x.type());
  });
}

}  // namespace attentile::api
