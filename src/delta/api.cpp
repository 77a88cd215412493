// The C ABI of the delta rule.
#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "delta/checks.hpp"
#include "delta/plan.hpp"
#include "delta/validate.hpp"

namespace attentile::api {
namespace {

attentile_tensor describe_out(const auto& args) {
  const Argument q = input("q", args.q), k = input("k", args.k), v = input("v", args.v);
  const Shape heads = batch_and_heads(v, {q, k, v});
  return in_order_of(q, heads.followed_by({q.size_from_end(1), v.size_from_end(0)}));
}

}  // namespace

using Delta = Operation<ValidatedDelta>;

ATTENTILE_DEFINE_PASS(attentile_delta_rule, Delta("delta_rule"),
                      (const attentile_delta_rule_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_delta_rule_backward, Delta("delta_rule backward"),
                      (const attentile_delta_rule_args* args,
                       const attentile_delta_rule_gradients* gradients),
                      args, gradients)
ATTENTILE_DEFINE_PASS(attentile_delta_rule_with_states, Delta("delta_rule_with_states"),
                      (const attentile_delta_rule_with_states_args* args), args)

ATTENTILE_API attentile_status attentile_delta_rule_result(attentile_delta_rule_args* args,
                                                           attentile_tensor* result) {
  return describe_result("delta_rule", args, result, [&](const auto& known) {
    if (result == &args->out) return describe_out(known);
    if (result != &args->final_state) refuse_result();
    const Argument q = input("q", known.q), k = input("k", known.k), v = input("v", known.v);
    const Shape heads = delta::states_of(batch_and_heads(v, {q, k, v}), known.cu_seqlens);
    return row_major(q, heads.followed_by({k.size_from_end(0), v.size_from_end(0)}),
                     wide_type(q.type()));
  });
}

ATTENTILE_API attentile_status attentile_delta_rule_with_states_result(
    attentile_delta_rule_with_states_args* args, attentile_tensor* result) {
  return describe_result("delta_rule_with_states", args, result, [&](const auto& known) {
    if (result != &args->out) refuse_result();
    return describe_out(known);
  });
}

}  // namespace attentile::api
