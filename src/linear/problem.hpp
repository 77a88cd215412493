// A valid linear attention call, as every back end sees it.
#pragma once

#include <cstdint>

#include "base/feature_map.hpp"
#include "base/layout.hpp"

namespace attentile {

// One T for each tensor of a call. The comments give what a Layout's head, row and column index.
template <typename T>
struct LinearOperands {
  T q{};                  // query head, query, feature
  T k{};                  // key head, key, feature
  T v{};                  // key head, key, feature
  T log_decay{};          // key head, key
  T feature_log_decay{};  // key head, key, feature
  T key_lengths{};        // batch axes only
  T cu_seqlens{};         // int32 or int64, along batch[0]
  T initial_kv{};         // key head, key feature, value feature
  T initial_k_sum{};      // key head, key feature
  T out{};                // query head, query, feature
  T denominators{};       // query head, query
  T final_kv{};
  T final_k_sum{};

  // The backward pass reads the first three and writes those of the rest that are present.
  T grad_out{};
  T grad_final_kv{};
  T grad_final_k_sum{};
  T grad_q{};
  T grad_k{};
  T grad_v{};
  T grad_log_decay{};
  T grad_feature_log_decay{};
  T grad_initial_kv{};
  T grad_initial_k_sum{};
};

// Calls visit(name, a.q, b.q, ...), then the same for k, and so on.
template <typename Visit, typename... Operands>
void for_each_linear_operand(Visit&& visit, Operands&... each) {
  visit("q", each.q...);
  visit("k", each.k...);
  visit("v", each.v...);
  visit("log_decay", each.log_decay...);
  visit("feature_log_decay", each.feature_log_decay...);
  visit("key_lengths", each.key_lengths...);
  visit("cu_seqlens", each.cu_seqlens...);
  visit("initial_kv", each.initial_kv...);
  visit("initial_k_sum", each.initial_k_sum...);
  visit("out", each.out...);
  visit("denominators", each.denominators...);
  visit("final_kv", each.final_kv...);
  visit("final_k_sum", each.final_k_sum...);
  visit("the gradient of out", each.grad_out...);
  visit("the gradient of final_kv", each.grad_final_kv...);
  visit("the gradient of final_k_sum", each.grad_final_k_sum...);
  visit("the gradient of q", each.grad_q...);
  visit("the gradient of k", each.grad_k...);
  visit("the gradient of v", each.grad_v...);
  visit("the gradient of log_decay", each.grad_log_decay...);
  visit("the gradient of feature_log_decay", each.grad_feature_log_decay...);
  visit("the gradient of initial_kv", each.grad_initial_kv...);
  visit("the gradient of initial_k_sum", each.grad_initial_k_sum...);
}

using LinearData = LinearOperands<void*>;

// Any size may be 0. The key heads divide the query heads, and are at least 1 if those are.
//
// A packed call has one batch item, no key lengths, and as many queries as keys. The first batch
// stride of its states steps over the sequences. In such a call, or one with a decay for each
// feature, a gradient is summed over batch axes alone.
struct LinearProblem {
  bool backward = false;
  BatchShape batch;
  int64_t sequences = 0;  // the batch's items, unless packed
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;

  bool causal = false;
  bool normalize = false;
  FeatureMap feature_map = FeatureMap::none;
  double scale = 1;
  double eps = 0;

  LinearOperands<Layout> layouts;

  ElementType type() const { return layouts.q.type; }
  bool packed() const { return layouts.cu_seqlens.present(); }
};

}  // namespace attentile
