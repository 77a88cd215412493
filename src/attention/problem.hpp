// A valid softmax attention call, as every back end sees it.
#pragma once

#include <cstdint>

#include "base/key_range.hpp"
#include "base/layout.hpp"

namespace attentile {

// One T for each tensor of a call. The comments give what a Layout's head, row and column index.
template <typename T>
struct AttentionOperands {
  T q{};    // query head, query, feature
  T k{};    // key head, key, feature
  T v{};    // value head, key, feature
  T out{};  // query head, query, feature
  T lse{};  // query head, query
  // Query head, query, {reference, log-sum}: a weight is exp((logit - reference) - log-sum). The
  // reference is the row's largest logit or close below it. A row with no key and no sink holds
  // {0, -inf}. The two stay apart because a huge reference would round the log-sum away.
  T row_stats{};
  T weights{};        // query head, query, key
  T query_offsets{};  // batch axes; the ALiBi of packed sequences has one for each query
  T key_ranges{};     // query head, query, {begin, end}; any values, as only real keys count
  T mask{};           // query head, query, key
  T bias{};           // query head, query, key
  T alibi_slopes{};   // query head
  T sinks{};          // query head
  T dropout_seed{};   // one element

  // The backward pass reads the first three and writes those of the rest that are present.
  T grad_out{};
  T grad_lse{};
  T grad_weights{};
  T grad_q{};
  T grad_k{};
  T grad_v{};
  T grad_bias{};
  T grad_sinks{};
  T grad_alibi_slopes{};  // query head; among packed sequences it may have a row for each query
  T zero_grad_bias{};     // stands in for grad_bias if that is known to be all zeros
};

// Calls visit(name, a.q, b.q, ...), then the same for k, and so on.
template <typename Visit, typename... Operands>
void for_each_operand(Visit&& visit, Operands&... each) {
  visit("q", each.q...);
  visit("k", each.k...);
  visit("v", each.v...);
  visit("out", each.out...);
  visit("lse", each.lse...);
  visit("row_stats", each.row_stats...);
  visit("weights", each.weights...);
  visit("query_offsets", each.query_offsets...);
  visit("key_ranges", each.key_ranges...);
  visit("mask", each.mask...);
  visit("bias", each.bias...);
  visit("alibi_slopes", each.alibi_slopes...);
  visit("sinks", each.sinks...);
  visit("dropout_seed", each.dropout_seed...);
  visit("the gradient of out", each.grad_out...);
  visit("the gradient of lse", each.grad_lse...);
  visit("the gradient of weights", each.grad_weights...);
  visit("the gradient of q", each.grad_q...);
  visit("the gradient of k", each.grad_k...);
  visit("the gradient of v", each.grad_v...);
  visit("the gradient of bias", each.grad_bias...);
  visit("the gradient of sinks", each.grad_sinks...);
  visit("the gradient of alibi_slopes", each.grad_alibi_slopes...);
  visit("the gradient of bias (zeros)", each.zero_grad_bias...);
}

using AttentionData = AttentionOperands<void*>;

enum class Pass { forward, backward };

// Any size may be 0. The key and value head counts each divide the query's, and are at least 1 if
// that is.
struct AttentionProblem {
  Pass pass = Pass::forward;
  BatchShape batch;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;

  double scale = 1;
  double softcap = 0;  // 0: none
  double dropout_p = 0;
  int64_t query_offset = 0;  // a batch item's in layouts.query_offsets replaces it
  Band band;
  bool deterministic = false;
  // Backward only: out and row_stats are those of rows that have more keys than this call.
  bool partial_rows = false;
  // If above 0, the tokens are this many sequences, and GPU tiles follow their tile map.
  int64_t packed_sequences = 0;

  AttentionOperands<Layout> layouts;

  ElementType type() const { return layouts.q.type; }
};

}  // namespace attentile
