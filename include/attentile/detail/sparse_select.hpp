// Choosing each query's keys in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/pass.hpp"

namespace attentile {
inline namespace v1 {

struct SparseSelectInputs {
  TensorView q;
  TensorView k;
  TensorView weights;
};

struct SparseSelectOptions {
  double scale = 1;
  bool causal = false;
  std::optional<int64_t> query_offset{};      // the default is S - L
  std::optional<TensorView> query_offsets{};  // or one for each sequence
  std::optional<TensorView> key_ranges{};
};

// The length of the last axis of `indices` is top_k.
class SparseSelect : public ATTENTILE_PASS(attentile_sparse_select) {
 public:
  [[nodiscard]] SparseSelect(const SparseSelectInputs& inputs, const MutableTensorView& indices,
                             const SparseSelectOptions& options = {})
      : Pass(make_args(inputs, indices.c_tensor(), options)) {}

 private:
  static attentile_sparse_select_args make_args(const SparseSelectInputs& inputs,
                                                const attentile_tensor& indices,
                                                const SparseSelectOptions& options) {
    return {.size = sizeof(attentile_sparse_select_args),
            .q = inputs.q.c_tensor(),
            .k = inputs.k.c_tensor(),
            .weights = inputs.weights.c_tensor(),
            .indices = indices,
            .query_offsets = detail::to_c(options.query_offsets),
            .key_ranges = detail::to_c(options.key_ranges),
            .scale = options.scale,
            .top_k = indices.rank > 0 ? indices.shape[indices.rank - 1] : 0,
            .query_offset = options.query_offset.value_or(0),
            .has_scale = 1,
            .has_query_offset = options.query_offset ? 1 : 0,
            .causal = options.causal ? 1 : 0,
            .reserved = 0};
  }
};

}  // namespace v1
}  // namespace attentile
