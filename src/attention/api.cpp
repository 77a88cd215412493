// The C ABI of softmax attention: dense, over packed sequences and over a cache.
#include <algorithm>

#include "attention/plan.hpp"
#include "attention/validate.hpp"
#include "base/api/operation.hpp"
#include "base/api/results.hpp"

namespace attentile::api {
namespace {

attentile_tensor packed_out(const Argument& q, const Argument& v) {
  return in_order_of(q, {q.size_from_end(2), q.size_from_end(1), v.size_from_end(0)});
}

Shape packed_rows(const Argument& q) { return {q.size_from_end(1), q.size_from_end(2)}; }

}  // namespace

using Attention = Operation<ValidatedAttention>;
using Args = attentile_attention_args;
using Gradients = attentile_attention_gradients;

ATTENTILE_DEFINE_PASS(attentile_attention, Attention("attention"), (const Args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_backward, Attention("attention backward"),
                      (const Args* args, const Gradients* gradients), args, gradients)
ATTENTILE_DEFINE_PASS(attentile_attention_varlen, Attention("attention_varlen"),
                      (const Args* args, const attentile_sequences* sequences), args, sequences)
ATTENTILE_DEFINE_PASS(attentile_attention_varlen_backward, Attention("attention_varlen backward"),
                      (const Args* args, const attentile_sequences* sequences,
                       const Gradients* gradients),
                      args, sequences, gradients)
ATTENTILE_DEFINE_PASS(attentile_attention_with_cache, Attention("attention_with_cache"),
                      (const attentile_attention_with_cache_args* args), args)

ATTENTILE_API attentile_status attentile_attention_result(attentile_attention_args* args,
                                                          attentile_tensor* result) {
  return describe_result("attention", args, result, [&](const auto& known) {
    const Argument q = input("q", known.q), k = input("k", known.k), v = input("v", known.v);
    const Shape rows = batch_and_heads(q, {q, k, v}).followed_by({q.size_from_end(1)});
    if (result == &args->out) return in_order_of(q, rows.followed_by({v.size_from_end(0)}));
    if (result == &args->lse) return row_major(q, rows, wide_type(q.type()));
    if (result == &args->row_stats) return row_major(q, rows.followed_by({2}), wide_type(q.type()));
    if (result != &args->weights) refuse_result();
    return row_major(q, rows.followed_by({k.size_from_end(1)}), q.type());
  });
}

ATTENTILE_API attentile_status attentile_attention_varlen_result(attentile_attention_args* args,
                                                                 attentile_tensor* result) {
  return describe_result("attention_varlen", args, result, [&](const auto& known) {
    const Argument q = input("q", known.q), v = input("v", known.v);
    if (result == &args->out) return packed_out(q, v);
    if (result == &args->lse) return row_major(q, packed_rows(q), wide_type(q.type()));
    if (result != &args->row_stats) refuse_result();
    return row_major(q, packed_rows(q).followed_by({2}), wide_type(q.type()));
  });
}

ATTENTILE_API attentile_status attentile_attention_with_cache_result(
    attentile_attention_with_cache_args* args, attentile_tensor* result) {
  return describe_result("attention_with_cache", args, result, [&](const auto& known) {
    const Argument q = input("q", known.q), v = input("v_cache", known.v_cache);
    if (known.cu_seqlens_q.dtype != ATTENTILE_ABSENT) {
      if (result != &args->out && result != &args->lse) refuse_result();
      return result == &args->out ? packed_out(q, v)
                                  : row_major(q, packed_rows(q), wide_type(q.type()));
    }
    const int64_t sequences = known.page_table.dtype == ATTENTILE_ABSENT
                                  ? input("k_cache", known.k_cache).size_from_end(3)
                                  : input("page_table", known.page_table).size_from_end(1);
    const Shape rows = broadcast({{q.size_from_end(3)}, {sequences}})
                           .followed_by({q.size_from_end(2), q.size_from_end(1)});
    if (result == &args->out) return in_order_of(q, rows.followed_by({v.size_from_end(0)}));
    if (result != &args->lse) refuse_result();
    return row_major(q, rows, wide_type(q.type()));
  });
}

ATTENTILE_API attentile_status
attentile_merge_attention_result(attentile_merge_attention_args* args, attentile_tensor* result) {
  return describe_result("merge_attention", args, result, [&](const auto& known) {
    const Argument first = input("outs[0]", known.outs[0]);
    if (result == &args->lse) {
      return row_major(first, first.shape().without_last(1), wide_type(first.type()));
    }
    if (result != &args->out) refuse_result();
    attentile_tensor out = in_order_of(first, first.shape());
    const bool mixed = std::ranges::any_of(known.outs, [&](const attentile_tensor& part) {
      return part.dtype != ATTENTILE_ABSENT && part.dtype != out.dtype;
    });
    if (mixed) out.dtype = static_cast<int32_t>(wide_type(first.type()));
    return out;
  });
}

}  // namespace attentile::api
