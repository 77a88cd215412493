// The layouts of the products' results.
#include "base/api/results.hpp"

#include "products/matmul_axes.hpp"

using namespace attentile;
using namespace attentile::api;

attentile_status attentile_attention_scores_result(attentile_attention_scores_args* args,
                                                   attentile_tensor* result) {
  return describe_result("attention_scores", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    const Argument q = input("q", known.q), k = input("k", known.k);
    const Shape items = batch_and_heads(q, {q, k});
    return row_major(q, items.followed_by({q.size_from_end(1), k.size_from_end(1)}), q.type());
  });
}

attentile_status attentile_triangular_matmul_result(attentile_triangular_matmul_args* args,
                                                    attentile_tensor* result) {
  return describe_result("triangular_matmul", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    const Argument p = input("p", known.p), v = input("v", known.v);
    const int64_t rows = p.size_from_end(known.transpose != 0 ? 0 : 1);
    return in_order_of(v, batch_and_heads(p, {p, v}).followed_by({rows, v.size_from_end(0)}));
  });
}

attentile_status attentile_batched_matmul_result(attentile_batched_matmul_args* args,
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
