// A valid call of the delta rule, as every back end sees it.
#pragma once

#include <cstdint>

#include "base/feature_map.hpp"
#include "base/layout.hpp"

namespace attentile {

// One T for each tensor of a call. The comments give what a Layout's head, row and column index.
//
// The gates (beta and the decays) are float32 or of q's type, each on its own. States are of the
// wide type. Only batch axes broadcast, so a gradient is summed over those alone.
template <typename T>
struct DeltaOperands {
  T q{};                  // key head, token, feature
  T k{};                  // key head, token, feature
  T v{};                  // value head, token, feature
  T beta{};               // value head, token
  T log_decay{};          // value head, token; optional
  T feature_log_decay{};  // value head, token, key feature; optional, and may join log_decay
  T cu_seqlens{};         // int32 or int64, along batch[0]; optional
  T state_indices{};      // likewise; if present, both states are the same pool of slots
  T initial_state{};      // value head, key feature, value feature; zeros if absent
  T out{};                // value head, token, feature
  T final_state{};        // optional

  // The backward pass reads the inputs and the first two of these, of which the second is optional.
  // It writes those of the rest that are present. Each has the type of its tensor.
  T grad_out{};
  T grad_final_state{};
  T grad_q{};
  T grad_k{};
  T grad_v{};
  T grad_beta{};
  T grad_log_decay{};
  T grad_feature_log_decay{};
  T grad_initial_state{};

  // Only for linear attention, and all optional. A sum is the state of one more feature of v, which
  // is always 1. With `normalize`, the backward pass also reads `out` and `denominators`.
  T key_lengths{};   // batch axes only: later tokens leave the state untouched
  T initial_sum{};   // value head, key feature
  T final_sum{};     // likewise
  T denominators{};  // query head, token
  T grad_final_sum{};
  T grad_initial_sum{};
};

// Calls visit(name, a.q, b.q, ...), then the same for k, and so on.
template <typename Visit, typename... Operands>
void for_each_delta_operand(Visit&& visit, Operands&... each) {
  visit("q", each.q...);
  visit("k", each.k...);
  visit("v", each.v...);
  visit("beta", each.beta...);
  visit("log_decay", each.log_decay...);
  visit("feature_log_decay", each.feature_log_decay...);
  visit("cu_seqlens", each.cu_seqlens...);
  visit("state_indices", each.state_indices...);
  visit("initial_state", each.initial_state...);
  visit("out", each.out...);
  visit("final_state", each.final_state...);
  visit("the gradient of out", each.grad_out...);
  visit("the gradient of final_state", each.grad_final_state...);
  visit("the gradient of q", each.grad_q...);
  visit("the gradient of k", each.grad_k...);
  visit("the gradient of v", each.grad_v...);
  visit("the gradient of beta", each.grad_beta...);
  visit("the gradient of log_decay", each.grad_log_decay...);
  visit("the gradient of feature_log_decay", each.grad_feature_log_decay...);
  visit("the gradient of initial_state", each.grad_initial_state...);
  visit("key_lengths", each.key_lengths...);
  visit("initial_k_sum", each.initial_sum...);
  visit("final_k_sum", each.final_sum...);
  visit("denominators", each.denominators...);
  visit("the gradient of final_k_sum", each.grad_final_sum...);
  visit("the gradient of initial_k_sum", each.grad_initial_sum...);
}

using DeltaData = DeltaOperands<void*>;

// For each token:  S = diag(exp(decays)) S;  u = beta (v - S^T k);  S += k u^T;  out = scale S^T q.
//
// The batch, the sequences, the heads and the tokens may be 0. The key heads divide the value
// heads, and are at least 1 if those are.
struct DeltaProblem {
  static constexpr int64_t kMostKeyFeatures = 256;
  static constexpr int64_t kMostValueFeatures = 512;
  static constexpr int64_t kMostTokens = int64_t{1} << 30;
  static constexpr int64_t kMostStates = int64_t{1} << 30;  // sequences times heads
  static constexpr double kNormEpsilon = 1e-6;

  bool backward = false;
  BatchShape batch;       // one item if packed, and one axis if packed or indexed
  int64_t sequences = 0;  // the batch's items, unless packed
  int64_t slots = 0;      // of the pool of states, if indexed
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t tokens = 0;          // of one item
  int64_t key_features = 0;    // at least 1
  int64_t value_features = 0;  // likewise

  double scale = 1;      // 0, or a normal number of the wide type
  bool l2_norm = false;  // q and k are first divided by sqrt(sum of squares + kNormEpsilon)

  // Linear attention with a decay for each feature is the same sweep with u = v, and no beta. Only
  // it has the options below, and it has as many key heads as value heads.
  bool corrects = true;
  int64_t queries_per_state = 1;  // q and out have this many heads for each value head; may be 0
  FeatureMap feature_map = FeatureMap::none;  // of q and k
  bool normalize = false;                     // divides out by scale q . sum + eps
  double eps = 0;

  DeltaOperands<Layout> layouts;

  ElementType type() const { return layouts.q.type; }
  bool packed() const { return layouts.cu_seqlens.present(); }
  bool indexed() const { return layouts.state_indices.present(); }
  // Value head h uses key head h / group().
  int64_t group() const { return key_heads > 0 ? value_heads / key_heads : 1; }
};

}  // namespace attentile
