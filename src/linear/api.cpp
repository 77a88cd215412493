// The C ABI of linear attention.
#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "delta/checks.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile::api {

using Linear = Operation<ValidatedLinear>;

ATTENTILE_DEFINE_PASS(attentile_linear_attention, Linear("linear_attention"),
                      (const attentile_linear_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_linear_attention_backward, Linear("linear_attention backward"),
                      (const attentile_linear_attention_args* args,
                       const attentile_linear_attention_gradients* gradients),
                      args, gradients)

ATTENTILE_API attentile_status
attentile_linear_attention_result(attentile_linear_attention_args* args, attentile_tensor* result) {
  return describe_result("linear_attention", args, result, [&](const auto& known) {
    const Argument q = input("q", known.q), k = input("k", known.k), v = input("v", known.v);
    const Shape rows = batch_and_heads(q, {q, k, v}).followed_by({q.size_from_end(1)});
    const Shape k_sum = delta::states_of(batch_and_heads(k, {q, k, v}), known.cu_seqlens)
                            .followed_by({k.size_from_end(0)});
    if (result == &args->out) return in_order_of(q, rows.followed_by({v.size_from_end(0)}));
    if (result == &args->denominators) return row_major(q, rows, wide_type(q.type()));
    if (result == &args->final_k_sum) return row_major(q, k_sum, wide_type(q.type()));
    if (result != &args->final_kv) refuse_result();
    return row_major(q, k_sum.followed_by({v.size_from_end(0)}), wide_type(q.type()));
  });
}

}  // namespace attentile::api
