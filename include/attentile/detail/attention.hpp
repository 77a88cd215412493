// Softmax attention. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/pass.hpp"

namespace attentile {
inline namespace v1 {

struct AttentionInputs {
  TensorView q;
  TensorView k;
  TensorView v;
};

struct AttentionResults {
  MutableTensorView out;
  std::optional<MutableTensorView> lse{};
  std::optional<MutableTensorView> row_stats{};  // ask for it if a backward pass will follow
  std::optional<MutableTensorView> weights{};
};

// A query at position p keeps the keys p - left <= j <= p + right.
struct Window {
  std::optional<int64_t> left{};
  std::optional<int64_t> right{};
};

struct Dropout {
  double p;
  TensorView seed;  // one int64, on the tensors' device
};

struct AttentionOptions {
  std::optional<double> scale{};  // the default is 1 / sqrt(D)
  bool causal = false;
  Window window{};
  std::optional<int64_t> query_offset{};      // the default is S - L
  std::optional<TensorView> query_offsets{};  // or one for each sequence
  std::optional<TensorView> key_ranges{};
  std::optional<TensorView> mask{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> alibi_slopes{};
  std::optional<double> softcap{};
  std::optional<TensorView> sinks{};
  std::optional<Dropout> dropout{};
  bool deterministic = false;
  bool batch_invariant = false;
};

namespace detail {

// The options that a call over a cache has too.
template <typename Options, typename Args>
void store_score_options(const Options& options, Args& args) {
  args.query_offsets = to_c(options.query_offsets);
  args.key_ranges = to_c(options.key_ranges);
  args.mask = to_c(options.mask);
  args.bias = to_c(options.bias);
  args.alibi_slopes = to_c(options.alibi_slopes);
  args.sinks = to_c(options.sinks);
  args.softcap = options.softcap.value_or(0);
  store(options.scale, args.scale, args.has_scale);
  store(options.query_offset, args.query_offset, args.has_query_offset);
  store(options.window.left, args.window_left, args.has_window_left);
  store(options.window.right, args.window_right, args.has_window_right);
  args.causal = options.causal ? 1 : 0;
  args.batch_invariant = options.batch_invariant ? 1 : 0;
}

}  // namespace detail

// A forward call. Like every call class, it has the run, workspace_bytes and explain of Pass.
class Attention : public ATTENTILE_PASS(attentile_attention) {
 public:
  [[nodiscard]] Attention(const AttentionInputs& inputs, const AttentionResults& results,
                          const AttentionOptions& options = {})
      : Pass(to_c(inputs, results, options)) {}

 private:
  static attentile_attention_args to_c(const AttentionInputs& inputs,
                                       const AttentionResults& results,
                                       const AttentionOptions& options) {
    attentile_attention_args args{};
    args.size = sizeof(args);
    args.q = inputs.q.c_tensor();
    args.k = inputs.k.c_tensor();
    args.v = inputs.v.c_tensor();
    args.out = results.out.c_tensor();
    args.lse = detail::to_c(results.lse);
    args.row_stats = detail::to_c(results.row_stats);
    args.weights = detail::to_c(results.weights);
    detail::store_score_options(options, args);
    if (options.dropout) {
      args.dropout_p = options.dropout->p;
      args.dropout_seed = options.dropout->seed.c_tensor();
    }
    args.deterministic = options.deterministic ? 1 : 0;
    return args;
  }
};

// The gradients that a backward pass is given.
struct AttentionResultGradients {
  TensorView out;
  std::optional<TensorView> lse{};
  std::optional<TensorView> weights{};
  bool partial_rows = false;  // as in attentile_attention_gradients
};

// The gradients that it computes. They are overwritten.
struct AttentionInputGradients {
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
  std::optional<MutableTensorView> v{};
  std::optional<MutableTensorView> bias{};
  std::optional<MutableTensorView> sinks{};
  std::optional<MutableTensorView> alibi_slopes{};
};

namespace detail {

inline attentile_attention_gradients to_c(const AttentionResultGradients& given,
                                          const AttentionInputGradients& wanted) {
  attentile_attention_gradients gradients{};
  gradients.size = sizeof(gradients);
  gradients.out = given.out.c_tensor();
  gradients.lse = to_c(given.lse);
  gradients.weights = to_c(given.weights);
  gradients.q = to_c(wanted.q);
  gradients.k = to_c(wanted.k);
  gradients.v = to_c(wanted.v);
  gradients.bias = to_c(wanted.bias);
  gradients.sinks = to_c(wanted.sinks);
  gradients.alibi_slopes = to_c(wanted.alibi_slopes);
  gradients.partial_rows = given.partial_rows ? 1 : 0;
  return gradients;
}

}  // namespace detail

// The backward pass of a call that has run with `row_stats`, and whose tensors are unchanged since.
class AttentionBackward : public ATTENTILE_PASS(attentile_attention_backward) {
 public:
  [[nodiscard]] AttentionBackward(const Attention& forward, const AttentionResultGradients& given,
                                  const AttentionInputGradients& wanted)
      : Pass(forward.c_args(), detail::to_c(given, wanted)) {}
};

}  // namespace v1
}  // namespace attentile
