// Score products in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "attentile/detail/linear_attention.hpp"

namespace attentile {
inline namespace v1 {

// Each class here has run, workspace_bytes and explain, as Attention does. A backward pass takes
// the gradient of `out`, and overwrites the gradients that are wanted.

// ---- Scores ------------------------------------------------------------------------------------

struct AttentionScoresOptions {
  std::optional<double> scale{};  // the default is 1 / sqrt(D)
  bool causal = false;
  FeatureMapKind feature_map = FeatureMapKind::none;
  std::optional<double> fill = 0.0;  // above the diagonal; nullopt leaves that untouched
};

class AttentionScores : public ATTENTILE_PASS(attentile_attention_scores) {
 public:
  [[nodiscard]] AttentionScores(const TensorView& q, const TensorView& k,
                                const MutableTensorView& out,
                                const AttentionScoresOptions& options = {})
      : Pass({.size = sizeof(attentile_attention_scores_args),
              .q = q.c_tensor(),
              .k = k.c_tensor(),
              .out = out.c_tensor(),
              .scale = options.scale.value_or(0),
              .fill = options.fill.value_or(0),
              .has_scale = options.scale ? 1 : 0,
              .causal = options.causal ? 1 : 0,
              .no_fill = options.fill ? 0 : 1,
              .feature_map = static_cast<int32_t>(options.feature_map)}) {}
};

struct AttentionScoresGradients {
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
};

class AttentionScoresBackward : public ATTENTILE_PASS(attentile_attention_scores_backward) {
 public:
  [[nodiscard]] AttentionScoresBackward(const AttentionScores& forward, const TensorView& grad_out,
                                        const AttentionScoresGradients& wanted)
      : Pass(forward.c_args(),
             detail::to_c<attentile_attention_scores_gradients>(grad_out, wanted.q, wanted.k)) {}
};

// ---- Triangular product ------------------------------------------------------------------------

struct TriangularMatmulOptions {
  bool transpose = false;
};

class TriangularMatmul : public ATTENTILE_PASS(attentile_triangular_matmul) {
 public:
  [[nodiscard]] TriangularMatmul(const TensorView& p, const TensorView& v,
                                 const MutableTensorView& out,
                                 const TriangularMatmulOptions& options = {})
      : Pass({sizeof(attentile_triangular_matmul_args), p.c_tensor(), v.c_tensor(), out.c_tensor(),
              options.transpose ? 1 : 0}) {}
};

struct TriangularMatmulGradients {
  std::optional<MutableTensorView> p{};
  std::optional<MutableTensorView> v{};
};

class TriangularMatmulBackward : public ATTENTILE_PASS(attentile_triangular_matmul_backward) {
 public:
  [[nodiscard]] TriangularMatmulBackward(const TriangularMatmul& forward,
                                         const TensorView& grad_out,
                                         const TriangularMatmulGradients& wanted)
      : Pass(forward.c_args(),
             detail::to_c<attentile_triangular_matmul_gradients>(grad_out, wanted.p, wanted.v)) {}
};

// ---- Batched product ---------------------------------------------------------------------------

struct BatchedMatmulOptions {
  std::array<int64_t, 2> contracting_dims = {-1, -2};    // x's axis and y's
  std::optional<std::pair<Axes, Axes>> batching_dims{};  // the default is all but the last two
};

class BatchedMatmul : public ATTENTILE_PASS(attentile_batched_matmul) {
 public:
  [[nodiscard]] BatchedMatmul(const TensorView& x, const TensorView& y,
                              const MutableTensorView& out,
                              const BatchedMatmulOptions& options = {})
      : Pass(args_of(x, y, out, options)) {}

 private:
  static attentile_batched_matmul_args args_of(const TensorView& x, const TensorView& y,
                                               const MutableTensorView& out,
                                               const BatchedMatmulOptions& options) {
    attentile_batched_matmul_args args{};
    args.size = sizeof(args);
    args.x = x.c_tensor();
    args.y = y.c_tensor();
    args.out = out.c_tensor();
    args.has_contracting_dims = 1;
    std::ranges::copy(options.contracting_dims, args.contracting_dims);
    if (!options.batching_dims) return args;
    const auto of_x = options.batching_dims->first.values();
    const auto of_y = options.batching_dims->second.values();
    if (of_x.size() != of_y.size() || of_x.size() > ATTENTILE_MAX_BATCHING_DIMS) {
      throw Error(ATTENTILE_INVALID_ARGUMENT, "batched_matmul: batching_dims has " +
                                                  std::to_string(of_x.size()) + " axes of x and " +
                                                  std::to_string(of_y.size()) +
                                                  " of y; expected the same number, at most " +
                                                  std::to_string(ATTENTILE_MAX_BATCHING_DIMS));
    }
    args.has_batching_dims = 1;
    args.batching_count = std::ssize(of_x);
    std::ranges::copy(of_x, args.batching_dims[0]);
    std::ranges::copy(of_y, args.batching_dims[1]);
    return args;
  }
};

struct BatchedMatmulGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> y{};
};

class BatchedMatmulBackward : public ATTENTILE_PASS(attentile_batched_matmul_backward) {
 public:
  [[nodiscard]] BatchedMatmulBackward(const BatchedMatmul& forward, const TensorView& grad_out,
                                      const BatchedMatmulGradients& wanted)
      : Pass(forward.c_args(),
             detail::to_c<attentile_batched_matmul_gradients>(grad_out, wanted.x, wanted.y)) {}
};

}  // namespace v1
}  // namespace attentile
