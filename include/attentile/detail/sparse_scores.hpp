// Sparse scores in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/csr.hpp"
#include "attentile/detail/linear_attention.hpp"

namespace attentile {
inline namespace v1 {

struct SparseScoresOptions {
  double scale = 1;
  FeatureMapKind feature_map = FeatureMapKind::none;
  bool causal = false;
  double threshold = 0;  // keeps the scores above it, unless top_k is set
  int64_t top_k = 0;
};

namespace detail {

inline attentile_sparse_scores_args sparse_scores_args(const TensorView& q, const TensorView& k,
                                                       const MutableCsrView& out,
                                                       const SparseScoresOptions& options) {
  return {.size = sizeof(attentile_sparse_scores_args),
          .q = q.c_tensor(),
          .k = k.c_tensor(),
          .out = out.c_csr(),
          .entries = nullptr,
          .scale = options.scale,
          .threshold = options.threshold,
          .top_k = options.top_k,
          .has_scale = 1,
          .causal = options.causal ? 1 : 0,
          .feature_map = static_cast<int32_t>(options.feature_map),
          .reserved = 0};
}

}  // namespace detail

// The first of the two calls: writes out's row offsets.
class SparseScoresCount : public ATTENTILE_PASS(attentile_sparse_scores_count) {
 public:
  [[nodiscard]] SparseScoresCount(const TensorView& q, const TensorView& k,
                                  const MutableCsrView& out,
                                  const SparseScoresOptions& options = {})
      : Pass(detail::sparse_scores_args(q, k, out, options)) {}

  // Runs the call, and returns how many entries the result has.
  using Pass::count;
};

class SparseScores : public ATTENTILE_PASS(attentile_sparse_scores) {
 public:
  [[nodiscard]] SparseScores(const TensorView& q, const TensorView& k, const MutableCsrView& out,
                             const SparseScoresOptions& options = {})
      : Pass(detail::sparse_scores_args(q, k, out, options)) {}
};

}  // namespace v1
}  // namespace attentile
